"""Traces a live module with torch.export, and says why when that cannot be done."""

import io
import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from hotloop.tasks.axes import resized
from hotloop.tasks.capture import branches
from hotloop.tasks.capture.program import traced_leaves
from hotloop.tasks.dims import Dim, dynamic_shapes
from hotloop.tasks.dropout import DROPOUT
from hotloop.tasks.errors import TaskError, blame


def capture(name: str, module: nn.Module, inputs: Sequence[Any], dims: Sequence[Dim]) -> tuple[ExportedProgram, Any]:
    """The graph, whose outputs are the traced leaves of the result, and that result, on fake tensors."""
    # Export merges arguments that are one tensor, and a later call may pass two.
    examples = tuple(pytree.tree_map_only(torch.Tensor, torch.detach, resized(inputs, dims)))
    shapes: Any = torch.export.ShapesCollection()
    for position, symbols in dynamic_shapes(dims).items():
        shapes[pytree.tree_leaves(examples)[position]] = symbols
    given: list[Any] = []
    returned: list[Any] = []

    def before(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        given[:] = arguments, *pytree.tree_flatten(arguments)

    def after(_: nn.Module, __: Any, result: Any) -> tuple[Any, ...]:
        leaves, nesting = pytree.tree_flatten(given[0])
        if nesting != given[2] or list(map(id, leaves)) != list(map(id, given[1])):
            raise TaskError(f"{name} changes a list or a dict that it is given, which a kernel cannot do")
        returned.append(result)
        return tuple(traced_leaves(result))

    hooks = module.register_forward_pre_hook(before, prepend=True), module.register_forward_hook(after)
    with blame(f"{name}: torch.export"), torch.no_grad(), hooks[0], hooks[1]:
        try:
            exported = export(module, examples, shapes if dims else None, examples)
        except NeedsValues as error:
            raise TaskError(f"{name}: {error}") from error
    return exported, returned[-1]


class NeedsValues(Exception):
    """The code branches on its tensors' values, and cannot be traced without them."""


def export(
    module: nn.Module, examples: tuple[Any, ...], shapes: Any, real: tuple[Any, ...] | None = None
) -> ExportedProgram:
    """Code that branches on values is traced along the path that the `real` examples take, with an assertion at each
    branch. They are left as they are."""
    with _quiet():
        try:
            with _AsInEager():
                return _export(module, examples, shapes)
        except GuardOnDataDependentSymNode as error:
            if real is None or shapes is not None:
                raise _refusal(error) from error
        try:
            inputs, buffers = pytree.tree_map_only(torch.Tensor, _spare, (real, dict(module.named_buffers())))
            with branches.Path() as path:
                torch.func.functional_call(module, buffers, inputs)
            with _AsInEager(), path.replay():
                return _export(module, examples, None)
        except (GuardOnDataDependentSymNode, branches.TooManyReads) as error:
            raise _refusal(error) from error


def _spare(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def _refusal(error: Exception) -> NeedsValues:
    if isinstance(error, branches.TooManyReads):
        return NeedsValues(
            f"Python reads over {branches.MAX_READS} values from tensors{_where(error)}; use ops on tensors"
        )
    cause = f"the code branches on a tensor's values, or needs a size that depends on them{_where(error)}"
    return NeedsValues(f"{cause}; use torch.where or torch.cond")


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed trace prints its graph and logs its causes."""
    loggers = [
        logging.getLogger(f"torch.{name}") for name in ("_subclasses.fake_tensor", "fx.experimental.symbolic_shapes")
    ]
    before = [logger.disabled for logger in loggers]
    try:
        for logger in loggers:
            logger.disabled = True
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, disabled in zip(loggers, before, strict=True):
            logger.disabled = disabled


class _AsInEager(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix(".default")
        if DROPOUT.fullmatch(name):  # when it is off it gives its very argument in eager, and a copy in a trace
            given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
            if given.get("p") == 0 or not given.get("train", given.get("training")):
                return given["input"]
        if name in ("equal", "allclose"):
            same = branches.sameness(name, *args, **kwargs)
            return same is not False and same.item()
        return func(*args, **kwargs)


def _export(module: nn.Module, examples: tuple[Any, ...], shapes: Any) -> ExportedProgram:
    """torch.export, also for a forward that calls torch.autograd.grad. Such a module loses its forward and its hooks.

    Export records ops above autograd, where the tensors that they save are unknown, and torch may crash on those.
    So make_fx first records both passes below autograd, and export gets that graph."""
    with suppress(_GradientTaken), _NoGradients():
        return torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
    if shapes is not None:
        raise TaskError("forward takes a gradient, which can be traced for fixed sizes only")

    def call(state: dict[str, torch.Tensor], inputs: tuple[Any, ...]) -> Any:
        return torch.func.functional_call(module, state, inputs)

    def state() -> dict[str, torch.Tensor]:
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    graph = make_fx(call, tracing_mode="fake", _allow_non_fake_inputs=True)(state(), examples)
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()
    vars(module)["forward"] = lambda *inputs: graph(state(), inputs)
    return torch.export.export(module, examples, strict=False)


class _GradientTaken(Exception):
    """Ends a trace before autograd runs."""


class _NoGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            raise _GradientTaken
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise TaskError("forward calls backward(), and no kernel fills `.grad`; return torch.autograd.grad(...)")
        return func(*args, **(kwargs or {}))


def calls(exported: ExportedProgram) -> list[fx.Node]:
    """Those of ops, also inside blocks and branches."""
    graphs = (part.graph for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]


def written(exported: ExportedProgram) -> set[str]:
    """The graph's inputs whose memory an op's schema says that it writes."""
    targets: list[Any] = []
    for node in calls(exported):
        op: Any = node.target
        given = dict(zip((each.name for each in op._schema.arguments), node.args, strict=False)) | node.kwargs
        writes = (each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write)
        targets += pytree.tree_leaves([given.get(name) for name in writes if torch.Tag.inplace_view not in op.tags])
    storages = set(map(_storage, targets)) - {None}
    return {node.name for node in exported.graph.find_nodes(op="placeholder") if _storage(node) in storages}


def _storage(node: Any) -> int | None:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    return example.untyped_storage()._cdata if isinstance(example, torch.Tensor) else None


def _where(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(torch.__file__).parent)]
    return "".join(
        [
            f" ({each.filename}, line {each.lineno})"
            for each in outside
            if each.filename not in (__file__, branches.__file__)
        ][-1:]
    )

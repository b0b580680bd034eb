"""Traces a module with torch.export, along the path that real examples take, and says why when that cannot be done."""

import io
import logging
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from hotloop.tasks.arguments import tensors_in, written_arguments
from hotloop.tasks.axes import resized
from hotloop.tasks.dims import Dim, dynamic_shapes
from hotloop.tasks.dropout import DROPOUT
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import named_state
from hotloop.tasks.gradients import Keys, forward_mode, tracked
from hotloop.tasks.results import traced_leaves

OTHER_PATH = "the values take another path through the code than the examples did"
MAX_READS = 256  # each costs a kernel a wait for the device

_READS = ("__bool__", "is_nonzero", "__int__", "__index__", "item", "tolist")


def capture(
    name: str,
    module: nn.Module,
    inputs: Sequence[Any],
    dims: Sequence[Dim],
    keys: Keys = (),
    autocast: str | None = None,
) -> tuple[ExportedProgram, Any]:
    """The graph, whose outputs are the traced leaves of the result, and that result, on fake tensors."""
    # Export merges arguments that are one tensor, and a later call may pass two.
    examples = tuple(tracked(pytree.tree_map_only(Tensor, torch.detach, resized(inputs, dims)), keys))
    device = "cuda" if any(each.is_cuda for each in tensors_in(examples)) else "cpu"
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
    with blame(f"{name}: torch.export"), forward_mode(bool(keys), autocast, device), hooks[0], hooks[1]:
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
    with quiet():
        try:
            with _AsInEager():
                return _export(module, examples, shapes)
        except GuardOnDataDependentSymNode as error:
            if real is None or shapes is not None:
                raise _refusal(error) from error
        try:
            inputs, buffers = pytree.tree_map_only(Tensor, _spare, (real, dict(module.named_buffers())))
            with _Branches() as path:
                torch.func.functional_call(module, buffers, inputs)
            with _AsInEager(), path.replay():
                return _export(module, examples, None)
        except (GuardOnDataDependentSymNode, _TooManyReads) as error:
            raise _refusal(error) from error


def _spare(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()


def _refusal(error: Exception) -> NeedsValues:
    frames, torchs = traceback.extract_tb(error.__traceback__), Path(torch.__file__).parent
    users = [each for each in frames if each.filename != __file__ and not Path(each.filename).is_relative_to(torchs)]
    users = [each for each in users if each.name != "__torch_function__"]
    where = f" ({users[-1].filename}, line {users[-1].lineno})" if users else ""
    if isinstance(error, _TooManyReads):
        return NeedsValues(f"Python reads over {MAX_READS} values from tensors{where}; use ops on tensors")
    cause = f"the code branches on a tensor's values, or needs a size that depends on them{where}"
    return NeedsValues(f"{cause}; use torch.where or torch.cond")


@contextmanager
def quiet() -> Iterator[None]:
    """A failed trace prints its graph and logs its causes."""
    with redirect_stderr(io.StringIO()), ExitStack() as undo:
        for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"):
            logger = logging.getLogger(name)
            undo.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield


class _AsInEager(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix(".default")
        if DROPOUT.fullmatch(name):  # when it is off it gives its very argument in eager, and a copy in a trace
            given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
            if given.get("p") == 0 or not given.get("train", given.get("training")):
                return given["input"]
        if name in ("equal", "allclose"):
            same = _sameness(name, *args, **kwargs)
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

    def call(state: dict[str, Tensor], inputs: tuple[Any, ...]) -> Any:
        return torch.func.functional_call(module, state, inputs)

    graph = make_fx(call, tracing_mode="fake", _allow_non_fake_inputs=True)(named_state(module), examples)
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()
    vars(module)["forward"] = lambda *inputs: graph(named_state(module), inputs)
    return torch.export.export(module, examples, strict=False)


class _GradientTaken(Exception):
    """Ends a trace before autograd runs."""


class _NoGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            raise _GradientTaken
        if func in (Tensor.backward, torch.autograd.backward):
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
        if torch.Tag.inplace_view not in op.tags:
            targets += written_arguments(op, node.args, node.kwargs)
    storages = set(map(_storage, targets)) - {None}
    return {node.name for node in exported.graph.find_nodes(op="placeholder") if _storage(node) in storages}


def _storage(node: Any) -> int | None:
    example = node.meta.get("val") if isinstance(node, fx.Node) else None
    return example.untyped_storage()._cdata if isinstance(example, Tensor) else None


class _TooManyReads(Exception):
    """The code is more a loop over values than a computation on tensors."""


class _Branches(TorchFunctionMode):
    """Enter it for a real run, which notes each value that Python reads, and then `replay()` for the trace. That is
    given the same answers, and asserts each one that it acts on.

    torch can follow real values by itself, but drops some of its assertions, so a kernel would take a wrong path.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: list[Any] = []
        self._real = True

    def replay(self) -> "_Branches":
        self._real = False
        self._values.reverse()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("equal", "allclose"):
            same = _sameness(name, *args, **(kwargs or {}))
            return same is not False and self._read(same)
        if name not in _READS or (name in ("__bool__", "item") and args[0].numel() != 1):
            return func(*args, **(kwargs or {}))
        if name == "tolist":
            return self._list(args[0])
        number = self._read(args[0] != 0 if name in _READS[:2] else args[0] if name == "item" else args[0].long())
        return number if name == "item" or isinstance(number, bool) else int(number)

    def _list(self, tensor: Tensor) -> Any:
        return [self._list(row) for row in tensor.unbind()] if tensor.dim() else self._read(tensor)

    def _read(self, tensor: Tensor) -> Any:
        if self._real:
            self._values.append(tensor.item())
            if len(self._values) > MAX_READS:
                raise _TooManyReads
            return self._values[-1]
        if not self._values:  # it reads more when it is traced
            return tensor.item()
        value = self._values.pop()
        if tensor.dtype == torch.bool:
            return _assumed(tensor, bool(value))
        number = tensor.item()
        if not isinstance(number, torch.SymInt | torch.SymFloat):
            return number
        known = (_TracedFloat if tensor.is_floating_point() else _TracedInt)(number.node)
        known.value = value
        known.tensor = tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True)
        return known


def _sameness(name: str, one: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`equal` or `allclose` as a tensor, since neither can be traced. False if the shapes decide."""
    if name == "allclose":
        return torch.isclose(one, other, *args, **kwargs).all()
    return one.shape == other.shape and (one == other).all()


def _assumed(condition: Tensor, holds: bool) -> bool:
    torch._assert_async(condition if holds else ~condition, OTHER_PATH)
    return holds


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if type(other) in (int, float, bool) or isinstance(other, _Traced):
            tensor, value = (other.tensor, other.value) if isinstance(other, _Traced) else (other, other)
            wide = self.tensor.double() if isinstance(value, float) else self.tensor
            return _assumed(compare(wide, tensor), compare(self.value, value))
        return getattr(super(_Traced, self), f"__{compare.__name__}__")(other)

    return method


class _Traced:
    """A symbolic number, which ops take as it is. Python may also compare it, or count with it."""

    value: Any
    tensor: Tensor

    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))

    def __bool__(self) -> bool:
        return self != 0


class _TracedFloat(_Traced, torch.SymFloat):
    pass


class _TracedInt(_Traced, torch.SymInt):
    def __int__(self) -> int:
        _assumed(self.tensor == self.value, True)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    __index__ = __int__

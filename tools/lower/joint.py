"""Records a function and its backward pass as one graph of ATen ops, through torch's own autograd.

So `detach`, `no_grad` and a user's autograd.Function mean what they mean in eager.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv

from hotloop.tasks import TaskError
from hotloop.tasks.attention import laid_out_as, written_out
from hotloop.tasks.dims import Dim
from hotloop.tasks.flex import unfused
from hotloop.tools.ir.call import COTANGENTS
from hotloop.tools.lower import flex
from hotloop.tools.lower.layouts import hint

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _frozen_batch_norm_backward(*args: Any) -> Any:
    """In eval mode it is given statistics of the batch that it does not read, which would keep the forward a call."""
    if args[7] or args[5] is None:
        return NotImplemented
    return torch.ops.aten.native_batch_norm_backward.default(*args[:5], None, None, *args[7:])


def _bias_apart(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    """A convolution's bias has a plain sum for its gradient, which can share a pass with what is around it."""
    *geometry, wanted = settings
    if not wanted[2]:
        return NotImplemented
    of_bias, others = gradient.sum([0, *range(2, gradient.ndim)]), (None, None)
    if any(wanted[:2]):
        others = torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry, [*wanted[:2], False])[:2]
    return *others, of_bias


_DECOMPOSITIONS: Any = {
    torch.ops.aten.native_batch_norm_backward.default: _frozen_batch_norm_backward,
    torch.ops.aten.convolution_backward.default: _bias_apart,
}


@dataclass(frozen=True)
class Joint:
    graph: GraphModule  # it returns the outputs, their cotangents, and the gradients that are not cotangents
    outputs: tuple[int, ...]  # those that take a cotangent
    gradients: Mapping[int, int]  # by the place of a tensor, that of its gradient among what follows the outputs
    unrelated: frozenset[tuple[int, int]]  # an output, and the place of a tensor that it does not depend on

    def exported(self, examples: tuple[Tensor, ...], shapes: Any) -> torch.export.ExportedProgram:
        """The graph holds for all sizes, so what export cannot prove about strides may be left to assertions."""
        graph = self.graph

        class Flat(torch.nn.Module):
            def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
                return tuple(graph(*flat))

        options: dict[str, Any] = {"strict": False, "prefer_deferred_runtime_asserts_over_guards": True}
        return torch.export.export(Flat(), examples, dynamic_shapes=shapes, **options)


def record(
    forward: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    wanted: Sequence[int],
    varying: Sequence[Mapping[int, Dim]],
) -> Joint:
    """`wanted` are the places of the tensors that need a gradient, and `varying` has each one's run-time sizes."""
    taking: list[int] = []
    gradients: dict[int, int] = {}
    unrelated: set[tuple[int, int]] = set()

    def both(*tensors: Tensor) -> list[Tensor]:
        outputs = forward(*tensors)
        taking.extend(place for place, output in enumerate(outputs) if output.requires_grad)
        if not taking:
            raise TaskError("no result that forward computes depends on a tensor that needs a gradient")
        with torch.no_grad():
            results = list(_cotangents()(outputs, taking))
        roots, leaves = [outputs[place] for place in taking], [tensors[place] for place in wanted]
        for place, found in zip(wanted, torch.autograd.grad(roots, leaves, results, allow_unused=True), strict=True):
            if found is not None:
                gradients[place] = next((at for at, each in enumerate(results) if each is found), len(results))
                results[gradients[place] : gradients[place] + 1] = [found]
        for at in taking:
            sources = _sources(outputs[at])
            unrelated.update((at, place) for place in gradients if id(tensors[place]) not in sources)
        return [*outputs, *results]

    sizes = ShapeEnv(duck_shape=False)
    fakes = _fakes(examples, varying, sizes)
    for place in wanted:
        fakes[place].requires_grad_()
    try:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), _written_out():
            graph = make_fx(both, _DECOMPOSITIONS, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    except GuardOnDataDependentSymNode as error:
        cause = "the code branches on a tensor's values, or needs a size that depends on them"
        raise TaskError(f"{cause}, so no backward pass can be traced; use torch.where") from error
    if sizes.guards:
        raise RuntimeError(f"Constraints violated: {sizes.guards[0].expr}")
    _drop_shifts(graph)
    return Joint(graph, tuple(taking), gradients, frozenset(unrelated))


def _sources(output: Tensor) -> set[int]:
    """The ids of the leaves that autograd reaches from it."""
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(output), *(id(node.variable) for node in seen if hasattr(node, "variable"))}


def _drop_shifts(module: GraphModule) -> None:
    """softmax(x - x.max().values) sends the sum of each row's gradient, which is zero, to its greatest element."""

    def source(node: Any, op: Any, place: int = 0) -> Any:
        while getattr(node, "target", None) is aten._to_copy.default:
            node = node.args[0]
        return node.args[place] if getattr(node, "target", None) is op else None

    aten = torch.ops.aten
    for scatter in module.graph.find_nodes(op="call_function", target=aten.scatter.src):
        blank, axis, _, total = scatter.args
        gradient = source(source(total, aten.sum.dim_IntList), aten.neg.default)
        along, rank = source(gradient, aten._softmax_backward_data.default, 2), scatter.meta["val"].dim()
        if along is None or blank.target not in (aten.zeros.default, aten.new_zeros.default):
            continue
        if {each % rank for each in (along, axis, *source(total, aten.sum.dim_IntList, 1))} == {axis % rank}:
            for user in [*scatter.users]:
                if user.target is aten.add.Tensor and {*user.args} == {gradient, scatter} and not user.kwargs:
                    user.replace_all_uses_with(gradient)
                    module.graph.eliminate_dead_code()
                    module.recompile()


def _fakes(examples: Sequence[Tensor], varying: Sequence[Mapping[int, Dim]], sizes: ShapeEnv) -> list[Tensor]:
    @cache
    def symbol(dim: Dim) -> Any:
        made = sizes.create_symbol(dim.high, ConstantSource(dim.name), DimDynamic.DYNAMIC)
        sizes.constrain_symbol_range(made, compiler_min=max(dim.low, 2), compiler_max=dim.high)
        return sizes.create_symintnode(made, hint=dim.high)

    def fake(like: Tensor, axes: Mapping[int, Dim]) -> Tensor:
        if not axes:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        shape = [symbol(axes[axis]) if axis in axes else size for axis, size in enumerate(like.shape)]
        return torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype, device=like.device)

    with FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True, static_shapes=True):
        return [*map(fake, examples, varying)]


@cache
def _cotangents() -> Any:
    """The op between the two passes. It is only traced: a program's caller gives what it stands for."""
    namespace, name, overload = COTANGENTS.split(".")

    def like(outputs: Sequence[Tensor], taking: Sequence[int]) -> list[Tensor]:
        return [outputs[place].new_empty_strided(outputs[place].shape, outputs[place].stride()) for place in taking]

    torch.library.define(f"{namespace}::{name}", "(Tensor[] outputs, int[] taking) -> Tensor[]")
    torch.library.register_fake(f"{namespace}::{name}", like)
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


@contextmanager
def _written_out() -> Iterator[None]:
    """A fused op's backward is one library's, for one device. Written out, it is open to the moves."""
    with ExitStack() as stack:
        stack.enter_context(_traced_as(torch.ops.aten.scaled_dot_product_attention.default, _attention))
        for op in (getattr(torch.ops.aten, f"upsample_nearest{rank}d").vec for rank in (1, 2, 3)):
            stack.enter_context(_traced_as(op, partial(_nearest, op.py_kernels[_COMPOSITE])))
        with enable_python_dispatcher(), unfused(flex.attention):
            yield


@contextmanager
def _traced_as(op: Any, function: Callable[..., Tensor]) -> Iterator[None]:
    kernels, keys = op.py_kernels, {_COMPOSITE, *op.py_kernels}
    op.py_kernels = dict.fromkeys(keys, function)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = kernels
        op._dispatch_cache.clear()


def _nearest(usual: Callable[..., Tensor], x: Tensor, sizes: Sequence[int] | None, scales: Any) -> Tensor:
    """By whole factors it repeats elements, so its gradient is a sum and no scatter."""
    pairs = list(zip(sizes or (), x.shape[2:], strict=False))
    factors = scales or [new / old if isinstance(new, int) and isinstance(old, int) else 0 for new, old in pairs]
    if not all(factor in range(1, 9) for factor in factors):
        return usual(x, sizes, scales)
    apart = x[(..., *(slice(None), None) * len(factors))]
    repeated = apart.expand(-1, -1, *(size for factor in factors for size in (-1, int(factor))))
    shape = (*x.shape[:2], *(size * int(factor) for size, factor in zip(x.shape[2:], factors, strict=True)))
    return repeated.reshape(shape).clone(memory_format=suggest_memory_format(x))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    output = written_out(
        query, key, value, attn_mask, lambda x: torch.dropout(x, dropout_p, True), is_causal=is_causal, **options
    )
    return laid_out_as(query, output, hint)

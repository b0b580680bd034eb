"""The two kinds of operation that are overlapped, and how to know them among PyTorch's."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, ReduceScatterOptions

from hotloop.tools.overlap.runtime.strategy import OverlapStrategy

_RENAMED = hasattr(dist.ProcessGroup, "all_gather_single")  # in torch 2.13
GROUP_METHODS = {
    "all_reduce": "allreduce",
    "all_gather": "all_gather_single" if _RENAMED else "_allgather_base",
    "reduce_scatter": "reduce_scatter_single" if _RENAMED else "_reduce_scatter_base",
}
_Reduction = dist.ReduceOp.RedOpType


class Collective(NamedTuple):
    kind: Literal["all_reduce", "all_gather", "reduce_scatter"]
    source: Tensor
    target: Tensor
    group: dist.ProcessGroup
    reduction: Any = dist.ReduceOp.SUM

    @property
    def tensors(self) -> list[Tensor]:
        return [self.source, self.target]

    def between(self, source: Tensor, target: Tensor) -> "Collective":
        return Collective(self.kind, source, target, self.group, self.reduction)

    def run(self, async_op: bool = False) -> Any:
        """Calls the group itself: torch.distributed's functions would check the arguments again for every chunk."""
        kind, source, target, group, reduction = self
        if kind == "all_reduce" and source is not target and source.data_ptr() != target.data_ptr():
            target.copy_(source)
        if target.is_complex():
            source, target = torch.view_as_real(source), torch.view_as_real(target)
        tensors = [[target]] if kind == "all_reduce" else [target.view(-1), source.view(-1)]
        work = getattr(group, GROUP_METHODS[kind])(*tensors, _options(kind, int(reduction), async_op))
        if work is not None and not async_op:
            work.wait()
        return work


@functools.cache
def _options(kind: str, reduction: int, async_op: bool) -> Any:
    options: Any = AllgatherOptions()
    if kind != "all_gather":
        options = AllreduceOptions() if kind == "all_reduce" else ReduceScatterOptions()
        options.reduceOp = _Reduction(reduction)
    options.asyncOp = async_op
    return options


class Product(NamedTuple):
    """out = x @ w + bias. `x` and `out` may have a leading batch axis, with any stride."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    out: Tensor

    @property
    def operands(self) -> list[Tensor]:
        return [self.x, self.w] if self.bias is None else [self.x, self.w, self.bias]

    def run(self) -> None:
        x, w, bias, out = self
        if x.dim() == 3:
            w = w.expand(x.shape[0], -1, -1)
        if bias is None:
            (torch.mm if x.dim() == 2 else torch.bmm)(x, w, out=out)
        else:
            (torch.addmm if x.dim() == 2 else torch.baddbmm)(bias, x, w, out=out)


def library_matmul(product: Product, strategy: OverlapStrategy) -> None:
    if not strategy.reserved_sms:
        return product.run()
    # PyTorch passes its SM carve-out on to cuBLASLt only, where it is a hint.
    library, carve_out = torch._C._get_blas_preferred_backend(), torch._C._get_sm_carveout_experimental()
    torch._C._set_blas_preferred_backend(torch._C._BlasBackend.Cublaslt)
    torch._C._set_sm_carveout_experimental(strategy.reserved_sms)
    try:
        product.run()
    finally:
        torch._C._set_sm_carveout_experimental(carve_out)
        torch._C._set_blas_preferred_backend(library)


def as_product(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    """For a call of the ATen operator `name`. The result is allocated, and not computed."""
    if name not in ("aten::mm", "aten::addmm") or kwargs:
        return None
    *rest, x, w = args
    bias = rest[0] if rest else None
    if not all(_is_dense(each) and each.dtype == x.dtype and each.device == x.device for each in args):
        return None
    if not (x.is_floating_point() and x.dim() == w.dim() == 2 and x.shape[1] == w.shape[0]):
        return None
    if bias is not None and bias.shape != w.shape[1:]:
        return None
    return Product(x, w, bias, x.new_empty(x.shape[0], w.shape[1]))


def as_collective(name: str, args: Sequence[Any]) -> Collective | None:
    """For a call of the c10d operator `name`. A functional collective's result is allocated, and not filled."""
    found = _in_place(name, args) if name.startswith("c10d::") else _functional(name, args)
    if found is None or found.reduction == dist.ReduceOp.PREMUL_SUM:  # its factor cannot be read back
        return None
    return found if all(_is_dense(each) and each.is_contiguous() for each in found.tensors) else None


def _in_place(name: str, args: Sequence[Any]) -> Collective | None:
    group = dist.ProcessGroup.unbox
    if name == "c10d::allreduce_" and len(args[0]) == 1:
        return Collective("all_reduce", args[0][0], args[0][0], group(args[1]), _Reduction(args[2].op()))
    if name == "c10d::_allgather_base_":
        return Collective("all_gather", args[1], args[0], group(args[2]))
    if name == "c10d::_reduce_scatter_base_":
        return Collective("reduce_scatter", args[1], args[0], group(args[2]), _Reduction(args[3].op()))
    return None


def _functional(name: str, args: Sequence[Any]) -> Collective | None:
    kind = name.removeprefix("_c10d_functional::")
    if kind not in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"):
        return None
    source, group = args[0], args[-1]
    if not isinstance(group, str) or not source.dim():
        return None
    group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    rows, *rest = source.shape
    if kind == "all_gather_into_tensor":
        return Collective("all_gather", source, source.new_empty(rows * group.size(), *rest), group)
    reduction = getattr(_Reduction, args[1].upper())
    if kind == "all_reduce":
        return Collective("all_reduce", source, source.new_empty(rows, *rest), group, reduction)
    return Collective("reduce_scatter", source, source.new_empty(rows // group.size(), *rest), group, reduction)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0

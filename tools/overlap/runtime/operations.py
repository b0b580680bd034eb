"""The two kinds of operation that are overlapped, and how to know them among PyTorch's."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hotloop.tools.overlap.runtime.strategy import Strategy

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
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

    def run(self, async_op: bool = False) -> Any:
        if self.kind == "all_gather":
            return _all_gather(self.target.view(-1), self.source.view(-1), self.group, async_op)
        if self.kind == "reduce_scatter":
            return _reduce_scatter(self.target.view(-1), self.source.view(-1), self.reduction, self.group, async_op)
        if self.source.data_ptr() != self.target.data_ptr():
            self.target.copy_(self.source)
        return dist.all_reduce(self.target, self.reduction, self.group, async_op)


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
            w = w.expand(len(x), -1, -1)
        if bias is None:
            (torch.mm if x.dim() == 2 else torch.bmm)(x, w, out=out)
        else:
            (torch.addmm if x.dim() == 2 else torch.baddbmm)(bias, x, w, out=out)


def library_matmul(product: Product, strategy: Strategy) -> None:
    if not strategy.reserved_sms:
        return product.run()
    # PyTorch passes its SM carve-out on to cuBLASLt only, where it is a hint.
    library, carve_out = torch.backends.cuda.preferred_blas_library(), torch._C._get_sm_carveout_experimental()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch._C._set_sm_carveout_experimental(strategy.reserved_sms)
    try:
        product.run()
    finally:
        torch._C._set_sm_carveout_experimental(carve_out)
        torch.backends.cuda.preferred_blas_library(library)


def as_product(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    """For a call of the ATen operator `name`. The result is allocated, and not computed."""
    if name not in ("aten::mm", "aten::addmm") or kwargs:
        return None
    *rest, x, w = args
    bias = rest[0] if rest else None
    if not all(_is_dense(each) and each.dtype == x.dtype and each.device == x.device for each in args):
        return None
    if not (x.is_floating_point() and x.dim() == w.dim() == 2 and x.shape[1] == len(w)):
        return None
    if bias is not None and bias.shape != w.shape[1:]:
        return None
    return Product(x, w, bias, x.new_empty(len(x), w.shape[1]))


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

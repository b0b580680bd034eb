"""The ops whose result jumps: rounding, comparing, selecting. Near a jump, a right kernel may land on either side."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotloop.tasks.arguments import named_arguments
from hotloop.tools.judge.accuracy.rule import NOISE_FACTOR, NOISE_FACTOR_16_BIT_RMS

ROUNDINGS = {"round", "floor", "ceil", "trunc"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Derivatives that jump, and hide a comparison.
KINKS = {
    f"{name}_backward"
    for name in ("threshold", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "elu", "_prelu_kernel")
}
_STEPS = {*ROUNDINGS, "frac", "sign", "sgn", "heaviside", "floor_divide", "remainder", "fmod", "frexp"}
_SEARCHES = {"bucketize", "searchsorted"}
_FIXED_WINNER = {"argmax", "argmin", "max", "min", "cummax", "cummin"}
_FREE_WINNER = {"topk", "sort", "kthvalue", "median", "nanmedian", "mode"}
_POOLS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
FIRST_WINS = 2  # the leaning of a kernel that holds values as eager does, and keeps the order of equal ones
_GROUP = 256  # neighbours whose errors make one statistic
_COARSE = 2.0**-12  # a relative error that float32 does not explain


def op_name(func: Any) -> str:
    """The same for an op and its in-place form. Empty for ops that are not torch's own."""
    return func.overloadpacket.__name__.removesuffix("_") if func.namespace == "aten" else ""


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def rounds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast can change a value by rounding. Between integers it wraps, and does so in any truth."""
    if source == target or torch.bool in (source, target) or source.is_complex or target.is_complex:
        return False
    if not target.is_floating_point:
        return source.is_floating_point
    if source.is_floating_point:
        return target.itemsize <= source.itemsize
    return target != torch.float64 and torch.iinfo(source).max * torch.finfo(target).eps > 2


def stepped(func: Any, args: Any, kwargs: Any) -> int | None:
    """The position of the float argument that the result is a step function of, if there is one."""
    name = op_name(func)
    if name in _STEPS | _SEARCHES or "fake_quantize" in name or (name == "div" and kwargs.get("rounding_mode")):
        position = int(name == "searchsorted")
        return position if is_float(args[position]) and "out" not in kwargs else None
    return None


def margin(eager: Tensor, true: Tensor, floor: float, unit_steps: bool = False) -> Tensor:
    """How far each element of a right kernel may lie from `true`.

    Among neighbours, eager's error is bounded by a constant, as a sum leaves it, plus a share of the value, as a
    product does. One bound for all would let large values hide every wrong rounding of small ones.
    """
    error = (true - eager).abs_().nan_to_num_(0, 0, 0)
    size = true.abs().nan_to_num_(0, 0, 0)
    errors, sizes = (pad(each.flatten(), (0, -each.numel() % _GROUP)).view(-1, _GROUP) for each in (error, size))
    inexact = errors > 0
    logs = sizes.clamp(min=1e-300).log_().mul_(inexact)
    small = sizes <= (logs.sum(1, keepdim=True) / inexact.sum(1, keepdim=True).clamp(min=1)).exp()
    constant, worst = (errors * small).amax(1, keepdim=True), errors.amax(1, keepdim=True)
    share = ((errors - constant) / sizes).nan_to_num_(0, 0, 0).clamp_(min=0).amax(1, keepdim=True)
    bound = (sizes * share).add_(constant).minimum(worst)
    coarse = worst > _COARSE * (sizes * inexact).amax(1, keepdim=True)
    allowed = (bound * torch.where(coarse, NOISE_FACTOR_16_BIT_RMS, NOISE_FACTOR)).maximum(
        sizes * max(floor, torch.finfo(eager.dtype).eps)
    )
    if unit_steps:  # one step at most, unless eager itself strays further
        allowed = torch.where(coarse, allowed.minimum(bound.clamp(min=0.99)), allowed)
    return allowed.flatten()[: true.numel()].view(true.shape).masked_fill_((size == 0) & (error == 0), 0)


@dataclass(frozen=True)
class Selection:
    """An op that returns indices into its first argument. Its methods take tensors as `rows` gives them."""

    name: str
    rank: int  # of the first argument
    dim: int | None  # None: the indices count through the last `flattened` axes
    flattened: int
    fixed: bool  # torch says which of equal values wins
    largest: bool
    ordered: bool
    skipped: int | None  # how many values come before the first that it picks; None if sorting cannot tell

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: Any) -> Self | None:
        name = op_name(func)
        if name not in _FIXED_WINNER and name not in _FREE_WINNER and name not in _POOLS:
            return None
        given, source = named_arguments(func, args, kwargs), args[0]
        gives_indices = len(func._schema.returns) == 2 or name.startswith("arg")
        if not gives_indices or func._schema.is_mutable or not source.dim() or not source.numel():
            return None
        dim = given.get("dim")
        skipped = dict.fromkeys(("argmax", "argmin", "max", "min", "topk", "sort"), 0)
        skipped |= {"kthvalue": given.get("k", 1) - 1, "median": (source.shape[dim or 0] - 1) // 2}
        return cls(
            name=name,
            rank=source.dim(),
            dim=dim,
            flattened=_POOLS.get(name, source.dim()),
            fixed=name not in _FREE_WINNER or bool(given.get("stable")),
            largest=bool("max" in name or given.get("largest") or given.get("descending")),
            ordered=given.get("sorted", True),
            skipped=skipped.get(name),
        )

    def rows(self, tensor: Tensor) -> Tensor:
        """With the axis of the choice last. Of a contiguous tensor, this is a view."""
        if self.dim is None:
            return tensor.flatten(-self.flattened) if tensor.dim() else tensor[None]
        return (tensor if tensor.dim() == self.rank else tensor.unsqueeze(self.dim)).movedim(self.dim, -1)

    def follow(
        self, eager: Tensor, true: Tensor, slack: Tensor | None, indices: Tensor, theirs: Tensor, given: Tensor
    ) -> Tensor:
        """A kernel's indices, at the places `given`, where they are as right as `indices`."""
        if self.fixed and slack is None:
            return indices
        picked = torch.where(given & (theirs >= 0) & (theirs < true.shape[-1]), theirs, indices)
        compared = [picked, indices]
        if not self.ordered:
            compared = [each.gather(-1, true.gather(-1, each).argsort(-1)) for each in compared]
        got, wanted = (true.gather(-1, each) for each in compared)
        right = (got == wanted) | ((got != got) & (wanted != wanted))
        if slack is not None:
            right |= (got - wanted).abs() <= slack.gather(-1, compared[0]) + slack.gather(-1, compared[1])
        as_eager = eager.gather(-1, picked)
        if self.name not in ("topk", "sort"):
            tied = (got == wanted) & (as_eager == eager.gather(-1, indices))
            return torch.where(right & ~tied if self.fixed else right, picked, indices)
        unlike = -1 - torch.arange(picked.shape[-1], device=picked.device)
        faults = torch.where(given, picked, unlike).sort(-1).values.diff() == 0
        if self.fixed:
            faults |= (got.diff() == 0) & (as_eager.diff() == 0) & (picked.diff() < 0) & given[..., 1:]
        return torch.where(right.all(-1, keepdim=True) & ~faults.any(-1, keepdim=True), picked, indices)

    def lean(self, eager: Tensor, true: Tensor, slack: Tensor | None, indices: Tensor, leaning: int) -> Tensor:
        """Other indices that are as right. Leanings 1 and -1 swap neighbours that nearly tie, and give exact ties to
        the first and to the last. Any other but FIRST_WINS is a seed."""
        if self.skipped is None or (self.fixed and slack is None):
            return indices
        random, count = torch.Generator(true.device).manual_seed(abs(leaning)), true.shape[-1]
        if leaning == FIRST_WINS:
            true = eager
        elif slack is not None:
            values, places = true.sort(-1)
            ranks = pad((values.diff() != 0).cumsum(-1), (1, 0))  # equal values move together
            if abs(leaning) == 1:
                moves = (ranks % 2 * 2 - 1).to(true.dtype) * leaning
            else:
                moves = torch.empty_like(values).uniform_(-1, 1, generator=random).gather(-1, ranks)
            true = true + torch.empty_like(values).scatter_(-1, places, moves) * slack
        order = torch.arange(count, device=true.device)
        if not self.fixed and leaning not in (1, FIRST_WINS):
            order = order.flip(0) if leaning == -1 else torch.randperm(count, generator=random, device=true.device)
        ranking = true[..., order].argsort(dim=-1, descending=self.largest, stable=True)
        return order[ranking[..., self.skipped : self.skipped + indices.shape[-1]]]

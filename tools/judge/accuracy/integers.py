"""Other values to offer the reference for an integer or bool tensor, or for a mask of infinities."""

from typing import Literal

import torch
from torch import Generator, Tensor

Way = Literal["drawn", "distinct", "shifted", "shuffled"]

WAYS: tuple[Way, ...] = ("drawn", "distinct", "shifted", "shuffled")  # the boldest first
_DRAWS = 8  # a single number may well be drawn again
_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # have few ops


def is_sorted(x: Tensor) -> bool:
    """Whether its rows rise, as offsets and positions do."""
    if not x.dim() or x.shape[-1] < 2 or x.dtype not in (torch.int16, torch.int32, torch.int64):
        return False
    steps = x.diff()
    return bool((steps >= 0).all() & (steps > 0).any()) and (x.numel() > 2 or int(x.min()) == 0) and int(x.max()) > 1


def is_mask(weight: Tensor) -> bool:
    """Whether a weight holds only 0 and 1, so that it is part of the model's structure."""
    if weight.dtype == torch.bool:
        return True
    low, high = weight.view(_UNSIGNED.get(weight.dtype, weight.dtype)).aminmax()
    return weight.dim() > 1 and (int(low), int(high)) == (0, 1)


def vary(x: Tensor, way: Way, is_weight: bool, random: Generator) -> bool:
    """In place. False if this way does not suit the values, or gives no others."""
    x = x.view(_UNSIGNED.get(x.dtype, x.dtype))
    for _ in range(_DRAWS):
        new = _values(x, way, is_weight, random)
        if new is None:
            return False
        if not torch.equal(new, x):
            x.copy_(new)
            return True
    return False


def _values(x: Tensor, way: Way, is_weight: bool, random: Generator) -> Tensor | None:
    rises = is_sorted(x)
    counts = rises and bool((x.diff() == 1).all())  # positions, which need no order
    if way == "shuffled":
        if rises and not counts:
            return None
        new = x.flatten()[torch.randperm(x.numel(), generator=random, device=x.device)].view(x.shape)
        return _visible(new, x) if x.is_floating_point() else new
    if x.is_floating_point():
        return None
    if way == "shifted":
        return x + int(torch.randint(1, 4, (), generator=random, device=x.device)) if counts else None
    low, high = _range(x, is_weight)
    if way == "drawn":
        new = torch.empty_like(x).random_(low, min(high + 1, 2**63 - 1), generator=random)
    elif x.dim() and x.numel() <= high - low + 1 <= 1 << 24:
        new = (torch.randperm(high - low + 1, generator=random, device=x.device)[: x.numel()] + low).view(x.shape).to(x)
    else:
        return None
    if rises:
        first, last = x[..., :1], x[..., -1:]
        new = torch.cat([first, new[..., 1:-1].clamp(first, last).sort().values, last], -1)
    return _visible(new, x) if (low, high) == (0, 1) else new


def _range(x: Tensor, is_weight: bool) -> tuple[int, int]:
    """Both ends included. It reaches down to 1 as a length may, and never above the values that the task has."""
    if x.dtype == torch.bool:
        return 0, 1
    low, high = (int(end) for end in x.aminmax())
    if is_weight and low == high and x.dim() > 1:  # packed weights that were never loaded
        return torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    if low == high and high <= 1:
        return min(low, 0), max(high, int(low == 0))
    return min(low, 1), high


def _visible(new: Tensor, own: Tensor) -> Tensor:
    """A mask keeps its first column, whichever of its values hides: a row that sees nothing has no softmax."""
    if own.dim() > 1 and own.shape[-1] > 1:
        new[..., 0] = own[..., 0]
    return new

"""The values that a kernel is tried on. All have the task's real shapes, and are drawn on the device, in place."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Generator, Tensor, nn

from hotloop.tools.judge.results import Effort

Draw = Callable[[Tensor, Generator], object]
Way = Literal["drawn", "unordered", "distinct", "shifted", "shuffled"]

WAYS: tuple[Way, ...] = ("drawn", "distinct", "shifted", "shuffled")  # the boldest first
_DRAWS = 8  # a single number may well be drawn again
_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # have few ops
_CHUNK = 1 << 26  # elements


@dataclass(frozen=True)
class Case:
    name: str
    what: str  # the inputs, in words
    seed: int
    draw: Draw | None = None  # overwrites one float input; None keeps the task's own values
    new_weights: bool = False
    hint: str = ""  # what it usually means when this is the first case to fail
    exact: bool = False  # its values lie on ties and boundaries, and must not be moved off them
    integers: tuple[tuple[int, Way], ...] = ()  # the arguments that get other integers, and how


@functools.cache  # equal cases must compare equal
def _normal(mean: float, spread: float) -> Draw:
    return lambda x, random: x.normal_(mean, spread, generator=random)


def _rows(x: Tensor, random: Generator) -> None:
    x.normal_(generator=random)
    if x.dim():
        scales = torch.logspace(-3, 3, len(x), device=x.device)
        x.mul_(scales.view(-1, *[1] * (x.dim() - 1)))


def _outliers(x: Tensor, random: Generator) -> None:
    x.normal_(generator=random)
    size = 200.0 if x.dtype == torch.float16 else 7e4  # past float16's range, where the task's dtype has the room
    x[(0,) * x.dim()] = -size * (1 + torch.rand((), device=x.device, generator=random) / 4)
    x[(-1,) * x.dim()] = size * (1 + torch.rand((), device=x.device, generator=random) / 4)


def _halves(x: Tensor, random: Generator) -> None:
    x.random_(-8, 9, generator=random).div_(2)


def _powers(x: Tensor, random: Generator) -> None:
    most = 14 if x.dtype == torch.float16 else 16
    x.random_(-most, most + 1, generator=random).exp2_()
    x.mul_(torch.empty_like(x).random_(0, 2, generator=random).mul_(2).sub_(1))


def own_case(seed: int) -> Case:
    return Case("own", "the task's own inputs", seed)


def fresh_case(seed: int) -> Case:
    hint = "It passed before timing: each call must compute its own result, and finish it."
    return Case("timed", "fresh inputs in a timed call", seed, hint=hint)


def lively_case(seed: int, spread: float | None, new_weights: bool) -> Case:
    """To see whether the output moves at all. With no spread, the inputs are the task's own kind."""
    return Case("lively", "other inputs", seed, _normal(0, spread) if spread else None, new_weights)


def stress_cases(seed: int, effort: Effort, has_weights: bool) -> list[Case]:
    negative = "Negative values are mishandled, or the result does not follow the inputs."
    stale = "Check that no parameter or buffer is ignored, and nothing derived from one is kept between calls."
    overflow = "Look for overflow (exp before subtracting the maximum, float16), or a branch for large values."
    cancel = "Look for cancellation (variance as E[x^2] - E[x]^2), underflow in exp, or masked lanes filled with 0."
    small = "Small rows lose accuracy: look for a scale shared between rows, a wrong epsilon, or an absolute cut-off."
    ends = "Look for skipped first or last elements, or for float16 overflow."
    large = "normal inputs times 50" + ", with redrawn parameters and buffers" * has_weights
    cases = [
        Case("signed", "standard normal inputs", seed + 1, _normal(0, 1), hint=negative),
        Case("weights", "redrawn parameters and buffers", seed + 2, _normal(0, 1), new_weights=True, hint=stale),
        # New weights again: behind a threshold, they show only under large inputs.
        Case("scaled", large, seed + 3, _normal(0, 50), has_weights, f"{overflow} {stale * has_weights}"),
        Case("offset", "normal inputs around -100", seed + 4, _normal(-100, 1), hint=cancel),
        Case("rows", "rows scaled from 1e-3 (first) to 1e3 (last)", seed + 5, _rows, hint=small),
        Case("outliers", "a huge first and last element", seed + 6, _outliers, hint=ends),
    ]
    if effort != "quick":
        cases.append(Case("tiny", "normal inputs times 1e-4", seed + 7, _normal(0, 1e-4), hint=small))
        cases.append(Case("raised", "normal inputs around 100", seed + 8, _normal(100, 1), hint=cancel))
    return [case for case in cases if has_weights or not case.new_weights]


def exact_cases(seed: int, exponents: bool) -> list[Case]:
    """For a reference that rounds, compares or selects."""
    ties = "Halves round to even, the first of equal maxima wins, and < is not <=."
    logs = "log2 and its kin must be exact at powers of two."
    halves = Case("halves", "multiples of 0.5 from -4 to 4, with many ties", seed + 9, _halves, hint=ties, exact=True)
    return [halves, *[Case("powers", "powers of two", seed + 10, _powers, hint=logs, exact=True)] * exponents]


def integer_case(seed: int, weights: bool) -> Case:
    """Its `integers` are left for the oracle to fill in, with what the reference accepts."""
    if weights:
        hint = "Check that no integer parameter or buffer is ignored, or unpacked once and kept."
        return Case("quantised", "redrawn integer weights", seed + 12, new_weights=True, hint=hint)
    hint = "Lengths, masks, positions and indices must be read in each call, and may have any value."
    return Case("integers", "other integer inputs and masks", seed + 11, hint=hint)


@contextmanager
def as_floats(x: Tensor) -> Iterator[Tensor]:
    """Something that torch can draw into, for an 8-bit float or a complex tensor too."""
    if x.element_size() > 1:
        yield torch.view_as_real(x) if x.is_complex() else x
        return
    wide, limits = x.float(), torch.finfo(x.dtype)
    yield wide
    x.copy_(wide.clamp_(limits.min, limits.max))


def draw_cotangent(x: Tensor, random: Generator) -> None:
    """A loss's is one number, and stays away from 0 and from 1, which would hide a kernel that ignores it."""
    x.normal_(generator=random)
    if x.numel() == 1:
        x.copy_(torch.empty_like(x).uniform_(1.25, 1.75, generator=random).copysign(x))


def made_positive(case: Case) -> Case | None:
    """A second try for a case that breaks the reference, as negative values do a logarithm."""
    draw = case.draw
    if draw is None or case.name.endswith("+"):
        return None

    def positive(x: Tensor, random: Generator) -> None:
        draw(x, random)
        x.abs_()

    return replace(case, name=f"{case.name}+", what=f"{case.what}, made positive", draw=positive)


def drawable(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def is_mask(weight: Tensor) -> bool:
    """Whether a weight is part of the model's structure. One of integers is if it holds only 0 and 1."""
    if drawable(weight):
        plain_buffer = not (isinstance(weight, nn.Parameter) or weight.is_complex() or weight.element_size() == 1)
        return plain_buffer and _is_float_mask(weight)
    if weight.dtype == torch.bool:
        return True
    low, high = weight.view(_UNSIGNED.get(weight.dtype, weight.dtype)).aminmax()
    return weight.dim() > 1 and (int(low), int(high)) == (0, 1)


def _is_float_mask(buffer: Tensor) -> bool:
    low, high = buffer.aminmax()
    return not bool(low.isfinite() & high.isfinite()) or bool(
        (low != high) & ((buffer == low) | (buffer == high)).all()
    )


def redraw_weight(weight: Tensor, is_buffer: bool, random: Generator) -> None:
    """New values of about the old size. A variance stays positive, and a mask stays as it is."""
    low, high = (float(end) for end in weight.aminmax())
    size = max(abs(low), abs(high))
    if not size < float("inf") or (is_buffer and _is_float_mask(weight)):
        return
    if is_buffer and low > 0:
        weight.uniform_(high / 4, high * 2, generator=random)
    elif low == high:
        weight.normal_(0, size or 0.5, generator=random)
    else:
        weight.normal_(0, size / 2, generator=random)


def jitter(x: Tensor, random: Generator, least: float = 0.0) -> None:
    """Moves each value by up to three float32 ulps, or by up to the share `least` if that is more."""
    most = max(least, 3 * 2.0**-23)
    _perturb(x, -most, most, random)


def shake(x: Tensor, random: Generator) -> None:
    """New values for a task whose inputs are fixed, with the same signs and within the same range."""
    _perturb(x, -0.25, 0, random)


def _perturb(x: Tensor, low: float, high: float, random: Generator) -> None:
    for part in x.view(-1).split(_CHUNK) if x.is_contiguous() else [x]:
        wide = torch.promote_types(part.dtype, torch.float32)  # 16 bits have too few numbers near 1
        part.mul_(torch.empty_like(part, dtype=wide).uniform_(1 + low, 1 + high, generator=random))


def is_sorted(x: Tensor) -> bool:
    """Whether its rows rise, as offsets and positions do."""
    if not x.dim() or x.shape[-1] < 2 or x.dtype not in (torch.int16, torch.int32, torch.int64):
        return False
    steps = x.diff()
    return bool((steps >= 0).all() & (steps > 0).any()) and (x.numel() > 2 or int(x.min()) == 0) and int(x.max()) > 1


def vary_integers(x: Tensor, way: Way, is_weight: bool, random: Generator) -> bool:
    """In place, also for bools and masks of infinities. False if this way does not suit them, or gives no others."""
    x = x.view(_UNSIGNED.get(x.dtype, x.dtype))
    for _ in range(_DRAWS):
        new = _other_integers(x, way, is_weight, random)
        if new is None:
            return False
        if not torch.equal(new, x):
            x.copy_(new)
            return True
    return False


def _other_integers(x: Tensor, way: Way, is_weight: bool, random: Generator) -> Tensor | None:
    rises = way != "unordered" and is_sorted(x)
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
    low, high = _integer_range(x, is_weight)
    if way in ("drawn", "unordered"):
        new = torch.empty_like(x).random_(low, min(high + 1, 2**63 - 1), generator=random)
    elif x.dim() and x.numel() <= high - low + 1 <= 1 << 24:
        new = (torch.randperm(high - low + 1, generator=random, device=x.device)[: x.numel()] + low).view(x.shape).to(x)
    else:
        return None
    if rises:
        first, last = x[..., :1], x[..., -1:]
        new = torch.cat([first, new[..., 1:-1].clamp(first, last).sort().values, last], -1)
    return _visible(new, x) if (low, high) == (0, 1) else new


def _integer_range(x: Tensor, is_weight: bool) -> tuple[int, int]:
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

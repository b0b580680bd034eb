"""The values that a kernel is tried on. All have the task's real shapes, and are drawn on the device, in place."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from hotloop.tools.judge.accuracy.integers import Way
from hotloop.tools.judge.results import Effort

Draw = Callable[[Tensor, Generator], object]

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


def _signed(x: Tensor, random: Generator) -> None:
    x.normal_(generator=random)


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
        Case("signed", "standard normal inputs", seed + 1, _signed, hint=negative),
        Case("weights", "redrawn parameters and buffers", seed + 2, _signed, new_weights=True, hint=stale),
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


def made_positive(case: Case) -> Case | None:
    """A second try for a case that breaks the reference, as negative values do a logarithm."""
    draw = case.draw
    if draw is None or case.name.endswith("+"):
        return None

    def positive(x: Tensor, random: Generator) -> None:
        draw(x, random)
        x.abs_()

    return replace(case, name=f"{case.name}+", what=f"{case.what}, made positive", draw=positive)


def is_mask(buffer: Tensor) -> bool:
    low, high = buffer.aminmax()
    return not bool(low.isfinite() & high.isfinite()) or bool(
        (low != high) & ((buffer == low) | (buffer == high)).all()
    )


def redraw_weight(weight: Tensor, is_buffer: bool, random: Generator) -> None:
    """New values of about the old size. A variance stays positive, and a mask stays as it is."""
    low, high = (float(end) for end in weight.aminmax())
    size = max(abs(low), abs(high))
    if not size < float("inf") or (is_buffer and is_mask(weight)):
        return
    if is_buffer and low > 0:
        weight.uniform_(high / 4, high * 2, generator=random)
    elif low == high:
        weight.normal_(0, size or 0.5, generator=random)
    else:
        weight.normal_(0, size / 2, generator=random)


def jitter(x: Tensor, random: Generator) -> None:
    """Moves each value by up to three float32 ulps."""
    _perturb(x, -3 * 2.0**-23, 3 * 2.0**-23, random)


def shake(x: Tensor, random: Generator) -> None:
    """New values for a task whose inputs are fixed, with the same signs and within the same range."""
    _perturb(x, -0.25, 0, random)


def _perturb(x: Tensor, low: float, high: float, random: Generator) -> None:
    for part in x.view(-1).split(_CHUNK) if x.is_contiguous() else [x]:
        part.mul_(torch.empty_like(part).uniform_(1 + low, 1 + high, generator=random))

"""The accuracy rule: errors against truth, slice by slice, how large they may be, and words for those too large."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import max_pool1d

from hotloop.tools.judge.accuracy.cases import Case
from hotloop.tools.judge.results import Precision

NOISE_FACTOR = 4.0
NOISE_FACTOR_16_BIT_RMS = 1.5  # 4 would admit int8 weights
FLOORS: dict[Precision, float] = {"match": 32 * 2.0**-23, "tf32": 2.0**-10, "half": 2.0**-7}

# The error of one element is a single draw, and four times another draw does not bound it. So slices too small to
# have a statistic are pooled with their neighbours.
MIN_SLICE = 32
MAX_SLICES = 1 << 16
# A gradient's rounding errors come in groups: one in a row's sum moves the whole row. So its slices have the wider
# factor, and the narrow one holds for the whole, as far as enough elements make up its error.
_CHANCE, _MOST_CHANCE = 2.5, 12.0  # the factor is at least exp(2.5 / sqrt(elements)), up to this
_MOST_TYPICAL = 0.25
# A value that fills masked places is at least this large, and this many times all other values.
_LEAST_FILL, _FILL_GAP = 5e3, 256
_CHUNK = {"cuda": 1 << 26, "cpu": 1 << 20}  # elements
_SAMPLE = 1 << 26  # elements that an explanation looks at, around the first slice that fails


@dataclass(frozen=True)
class Errors:
    """For each slice of one result, in float64 on the host."""

    rms: Tensor
    worst: Tensor
    mismatches: int = 0  # integers that differ, and NaNs or infinities that do not match
    whole: float = math.inf  # of noise, or of what is allowed: a bound on `total_rms` that the slices do not imply

    def widened(self, other: "Errors") -> "Errors":
        return Errors(self.rms.maximum(other.rms), self.worst.maximum(other.worst))

    def plus(self, other: "Errors") -> "Errors":
        """Of two independent errors."""
        return Errors(
            self.rms.hypot(other.rms), self.worst + other.worst, whole=math.hypot(self.whole, other.total_rms)
        )

    def among_neighbours(self) -> "Errors":
        """The largest of five slices, for errors that are one draw in each."""
        rms, worst = max_pool1d(torch.stack([self.rms, self.worst]), 5, 1, 2)
        return Errors(rms, worst)

    @property
    def total_rms(self) -> float:
        return float(self.rms.square().mean().sqrt())


@dataclass(frozen=True)
class Expected:
    """One result as it should be."""

    name: str
    values: Tensor
    dtype: torch.dtype  # of the reference's result
    size: Errors  # of the values themselves, with their NaNs and infinities as mismatches
    exact: bool = False  # its floats have so few bits that they are compared like integers
    cast: bool = False  # the truth may have been rounded to `dtype`, so that eager's error does not show that rounding
    fills: Tensor | None = None  # where it holds a value such as finfo.min, which must not set the scale of errors
    gradient: bool = False
    cancelled: float = 0.0  # for a gradient whose terms cancel to zero: the RMS of the largest beside it

    @classmethod
    def of(cls, name: str, values: Tensor, dtype: torch.dtype) -> "Expected":
        return cls(name, values, dtype, errors(values, None))

    def without_fills(self) -> "Expected":
        if not self.dtype.is_floating_point or self.exact or (top := float(self.size.worst.max())) < _LEAST_FILL:
            return self
        for part in self.values.reshape(-1).split(_CHUNK[self.values.device.type]):
            if ((part.abs() > top / _FILL_GAP) & (part.abs() < top / 4)).any():
                return self
        fills = (self.values.abs() >= top / 4) & self.values.isfinite()
        if not (self.values.isfinite() & ~fills).any():
            return self
        return replace(self, size=errors(self.values.masked_fill(fills, 0), None), fills=fills)

    def nearest(self, actual: Tensor, low: Tensor, high: Tensor) -> "Expected":
        """With the values between `low` and `high` that are nearest to `actual`."""
        if low is high:
            return replace(self, values=low)
        actual, low, high = (as_real(each) for each in (actual.to(low.dtype), low, high))
        values = torch.where((actual >= low) & (actual <= high), actual, torch.where(actual > high, high, low))
        return replace(self, values=torch.view_as_complex(values) if self.dtype.is_complex else values)

    def excusing(self, actual: Tensor, places: Tensor | None) -> "Expected":
        """With `actual` taken as right at the flat indices `places`, and where it is a fill value to a rounding."""
        values = self.values
        if self.fills is not None:
            near = (actual - values).abs() <= values.abs() * max(FLOORS["match"], 2 * torch.finfo(self.dtype).eps)
            values = torch.where(self.fills & near, actual.to(values.dtype), values)
        if places is not None:
            values = values.clone(memory_format=torch.contiguous_format)
            values.view(-1)[places] = actual.to(values.dtype).reshape(-1)[places]
        return replace(self, values=values)

    def relative(self, error: float) -> float:
        """Values too small for the dtype may be flushed, which is no large error."""
        least = torch.finfo(self.dtype).tiny if inexact(self.dtype) else 0.0
        return min(error / max(self.size.total_rms or 1.0, least), 1e300)

    def allowed(self, noise: Errors | None, precision: Precision) -> Errors:
        if self.exact or not inexact(self.dtype):
            return Errors(torch.zeros_like(self.size.rms), torch.zeros_like(self.size.rms))
        limits = torch.finfo(self.dtype)
        floor = max(FLOORS[precision], limits.eps / 2)
        # GPUs flush float32's subnormals, and float16's are evenly spaced.
        tiny = max(torch.finfo(torch.float32).tiny, limits.tiny * limits.eps / 2)
        factor = NOISE_FACTOR_16_BIT_RMS if limits.bits <= 16 else NOISE_FACTOR
        if self.gradient:
            return self._allowed_gradient(noise, floor, tiny, factor)
        allowed = Errors(self.size.rms * floor + tiny, self.size.worst * floor + tiny)
        if self.cast:
            allowed = allowed.widened(Errors(allowed.rms, self.size.worst * limits.eps / 2 * NOISE_FACTOR))
        if noise is None:
            return allowed
        return allowed.widened(Errors(noise.rms * factor, noise.worst * NOISE_FACTOR))

    def _allowed_gradient(self, noise: Errors | None, floor: float, tiny: float, factor: float) -> Errors:
        size = self.size
        least = tiny + FLOORS["match"] * size.total_rms + floor * self.cancelled  # terms may cancel in one slice too
        allowed = Errors(size.rms * floor + least, 2 * size.worst * floor + NOISE_FACTOR * least)
        if noise is None:
            return allowed
        spreads = [each.total_rms / float(each.worst.max()) for each in (size, noise) if each.total_rms]
        together = math.sqrt(self.values.shape[-1]) if self.values.dim() > 1 else 1  # a row errs partly as one
        elements = max(1.0, self.values.numel() * min(spreads, default=1.0) ** 2 / max(together, 1))
        factor = max(factor, min(_MOST_CHANCE, math.exp(_CHANCE / math.sqrt(elements))))
        whole = min(noise.whole, noise.total_rms)
        typical = min(_MOST_TYPICAL, self.relative(whole))
        noise_or_typical, wide = (
            noise.widened(Errors(size.rms * typical, 2 * size.worst * typical)),
            max(factor, NOISE_FACTOR),
        )
        slices = allowed.widened(Errors(noise_or_typical.rms * wide, noise_or_typical.worst * wide))
        if typical > 2 * NOISE_FACTOR * floor:  # terms cancel, and it matters just where each is rounded
            return slices
        return replace(slices, whole=max(allowed.total_rms, factor * whole))


def inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def failing(found: Errors, allowed: Errors) -> Tensor:
    """A mask of the slices."""
    bad = ~((found.rms <= allowed.rms) & (found.worst <= allowed.worst))
    return ~bad if allowed.whole < math.inf and not bad.any() and found.total_rms > allowed.whole else bad


def passes(found: Errors, allowed: Errors) -> bool:
    return not found.mismatches and not failing(found, allowed).any()


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_rows(tensor: Tensor) -> Tensor:
    tensor = as_real(tensor)
    return tensor.reshape(len(tensor) if tensor.dim() else 1, -1)


def rows_per_slice(rows: Tensor) -> int:
    count, width = rows.shape
    return min(count, max(math.ceil(MIN_SLICE / width), math.ceil(count / MAX_SLICES)))


def errors(actual: Tensor, truth: Tensor | None, exact: bool = False) -> Errors:
    """With no truth, the distance from zero."""
    if not actual.numel():
        return Errors(torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64))
    found = _quick(actual, truth) if inexact(actual.dtype) and not exact else None
    return found or _careful(actual, truth, exact)


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Matrices with one slice a row. A ragged last slice overlaps the one before."""
    rows = as_rows(tensor)
    group = rows_per_slice(rows)
    whole = len(rows) // group
    slices = rows[: whole * group].reshape(whole, -1)
    yield from slices.split(max(1, _CHUNK[tensor.device.type] // slices.shape[1]))
    if len(rows) % group:
        yield rows[-group:].reshape(1, -1)


def _pairs(actual: Tensor, truth: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    if truth is None:
        return ((block, None) for block in _blocks(actual))
    return zip(_blocks(actual), _blocks(truth), strict=True)


def _largest(rows: Tensor) -> Tensor:
    """The CPU's infinity norm is not vectorised."""
    return vector_norm(rows, math.inf, dim=1) if rows.is_cuda else rows.amax(1).maximum(-rows.amin(1))


def _quick(actual: Tensor, truth: Tensor | None) -> Errors | None:
    """In float32, with one synchronisation. Gives up where a value or its square is not finite."""
    rms, worst = [], []
    for block, true in _pairs(actual, truth):
        block = block if block.dtype == torch.float64 else block.float()
        difference = block if true is None else block - (true.float() if true.element_size() == 1 else true)
        rms.append(vector_norm(difference, dim=1))
        worst.append(_largest(difference))
    both = torch.stack([torch.cat(rms), torch.cat(worst)]).cpu().double()
    underflowed = (both[1] > 0) & (both[1] < 1e-17)
    if not both.isfinite().all() or underflowed.any():
        return None
    return Errors(both[0] / math.sqrt(difference.shape[1]), both[1])


def _careful(actual: Tensor, truth: Tensor | None, exact: bool) -> Errors:
    rms, worst, mismatches = [], [], []
    for block, true in _pairs(actual, truth):
        difference = block.double() if true is None else block.double() - true.double()
        if true is None:
            mismatches.append((~difference.isfinite()).sum())
        else:
            mismatches.append(mismatched(block, true, exact).sum())
        difference = difference.nan_to_num(0, 0, 0).clamp_(-1e140, 1e140)
        rms.append(vector_norm(difference, dim=1))
        worst.append(_largest(difference))
    count = int(torch.stack(mismatches).sum())
    return Errors(torch.cat(rms).cpu() / math.sqrt(difference.shape[1]), torch.cat(worst).cpu(), count)


def mismatched(actual: Tensor, truth: Tensor, exact: bool = False) -> Tensor:
    """Where the two differ in a way that no tolerance covers."""
    if not inexact(actual.dtype):
        return actual != truth
    truth = truth.to(actual.dtype)  # what overflows the result's dtype is rightly infinite
    if actual.element_size() == 1:
        actual, truth = actual.float(), truth.float()
    same = (actual == truth) | (actual.isnan() & truth.isnan())
    return ~(same if exact else same | (actual.isfinite() & truth.isfinite()))


def share_unlike(a: Tensor, b: Tensor) -> float:
    """Of the elements, leaving out the NaNs of `a`."""
    a, b = (each.float() if each.element_size() == 1 else each for each in (a, b))
    return int(((a != b) & (a == a)).sum()) / max(1, a.numel())


def explain(case: Case, actual: Tensor, expected: Expected, found: Errors, allowed: Errors) -> str:
    where = f"{expected.name} {list(actual.shape)} is wrong on {case.what} (case '{case.name}')"
    if found.mismatches:
        how = _mismatch(actual, expected, found.mismatches)
    else:
        how = _inaccuracy(actual, expected, found, allowed)
    return f"{where}: {how} {case.hint}".strip()


def _mismatch(actual: Tensor, expected: Expected, count: int) -> str:
    start = 0
    for got, true in zip(actual.reshape(-1).split(_SAMPLE), expected.values.reshape(-1).split(_SAMPLE), strict=True):
        wrong = mismatched(got, true, expected.exact)
        if wrong.any():
            first = int(wrong.byte().argmax())
            break
        start += len(got)
    example = f"the first is at {_index(start + first, actual)}: got {got[first].item()}, expected {true[first].item()}"
    if expected.exact or not inexact(actual.dtype):
        kind = "8-bit floats" if expected.exact else "integers"
        return f"{count} of {actual.numel()} {kind} differ by more than a near tie explains; {example}."
    cause = "Memory that was never written reads as NaN here: check the grid and the masks, then overflow and 0/0."
    return f"NaN or infinity does not match in {count} of {actual.numel()} elements; {example}. {cause}"


def _inaccuracy(actual: Tensor, expected: Expected, found: Errors, allowed: Errors) -> str:
    if not (bad := failing(found, replace(allowed, whole=math.inf))).any():
        relative, most = expected.relative(found.total_rms), expected.relative(allowed.whole)
        got, true = (as_real(each).reshape(-1) for each in (actual, expected.values))
        text = f"its relative RMS error is {relative:.2g} where {most:.2g} is allowed."
        return f"{text} {_diagnosis(got, true, 0, relative, ~bad)}".strip()
    worst = int(torch.maximum(found.rms / allowed.rms, found.worst / allowed.worst).argmax())
    rows, true_rows = as_rows(actual), as_rows(expected.values)
    group = rows_per_slice(rows)
    start = min(worst * group, len(rows) - group)
    got, true = rows[start : start + group].reshape(-1), true_rows[start : start + group].reshape(-1)
    gap = (got.to(true.dtype) - true).abs_().nan_to_num_(0, 0, 0)
    at = int(gap.argmax())
    off = int((gap > float(allowed.worst[worst])).sum())
    size = float(expected.size.rms[worst]) or 1.0
    relative = float(found.rms[worst]) / size
    flat = (start * rows.shape[1] + at) // (2 if actual.is_complex() else 1)
    text = (
        f"{int(bad.sum())} of {len(bad)} slices of the first axis fail. In the worst, the relative RMS error is "
        f"{relative:.2g} where {float(allowed.rms[worst]) / size:.2g} is allowed, and {off} of {len(gap)} elements "
        f"are out of tolerance; at {_index(flat, actual)}: got {got[at].item():.9g}, expected {true[at].item():.9g}."
    )
    return f"{text} {_diagnosis(got, true, off, relative, bad)}".strip()


def _diagnosis(got: Tensor, true: Tensor, off: int, relative: float, bad: Tensor) -> str:
    got, true = got[:_SAMPLE].double(), true[:_SAMPLE].double()
    if not got.any():
        return "That slice is all zeros."
    notes = []
    ratio = float((got * true).sum() / true.square().sum())
    if (got - ratio * true).norm() < 0.05 * (got - true).norm():
        notes.append(f"The values are {ratio:.6g} times what they should be: a wrong scale, or operands cut short.")
    if 0 < off <= len(got) / 20 and relative > 1e-3:
        notes.append("Few elements are off: check the edges of tiles and the masks.")
    elif relative < 2e-2 and bad.float().mean() > 0.5:
        notes.append(
            "An even error of this size comes from an approximate formula or from lower precision: TF32 and float16 "
            "give about 3e-4, bfloat16 2e-3. tl.dot uses TF32 unless it is given input_precision='ieee' or 'tf32x3'."
        )
    return " ".join(notes)


def _index(flat: int, tensor: Tensor) -> list[int]:
    return [int(position) for position in torch.unravel_index(torch.tensor(flat), tensor.shape)]

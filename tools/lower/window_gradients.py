"""The gradients of convolutions and pools. Each element gathers from the windows that cover it, so nothing scatters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hotloop.tools.ir.expr import Expr, Index, all_of, op, product, where
from hotloop.tools.ir.index import digits, flatten, inside
from hotloop.tools.ir.nest import FLOATS, Buffer, Stmt
from hotloop.tools.lower.builder import RULES, Builder, ForLibrary, Shape, Unsupported, Value, rule, varies
from hotloop.tools.lower.contractions import as_operand, contract, direct
from hotloop.tools.lower.reductions import Sizes, average_over, spatial
from hotloop.tools.lower.views import reshape

_THIN = 3  # channels of a group, in or out; with more, tensor cores pay
_MOST_TAPS = 1024
_POINTWISE = 8  # channels, in and out, from which a convolution with one tap is a plain product


@dataclass(frozen=True)
class _Window:
    """One axis: result i reads the positions i * stride + tap * gap - pad."""

    size: int
    stride: int
    pad: int
    gap: int = 1

    def position(self, result: Expr, tap: Expr) -> Expr:
        return result * self.stride + tap * self.gap - self.pad

    @property
    def overlap(self) -> int:
        """How many results may read one position."""
        return -(-self.size // self.stride) if self.gap == 1 else self.size

    def reader(self, position: Expr, turn: Expr) -> tuple[Expr, Expr, Expr]:
        """One of those results, its tap, and whether there is such a tap. The result may lie outside its tensor."""
        back, padded = self.overlap - 1 - turn, position + self.pad
        if self.gap == 1 or self.stride == 1:
            tap = padded % self.stride + back * self.stride
            return padded // self.stride - back * self.gap, tap, op("lt", tap, self.size)
        reach = self.size * self.gap  # so that nothing negative is divided
        distance = padded - back * self.gap + reach * self.stride
        return distance // self.stride - reach, back, op("eq", distance % self.stride, 0)


def _windows(rank: int, *settings: int | Sizes) -> list[_Window]:
    return [_Window(*each) for each in zip(*(spatial(setting, rank) for setting in settings), strict=True)]


def _readers(windows: Sequence[_Window], pixel: Index, turns: Index) -> tuple[Index, Index, Expr]:
    results, taps, conditions = zip(*map(_Window.reader, windows, pixel, turns), strict=True)
    return results, taps, all_of(conditions)


@rule("convolution_backward")
def _convolution(b: Builder, gradient: Value, x: Value, weight: Value, *settings: Any) -> list[Value | None]:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    if b.dtype not in FLOATS:
        raise Unsupported
    windows = _windows(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    channels = weight.shape[0] // groups, weight.shape[1]
    plain = groups == 1 and not transposed and all(each.size == each.stride == each.pad + 1 == 1 for each in windows)
    pointwise = plain and min(channels) >= _POINTWISE
    if not (pointwise or (max(channels) <= _THIN and math.prod(weight.shape[2:]) <= _MOST_TAPS)):
        raise ForLibrary

    found: list[Value | None] = [None, None]  # tracing has taken the bias's apart
    gradient = as_operand(b, gradient)
    if wanted[1]:
        sides = (as_operand(b, x), gradient) if transposed else (gradient, as_operand(b, x))
        found[1] = _of_matrix(b, *sides, weight.shape) if pointwise else _of_taps(b, *sides, groups, windows)
    if wanted[0] and transposed:
        geometry = [(each.stride, each.pad, each.gap) for each in windows]
        found[0] = Value(b.dtype, x.shape, direct(b, gradient, as_operand(b, weight), x.shape, groups, geometry))
    elif wanted[0] and pointwise:
        found[0] = _through_matrix(b, gradient, as_operand(b, weight), x.shape)
    elif wanted[0]:
        found[0] = _flipped(b, gradient, as_operand(b, weight), x.shape, groups, windows)
    return found


def _as_rows(x: Value) -> Value:
    """A matrix with a row for each pixel of each image."""
    last = Value(x.dtype, (x.shape[0], *x.shape[2:], x.shape[1]), lambda i: x.at((i[0], i[-1], *i[1:-1])))
    return reshape(last, (product(last.shape[:-1]), x.shape[1]))


def _of_matrix(b: Builder, gradient: Value, x: Value, shape: Shape) -> Value:
    left, right = _as_rows(gradient), _as_rows(x)
    total = contract(b, shape[:2], left.shape[0], lambda i, k: left.at((k, i[0])) * right.at((k, i[1])), "weight")
    return Value(b.dtype, shape, lambda index: total.at(index[:2]))


def _through_matrix(b: Builder, gradient: Value, weight: Value, shape: Shape) -> Value:
    rows, matrix = _as_rows(gradient), reshape(weight, weight.shape[:2])
    total = contract(
        b, (rows.shape[0], shape[1]), rows.shape[1], lambda i, k: rows.at((i[0], k)) * matrix.at((k, i[1]))
    )
    last = reshape(total, (shape[0], *shape[2:], shape[1]))
    return Value(b.dtype, shape, lambda index: last.at((index[0], *index[2:], index[1])))


def _of_taps(b: Builder, result: Value, image: Value, groups: int, windows: Sequence[_Window]) -> Value:
    """Each weight's gradient sums, over all results, that result's times what the tap read for it."""
    rank, outputs, inputs = len(windows), result.shape[1] // groups, image.shape[1] // groups

    def term(index: Index, inner: Index) -> Expr:
        (group, channel, source, *taps), (n, *pixel) = index, inner
        read = image.padded((n, group * inputs + source, *map(_Window.position, windows, pixel, taps)), 0.0, 2)
        return result.at((n, group * outputs + channel, *pixel)) * read

    sizes, letters = [each.size for each in windows], ("gck" + "trs"[-rank:], "n" + "dhw"[-rank:])
    pixels = (result.shape[0], *result.shape[2:])
    total = b.reduce("sum", (groups, outputs, inputs, *sizes), pixels, term, "weight", letters=letters)
    return reshape(Value(b.dtype, total.shape, total.at), (groups * outputs, inputs, *sizes))


def _flipped(b: Builder, gradient: Value, weight: Value, shape: Shape, groups: int, windows: list[_Window]) -> Value:
    rank, outputs, inputs = len(windows), weight.shape[0] // groups, weight.shape[1]

    def term(index: Index, inner: Index) -> Expr:
        (n, group, source, *pixel), (*turns, channel) = index, inner
        results, taps, read = _readers(windows, tuple(pixel), tuple(turns))
        factor = where(read, gradient.padded((n, group * outputs + channel, *results), 0.0, 2), 0.0)
        return factor * weight.padded((group * outputs + channel, source, *taps), 0.0, 2)

    terms, letters = [*(each.overlap for each in windows), outputs], ("ngc" + "dhw"[-rank:], "trs"[-rank:] + "k")
    total = b.reduce("sum", (shape[0], groups, inputs, *shape[2:]), terms, term, "dot", letters=letters)
    return Value(b.dtype, shape, lambda index: total.at((index[0], *digits(index[1], (groups, inputs)), *index[2:])))


@dataclass(frozen=True)
class _Winners(Value):
    """The positions that a max pool chose. Its gradient compares their taps, which takes no division."""

    taps: Value | None = None
    windows: tuple[_Window, ...] = ()


def _gathered(b: Builder, shares: Value, windows: Sequence[_Window], chosen: Value | None = None) -> Value:
    """Sums the shares of the windows over each position, or of those that have `chosen` it."""
    first, shape, sizes = shares.rank - len(windows), b.shape, [each.size for each in windows]

    def term(index: Index, turns: Index) -> Expr:
        results, taps, read = _readers(windows, index[first:], turns)
        at = (*index[:first], *results)
        if isinstance(chosen, _Winners) and chosen.taps and chosen.windows == tuple(windows):
            read &= op("eq", chosen.taps.at(at), flatten(taps, sizes))
        elif chosen:
            read &= op("eq", chosen.at(at), flatten(index[first:], shape[first:]))
        return where(read, shares.padded(at, 0.0, first), 0.0)

    total = b.reduce("sum", shape, [each.overlap for each in windows], term)
    return b.store(b.result(total.at)) if total.buffer else b.result(total.at)  # so that it is kept in its own dtype


def _max_pool_with_indices(rank: int, b: Builder, x: Value, window: Sizes, stride: Sizes, *rest: Any) -> Any:
    """What is stored is the winning tap, in a byte. As in torch it is the first greatest, or the last NaN."""
    windows, first = _windows(rank, window, stride or window, *rest[:2]), x.rank - rank
    sizes = [each.size for each in windows]
    if x.dtype not in FLOATS or not 1 < math.prod(sizes) <= 256 or varies(x.shape[first:]):
        raise Unsupported
    (index, outer), (taps, inner) = b.axes(b.shape), b.axes(sizes, "krs")
    best = b.declare(f"{b.name}_max", Buffer.dense("f32", b.shape))
    rank_of = b.declare(f"{b.name}_at", Buffer.dense("i64", b.shape))
    pixel = tuple(map(_Window.position, windows, index[first:], taps))
    element, tap = x.at((*index[:first], *pixel)), flatten(taps, sizes)
    values = (element, where(op("ne", element, element), -1 - tap, tap))
    b.emit(
        (*outer, *inner),
        Stmt((best, rank_of), index, values, frozenset(), "argmax", when=inside(pixel, x.shape[first:])),
    )
    ranks = b.read(rank_of)
    won = b.store(Value("u8", b.shape, lambda i: op("max", ranks.at(i), -1 - ranks.at(i))), f"{b.name}_tap")

    def position(index: Index) -> Expr:
        return flatten([*map(_Window.position, windows, index[first:], digits(won.at(index), sizes))], x.shape[first:])

    return b.result(b.read(best).at), _Winners("i64", b.shape, position, None, won, tuple(windows))


def _max_pool(rank: int, b: Builder, gradient: Value, x: Value, window: Sizes, stride: Sizes, *rest: Any) -> Value:
    pad, gap, _, chosen = rest
    return _gathered(b, b.shared(gradient), _windows(rank, window, stride or window, pad, gap), chosen)


def _avg_pool(rank: int, b: Builder, gradient: Value, x: Value, window: Sizes, stride: Sizes, *rest: Any) -> Value:
    pad, *options = rest
    shares = average_over(rank, b.shared(gradient), x.shape, window, stride, pad, *options)
    return _gathered(b, shares, _windows(rank, window, stride or window, pad))


def _adaptive_avg_pool(rank: int, b: Builder, gradient: Value, x: Value) -> Value:
    pairs = list(zip(x.shape[-rank:], gradient.shape[-rank:], strict=True))
    if any(old % new for old, new in pairs):
        raise Unsupported
    window = [old // new for old, new in pairs]
    return _avg_pool(rank, b, gradient, x, window, window, [0], False, True)


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool_with_indices, _rank)
    RULES[f"max_pool{_rank}d_with_indices_backward"] = partial(_max_pool, _rank)
    RULES[f"avg_pool{_rank}d_backward"] = partial(_avg_pool, _rank)
    RULES[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_adaptive_avg_pool, _rank)

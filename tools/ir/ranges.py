"""The least and the greatest that an integer can be, from the dtypes of the tensors that it is made of."""

import math
from collections.abc import Callable

from hotloop.tools.ir.expr import BITS, COMPARISONS, NARROWING, Const, Expr, Load, Op, Size
from hotloop.tools.ir.index import Extents, bounds, is_index

Range = tuple[float, float]
UNKNOWN: Range = -math.inf, math.inf
INTEGERS: dict[str, tuple[int, int]] = {
    **{f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{"u8": (0, 255), "bool": (0, 1)},
}
WRAPS = {NARROWING[dtype]: ends for dtype, ends in INTEGERS.items() if dtype in NARROWING}
_RESULTS = {
    **WRAPS,
    **{name: INTEGERS["i32" if dtype == "f32" else "i16" if "16" in dtype else "i8"] for dtype, name in BITS.items()},
    **dict.fromkeys((*COMPARISONS, "and", "or", "invert"), (0, 1)),
}


def holds(outer: Range, inner: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Ranges:
    """A float has a range only where it is clamped, and may be NaN all the same."""

    def __init__(
        self,
        dtype_of: Callable[[str], str | None],
        extents: Extents,
        made: Callable[[Load], Expr | None] = lambda _: None,
    ) -> None:
        self._dtype_of, self._extents, self._made = dtype_of, extents, made
        self._known: dict[Expr, Range] = {}

    def fits(self, expr: Expr, dtype: str) -> bool:
        return holds(INTEGERS[dtype], self.of(expr))

    def of(self, expr: Expr) -> Range:
        if expr not in self._known:
            self._known[expr] = self._find(expr)
        return self._known[expr]

    def _find(self, expr: Expr) -> Range:
        if isinstance(expr, Const):
            return (expr.value, expr.value) if math.isfinite(expr.value) else UNKNOWN
        if isinstance(expr, Size):
            return 0, expr.bound
        if isinstance(expr, Load):
            made = self._made(expr)
            return self.of(made) if made else INTEGERS.get(self._dtype_of(expr.name) or "", UNKNOWN)
        if is_index(expr):
            return bounds(expr, self._extents) if expr.variables <= self._extents.keys() else UNKNOWN
        if not isinstance(expr, Op):
            return UNKNOWN
        (low, high), last = self.of(expr.args[0]), self.of(expr.args[-1])
        match expr.name:
            case "max":
                return max(low, last[0]), max(high, last[1])
            case "min":
                return min(low, last[0]), min(high, last[1])
            case "where":
                return min(self.of(expr.args[1])[0], last[0]), max(self.of(expr.args[1])[1], last[1])
            case "bit_and" if low >= 0 or last[0] >= 0:
                return 0, min(end for start, end in ((low, high), last) if start >= 0)
            case "mod" if last[0] > 0:
                return 0, last[1] - 1
            case name if name in _RESULTS:
                kept = name in WRAPS and holds(_RESULTS[name], (low, high))
                return (low, high) if kept else _RESULTS[name]
        found = _computed(expr.name, (low, high), last) if all(map(math.isfinite, (low, high, *last))) else UNKNOWN
        return found if holds(INTEGERS["i64"], found) else UNKNOWN


def _computed(name: str, first: Range, last: Range) -> Range:
    low, high = first
    whole = all(isinstance(end, int) for end in (*first, *last))
    exact = whole or all(end == int(end) and abs(end) < 2**23 for end in (*first, *last))
    match name:
        case "float" if holds((-(2**23), 2**23), first):
            return float(low), float(high)
        case "int" | "round" | "floor" | "ceil":
            ends = math.floor(low), math.ceil(high)
            return ends if name == "int" else (float(ends[0]), float(ends[1]))
        case "half" | "bfloat" if holds((-256, 256), first):  # whole numbers up to here are not rounded
            return float(math.floor(low)), float(math.ceil(high))
        case "neg":
            return -high, -low
        case "abs":
            return 0 * low, max(-low, high)
        case "add" if exact:
            return low + last[0], high + last[1]
        case "sub" if exact:
            return low - last[1], high - last[0]
        case "mul" if whole:
            corners = [a * b for a in first for b in last]
        case "floordiv" if whole and last[0] > 0:
            corners = [a // b for a in first for b in last]
        case "quotient":
            return 0 if min(low, last[0]) >= 0 else -max(-low, high), max(-low, high)
        case "shl" if holds((0, 63), last):
            corners = [int(a) << int(b) for a in first for b in last]
        case "shr":
            corners = [int(a) >> int(b) for a in first for b in (last if holds((0, 63), last) else (0, 63))]
        case "bit_and" | "bit_or" | "bit_xor":
            top = 1 << max(int(end if end >= 0 else -end - 1).bit_length() for end in (*first, *last))
            return 0 if min(low, last[0]) >= 0 else -top, top - 1
        case _:
            return UNKNOWN
    return min(corners), max(corners)

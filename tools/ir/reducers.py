"""The associative operations that a statement can accumulate with. Some carry a tuple."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hotloop.tools.ir.expr import Const, Expr, op, where

State = tuple[Expr, ...]
Over = Callable[[str, Expr], Expr]  # over("sum", x) reduces x across a tile, by sum, prod, max or min
NO_POSITION = 2**31 - 1


@dataclass(frozen=True)
class Reducer:
    symbol: str
    identity: tuple[float | int, ...]
    combine: Callable[[State, State], State]  # two states into one
    fold: Callable[[State, Over], State]  # a whole tile of states into one

    def start(self, floating: bool) -> State:
        """The identity, for a first target that holds floats or integers."""
        first = self.identity[0]
        if not floating:
            first = int(first) if math.isfinite(first) else int(math.copysign(1, first)) * (2**63 - 1)
        return tuple(Const(value) for value in (first, *self.identity[1:]))


def _scalar(name: str, symbol: str, operation: str, identity: float) -> Reducer:
    return Reducer(symbol, (identity,), lambda a, b: (op(operation, a[0], b[0]),), lambda v, over: (over(name, v[0]),))


def _is_best(value: Expr, best: Expr) -> Expr:
    return op("eq", value, best) | op("ne", value, value)


def _combine_argmax(a: State, b: State) -> State:
    best = op("max", a[0], b[0])
    return best, op("min", *(where(_is_best(value, best), position, NO_POSITION) for value, position in (a, b)))


def _fold_argmax(tile: State, over: Over) -> State:
    best = over("max", tile[0])
    return best, over("min", where(_is_best(tile[0], best), tile[1], NO_POSITION))


def _rescaled(state: State, top: Expr) -> Expr:
    return state[1] * op("exp", state[0] - where(op("eq", top, -math.inf), 0.0, top))


def _combine_softmax(a: State, b: State) -> State:
    top = op("max", a[0], b[0])
    return top, _rescaled(a, top) + _rescaled(b, top)


def _fold_softmax(tile: State, over: Over) -> State:
    top = over("max", tile[0])
    return top, over("sum", _rescaled(tile, top))


def _combine_moments(a: State, b: State) -> State:
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / op("max", count, 1.0)
    return count, a[1] + gap * share, a[2] + b[2] + gap * share * a[0] * gap


def _fold_moments(tile: State, over: Over) -> State:
    count = over("sum", tile[0])
    mean = over("sum", tile[0] * tile[1]) / op("max", count, 1.0)
    gap = tile[1] - mean
    return count, mean, over("sum", tile[2] + tile[0] * gap * gap)


REDUCERS = {
    "sum": _scalar("sum", "+=", "add", 0.0),
    "prod": _scalar("prod", "*=", "mul", 1.0),
    "max": _scalar("max", "max=", "max", -math.inf),
    "min": _scalar("min", "min=", "min", math.inf),
    # (greatest value, its first position)
    "argmax": Reducer("argmax=", (-math.inf, NO_POSITION), _combine_argmax, _fold_argmax),
    # (greatest value, sum of exp(value - greatest))
    "softmax": Reducer("softmax=", (-math.inf, 0.0), _combine_softmax, _fold_softmax),
    # (count, mean, sum of squared distances from the mean)
    "moments": Reducer("moments=", (0.0, 0.0, 0.0), _combine_moments, _fold_moments),
}

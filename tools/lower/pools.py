"""Pooling."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from hotloop.tools.ir.expr import Expr, Index, op
from hotloop.tools.ir.program import FLOATS
from hotloop.tools.lower.builder import RULES, Builder, Unsupported, Value
from hotloop.tools.lower.reductions import mean

Sizes = Sequence[int]


def spatial(setting: int | Sizes, rank: int) -> list[int]:
    """ATen lets one number stand for every spatial dimension."""
    listed = [setting] if isinstance(setting, int) else list(setting)
    return listed * rank if len(listed) == 1 else listed


def _pool(b: Builder, reducer: str, x: Value, window: Sizes, stride: Sizes, pad: Sizes, gap: Sizes) -> Value:
    if x.dtype not in FLOATS:
        raise Unsupported
    first = x.rank - len(window)

    def term(index: Index, taps: Index) -> Expr:
        at = (i * s + tap * g - p for i, tap, s, p, g in zip(index[first:], taps, stride, pad, gap, strict=True))
        return x.padded((*index[:first], *at), -math.inf if reducer == "max" else 0.0, first)

    return b.reduce(reducer, b.shape, window, term)


def _max_pool(rank: int, b: Builder, x: Value, window: Sizes, stride: Sizes, pad: Sizes, gap: Sizes, _: bool) -> Value:
    return b.result(_pool(b, "max", x, *(spatial(each, rank) for each in (window, stride or window, pad, gap))).at)


def _avg_pool(rank: int, b: Builder, x: Value, window: Sizes, stride: Sizes, pad: Sizes, *options: Any) -> Value:
    _ceil_mode, count_padding, override = (*options, None)[:3]
    window, stride, pad = (spatial(each, rank) for each in (window, stride or window, pad))
    total = _pool(b, "sum", x, window, stride, pad, [1] * rank)

    def covered(dim: int, position: Expr) -> Expr | int:
        margin = pad[dim] if count_padding else 0
        start, size = position * stride[dim] - pad[dim], x.shape[dim]
        if margin == pad[dim] and (total.shape[dim] - 1) * stride[dim] - pad[dim] + window[dim] <= size + margin:
            return window[dim]
        return op("min", start + window[dim], size + margin) - op("max", start, -margin)

    def element(index: Index) -> Expr:
        count = override or reduce(lambda a, b: a * b, (covered(dim, index[dim]) for dim in range(-rank, 0)))
        return total.at(index) / op("float", count)

    return b.result(element)


def _adaptive_avg_pool(b: Builder, x: Value, sizes: Sizes) -> Value:
    rank = len(sizes)
    if all(size == 1 for size in sizes):
        return mean(b, x, range(-rank, 0))
    if any(old % new for old, new in zip(x.shape[-rank:], sizes, strict=True)):
        raise Unsupported
    window = [old // new for old, new in zip(x.shape[-rank:], sizes, strict=True)]
    return _avg_pool(rank, b, x, window, window, [0], False, True)


for _rank in (1, 2, 3):
    RULES[f"max_pool{_rank}d"] = partial(_max_pool, _rank)
    RULES[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    RULES[f"adaptive_avg_pool{_rank}d"] = _adaptive_avg_pool

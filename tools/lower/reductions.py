"""Reductions and scans, and the softmaxes, norms and pools that are made of them."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from hotloop.tools.ir.expr import ZERO, Expr, Index, Var, op, product, where
from hotloop.tools.ir.index import flatten, largest
from hotloop.tools.ir.nest import FLOATS, Buffer, Stmt
from hotloop.tools.lower.builder import RULES, Builder, Element, Unsupported, Value, limits, rule
from hotloop.tools.lower.powers import power
from hotloop.tools.lower.views import reshape

Dims = int | Sequence[int] | None
Sizes = Sequence[int]
_RMS_EPSILON = 2.0**-23  # what torch uses when none is given


def _join(dims: Sequence[int], outer: Index, inner: Index) -> Index:
    return tuple(inner[dims.index(dim)] if dim in dims else position for dim, position in enumerate(outer))


def over(b: Builder, reducer: str, x: Value, dims: Dims, element: Element | None = None, stem: str = "") -> Value:
    """Reduces x, or a function of its index, and keeps the reduced dimensions with size 1."""
    if x.dtype == "bool":
        raise Unsupported
    chosen, term = x.dims(dims), element or x.at
    kept = tuple(1 if dim in chosen else size for dim, size in enumerate(x.shape))
    sizes = [x.shape[dim] for dim in chosen]
    dtype = "f32" if x.dtype in FLOATS else "i64"
    return b.reduce(reducer, kept, sizes, lambda outer, inner: term(_join(chosen, outer, inner)), stem, dtype)


def count_of(x: Value, dims: Dims) -> Any:
    """A float, or an expression for one."""
    count = product(x.shape[dim] for dim in x.dims(dims))
    return op("float", count) if isinstance(count, Expr) else float(count)


def _at_least(count: Any, least: float) -> Any:
    return op("max", count, least) if isinstance(count, Expr) else max(count, least)


def _finish(b: Builder, kept: Value, element: Element | None = None) -> Value:
    return reshape(Value(b.dtype, kept.shape, element or kept.at), b.shape)


def _plain(reducer: str, b: Builder, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _finish(b, over(b, reducer, x.cast(b.dtype), dims))


def _extreme(reducer: str, b: Builder, x: Value, dims: Dims, *_: Any) -> tuple[Value, Value]:
    return _plain(reducer, b, x, dims), _position(reducer, b, x, dims)


def _position(reducer: str, b: Builder, x: Value, dims: Dims, *_: Any) -> Value:
    chosen = x.dims(dims)
    sizes = [x.shape[dim] for dim in chosen]
    if x.dtype not in FLOATS or largest(product(sizes)) >= 2**31 - 1:
        raise Unsupported
    kept = tuple(1 if dim in chosen else size for dim, size in enumerate(x.shape))
    (outer, outer_loops), (inner, inner_loops) = b.axes(kept), b.axes(sizes, "krstuv")
    if not inner_loops:
        return Value("i64", b.shape, lambda _: ZERO)
    best = b.declare(f"{b.name}_best", Buffer.dense("f32", kept))
    place = b.declare(f"{b.name}_at", Buffer.dense("i64", kept))
    element = x.at(_join(chosen, outer, inner))
    values = (element if reducer == "max" else -element, flatten(inner, sizes))
    stmt = Stmt((best, place), outer, values, frozenset(), "argmax", when=limits(inner, sizes))
    b.emit((*outer_loops, *inner_loops), stmt)
    return reshape(b.read(place), b.shape)


for _name, _reducer in {"sum.dim_IntList": "sum", "prod.dim_int": "prod", "amax": "max", "amin": "min"}.items():
    RULES[_name] = partial(_plain, _reducer)
for _reducer in ("max", "min"):
    RULES[f"{_reducer}.default"] = partial(_plain, _reducer)
    RULES[f"{_reducer}.dim"] = partial(_extreme, _reducer)
    RULES[f"arg{_reducer}"] = partial(_position, _reducer)


@rule("any.dim", "any.dims", "any.default")
def _any(b: Builder, x: Value, dims: Dims = None, *_: Any) -> Value:
    return reshape(over(b, "max", x.to("bool").to("i64"), dims).to(b.dtype), b.shape)


@rule("_is_all_true")
def _all_true(b: Builder, x: Value) -> Value:
    """As torch.distributions checks its arguments."""
    return reshape(over(b, "min", x.to("i64"), None).to("bool"), b.shape)


@rule("mean.dim")
def _mean(b: Builder, x: Value, dims: Dims, *_: Any) -> Value:
    total = over(b, "sum", x.cast(b.dtype), dims)
    return _finish(b, total, lambda index: total.at(index) / count_of(x, dims))


@rule("mean.default")
def _mean_of_all(b: Builder, x: Value, *_: Any) -> Value:
    return _mean(b, x, None)


@rule("linalg_vector_norm")
def _norm(b: Builder, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    if order not in (1, 2, math.inf):
        raise Unsupported
    if order == 2:
        squares = over(b, "sum", x, dims, lambda index: power(x.at(index), 2))
        return _finish(b, squares, lambda index: op("sqrt", squares.at(index)))
    return _finish(b, over(b, "sum" if order == 1 else "max", x, dims, lambda index: op("abs", x.at(index))))


def _scan(reducer: str, b: Builder, x: Value, dim: int, *_: Any) -> Value:
    x = x.cast(b.dtype)
    index, loops = b.axes(x.shape)
    axis = index[dim] if index else ZERO
    if not isinstance(axis, Var):
        return x
    name = b.declare(b.name, Buffer.dense(b.dtype, x.shape))
    loops = tuple(sorted(loops, key=lambda loop: loop.name == axis.name))
    b.emit(loops, Stmt((name,), index, (x.at(index),), frozenset(), reducer, along=axis.name))
    return b.read(name)


RULES.update(cumsum=partial(_scan, "sum"), cumprod=partial(_scan, "prod"))


def exponentials(b: Builder, x: Value, dims: Dims) -> tuple[Value, Value, Value]:
    """x, its maximum, and the sum of exp(x - maximum)."""
    x = b.shared(x.to("f32") if x.dtype not in FLOATS else x)
    top = over(b, "max", x, dims)
    return x, top, over(b, "sum", x, dims, lambda index: op("exp", x.at(index) - top.broadcast(index)))


@rule("softmax", "_softmax")
def _softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    x, top, total = exponentials(b, x.cast(b.dtype), dim)
    return b.result(lambda index: op("exp", x.at(index) - top.broadcast(index)) * (1.0 / total.broadcast(index)))


@rule("_safe_softmax")
def safe_softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    """As attention's, which gives 0 for a fully masked row."""
    x, top, total = exponentials(b, x, dim)

    def weight(index: Index) -> Expr:
        share = op("exp", x.at(index) - top.broadcast(index)) * (1.0 / total.broadcast(index))
        return where(op("eq", top.broadcast(index), -math.inf), 0.0, share)

    return Value(b.dtype, x.shape, weight)


@rule("log_softmax", "_log_softmax")
def _log_softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    x, top, total = exponentials(b, x.cast(b.dtype), dim)
    return b.result(lambda index: x.at(index) - top.broadcast(index) - op("log", total.broadcast(index)))


@rule("logsumexp")
def _logsumexp(b: Builder, x: Value, dims: Dims, *_: Any) -> Value:
    if count_of(x, dims) == 1:
        return _finish(b, x.to(b.dtype))
    _x, top, total = exponentials(b, x, dims)

    def element(index: Index) -> Expr:
        largest = top.at(index)
        return where(op("eq", op("abs", largest), math.inf), largest, largest + op("log", total.at(index)))

    return _finish(b, top, element)


def _moments(b: Builder, x: Value, dims: Dims, correction: float = 0.0) -> tuple[Value, Value, Value]:
    """x, its mean and its variance."""
    x = b.shared(x)
    return x, *_spread(b, x, dims, correction)


def _spread(b: Builder, x: Value, dims: Dims, correction: float) -> tuple[Value, Value]:
    count, total = count_of(x, dims), over(b, "sum", x, dims)
    center = Value("f32", total.shape, lambda index: total.at(index) / count)
    spread = over(b, "sum", x, dims, lambda index: power(x.at(index) - center.broadcast(index), 2), "spread")
    return center, Value("f32", total.shape, lambda index: spread.at(index) / _at_least(count - correction, 0.0))


@rule("var_mean.correction")
def _var_mean(b: Builder, x: Value, dims: Dims, correction: float | None, *_: Any) -> tuple[Value, Value]:
    _x, center, variance = _moments(b, x, dims, 1 if correction is None else correction)
    return _finish(b, variance), _finish(b, center)


@rule("var.correction")
def _var(b: Builder, *args: Any) -> Value:
    return _var_mean(b, *args)[0]


@rule("std_mean.correction")
def _std_mean(b: Builder, x: Value, dims: Dims, correction: float | None, *_: Any) -> tuple[Value, Value]:
    """In units of the largest value, since squares leave float32's range long before their root does."""
    x = b.shared(x)
    peak = over(b, "max", x, dims, lambda index: op("abs", x.at(index)))

    def unit(index: Index) -> Expr:
        return op("min", op("max", op("binade", peak.broadcast(index)), 2.0**-126), 2.0**126)

    scaled = Value("f32", x.shape, lambda index: x.at(index) * (1.0 / unit(index)))
    center, variance = _spread(b, scaled, dims, 1 if correction is None else correction)
    deviation = _finish(b, variance, lambda index: op("sqrt", variance.at(index)) * unit(index))
    return deviation, _finish(b, center, lambda index: center.at(index) * unit(index))


@rule("std.correction")
def _std(b: Builder, *args: Any) -> Value:
    return _std_mean(b, *args)[0]


def inverse_deviation(variance: Value, eps: float) -> Value:
    return Value("f32", variance.shape, lambda index: op("rsqrt", variance.at(index) + float(eps)))


def normalized(x: Value, center: Value, scale: Value) -> Value:
    return Value(x.dtype, x.shape, lambda index: (x.at(index) - center.broadcast(index)) * scale.broadcast(index))


def _norm_over(b: Builder, x: Value, dims: Dims, eps: float) -> tuple[Value, Value, Value]:
    """The normalised x, then what a backward pass saves: its mean, and the inverse of its deviation."""
    x, center, variance = _moments(b, x, dims)
    return normalized(x, center, scale := inverse_deviation(variance, eps)), center, scale


def _affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    def element(index: Index) -> Expr:
        scaled = x.at(index) if weight is None else x.at(index) * weight.broadcast(index)
        return scaled if bias is None else scaled + bias.broadcast(index)

    return b.result(element)


def by_channel(vector: Value, x: Value) -> Value:
    return reshape(vector, (1, x.shape[1], *[1] * (x.rank - 2)))


def _channel_affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(b, x, weight and by_channel(weight, x), bias and by_channel(bias, x))


@rule("native_layer_norm")
def _layer_norm(b: Builder, x: Value, shape: Sizes, weight: Value, bias: Value, eps: float) -> tuple[Value, ...]:
    normal, *statistics = _norm_over(b, x, range(-len(shape), 0), eps)
    return _affine(b, normal, weight, bias), *statistics


RULES["layer_norm"] = lambda *args: _layer_norm(*args[:6])[0]


@rule("rms_norm")
def _rms_norm(b: Builder, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Value:
    x, dims = b.shared(x), range(-len(shape), 0)
    squares = over(b, "sum", x, dims, lambda index: power(x.at(index), 2))
    floor = _RMS_EPSILON if eps is None else float(eps)
    scale = Value("f32", squares.shape, lambda index: op("rsqrt", squares.at(index) / count_of(x, dims) + floor))
    return _affine(b, b.result(lambda index: x.at(index) * scale.broadcast(index)), weight, None)


def in_groups(x: Value, groups: int) -> Value:
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@rule("native_group_norm")
def _group_norm(b: Builder, x: Value, weight: Value, bias: Value, *rest: Any) -> tuple[Value, ...]:
    *_, groups, eps = rest
    normal, *statistics = _norm_over(b, in_groups(b.shared(x), groups), range(2, x.rank + 1), eps)
    y = _channel_affine(b, reshape(normal, x.shape), weight, bias)
    return y, *(reshape(each, (x.shape[0], groups)) for each in statistics)


RULES["group_norm"] = lambda b, x, groups, weight, bias, eps, *_: _group_norm(b, x, weight, bias, groups, eps)[0]


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    b: Builder, x: Value, weight: Value, bias: Value, center: Value, variance: Value, _momentum: float, eps: float
) -> tuple[Value]:
    normal = normalized(x, by_channel(center, x), inverse_deviation(by_channel(variance, x), eps))
    return (_channel_affine(b, normal, weight, bias),)


@rule("_native_batch_norm_legit.no_stats", "_native_batch_norm_legit_functional")
def _batch_norm(b: Builder, x: Value, weight: Value, bias: Value, *rest: Any) -> tuple[Value, ...]:
    *running, training, momentum, eps = rest
    if not training:
        raise Unsupported
    dims = [0, *range(2, x.rank)]
    x, center, variance = _moments(b, x, dims)
    count = count_of(x, dims)

    def blended(old: Value, new: Value, scale: float) -> Value:
        flat = reshape(new, old.shape)
        return Value(old.dtype, old.shape, lambda i: old.at(i) * (1.0 - momentum) + flat.at(i) * (momentum * scale))

    updates = map(blended, running, (center, variance), (1.0, count / _at_least(count - 1.0, 1.0)))
    statistics = center, inverse_deviation(variance, eps)
    y = _channel_affine(b, normalized(x, *statistics), weight, bias)
    return y, *(reshape(each, x.shape[1:2]) for each in statistics), *updates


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
    total = _pool(b, "sum", x, *(spatial(each, rank) for each in (window, stride or window, pad, 1)))
    return b.result(average_over(rank, total, x.shape, window, stride, pad, *options).at)


def average_over(rank: int, total: Value, shape: Sizes, window: Sizes, stride: Sizes, pad: Sizes, *rest: Any) -> Value:
    """Divides a value for each window of a pool by the elements that the window has, in an input of this shape."""
    _ceil_mode, count_padding, override = (*rest, None)[:3]
    window, stride, pad = (spatial(each, rank) for each in (window, stride or window, pad))

    def covered(dim: int, position: Expr) -> Expr | int:
        margin = pad[dim] if count_padding else 0
        start, size = position * stride[dim] - pad[dim], shape[dim]
        if margin == pad[dim] and (total.shape[dim] - 1) * stride[dim] - pad[dim] + window[dim] <= size + margin:
            return window[dim]
        return op("min", start + window[dim], size + margin) - op("max", start, -margin)

    def element(index: Index) -> Expr:
        count = override or reduce(lambda a, b: a * b, (covered(dim, index[dim]) for dim in range(-rank, 0)))
        return total.at(index) / op("float", count)

    return Value(total.dtype, total.shape, element)


def _adaptive_avg_pool(b: Builder, x: Value, sizes: Sizes) -> Value:
    rank = len(sizes)
    if all(size == 1 for size in sizes):
        return _mean(b, x, range(-rank, 0))
    if any(old % new for old, new in zip(x.shape[-rank:], sizes, strict=True)):
        raise Unsupported
    window = [old // new for old, new in zip(x.shape[-rank:], sizes, strict=True)]
    return _avg_pool(rank, b, x, window, window, [0], False, True)


for _rank in (1, 2, 3):
    RULES[f"max_pool{_rank}d"] = partial(_max_pool, _rank)
    RULES[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    RULES[f"adaptive_avg_pool{_rank}d"] = RULES[f"_adaptive_avg_pool{_rank}d"] = _adaptive_avg_pool

"""Ops that write or sum at positions which a tensor gives."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hotloop.tools.ir.expr import ZERO, Const, Expr, Index, Load, Number, all_of, op, product, where
from hotloop.tools.ir.index import largest
from hotloop.tools.ir.nest import FLOATS, Buffer
from hotloop.tools.ir.reducers import REDUCERS
from hotloop.tools.lower.builder import Builder, Shape, Unsupported, Value, constant, put, rule, varies
from hotloop.tools.lower.gather_gradients import summed_rows
from hotloop.tools.lower.ordering import placed
from hotloop.tools.lower.pointwise import held
from hotloop.tools.lower.views import checked, reshape, selected, selection
from hotloop.tools.lower.writes import Write, apart

SCATTERING = ("index_put", "index_copy", "index_fill", "index_add", "scatter", "scatter_add")  # may work in place
_FEW = 8  # positions, with all of which each element of a new tensor is compared
_SUMMED = ("f32", "f16", "bf16", "i32", "i64")
_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}
Chosen = Callable[[Index, Index], tuple[Expr, Index]]  # whether a position writes an element, and from which point


@rule("index_put")
def _index_put(b: Builder, x: Value, selectors: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    return _put(b, x, selectors, new, "sum" if accumulate else "set", wraps=True)


@rule("index_copy")
def _index_copy(b: Builder, x: Value, dim: int, positions: Value, new: Value) -> Value:
    return _put(b, x, _along(x, dim, positions), new, "set", wraps=False)


@rule("index_fill")
def _index_fill(b: Builder, x: Value, dim: int, positions: Value, fill: Value | Number) -> Value:
    return _put(b, x, _along(x, dim, positions), held(fill, x.dtype), "set", wraps=True)


@rule("index_add")
def _index_add(b: Builder, x: Value, dim: int, positions: Value, new: Value, alpha: Number) -> Value:
    scaled = new if alpha == 1 else Value(new.dtype, new.shape, lambda i: new.at(i) * constant(alpha, new.dtype))
    return _put(b, x, _along(x, dim, positions), scaled, "sum", wraps=False)


@rule("index_reduce")
def _index_reduce(b: Builder, x: Value, dim: int, positions: Value, new: Value, how: str, with_self: bool) -> Value:
    write, _, _ = _by_selectors(x, _along(x, dim, positions), new, wraps=False)
    return _reduced(b, x, write, how, with_self)


@rule("scatter")
def _scatter(b: Builder, x: Value, dim: int, positions: Value, new: Value | Number, reduce: str | None = None) -> Value:
    if reduce not in (None, "add"):
        raise Unsupported
    if not (reduce or b.in_argument):
        with suppress(Unsupported):
            return placed(b, x, dim, positions, new)
    write = _by_element(x, dim, apart(b, positions, x), apart(b, held(new, x.dtype), x))
    dim %= x.rank

    def chosen(index: Index, position: Index) -> tuple[Expr, Index]:
        point = put(index, dim, position[0])
        short = [op("lt", point[d], size) for d, size in enumerate(positions.shape) if d != dim and size != x.shape[d]]
        return all_of([*short, op("eq", index[dim], write.place(point)[dim])]), point

    return _written(b, x, write, "sum" if reduce else "set", positions.shape[dim : dim + 1], chosen)


@rule("scatter_add")
def _scatter_add(b: Builder, x: Value, dim: int, positions: Value, new: Value) -> Value:
    return _scatter(b, x, dim, positions, new, "add")


@rule("scatter_reduce")
def _scatter_reduce(b: Builder, x: Value, dim: int, positions: Value, new: Value, how: str, with_self: bool) -> Value:
    return _reduced(b, x, _by_element(x, dim, positions, new), how, with_self)


def _along(x: Value, dim: int, positions: Value) -> list[Value | None]:
    if not x.rank:
        raise Unsupported
    return [*[None] * (dim % x.rank), reshape(positions, positions.shape or (1,))]


def _by_element(x: Value, dim: int, positions: Value, new: Value) -> Write:
    """Each element of `positions` says where along one dimension that of `new` goes."""
    if not x.rank or positions.rank != x.rank:
        raise Unsupported
    dim %= x.rank

    def place(point: Index) -> Index:
        return put(point, dim, checked(positions.at(point), x.shape[dim]))

    return Write(positions.shape, place, new.at if new.rank else new.broadcast)


def _by_selectors(x: Value, selectors: Sequence[Value | None], new: Value, wraps: bool) -> tuple[Write, Shape, Chosen]:
    """With the shape that the index tensors broadcast to."""
    used, rank, start = selection(selectors)
    shapes = [(1,) * (rank - selector.rank) + selector.shape for selector in used.values()]
    positions = tuple(max(sizes, key=largest) for sizes in zip(*shapes, strict=True))
    others = [size for dim, size in enumerate(x.shape) if dim not in used]
    shape = (*others[:start], *positions, *others[start:])
    new = reshape(new, new.shape[max(new.rank - len(shape), 0) :]).cast(x.dtype)

    def place(point: Index) -> Index:
        plain = iter((*point[:start], *point[start + rank :]))
        picked = selected(x, used, point[start : start + rank], wraps)
        return tuple(picked[dim] if dim in used else next(plain) for dim in range(x.rank))

    def chosen(index: Index, position: Index) -> tuple[Expr, Index]:
        plain = [at for dim, at in enumerate(index) if dim not in used]
        hit = all_of(op("eq", index[dim], at) for dim, at in selected(x, used, position, wraps).items())
        return hit, (*plain[:start], *position, *plain[start:])

    return Write(shape, place, new.broadcast), positions, chosen


def _put(b: Builder, x: Value, selectors: Sequence[Value | None], new: Value, how: str, wraps: bool) -> Value:
    selectors = [selector and apart(b, selector, x) for selector in selectors]
    write, positions, chosen = _by_selectors(x, selectors, apart(b, new, x), wraps)
    if b.backward and how == "sum" and largest(product(positions)) > _FEW:  # the gradient of a gather of rows
        used, _, start = selection(selectors)
        if not varies([x.shape[dim] for dim in used]):
            return summed_rows(b, x, write, [*used], range(start, start + len(positions)))
    return _written(b, x, write, how, positions, chosen)


def _written(b: Builder, x: Value, write: Write, how: str, positions: Shape, chosen: Chosen) -> Value:
    if how == "sum" and x.dtype not in _SUMMED:
        raise Unsupported
    if b.in_argument and _in_place(b, x, write, how):
        return x
    spare = b.spare and _whole_tensor(b, x)
    if not spare and not varies(positions) and math.prod(positions) <= _FEW:

        def element(index: Index) -> Expr:
            result = x.at(index)
            for position in itertools.product(*(map(Const, range(size)) for size in positions)):
                hit, point = chosen(index, position)
                result = where(hit, result + write.value(point) if how == "sum" else write.value(point), result)
            return result

        return b.store(b.result(element))
    dtype = _wide(x.dtype) if how == "sum" else x.dtype
    memory = spare if spare and spare.dtype == dtype else b.store(x.to(dtype))
    write.scatter(b, memory, how)
    return memory.to(x.dtype)


def _wide(dtype: str) -> str:
    return "f32" if dtype in FLOATS else dtype


def _whole_tensor(b: Builder, x: Value) -> Value | None:
    """The stored tensor that has its elements, perhaps in a wider dtype."""
    load = b.element(x)
    whole = isinstance(load, Load) and load.index == b.axes(x.shape)[0] and b.read(load.name)
    return whole if whole and whole.shape == x.shape else None


def _in_place(b: Builder, x: Value, write: Write, how: str) -> bool:
    """16-bit sums are made in float32, in a tensor of which only their own elements are ever touched."""
    if how == "set" or x.dtype == _wide(x.dtype) or not write.collides(b, x):
        write.scatter(b, x, how)
    elif largest(product(write.shape)) < largest(product(x.shape)):
        sums = b.read(b.declare(b.name, Buffer.dense("f32", x.shape)))
        replace(write, value=lambda point: x.at(write.place(point))).scatter(b, sums, "set")
        write.scatter(b, sums, "sum")
        replace(write, value=lambda point: sums.at(write.place(point))).scatter(b, x, "set")
    else:
        return False
    return True


def _reduced(b: Builder, x: Value, write: Write, reduction: str, with_self: bool) -> Value:
    """Without `with_self`, an element counts only if nothing is written to it."""
    how = _REDUCTIONS.get(reduction)
    if not how or x.dtype not in _SUMMED or (reduction == "mean" and x.dtype not in FLOATS):
        raise Unsupported
    dtype = "f32" if x.dtype in FLOATS else "i64"
    (identity,) = REDUCERS[how].start(x.dtype in FLOATS)
    identity = Const(-(2**63)) if (how, dtype) == ("max", "i64") else identity
    total = b.store(Value(dtype, x.shape, lambda _: identity), f"{b.name}_{how}")
    write.scatter(b, total, how)
    neutral = with_self or b.element(x) == identity
    counts = _counts(b, x, write) if reduction == "mean" or not neutral else None

    def element(index: Index) -> Expr:
        old, result = x.at(index), total.at(index)
        result = REDUCERS[how].combine((old,), (result,))[0] if with_self else result
        if counts and reduction == "mean":
            result /= op("float", counts.broadcast(index) + 1 if with_self else counts.broadcast(index))
        return where(op("gt", counts.broadcast(index), 0), result, old) if counts else result

    return b.result(element)


def _counts(b: Builder, x: Value, write: Write) -> Value:
    """How many points write each element. It has one entry along a dimension whose elements all have as many."""
    index, _ = b.axes(write.shape)
    place = write.place(index)
    shape: list[Any] = [*x.shape]
    points: list[Any] = [*write.shape]
    for dim, position in enumerate(place):
        alone = sum(bool(position.variables & other.variables) for other in place) == 1
        if position in index and alone and write.shape[index.index(position)] == x.shape[dim]:
            shape[dim] = points[index.index(position)] = 1
    counts = b.store(Value("i32", tuple(shape), lambda _: ZERO), f"{b.name}_count")
    Write(tuple(points), write.place, lambda _: Const(1)).scatter(b, counts, "sum")
    return counts

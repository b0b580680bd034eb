"""Ops that only move elements: views, slices, joins, padding and gathers."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from hotloop.tools.ir.expr import ZERO, Expr, Index, Number, all_of, lift, op, product, where
from hotloop.tools.ir.index import digits, flatten, inside, value_at
from hotloop.tools.ir.nest import Buffer
from hotloop.tools.lower.builder import (
    Builder,
    ForLibrary,
    Shape,
    Unsupported,
    Value,
    constant,
    narrowed,
    put,
    rule,
    varies,
)
from hotloop.tools.lower.writes import assign

_MOST_COPIES = 8  # arguments that a join copies with a kernel for each


def reshape(x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    groups = _groups(shape, x.shape) if varies(shape) else None

    def element(index: Index) -> Expr:
        # The simplifier cannot take an index from memory out of a sum. Along a size of 1, a group would drop its check.
        gathered = [size for position, size in zip(index, shape, strict=True) if position.loads]
        if not varies(shape) and (not gathered or 1 in gathered):
            return x.at(digits(flatten(index, shape), x.shape))
        found: dict[int, Expr] = {}
        for new, old in groups or _groups(shape, x.shape):
            flat = flatten([index[dim] for dim in new], [shape[dim] for dim in new])
            kept = len(new) == len(old) == 1 and index[new[0]].loads
            parts = [index[new[0]]] if kept else digits(flat, [x.shape[dim] for dim in old])
            found |= dict(zip(old, parts, strict=True))
        return x.at(tuple(found.get(dim, ZERO) for dim in range(x.rank)))

    return Value(x.dtype, shape, element)


def _groups(one: Shape, other: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same elements in both shapes. The simplifier cannot cancel run-time
    sizes, so only axes that a reshape really mixes may meet in one index."""
    names = sorted(size.name for size in lift(product(one)).sizes)
    point = {f"size({name})": math.factorial(12) * (1009 + 1024 * place) for place, name in enumerate(names)}
    sizes = [[value_at(lift(size), point) for size in shape] for shape in (one, other)]  # too large to match by chance
    ends = [list(itertools.accumulate(each, operator.mul)) for each in sizes]
    cuts = sorted({1, *set(ends[0]) & set(ends[1])})
    new, old = (
        [
            [dim for dim, end in enumerate(own) if low < end <= high and size[dim] > 1]
            for low, high in itertools.pairwise(cuts)
        ]
        for own, size in zip(ends, sizes, strict=True)
    )
    if ends[0][-1] != ends[1][-1]:
        raise Unsupported
    return list(zip(new, old, strict=True))


@rule("unsqueeze")
def _unsqueeze(b: Builder, x: Value, dim: int) -> Value:
    """The other positions pass as they are. Flattened, one that may lie outside would carry into its neighbours."""
    dim, viewed = dim % (x.rank + 1), reshape(x, b.shape)
    return Value(x.dtype, b.shape, lambda i: x.at((*i[:dim], *i[dim + 1 :])) if i[dim] == ZERO else viewed.at(i))


@rule("view.default", "_unsafe_view", "reshape", "squeeze")
def _view(b: Builder, x: Value, *_: Any) -> Value:
    return reshape(x, b.shape)


@rule("permute")
def _permute(b: Builder, x: Value, order: Sequence[int]) -> Value:
    order = [dim % x.rank for dim in order]
    return b.result(lambda index: x.at(tuple(index[order.index(dim)] for dim in range(x.rank))))


@rule("expand")
def _expand(b: Builder, x: Value, *_: Any) -> Value:
    return b.result(x.broadcast)


@rule("repeat")
def _repeat(b: Builder, x: Value, *_: Any) -> Value:
    return b.result(lambda i: x.at(tuple(at % size for at, size in zip(i[len(i) - x.rank :], x.shape, strict=True))))


def _part(x: Value, dim: int, positions: range) -> Value:
    shape = put(x.shape, dim, len(positions))
    return Value(x.dtype, shape, lambda index: x.at(put(index, dim, index[dim] * positions.step + positions.start)))


@rule("slice")
def _slice(b: Builder, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    dim %= x.rank
    if not varies([x.shape[dim], start, end]):
        return _part(x, dim, range(x.shape[dim])[start:end:step])
    first = _from_start(start or 0, x.shape[dim])  # export has shown that it needs no clamping
    return b.result(lambda index: x.at(put(index, dim, index[dim] * step + first)))


def _from_start(position: Any, size: Any) -> Any:
    return size + position if isinstance(position, int) and position < 0 else position


@rule("split_with_sizes")
def _split(b: Builder, x: Value, sizes: Sequence[int], dim: int) -> list[Value]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_part(x, dim % x.rank, range(start, end)) for start, end in edges]


@rule("select")
def _select(b: Builder, x: Value, dim: int, position: int) -> Value:
    dim %= x.rank
    return b.result(lambda index: x.at((*index[:dim], lift(_from_start(position, x.shape[dim])), *index[dim:])))


@rule("flip")
def _flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    flipped = x.dims(dims) if dims else ()
    return b.result(lambda i: x.at(tuple(x.shape[d] - 1 - at if d in flipped else at for d, at in enumerate(i))))


@rule("roll")
def _roll(b: Builder, x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    if varies(x.shape):
        raise Unsupported
    if not dims:
        return reshape(_roll(b, reshape(x, (math.prod(x.shape),)), shifts, [0]), x.shape)

    def element(index: Index) -> Expr:
        for shift, dim in zip(shifts, dims, strict=True):
            index = put(index, dim % x.rank, (index[dim] - shift) % x.shape[dim])
        return x.at(index)

    return Value(x.dtype, x.shape, element)


@rule("slice_scatter")
def _slice_scatter(b: Builder, x: Value, new: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    dim %= x.rank
    if b.in_argument:
        first = range(x.shape[dim])[start:].start if not varies([x.shape[dim], start]) else start or 0
        first = _from_start(first, x.shape[dim])
        assign(b, x, lambda index: put(index, dim, index[dim] * step + first), new.cast(x.dtype))
        return x
    positions = range(x.shape[dim])[start:end:step]
    if b.spare and 0 not in new.shape:
        whole = x if x.buffer else b.store(x)
        b.write(str(whole.buffer), new.cast(x.dtype), lambda i: put(i, dim, i[dim] * step + positions.start))
        return whole

    def element(index: Index) -> Expr:
        distance = index[dim] - positions.start
        hit = all_of([*inside([distance], [len(positions) * step]), op("eq", distance % step, 0)])
        place = index[dim] // step - positions.start // step
        return where(hit, new.cast(x.dtype).at(put(index, dim, place)), x.at(index))

    return b.result(element)


@rule("select_scatter")
def _select_scatter(b: Builder, x: Value, new: Value, dim: int, position: int) -> Value:
    position %= x.shape[dim]
    dim %= x.rank
    part = Value(new.dtype, put(x.shape, dim, 1), lambda index: new.at((*index[:dim], *index[dim + 1 :])))
    return _slice_scatter(b, x, part, dim, position, position + 1, 1)


@rule("cat")
def _cat(b: Builder, parts: Sequence[Value], dim: int) -> Value:
    dim %= len(b.shape)
    parts = [part.cast(b.dtype) for part in parts if 0 not in part.shape]
    starts = [0, *itertools.accumulate(part.shape[dim] for part in parts[:-1])]
    computed = frozenset().union(*(step.writes for step in b.steps))
    sources = {getattr(b.element(part), "name", "") for part in parts} if len(parts) > _MOST_COPIES else set()
    if len(sources) == len(parts) and sources <= b.buffers.keys() - computed:
        raise ForLibrary  # it copies many arguments, such as each expert's weight, in one launch
    apart = len(parts) > 2 or any(load.name in computed for part in parts for load in b.element(part).loads)
    if apart and not varies(starts):
        # Each part is written in place, so that it can join the nest that makes it.
        name = b.declare(b.name, Buffer.dense(b.dtype, b.shape))
        for part, start in zip(parts, starts, strict=True):
            b.write(name, part, lambda index, start=start: put(index, dim, index[dim] + start))  # type: ignore[misc]
        return b.read(name)

    def within(part: Value, index: Index, position: Expr) -> Expr:
        """So the parts of a `stack` that come from one element have one load."""
        return part.at(put(index, dim, ZERO if part.shape[dim] == 1 else position))

    def element(index: Index) -> Expr:
        chosen = within(parts[0], index, index[dim])
        for part, start in zip(parts[1:], starts[1:], strict=True):
            chosen = where(op("lt", index[dim], start), chosen, within(part, index, index[dim] - start))
        return chosen

    return b.result(element)


@rule("constant_pad_nd")
def _pad(b: Builder, x: Value, pads: Sequence[int], fill: Number) -> Value:
    before = [0] * (x.rank - len(pads) // 2) + list(pads[-2::-2])

    def element(index: Index) -> Expr:
        shifted = tuple(position - pad for position, pad in zip(index, before, strict=True))
        return where(all_of(inside(shifted, x.shape)), x.at(shifted), narrowed(constant(fill, x.dtype), x.dtype))

    return b.result(element)


def checked(position: Expr, size: Any) -> Expr:
    """One that does not come from memory was in range when the reference ran."""
    return op("checked", position, size) if position.loads else position


@rule("one_hot")
def _one_hot(b: Builder, x: Value, *_: Any) -> Value:
    """torch 2.11's own form does not check the classes."""
    classes = b.shape[-1]  # by the time that an element is asked for, the builder describes another op
    return b.result(lambda index: op("int", op("eq", checked(x.at(index[:-1]), classes), index[-1])))


@rule("gather")
def _gather(b: Builder, x: Value, dim: int, positions: Value, *_: Any) -> Value:
    if not (x.rank and positions.rank):
        raise Unsupported
    return b.result(lambda index: x.at(put(index, dim % x.rank, checked(positions.at(index), x.shape[dim]))))


@rule("embedding")
def _embedding(b: Builder, table: Value, rows: Value, *_: Any) -> Value:
    return b.result(lambda index: table.at((checked(rows.at(index[:-1]), table.shape[0]), index[-1])))


@rule("index_select")
def _index_select(b: Builder, x: Value, dim: int, positions: Value) -> Value:
    if not x.rank:
        raise Unsupported
    dim %= x.rank
    return b.result(lambda index: x.at(put(index, dim, checked(positions.broadcast((index[dim],)), x.shape[dim]))))


def selection(selectors: Sequence[Value | None]) -> tuple[dict[int, Value], int, int]:
    """The index tensors by dimension, the rank that they broadcast to, and where the selection has those axes."""
    used = {dim: selector for dim, selector in enumerate(selectors) if selector is not None}
    if any(selector.dtype not in ("i32", "i64") for selector in used.values()):
        raise Unsupported
    are_adjacent = max(used) - min(used) < len(used)
    return used, max(selector.rank for selector in used.values()), min(used) if are_adjacent else 0


def selected(x: Value, used: dict[int, Value], point: Index, wraps: bool = True) -> dict[int, Expr]:
    """The position in each indexed dimension of x. If it `wraps`, a negative one counts from the end."""
    picked = {dim: (selector.broadcast(point), x.shape[dim]) for dim, selector in used.items()}
    if wraps:
        picked = {dim: (where(op("lt", at, ZERO), at + size, at), size) for dim, (at, size) in picked.items()}
    return {dim: checked(at, size) for dim, (at, size) in picked.items()}


@rule("index.Tensor", "_unsafe_index")
def _index(b: Builder, x: Value, selectors: Sequence[Value | None]) -> Value:
    used, rank, start = selection(selectors)

    def element(index: Index) -> Expr:
        plain = iter((*index[:start], *index[start + rank :]))
        picked = selected(x, used, index[start : start + rank])
        return x.at(tuple(picked[dim] if dim in used else next(plain) for dim in range(x.rank)))

    return b.result(element)

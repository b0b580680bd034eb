"""The gradient of an embedding, or of any gather of rows, with no atomics: the same inputs give the same bits.

A library sorts the positions by their row. Each row of the gradient then sums its own run of them, which may be empty.
A small table needs no sort: each of its rows looks at every position.
"""

import math
from collections.abc import Callable, Sequence

from hotloop.tools.ir.call import Call, Operand
from hotloop.tools.ir.expr import ZERO, Const, Expr, Index, op, product, where
from hotloop.tools.ir.index import digits, flatten, largest
from hotloop.tools.ir.nest import FLOATS, Buffer
from hotloop.tools.lower.builder import Builder, ForLibrary, Shape, Unsupported, Value, rule, varies
from hotloop.tools.lower.writes import Write

_NARROWEST = 16  # elements of a row; a program sums one row, so narrower ones must be few
_FEW_ROWS = 4096
_SHORTEST_CHUNK = 16
_FEW_COMPARISONS = 1 << 24  # take less time than the launches of a sort
Term = Callable[[Expr, Index], Expr]  # of a position, and of an index into its row


@rule("embedding_dense_backward")
def _embedding(b: Builder, gradient: Value, rows: Value, count: int, padding: int, by_frequency: bool) -> Value:
    def key(point: Index) -> Expr:
        return where(op("eq", rows.at(point), padding), count, rows.at(point)) if padding >= 0 else rows.at(point)

    def term(position: Expr, column: Index) -> Expr:
        return gradient.at((*digits(position, rows.shape), *column))

    total, starts = _summed_by_key(b, Value("i32", rows.shape, key), count, b.shape[1:], term)
    if not by_frequency:
        return b.result(total.at)
    return b.result(lambda i: total.at(i) / op("float", op("max", starts.at((i[0] + 1,)) - starts.at(i[:1]), 1)))


def summed_rows(b: Builder, x: Value, write: Write, used: Sequence[int], axes: range) -> Value:
    """x with rows added. The write's positions lie along its `axes`, and choose the dimensions `used` of x."""
    points = write.shape[axes.start : axes.stop]
    sizes, others = [x.shape[dim] for dim in used], [dim for dim in range(x.rank) if dim not in used]
    if math.prod(sizes) > _FEW_ROWS and (x.rank - 1 in used or largest(x.shape[-1]) < _NARROWEST):
        raise Unsupported

    def term(position: Expr, rest: Index) -> Expr:
        return write.value((*rest[: axes.start], *digits(position, points), *rest[axes.start :]))

    def key(point: Index) -> Expr:
        place = write.place((*[ZERO] * axes.start, *point, *[ZERO] * (len(others) - axes.start)))
        return flatten([place[dim] for dim in used], sizes)

    keys, count, row = Value("i32", points, key), math.prod(sizes), tuple(x.shape[dim] for dim in others)
    small = not varies((*points, *row)) and count * math.prod(points) * math.prod(row) <= _FEW_COMPARISONS
    if small and b.dtype in FLOATS and not b.library and b.revises():
        total = _summed_by_comparing(b, keys, count, row, term)
    else:
        total, _ = _summed_by_key(b, keys, count, row, term)

    def element(index: Index) -> Expr:
        added = total.at((flatten([index[dim] for dim in used], sizes), *(index[dim] for dim in others)))
        return added if x.at(index) == Const(0.0) else x.at(index) + added

    return b.result(element)


def _summed_by_comparing(b: Builder, keys: Value, count: int, row: Shape, term: Term) -> Value:
    def summand(index: Index, position: Index) -> Expr:
        chosen = op("eq", keys.at(digits(position[0], keys.shape)), index[0])
        return where(chosen, term(position[0], index[1:]), 0.0)

    return b.reduce("sum", (count, *row), [math.prod(keys.shape)], summand, letters=("vijlmn", "k"))


def _summed_by_key(b: Builder, keys: Value, count: int, row: Shape, term: Term) -> tuple[Value, Value]:
    """For each key below `count`, the sum of its positions' rows, and where its run starts.

    A key may be very common, as a padding token is. So whole chunks of a run are summed first, all at the same time.
    """
    length = product(keys.shape)
    if b.dtype not in FLOATS or max(count, largest(length)) >= 2**30:
        raise Unsupported
    if b.library:
        raise ForLibrary
    ordered, order, starts = _sorted(b, keys, count)
    size = max(1 << math.isqrt(largest(length) // 8).bit_length() >> 1, _SHORTEST_CHUNK)

    def term_at(place: Expr, column: Index, wanted: Expr | None = None) -> Expr:
        """Before the first position there is nothing to load."""
        return term(where(wanted, order.at((place,)), -1) if wanted else order.at((place,)), column)

    def is_whole(chunk: Expr, _: Expr) -> tuple[Expr, ...]:
        first, last = (ordered.at((chunk * size + place,)) for place in (0, size - 1))
        return op("lt", chunk * size + size - 1, length), op("eq", first, last), op("lt", first, count)

    shape = ((length + size - 1) // size, *row)
    chunks = _sum(b, "chunks", shape, size, lambda i, k: term_at(i[0] * size + k, i[1:]), is_whole)

    def run_of(key: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        """Its start and its stop, its first whole chunk, and how many of those it has."""
        start, stop = starts.at((key,)), starts.at((key + 1,))
        first = (start + (size - 1)) // size
        return start, stop, first, op("max", stop // size - first, 0)

    def count_terms(index: Index) -> Expr:
        start, stop, _, whole = run_of(index[0])
        return stop - start - whole * (size - 1)

    terms = b.store(Value("i32", (count,), count_terms), f"{b.name}_terms")

    def summand(index: Index, k: Expr) -> Expr:
        start, _, first, whole = run_of(index[0])
        place, loose = start + k - whole, op("ge", k, whole)
        place = where(op("lt", place, first * size), place, place + whole * size)
        chunk = chunks.at((where(loose, -1, first + k), *index[1:]))
        return where(loose, term_at(place, index[1:], loose & op("lt", k, terms.at(index[:1]))), chunk)

    most = min(largest(length), 2 * (size - 1) + largest(length) // size)
    return _sum(b, "sum", (count, *row), most, summand, lambda key, k: (op("lt", k, terms.at((key,))),)), starts


def _sorted(b: Builder, keys: Value, count: int) -> tuple[Value, Value, Value]:
    """The keys in order, the position that each came from, and for each key up to `count` how many lie below it."""

    def call(name: str, results: dict[str, Buffer], *arguments: Operand, **keywords: Operand) -> list[Value]:
        targets = tuple(b.declare(f"{b.name}_{stem}", buffer) for stem, buffer in results.items())
        b.steps.append(Call(targets, name, arguments, keywords))
        b.library_ops.append(name)
        return [*map(b.read, targets)]

    flat = (product(keys.shape),)
    listed = b.store(Value("i32", flat, lambda index: keys.at(digits(index[0], keys.shape))), f"{b.name}_keys")
    every = b.store(Value("i32", (count + 1,), lambda index: index[0]), f"{b.name}_rows")
    results = {"sorted": Buffer.dense("i32", flat), "order": Buffer.dense("i64", flat)}
    ordered, order = call("aten.sort.stable", results, listed.buffer, stable=True)
    results = {"starts": Buffer.dense("i32", every.shape)}
    (starts,) = call("aten.searchsorted.Tensor", results, ordered.buffer, every.buffer, out_int32=True)
    return ordered, order, starts


def _sum(
    b: Builder,
    stem: str,
    shape: Shape,
    most: int,
    term: Callable[[Index, Expr], Expr],
    when: Callable[[Expr, Expr], tuple[Expr, ...]],
) -> Value:
    """Over at most so many terms. `when` takes a row and a term's number, and bounds the loop over the terms."""
    over, letters = [max(most, 2)], ("vijlmn", "k")
    return b.reduce("sum", shape, over, lambda i, k: term(i, k[0]), stem, "f32", letters, lambda i, k: when(i[0], k[0]))

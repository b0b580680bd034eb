"""`embedding_bag`: each bag reduces its own run of gathered rows, so nothing is written twice."""

from typing import Any

from hotloop.tools.ir.expr import Const, Expr, Index, Load, op, where
from hotloop.tools.ir.index import is_index, largest, simplify
from hotloop.tools.ir.nest import FLOATS, Nest
from hotloop.tools.ir.scatters import in_run
from hotloop.tools.lower.builder import Builder, ForLibrary, Unsupported, Value, rule
from hotloop.tools.lower.views import checked

_SUM, _MEAN, _MAX = range(3)


@rule("embedding_bag")
def _embedding_bag(
    b: Builder,
    table: Value,
    rows: Value,
    offsets: Value,
    _by_frequency: Any,
    mode: int,
    _sparse: Any,
    weights: Value | None,
    _has_last_offset: bool,
    padding: int | None = None,
) -> tuple[Value]:
    """The last bag ends with the rows, as on a GPU in eager."""
    if b.dtype not in FLOATS or rows.rank != 1 or largest(rows.shape[0]) >= 2**30:
        raise Unsupported
    if b.library:
        raise ForLibrary
    bags, length = b.shape[0], rows.shape[0]
    size = _common_size(b, offsets, bags, length)

    def count_terms(index: Index) -> Expr:
        start = op("checked", offsets.at(index), where(op("eq", index[0], 0), 1, length + 1))
        stop = where(op("lt", index[0] + 1, bags), offsets.at((index[0] + 1,)), length)
        return op("checked", stop - start, length + 1)

    terms = Value("i32", (bags,), lambda _: Const(size)) if size else b.store(Value("i32", (bags,), count_terms))

    starts = offsets if size or isinstance(b.element(offsets), Load) else b.store(offsets, f"{b.name}_starts")

    def within(index: Index, k: Index) -> tuple[Expr, ...]:
        return () if size else (op("lt", k[0], terms.at(index[:1])),)

    def place(index: Index, k: Index) -> Index:
        start = starts.at(index[:1])
        return (in_run(start, k[0]) if isinstance(start, Load) else start + k[0],)

    def unless_padding(index: Index, k: Index, value: Expr, otherwise: float) -> Expr:
        if padding is None:
            return value
        return where(op("ne", rows.at(place(index, k)), padding % table.shape[0]), value, otherwise)

    def term(index: Index, k: Index) -> Expr:
        element = table.at((checked(rows.at(place(index, k)), table.shape[0]), index[1]))
        element = element * weights.at(place(index, k)) if weights else element
        return unless_padding(index, k, element, -float("inf") if mode == _MAX else 0.0)

    def reduced(how: str, shape: tuple[Any, ...], term: Any, stem: str = "") -> Value:
        return b.reduce(how, shape, [size or max(largest(length), 2)], term, stem, when=within)

    total = reduced("max" if mode == _MAX else "sum", b.shape, term)
    if mode == _SUM:
        return (b.result(total.at),)
    counts = terms.to("f32")
    if padding is not None:
        counts = reduced("sum", (bags,), lambda index, k: unless_padding(index, k, Const(1.0), 0.0), "count")
    if mode == _MEAN:
        return (b.result(lambda index: total.at(index) / op("max", counts.at(index[:1]), 1.0)),)
    return (b.result(lambda index: where(op("gt", counts.at(index[:1]), 0.0), total.at(index), 0.0)),)


def _common_size(b: Builder, offsets: Value, bags: Any, length: Any) -> int:
    """Of bags that are the rows of a matrix, and otherwise 0."""
    size, ((bag,), loops) = largest(length) // largest(bags), b.axes([bags])
    extents, start = Nest(loops, ()).extents, offsets.at((bag,))
    start = simplify(start, extents)
    even = is_index(start) and start == simplify(bag * size, extents) and size * largest(bags) == largest(length)
    return size if even else 0

"""topk and sort. Values are ordered as integers, so that NaN and the direction need no rule of their own."""

from typing import Any

from hotloop.tools.ir.expr import ZERO, Const, Expr, Index, Load, Number, op, where
from hotloop.tools.ir.index import largest
from hotloop.tools.ir.nest import FLOATS, Buffer, Nest, Stmt
from hotloop.tools.ir.ordering import (
    LONGEST_ROW,
    POSITION_BITS,
    SURELY_OURS,
    TOP,
    float_of,
    key_of,
    orderings,
    position_dtype,
)
from hotloop.tools.lower.builder import (
    Builder,
    Element,
    ForLibrary,
    Unsupported,
    Value,
    constant,
    convert,
    limits,
    narrowed,
    put,
    rule,
)

MOST_OF_A_LONG_ROW = 1024  # results. Each needs a few candidates, which must make such a row
_MOST_PLACED = 16  # results of a row that are put back by comparing each with every position
_KEYS = {"f32": "i32", "i32": "i32", "i64": "i64"} | dict.fromkeys(("f16", "bf16", "i16", "i8", "u8", "bool"), "i16")


def _ordered(b: Builder, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    """The first results, as many as the op's shape has. Equal values keep their order."""
    if not x.rank or x.shape[dim] == 1:
        return x, Value("i64", x.shape, lambda _: ZERO)
    if x.dtype not in _KEYS:
        raise Unsupported
    dim, shape = dim % x.rank, b.shape
    length, count = largest(x.shape[dim]), largest(shape[dim])
    if length > LONGEST_ROW and (count > MOST_OF_A_LONG_ROW or length >= 2 ** POSITION_BITS["i32"] - 1):
        raise Unsupported
    if b.library and count > SURELY_OURS:
        raise ForLibrary

    def turned(key: Expr) -> Expr:
        return key if descending else op("bit_xor", key, -1)

    (index, loops), (along, row) = b.axes(shape), b.axes([length], "k")
    best = b.declare(f"{b.name}_key", Buffer.dense(_KEYS[x.dtype], shape))
    place = b.declare(f"{b.name}_at", Buffer.dense(position_dtype(length), shape))
    term = x.at(put(index, dim, along[0]))
    values = turned(key_of(term, x.dtype) if x.dtype in FLOATS else convert(term, x.dtype, "i64")), along[0], index[dim]
    loops = tuple(sorted((*loops, *row), key=lambda loop: (loop.name in index[dim].variables, loop in row)))
    b.emit(loops, Stmt((best, place), index, values, frozenset(), TOP, when=limits(along, [x.shape[dim]])))

    def element(index: Index) -> Expr:
        key = turned(Load(best, index))
        return float_of(key, x.dtype) if x.dtype in FLOATS else convert(key, "i64", x.dtype)

    return Value(x.dtype, shape, element), Value("i64", shape, lambda index: Load(place, index))


@rule("topk")
def _topk(b: Builder, x: Value, _count: int, dim: int, descending: bool, *_: Any) -> tuple[Value, Value]:
    return _ordered(b, x, dim, descending)


@rule("sort.default")
def _sort(b: Builder, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return _ordered(b, x, dim, descending)


@rule("sort.stable")
def _stable_sort(b: Builder, x: Value, _stable: bool, dim: int, descending: bool) -> tuple[Value, Value]:
    return _ordered(b, x, dim, descending)


def placed(b: Builder, x: Value, dim: int, positions: Value, new: Value | Number) -> Value:
    """Writes at the few positions that an ordering gave, as a router's mask does. Each element looks for itself among
    them, so the result can be made in the ordering's own kernel."""
    if not x.rank or positions.rank != x.rank:
        raise Unsupported
    dim %= x.rank
    count, length = largest(positions.shape[dim]), largest(x.shape[dim])
    few = count <= _MOST_PLACED and count * length <= LONGEST_ROW and put(positions.shape, dim, x.shape[dim]) == x.shape
    if not (few and _are_distinct(b, positions, dim, x.shape[dim])):
        raise Unsupported

    def at_hits(value: Element, zero: Number, dtype: str, stem: str) -> Value:
        def term(index: Index, rank: Index) -> Expr:
            source = put(index, dim, rank[0])
            return where(op("eq", positions.at(source), index[dim]), value(source), zero)

        return b.reduce("sum", x.shape, [positions.shape[dim]], term, stem, dtype)

    dtype = x.dtype
    if not isinstance(new, Value):
        number = narrowed(constant(new, dtype), dtype)
        written = Value(dtype, x.shape, lambda _: number)
    else:
        wide, zero = ("f32", 0.0) if dtype in FLOATS else ("i64", 0)
        written = at_hits(new.to(wide).at, zero, wide, "new").to(dtype)
        if b.element(x) == Const(zero):
            return written
    hits = at_hits(lambda _: Const(1.0), 0.0, "f32", "hits")
    return Value(dtype, x.shape, lambda index: where(op("gt", hits.at(index), 0.0), written.at(index), x.at(index)))


def _are_distinct(b: Builder, positions: Value, dim: int, size: Any) -> bool:
    """Whether those along a dimension are an ordering's, each once, and so below the size of its row."""
    found, along = b.element(positions), b.axes(positions.shape)[0][dim]
    made = (
        step for step in b.steps if isinstance(step, Nest) and isinstance(found, Load) and found.name in step.writes
    )
    nest = next(made, None)
    if not (nest and orderings(nest) and isinstance(found, Load) and found.name == nest.stmts[0].targets[1]):
        return False
    stmt = nest.stmts[0]
    ranks = [at for own, at in zip(stmt.index, found.index, strict=True) if own == stmt.values[2]]
    once = along == ZERO or (along in ranks and found.index.count(along) == 1)
    alone = all(at == along or at.variables.isdisjoint(along.variables) for at in found.index)
    return once and alone and not stmt.when and nest.volume(nest.carried(stmt)) == size

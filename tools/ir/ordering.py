"""Statements that order their terms: `best, at[i, r] top= key[i, k], k, r`.

The three values are a term's key, its position, and a rank. The targets take the key and the position of the term that
has `rank` others before it, when greater keys come first, and among equal keys lower positions. Keys are integers that
fit the first target. Positions are distinct, not negative, and below `absent`.

It is a reduction with a result for each rank. A back end orders the terms once for all of them.
"""

from dataclasses import dataclass
from functools import cached_property

from hotloop.tools.ir.expr import BITS, FROM_BITS, ZERO, Expr, Op, Var, all_of, op, where
from hotloop.tools.ir.nest import Buffer, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.ranges import INTEGERS

TOP = "top"
LONGEST_ROW = 4096  # that one GPU program orders in its registers
SURELY_OURS = 256  # results of a row. With more, torch's own op is a choice too
POSITION_BITS = {"i16": 15, "i32": 30}
_SIGNS = {"f32": -(2**31), "f16": -(2**15), "bf16": -(2**15)}
_NANS = {"f32": 0x7FC00000, "f16": 0x7E00, "bf16": 0x7FC0}


def key_of(x: Expr, dtype: str) -> Expr:
    """An integer that grows with a float. The two zeros are equal, and NaN is the greatest, as in torch."""
    size = op("min", op("bit_and", op(BITS[dtype], x), ~_SIGNS[dtype]), _NANS[dtype])
    return where(op("lt", x, 0.0), -size, size)


def float_of(key: Expr, dtype: str) -> Expr:
    return op(FROM_BITS[dtype], where(op("lt", key, 0), op("bit_or", -key, _SIGNS[dtype]), key))


def keyed(key: Expr) -> Expr | None:
    """The float that it is the key of, if there is one."""
    match key:
        case Op("where", (Op("lt", (x, _)), _, _)) if any(key == key_of(x, dtype) for dtype in _SIGNS):
            return x
    return None


def orderings(nest: Nest) -> list[Stmt]:
    return [stmt for stmt in nest.stmts if stmt.reducer == TOP]


def position_dtype(length: int) -> str:
    return "i16" if length < 2 ** POSITION_BITS["i16"] else "i32"


@dataclass(frozen=True)
class Ordering:
    program: Program
    nest: Nest
    stmt: Stmt

    @property
    def keys(self) -> Buffer:
        return self.program.buffers[self.stmt.targets[0]]

    @property
    def position_bits(self) -> int:
        return POSITION_BITS[self.program.buffers[self.stmt.targets[1]].dtype]

    @property
    def lowest(self) -> int:
        return INTEGERS[self.keys.dtype][0]

    @property
    def absent(self) -> int:
        return 2**self.position_bits - 1

    @property
    def rank(self) -> Expr:
        return self.stmt.values[2]

    @cached_property
    def row(self) -> tuple[str, ...]:
        """The loops over the terms."""
        return self.nest.ordered(self.nest.carried(self.stmt))

    @cached_property
    def ranks(self) -> tuple[str, ...]:
        """The loops that change the rank, and not the terms."""
        nest = self.nest
        return nest.ordered(nest.loops_of(self.rank) - nest.loops_of(*self.stmt.values[:2], *self.stmt.when))

    @property
    def takes_all_ranks(self) -> bool:
        """Whether they count up from zero by one loop, or are only the first."""
        return self.rank in (ZERO, *map(Var, self.ranks))

    @property
    def doubts(self) -> list[Expr]:
        """The conditions on the terms."""
        return [each for each in self.nest.guards(self.stmt) if self.nest.loops_of(each).isdisjoint(self.ranks)]

    def terms(self, keep: Expr | None = None) -> tuple[Expr, Expr]:
        """A key and a position. Where a condition fails, they come after all others."""
        keep = keep or all_of(self.doubts)
        return where(keep, self.stmt.values[0], self.lowest), where(keep, self.stmt.values[1], self.absent)

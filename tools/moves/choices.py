"""A move on expressions that choose between two parts of one tensor."""

from dataclasses import dataclass, replace
from functools import partial

from hotloop.tools.ir.expr import Const, Expr, Load, Op, rewrite, where
from hotloop.tools.ir.index import Extents, bounds, is_index, simplify
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move


@dataclass(frozen=True)
class ShareLoads(Move):
    """where(i < 4, -x[i + 4], x[i - 4])  ->  where(i < 4, -x[j], x[j]) with j = i + 4 - i // 4 * 8

    Both sides of a choice are computed, so they had better load one element than two.
    """

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        values = tuple(rewrite(value, partial(_shared, nest)) for value in stmt.values)
        if values == stmt.values:
            raise Illegal(f"{self.at} does not choose, by the half that an index is in, between two loads of a tensor")
        return program.swap(nest, check(nest.swap(stmt, replace(stmt, values=values))))


def _shared(nest: Nest, node: Expr) -> Expr | None:
    match node:
        case Op("where", (Op("lt", (position, Const(int(half)))) as condition, yes, no)) if half > 0:
            low, high = bounds(position, nest.extents)
        case _:
            return None
    if low < 0 or high >= 2 * half:
        return None
    sides: tuple[dict[Expr, Expr], dict[Expr, Expr]] = {}, {}
    for one, other in zip(yes.loads, no.loads, strict=False):
        paired = one != other and one.name == other.name and one.name not in nest.writers
        if paired and (both := _either(one, other, position // half, nest.extents)):
            sides[0][one] = sides[1][other] = both
    return where(condition, rewrite(yes, sides[0].get), rewrite(no, sides[1].get)) if sides[0] else None


def _either(one: Load, other: Load, side: Expr, extents: Extents) -> Load | None:
    """The first load where `side` is 0 and the second where it is 1, if they are a fixed distance apart."""
    index = []
    for start, end in zip(one.index, other.index, strict=True):
        if start == end:
            index.append(start)
        elif is_index(end - start) and isinstance(gap := simplify(end - start, extents), Const):
            index.append(simplify(start + side * gap, extents))
        else:
            return None
    return Load(one.name, tuple(index))

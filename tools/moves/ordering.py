"""Moves on statements that order their terms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, all_of, op, rewrite, substitute, walk, where
from hotloop.tools.ir.nest import DOUBLES, Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.ordering import TOP, Ordering, keyed, orderings, position_dtype
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, covers, require_untiled


@dataclass(frozen=True)
class SplitOrder(Move):
    """The top r of a row lie in the r groups of `size` neighbours that have the greatest maxima, so only those maxima
    and then those groups are ordered.

    v, p[r] top= x[k], k, r  ->  m[g] max= x[g * size + u];  w, q[c] top= m[g], g, c;
                                 v, p[r] top= x[q[c] * size + u], q[c] * size + u, r

    That holds with ties too: each of r groups that come before a term's own has a term that comes before it.
    """

    size: int

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "split its order")
        order = Ordering(program, nest, stmt)
        if stmt.reducer != TOP or len(nest.stmts) > 1 or [stmt.values[1]] != [*map(Var, order.row)]:
            raise Illegal(f"{self.at} must order one whole axis by its own positions, alone in its nest")
        (axis,), length, count = order.row, nest.volume(order.row), nest.volume(order.ranks)
        if not (covers(program, nest, stmt.store) and all(_ends_row(each, axis) for each in stmt.when)):
            raise Illegal(f"{self.at} must write each of its ranks, and leave out no terms but the last")
        groups = -(-length // max(self.size, 1))
        if self.size < 2 or groups <= count:
            raise Illegal(f"make over {count} groups of 2 or more terms")

        rows = tuple(loop for loop in nest.loops if loop.name not in (axis, *order.ranks))
        here = tuple(Var(loop.name) for loop in rows)
        shape = [order.keys.actual_shape[stmt.index.index(each)] for each in here]
        stem = stmt.name.removesuffix("_key")
        most, best, chosen = (fresh(f"{stem}_{end}", program.buffers) for end in ("max", "group_key", "group_at"))
        group, member, choice = (fresh(name, nest.extents) for name in "guc")
        over_groups, over_members, over_choices = Loop(group, groups), Loop(member, self.size), Loop(choice, count)

        def term(first: Expr) -> tuple[Expr, Expr, tuple[Expr, ...]]:
            place = first * self.size + Var(member)
            edge = [op("lt", place, length)] * bool(length % self.size)
            key, *when = (substitute(each, {axis: place}) for each in (stmt.values[0], *stmt.when))
            return key, place, (*edge, *when)

        key, _, when = term(Var(group))
        inner = _under_rising(key)
        short = isinstance(inner, Load) and program.buffers[inner.name].itemsize == 2
        dtype = program.buffers[inner.loads[-1].name].dtype if inner and short else "f32" if inner else order.keys.dtype
        value = where(all_of(when), inner or key, -math.inf if inner else order.lowest)
        maxima = Stmt((most,), (*here, Var(group)), (value,), frozenset(), "max")
        key = rewrite(key, {inner or key: maxima.store}.get)
        picks = (*here, Var(choice))
        choosing = Stmt((best, chosen), picks, (key, Var(group), Var(choice)), frozenset(), TOP)
        key, place, when = term(Load(chosen, picks))
        last = replace(stmt, values=(key, place, order.rank), when=when)
        nests = (
            _alone(maxima, *rows, over_groups, over_members),
            _alone(choosing, *rows, over_groups, over_choices),
            _alone(last, *rows, over_choices, over_members, *map(nest.loop, order.ranks)),
        )
        buffers = {
            most: Buffer.dense(dtype, (*shape, groups)),
            best: Buffer.dense(order.keys.dtype, (*shape, count)),
            chosen: Buffer.dense(position_dtype(groups), (*shape, count)),
        }
        return program.swap(nest, *nests, buffers=buffers)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest, stmt), size) for stmt in orderings(nest) for size in (2, 4, 16))


def _under_rising(key: Expr) -> Expr | None:
    """The float that a key grows with, less its scale. The key of its maximum is the greatest key, at less cost."""
    x = keyed(key)
    while True:
        match x:
            case Op("half" | "bfloat", (inner,)):
                x = inner
            case Op("mul" | "div" | "div_rn", (inner, Const(float(scale)))) if 0 < scale < math.inf:
                x = inner
            case _:
                break
    # Outside a key, these might be approximated.
    rough = x and any(isinstance(node, Op) and node.name in ("exp", "sigmoid", "tanh", "erf") for node in walk(x))
    return None if rough else x


def _ends_row(condition: Expr, axis: str) -> bool:
    """Whether it is a run-time length."""
    less = isinstance(condition, Op) and condition.name == "lt"
    return less and condition.children[0] == Var(axis) and not condition.children[1].variables


def _alone(stmt: Stmt, *loops: Loop) -> Nest:
    nest = Nest(loops, (replace(stmt, loops=frozenset(loop.name for loop in loops)),)).simplified()
    kept = replace(nest.stmts[0], loops=frozenset(loop.name for loop in loops if loop.extent > 1))
    return check(nest.with_stmts([kept]))


@dataclass(frozen=True)
class CompareAsDoubles(Move):
    """A GPU compares an ordering's 64-bit integers by its unit for float64, since positive doubles order as their bits
    do. A short row's are also exchanged there, by sums. Both take fewer instructions than on the integer unit."""

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        ranks = [*map(nest.loop, Ordering(program, nest, stmt).ranks)] if stmt.reducer == TOP else []
        if len(ranks) != 1 or ranks[0].kind != "lane" or ranks[0].option:
            raise Illegal(f"{self.at} must order its terms, with its ranks as one plain lane")
        return program.swap(nest, nest.with_loop(replace(ranks[0], option=DOUBLES)))

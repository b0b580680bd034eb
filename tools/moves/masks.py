"""Moves for results that a mask throws away."""

from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from hotloop.tools.ir.expr import Expr, Load, Op
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.program import Illegal, Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move

_OPPOSITE = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


@dataclass(frozen=True)
class Skip(Move):
    """t[m,n] += a * b; y[m,n] = where(n <= m, t[m,n], 0)  ->  t[m,n] += a * b when n <= m

    A tile that lies wholly under the mask then does none of its sum.
    """

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        uses = [expr for other in nest.stmts for expr in (*other.values, *other.when) if stmt.store in expr.loads]
        private = stmt.reduces and len(stmt.targets) == 1 and stmt.name not in program.stored
        masks = frozenset.intersection(*(_masks(use, stmt.store) for use in uses)) if private else frozenset()
        kept = stmt.loops - nest.carried(stmt)
        new = sorted((mask for mask in masks.difference(stmt.when) if nest.loops_of(mask) <= kept), key=repr)
        if not new:
            raise Illegal(f"{self.at} must be a reduction that its own nest reads only under a mask; fuse that first")
        return program.swap(nest, check(nest.swap(stmt, replace(stmt, when=(*stmt.when, *new)))))


def _masks(root: Expr, load: Load) -> frozenset[Expr]:
    """The comparisons of indices that hold wherever the expression's value depends on the load."""

    @cache
    def visit(node: Expr) -> frozenset[Expr]:
        found = [visit(child) for child in node.children if load in child.loads]
        masks = frozenset.intersection(*found) if found else frozenset()
        if isinstance(node, Op) and node.name == "where" and len(found) == 1:
            test, yes, _ = node.args
            if isinstance(test, Op) and test.name in _OPPOSITE and all(map(is_index, test.args)):
                masks |= {test if load in yes.loads else Op(_OPPOSITE[test.name], test.args)}
        return masks

    return visit(root)

"""Recognises a sum of products, and sorts its loops by which operand uses them."""

from dataclasses import dataclass

from hotloop.tools.ir.expr import Expr, Op, Var, rewrite
from hotloop.tools.ir.index import bounds, is_index
from hotloop.tools.ir.program import Illegal, Nest, Stmt

FORMATS = ("f32", "tf32", "f16", "bf16", "f16x3")


@dataclass(frozen=True)
class Contraction:
    nest: Nest
    stmt: Stmt
    operands: tuple[Expr, Expr]
    rows: tuple[str, ...]  # kept, and used by the left operand alone
    columns: tuple[str, ...]  # kept, and used by the right operand alone
    batch: tuple[str, ...]  # the other kept loops
    depth: tuple[str, ...]  # summed, and used by both
    summed: tuple[str, ...]

    def windows(self, operand: Expr) -> tuple[Expr, ...]:
        """The operand's indices that slide, such as h + r: several points of the loops read one element."""
        positions = dict.fromkeys(position for load in operand.loads for position in load.index if is_index(position))
        return tuple(position for position in positions if self._slides(position, operand))

    def _slides(self, position: Expr, operand: Expr) -> bool:
        low, high = bounds(position, self.nest.extents)
        if len(position.variables) < 2 or self.nest.volume(position.variables) <= high - low + 1:
            return False
        elsewhere = rewrite(operand, {position: Var("")}.get).variables
        return elsewhere.isdisjoint(position.variables)

    @property
    def taps(self) -> frozenset[str]:
        """The summed loops that move a window."""
        moving = (window.variables for operand in self.operands for window in self.windows(operand))
        return frozenset().union(*moving).intersection(self.summed)


def contraction(nest: Nest, stmt: Stmt) -> Contraction:
    product = stmt.values[0]
    if not (stmt.reduces and stmt.reducer == "sum" and isinstance(product, Op) and product.name == "mul"):
        raise Illegal(f"{stmt.name} is not a sum of products")
    left, right = (nest.loops_of(operand) for operand in product.args)
    summed = nest.carried(stmt)
    kept = stmt.loops - summed
    groups = (kept & left - right, kept & right - left, kept - (left ^ right), summed & left & right, summed)
    return Contraction(nest, stmt, (product.args[0], product.args[1]), *map(nest.ordered, groups))

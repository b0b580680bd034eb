"""Recognises a sum of products, and sorts its loops by which operand uses them."""

from dataclasses import dataclass

from hotloop.tools.ir.expr import Expr, Index, Op, Var, rewrite
from hotloop.tools.ir.index import bounds, is_index, simplify
from hotloop.tools.ir.program import Illegal, Loop, Nest, Stmt, fresh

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

    def coordinates(self, operand: Expr, without: str = "") -> tuple[list[Loop], Index, Expr]:
        """For a copy of an operand: its loops, where the product finds an element of it, and that element's value.

        A window becomes one padded dimension. Summed loops come last, unless the copy is to be summed over the loop
        `without`, which gets no dimension.
        """
        extents = dict(self.nest.extents)
        found: dict[str, Expr] = {}
        shifted: dict[Expr, Expr] = {}
        for window in self.windows(operand):
            if without not in window.variables:
                low, high = (int(end) for end in bounds(window, extents))
                name = fresh(self.nest.ordered(window.variables)[0][0] + "p", extents)
                extents[name] = high - low + 1
                found[name], shifted[window] = simplify(window - low, extents), Var(name) + low
        value = simplify(rewrite(operand, shifted.get), extents)
        own = self.nest.ordered(value.variables - {without})
        kept, summed = ([name for name in own if (name in self.summed) == last] for last in (False, True))
        names = [*kept, *summed, *found] if without else [*kept, *found, *summed]
        index = tuple(found.get(name, Var(name)) for name in names)
        return [Loop(name, extents[name]) for name in names], index, value

    @property
    def taps(self) -> frozenset[str]:
        """The summed loops that move a window."""
        moving = (window.variables for operand in self.operands for window in self.windows(operand))
        return frozenset().union(*moving).intersection(self.summed)


def is_pair(operand: Expr) -> bool:
    """Whether an operand is already split into a high and a low part."""
    return isinstance(operand, Op) and operand.name == "pair"


def is_product(stmt: Stmt) -> bool:
    term = stmt.values[0]
    return stmt.reduces and stmt.reducer == "sum" and isinstance(term, Op) and term.name == "mul"


def contraction(nest: Nest, stmt: Stmt) -> Contraction:
    if not is_product(stmt):
        raise Illegal(f"{stmt.name} is not a sum of products")
    first, second = stmt.values[0].children
    left, right = nest.loops_of(first), nest.loops_of(second)
    summed = nest.carried(stmt)
    kept = stmt.loops - summed
    groups = (kept & left - right, kept & right - left, kept - (left ^ right), summed & left & right, summed)
    return Contraction(nest, stmt, (first, second), *map(nest.ordered, groups))


def dotted(nest: Nest, loop: str) -> list[Contraction]:
    """The statements under a loop that runs on tensor cores: neighbouring products that all sum over it."""
    places = [place for place, stmt in enumerate(nest.stmts) if loop in stmt.loops]
    under = nest.stmts[places[0] : places[-1] + 1]
    made = {target for stmt in under for target in stmt.targets}
    found = [contraction(nest, stmt) for stmt in under if is_product(stmt) and stmt.reads.isdisjoint(made)]
    alike = len({(frozenset((each.rows, each.columns)), each.stmt.loops) for each in found}) == 1
    if len(found) < len(under) or not alike:
        raise Illegal(f"only products of one shape, side by side, can share the dot {loop}; fission the others first")
    if stray := next((each for each in found if loop not in each.depth), None):
        raise Illegal(f"a dot needs {stray.stmt.name} to sum over {loop}, in both operands")
    return found

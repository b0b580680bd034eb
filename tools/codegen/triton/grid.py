"""How many programs a launch needs. A grid is laid out for the largest sizes, and an idle program still takes time."""

from collections.abc import Sequence

from hotloop.tools.ir.expr import Const, Expr, Op, Var
from hotloop.tools.ir.index import largest, simplify
from hotloop.tools.ir.program import Nest


def programs(nest: Nest, needed: Sequence[Expr]) -> int | Expr:
    """A program leaves at once unless all that is `needed` holds. Those at the end of the grid need not start."""
    grid = [loop for loop in nest.loops if loop.kind == "grid" and loop.extent > 1]
    inner = nest.volume(loop.name for loop in grid[1:])
    for condition in _conjuncts(needed) if grid else ():
        if not (isinstance(condition, Op) and condition.name == "lt"):
            continue
        value, limit = simplify(nest.expand(condition.args[0]), nest.extents), condition.args[1]
        if not limit.variables and limit.sizes:
            steps = _steps_below(value, limit, grid[0].name)
            if steps is not None and largest(steps) <= grid[0].extent:
                return steps * inner if inner > 1 else steps
    return nest.tiles


def _conjuncts(conditions: Sequence[Expr]) -> list[Expr]:
    found = []
    for each in conditions:
        found += _conjuncts(each.args) if isinstance(each, Op) and each.name == "and" else [each]
    return found


def _steps_below(value: Expr, limit: Expr, loop: str) -> Expr | None:
    """For how many of the loop's first steps the value is under the limit. After them it never is."""
    match value:
        case Var(name) if name == loop:
            return limit
        case Op("mul", (inside, Const(int(factor))) | (Const(int(factor)), inside)) if factor > 0:
            return _steps_below(inside, (limit + (factor - 1)) // factor, loop)
        case Op("floordiv", (inside, Const(int(divisor)))) if divisor > 0:
            return _steps_below(inside, limit * divisor, loop)
    return None

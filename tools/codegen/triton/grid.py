"""The size of a launch, where sizes are known only at run time."""

from collections.abc import Sequence

from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, conjuncts, op
from hotloop.tools.ir.index import largest, simplify
from hotloop.tools.ir.nest import Nest


def programs(nest: Nest, needed: Sequence[Expr]) -> int | Expr:
    """How many a launch needs. The grid is laid out for the largest sizes, and a program for which not all that is
    `needed` holds leaves at once but still takes time, so those at the end of the grid are not started."""
    grid = [loop for loop in nest.loops if loop.kind == "grid" and loop.extent > 1]
    inner = nest.volume(loop.name for loop in grid[1:])
    for condition in conjuncts(*needed) if grid else ():
        if not (isinstance(condition, Op) and condition.name == "lt"):
            continue
        value, limit = simplify(nest.expand(condition.args[0]), nest.extents), condition.args[1]
        if not limit.variables and limit.sizes and not limit.loads:
            steps = _steps_below(value, limit, grid[0].name)
            if steps is not None and largest(steps) <= grid[0].extent:
                return steps * inner if inner > 1 else steps
    return nest.tiles


def counted_programs(nest: Nest, needed: Sequence[Expr]) -> tuple[Expr, Expr] | None:
    """If a count in memory ends the outermost loop: that condition, and for how many programs it holds."""
    first, *inner = (loop for loop in nest.loops if loop.kind == "grid")
    for condition in conjuncts(*needed):
        match condition:
            case Op("lt", (Var(first.name), Load() as count)) if not count.variables:
                return condition, op("min", count, first.extent) * nest.volume(loop.name for loop in inner)
    return None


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

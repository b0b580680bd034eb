"""A sum that only picks one term, which is how a nest takes a short run of neighbouring elements apart."""

from hotloop.tools.ir.expr import Const, Expr, Op, Var, op, where
from hotloop.tools.ir.nest import Nest


def pick(value: Expr, axis: str, place: int, floating: bool) -> Expr:
    """The term to sum over the axis. Adding -0.0 changes no float, so a compiler drops the sum."""
    return where(op("eq", Var(axis), place), value, -0.0 if floating else 0)


def picked_axes(nest: Nest) -> set[str]:
    found = set()
    for stmt in nest.stmts:
        match stmt.values[0]:
            case Op("where", (Op("eq", (Var(axis), Const())), _, Const(0))) if stmt.reduces and stmt.reducer == "sum":
                found |= {axis} if nest.carried(stmt) == {axis} else set()
    return found

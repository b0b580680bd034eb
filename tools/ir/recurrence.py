"""A scan whose step reads its own previous values.

    h[t, i] recur= a[t, i] * previous(0) + b[t, i], h0[i] along t

The values are a step for each target, and then a start for each. `previous(k)` is what target k had one step earlier,
before it was narrowed for memory. At the first step it is that target's start. A point that does not count changes
nothing.
"""

from collections.abc import Sequence

from hotloop.tools.ir.expr import Const, Expr, Op, op, rewrite, walk, where
from hotloop.tools.ir.nest import Illegal, Nest, Stmt

RECUR = "recur"  # in place of a reducer

_ZERO, _ONE = Const(0.0), Const(1.0)


def previous(place: int) -> Expr:
    return op("previous", place)


def recurs(nest: Nest) -> bool:
    return any(stmt.reducer == RECUR for stmt in nest.stmts)


def reads_state(*exprs: Expr) -> bool:
    return any(isinstance(node, Op) and node.name == "previous" for node in walk(*exprs))


def starts(stmt: Stmt) -> tuple[Expr, ...]:
    return stmt.values[len(stmt.targets) :]


def step(stmt: Stmt, state: Sequence[Expr], counts: Expr, values: Sequence[Expr] = ()) -> tuple[Expr, ...]:
    """The state that follows this one. `values` are the statement's own, in a back end's terms."""
    before = {previous(place): value for place, value in enumerate(state)}
    steps = (rewrite(value, before.get) for value in (values or stmt.values)[: len(state)])
    return tuple(where(counts, new, old) for new, old in zip(steps, state, strict=True))


def check(nest: Nest, stmt: Stmt) -> None:
    count = len(stmt.targets) * (stmt.reducer == RECUR)
    if count and not (stmt.along and len(stmt.values) == 2 * count):
        raise Illegal(f"the recurrence {stmt.name} needs a step and a start for each target, and an axis to run along")
    if count and not nest.loops_of(*starts(stmt)).isdisjoint(nest.carried(stmt)):
        raise Illegal(f"the start of {stmt.name} cannot depend on {stmt.along}")
    read = {node for node in walk(*stmt.values[:count]) if isinstance(node, Op) and node.name == "previous"}
    if reads_state(*stmt.values[count:], *stmt.when, *stmt.loads) or not read <= set(map(previous, range(count))):
        raise Illegal(f"{stmt.name} misplaces a previous value; only a recurrence's steps read one, and in no index")


def affine(stmt: Stmt) -> tuple[Expr, Expr] | None:
    """a and b, if there is one target and its step is a * previous(0) + b. Two such steps make one of that form."""
    found: dict[Expr, tuple[Expr, Expr]] = {previous(0): (_ONE, _ZERO)}
    for node in walk(stmt.values[0]):
        if node in found or found.keys().isdisjoint(node.children):
            continue
        parts = [found.get(child, (_ZERO, child)) for child in node.children]
        varying = [child in found for child in node.children]
        match node.name if isinstance(node, Op) else "", varying:
            case "add" | "sub" | "neg" as name, _:
                factor, term = (_sum(name, *each) for each in zip(*parts, strict=True))
            case (("mul" | "div") as name, [True, False]):
                factor, term = (_scaled(name, each, node.children[1]) for each in parts[0])
            case "mul", [False, True]:
                factor, term = (_scaled("mul", each, node.children[0]) for each in parts[1])
            case "where", [False, _, _]:
                factor, term = (where(node.children[0], *each) for each in zip(*parts[1:], strict=True))
            case _:
                return None
        found[node] = factor, term
    return found.get(stmt.values[0]) if len(stmt.targets) == 1 else None


def _sum(name: str, *parts: Expr) -> Expr:
    if parts[-1] == _ZERO:
        return parts[0]
    if parts[0] == _ZERO:
        return parts[1] if name == "add" else -parts[1]
    return op(name, *parts)


def _scaled(name: str, part: Expr, by: Expr) -> Expr:
    return part if part == _ZERO else by if (name, part) == ("mul", _ONE) else op(name, part, by)

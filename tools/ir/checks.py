"""Indices that come from data. A statement fails if one that it uses lies outside its range, as PyTorch does."""

from hotloop.tools.ir.expr import Expr, Op, all_of, op
from hotloop.tools.ir.index import inside
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.recurrence import reads_state

MESSAGE = "index out of range"
Conditions = tuple[Expr, ...]


def faults(program: Program, nest: Nest, stmt: Stmt) -> list[Expr]:
    """Conditions on a statement's loops, none of which may hold at any of its points."""
    if not stmt.checks:
        return []
    kept = () if stmt.scatter else inside(stmt.index, program.buffers[stmt.name].actual_shape, nest.extents)
    guards = (*nest.guards(stmt), *kept)
    found: dict[tuple[Expr, Conditions], None] = {}

    def visit(node: Expr, given: Conditions) -> None:
        if not node.checks or (node, given) in found:
            return
        found[node, given] = None
        branches: list[Conditions] = [given] * len(node.children)
        # Padding and joins choose by position, and the part that they leave out may be made of any index.
        choice = node.args[0] if isinstance(node, Op) and node.name == "where" else None
        if choice and (choice.checks or not choice.loads) and not reads_state(choice):
            branches[1:] = (*given, choice), (*given, op("invert", choice))
        for child, branch in zip(node.children, branches, strict=True):
            visit(child, branch)

    for condition in stmt.when:
        visit(condition, tuple(guard for guard in guards if not guard.checks))
    for value in (*stmt.values, *stmt.index):
        visit(value, guards)
    uses = [
        (node, _tied(nest, node, given)) for node, given in found if isinstance(node, Op) and node.name == "checked"
    ]
    widest = (
        (node, given) for node, given in uses if not any(node == other and {*fewer} < {*given} for other, fewer in uses)
    )
    return [*dict.fromkeys(all_of([*given, op("lt", at.args[0], 0) | op("ge", *at.args)]) for at, given in widest)]


def _tied(nest: Nest, index: Expr, conditions: Conditions) -> Conditions:
    """Without the conditions on loops that have no bearing on the index, so that it is checked outside those."""
    loops = nest.loops_of(index)
    for _ in conditions:
        loops = loops.union(*(own for own in map(nest.loops_of, conditions) if own & loops))
    return tuple(condition for condition in conditions if nest.loops_of(condition) <= loops)

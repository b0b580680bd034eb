"""A statement that orders has loops of its own: one lists its terms, and one writes a result for each rank."""

from dataclasses import replace

from hotloop.tools.ir.nest import Loop, Nest, Stmt
from hotloop.tools.ir.ordering import Ordering, orderings
from hotloop.tools.ir.program import Program


def own_loops(order: Ordering) -> tuple[list[Loop], list[Loop]]:
    """Those over its terms, and those over its ranks. Threads that share out the ranks each order the terms."""
    row, ranks = ([*map(order.nest.loop, names)] for names in (order.row, order.ranks))
    return row, [loop for loop in ranks if loop.kind != "grid"]


def outside_own_loops(program: Program, nest: Nest) -> dict[Stmt, Stmt]:
    """Each statement as the nest's loops see it, with the statement itself."""

    def seen(stmt: Stmt) -> Stmt:
        row, ranks = own_loops(Ordering(program, nest, stmt))
        return replace(stmt, loops=stmt.loops.difference(loop.name for loop in (*row, *ranks)))

    return {seen(stmt) if stmt in orderings(nest) else stmt: stmt for stmt in nest.stmts}

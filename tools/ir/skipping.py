"""Finds the steps of a schedule that a back end can skip: those past a run-time size, or past a count in memory."""

from collections.abc import Collection, Iterable

from hotloop.tools.ir.expr import ZERO, Expr, Op, Var, all_of, op, substitute
from hotloop.tools.ir.index import is_index, linear, simplify
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.program import Program


def needed(program: Program, nest: Nest, stmts: Iterable[Stmt], outer: Collection[str], loop: str = "") -> Expr:
    """A condition on the `outer` loops. Where it fails, nothing that the statements do inside them matters.

    `loop` is the innermost of those, if it is one that reductions may run across.
    """
    edges = [_edges(program, nest, stmt, loop) for stmt in stmts]
    conditions = []
    for position, size in sorted(set.intersection(*edges), key=repr):
        inner = position.variables.difference(outer)
        if inner != position.variables and _never_falls(position, inner, nest):
            first = simplify(substitute(position, dict.fromkeys(inner, ZERO)), nest.extents)
            conditions.append(op("lt", first, size))
    return all_of(conditions)


def _edges(program: Program, nest: Nest, stmt: Stmt, loop: str) -> set[tuple[Expr, Expr]]:
    """Positions in terms of loops, each with the size from which on the statement's points do not matter."""
    found = [condition.children for condition in program.buffers[stmt.name].within(stmt.index)]
    if not stmt.reducer or (stmt.reduces and loop in nest.carried(stmt)):
        found += [each.args for each in stmt.when if isinstance(each, Op) and each.name == "lt" and each.args[1].sizes]
    found += [each.children for each in stmt.counts if nest.writes.isdisjoint(load.name for load in each.loads)]
    edges = {(simplify(nest.expand(at), nest.extents), size) for at, size in found if not size.variables}
    later = nest.stmts[nest.stmts.index(stmt) + 1 :]
    readers = [other for other in later if other.reads.intersection(stmt.targets)]
    if readers and program.stored.isdisjoint(stmt.targets):  # it is read where it is made, and nowhere else
        unread = set.intersection(*(_edges(program, nest, reader, loop) for reader in readers))
        edges |= {(at, size) for at, size in unread if at.variables <= stmt.loops - nest.carried(stmt)}
    return edges


def _never_falls(position: Expr, loops: frozenset[str], nest: Nest) -> bool:
    if not is_index(position):
        return False
    moving = {atom: step for atom, step in linear(position, nest.extents).terms.items() if atom.variables & loops}
    return all(
        step > 0
        and (
            isinstance(atom, Var)
            or (isinstance(atom, Op) and atom.name == "floordiv" and _never_falls(atom.args[0], loops, nest))
        )
        for atom, step in moving.items()
    )

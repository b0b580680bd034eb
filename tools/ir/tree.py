"""How a nest runs: which statements share which loops, and the checks that this gives the program's meaning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hotloop.tools.ir import recurrence
from hotloop.tools.ir.expr import Load, Var, variables
from hotloop.tools.ir.index import is_index, linear, value_at
from hotloop.tools.ir.nest import SCATTERS, Derived, Illegal, Loop, Nest, Stmt


@dataclass(frozen=True)
class Block:
    loop: Loop
    body: tuple[Block | Stmt, ...]

    @property
    def stmts(self) -> Iterator[Stmt]:
        for item in self.body:
            yield from item.stmts if isinstance(item, Block) else [item]


def tree(nest: Nest, loops: Sequence[Loop] | None = None) -> tuple[Block | Stmt, ...]:
    """Neighbours share a loop unless one needs what the other is still accumulating over it.

    A back end passes only the loops that it writes as loops.
    """

    def grow(stmts: Sequence[Stmt], left: Sequence[Loop]) -> tuple[Block | Stmt, ...]:
        runs: list[tuple[Loop | None, list[Stmt]]] = []
        for stmt in stmts:
            loop = next((loop for loop in left if loop.name in stmt.loops), None)
            if loop and runs and runs[-1][0] == loop and not _waits(nest, stmt, runs[-1][1], loop):
                runs[-1][1].append(stmt)
            else:
                runs.append((loop, [stmt]))
        return tuple(Block(loop, grow(run, left[left.index(loop) + 1 :])) if loop else run[0] for loop, run in runs)

    return grow(nest.stmts, nest.loops if loops is None else loops)


def _waits(nest: Nest, stmt: Stmt, earlier: Sequence[Stmt], loop: Loop) -> bool:
    needed = (other for other in earlier if other.reduces and stmt.reads.intersection(other.targets))
    return any(loop.name in nest.carried(other) for other in needed)


def check(nest: Nest) -> Nest:
    """Returns the nest, or says why running it as written would be wrong. A move that could cause that ends here."""
    written: set[str] = set()
    for stmt in nest.stmts:
        if written.intersection(stmt.targets):
            raise Illegal(f"{stmt.name} would be written twice in one nest; keep its writers apart")
        _check_reads(nest, stmt, written)
        _check_loops(nest, stmt)
        recurrence.check(nest, stmt)
        written.update(stmt.targets)
    return check_grid(nest)


def check_grid(nest: Nest) -> Nest:
    """The part of `check` that depends on the kinds of the loops."""
    grid = [loop for loop in nest.loops if loop.kind == "grid"]
    if grid != list(nest.loops[: len(grid)]):
        raise Illegal("grid loops must be outermost; interchange first")
    for loop in grid:
        for stmt in nest.stmts:
            if loop.name not in stmt.loops - nest.carried(stmt):
                raise Illegal(
                    f"{stmt.name} is not parallel over {loop.name}; split its reduction, or fission it from the nest"
                )
    return nest


def _check_reads(nest: Nest, stmt: Stmt, written: set[str]) -> None:
    for load in stmt.loads:
        writer = nest.writers.get(load.name)
        if writer is None:
            continue
        if writer.scatter:
            raise Illegal(f"{stmt.name} reads {load.name}, which this nest scatters into; keep them apart")
        if load.index != writer.index:
            raise Illegal(f"{stmt.name} reads {load.name} away from where this nest writes it; inline it or keep apart")
        if load.name not in written and (writer is not stmt or stmt.reducer):
            raise Illegal(f"{stmt.name} needs the old {load.name}, which this nest overwrites; keep them apart")


def _check_loops(nest: Nest, stmt: Stmt) -> None:
    direct = stmt.scatter or all(map(is_index, stmt.index))
    if not direct or not nest.loops_of(*stmt.index, *stmt.values, *stmt.when) <= stmt.loops:
        raise Illegal(f"{stmt.name} depends on something other than its own loops")
    if stmt.scatter:
        if stmt.scatter not in SCATTERS or stmt.reducer or stmt.along or stmt.targets[1:] or not stmt.index:
            raise Illegal(f"the scatter {stmt.name} must have one target with an index, and use =, +=, max= or min=")
        return
    carried = nest.carried(stmt)
    if carried and not stmt.reducer:
        raise Illegal(f"{stmt.name} would be overwritten on each step of {', '.join(sorted(carried))}")
    if undecided := nest.loops_of(*stmt.index) - decided(nest, variables(stmt.index)):
        raise Illegal(f"several steps of {', '.join(sorted(undecided))} would write one element of {stmt.name}")
    for position in stmt.index:
        span = 0
        for atom, step in sorted(linear(position, nest.extents).terms.items(), key=lambda term: abs(term[1])):
            if abs(step) <= span or not isinstance(atom, Var):
                raise Illegal(f"several points of the loops would write one element of {stmt.name}")
            span += abs(step) * (nest.extents[atom.name] - 1)
    if stmt.along:
        position = nest.expand(Var(stmt.along))
        steps = [value_at(position, {name: 1}) for name in nest.ordered(carried) if nest.extents[name] > 1]
        if steps != sorted(steps, reverse=True):
            raise Illegal(f"the scan {stmt.name} must walk {stmt.along} in order; keep its outer part outside")


def _sources(axis: Derived) -> frozenset[str]:
    """The other indices of a permutation only choose it."""
    return (axis.value.index[-1] if isinstance(axis.value, Load) else axis.value).variables


def decided(nest: Nest, names: frozenset[str]) -> frozenset[str]:
    """What follows from knowing these names: both parts of a split axis, or a merged one given all of its parts."""
    found = set(names)
    for name in nest.ancestors(names) - names:
        users = [axis.name for axis in nest.derived if name in _sources(axis)]
        if names.issuperset(users):
            found.add(name)
    return names if found == names else decided(nest, frozenset(found))

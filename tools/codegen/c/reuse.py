"""Where values are kept between statements: in a dead tensor's memory, or in a row that stays in cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotloop.tools.codegen.c.expressions import COSTLY
from hotloop.tools.codegen.c.layout import VECTOR_KINDS, Layout
from hotloop.tools.ir import frozen
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.donation import heir_of
from hotloop.tools.ir.expr import Expr, Load, Op, Var, rewrite, walk
from hotloop.tools.ir.nest import Buffer, Nest, Stmt, fresh
from hotloop.tools.ir.passes import is_saved
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.recurrence import RECUR, reads_state

MAX_ROW = 1 << 16  # elements; a longer row would push its own inputs out of the L2 cache


def in_place(program: Program) -> Program:
    """A statement that is the last to read a library call's result overwrites it, element for element."""
    last_reader = {name: step for step in program.steps for name in step.reads}
    results = [step.targets[0] for step in program.steps if isinstance(step, Call) and step.allocates]
    kept, dying = frozen.prepared(program).union(program.outputs), dict[int, list[str]]()
    for old in results:
        if old in last_reader and old not in kept and program.written_once(old) and not is_saved(program, old):
            dying.setdefault(id(last_reader[old]), []).append(old)
    steps: list[Step] = []
    for step in program.steps:
        heirs: set[str] = set()
        for old in dying.get(id(step), []):
            if (
                isinstance(step, Nest)
                and program.buffers[old].contiguous
                and (stmt := heir_of(program, step, old, heirs))
            ):
                heirs.add(stmt.name)
                steps.append(Call(stmt.targets, "aten._unsafe_view.default", (old, program.buffers[stmt.name].shape)))
                step = _overwriting(step, old, stmt)
        if isinstance(step, Call) or step.stmts:
            steps.append(step)
    return Program(program.buffers, program.inputs, program.outputs, steps, program.frozen)


def _overwriting(nest: Nest, old: str, heir: Stmt) -> Nest:
    def moved(node: Expr) -> Expr | None:
        return heir.store if isinstance(node, Load) and node.name == old else None

    stmts = (each.map(lambda expr: rewrite(expr, moved)) for each in nest.stmts)
    return nest.with_stmts(each for each in stmts if each.reducer or each.values != (each.store,))


def keep_costly(program: Program, nest: Nest) -> tuple[Program, Nest]:
    """What two passes over a row would both compute, such as a softmax's exponentials, is computed once."""
    while found := _repeated(program, nest):
        value, users = found
        program, nest = _hold(program, nest, value, value.name, users)
    return program, nest


def _repeated(program: Program, nest: Nest) -> tuple[Op, list[Stmt]] | None:
    paths = Layout(program, nest).paths
    for place, first in enumerate(nest.stmts):
        for value in reversed([*walk(*first.values)]):
            if not isinstance(value, Op) or value.name not in COSTLY:
                continue
            if not value.checks and nest.loops_of(value) == first.loops and not reads_state(value):
                users = [*_users(nest.stmts[place:], value)]
                row = math.prod(block.loop.extent for block in paths[first] if block not in paths[users[-1]])
                if 1 < row <= MAX_ROW:
                    return value, users
    return None


def _users(stmts: Sequence[Stmt], value: Expr) -> Iterator[Stmt]:
    """Those that compute a value under the loops of the first, until something that it reads is overwritten."""
    for stmt in stmts:
        if stmt.loops == stmts[0].loops and value in walk(*stmt.values):
            yield stmt
        if any(load.name in stmt.targets for load in value.loads):
            return


def hoist_from_steps(program: Program, nest: Nest) -> tuple[Program, Nest]:
    """What is costly and the same at each step of a recurrence is computed once, also if the lanes lie inside."""
    for scan in [stmt for stmt in nest.stmts if stmt.reducer == RECUR]:
        steps = nest.carried(scan)
        while True:
            users = [stmt for stmt in nest.stmts if stmt.loops == scan.loops]
            costly = (x for stmt in users for x in walk(*stmt.values) if isinstance(x, Op) and x.name in COSTLY)
            fixed = [x for x in costly if steps.isdisjoint(nest.loops_of(x)) and x.loads and not reads_state(x)]
            if not (fixed := [x for x in fixed if not x.checks and nest.writes.isdisjoint(y.name for y in x.loads)]):
                break
            program, nest = _hold(program, nest, fixed[-1], "fixed", users, steps)
    return program, nest


def stage_scans(program: Program, nest: Nest) -> tuple[Program, Nest]:
    """A scan along a SIMD loop gets its terms from a row that is filled beforehand, so that only the scan is serial."""
    for name in [stmt.name for stmt in nest.stmts if stmt.along and stmt.reducer != RECUR]:
        scan = nest.writers[name]
        inner = nest.loop(nest.ordered(scan.loops)[-1])
        along_lanes = inner.kind in VECTOR_KINDS and inner.name in nest.carried(scan)
        if along_lanes and program.buffers[name].floating and inner.extent <= MAX_ROW:
            value = scan.values[0]
            if not (value.checks or (isinstance(value, Load) and value.index == scan.index)):
                program, nest = _hold(program, nest, value, f"{name}_terms", [scan])
    return program, nest


def _hold(
    program: Program, nest: Nest, value: Expr, stem: str, users: Sequence[Stmt], outside: frozenset[str] = frozenset()
) -> tuple[Program, Nest]:
    """Gives a float value a statement of its own, just before its first user or before the loops `outside`."""
    first = next((stmt for stmt in nest.stmts if stmt.loops & outside), users[0])
    loops, name = nest.ordered(users[0].loops - outside), fresh(f"{stem}_row", program.buffers)
    held = Stmt((name,), tuple(map(Var, loops)), (value,), frozenset(loops))
    stmts = [
        stmt.map(lambda expr: rewrite(expr, {value: held.store}.get)) if stmt in users else stmt for stmt in nest.stmts
    ]
    stmts.insert(nest.stmts.index(first), held)
    row = Buffer.dense("f32", [nest.extents[loop] for loop in loops])
    new = replace(nest, stmts=tuple(stmts))
    return program.swap(nest, new, buffers={name: row}), new

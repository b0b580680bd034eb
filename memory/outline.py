"""Reduces a program to what similar ones share."""

import math

from hotloop.memory.records import Outline
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.expr import Op, walk
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.program import Nest, Program, Stmt


def outline(program: Program, device: str) -> Outline:
    placed = [(nest, stmt) for nest in program.nests for stmt in nest.stmts]
    dtypes = sorted({program.buffers[name].dtype for name in program.outputs})
    bones = []
    for step in program.steps:
        bones += [step.op] if isinstance(step, Call) else [_bone(step, stmt) for stmt in step.stmts if stmt.reducer]
    nodes = (node for _, stmt in placed for node in walk(*stmt.values))
    ops = sorted(node.name for node in nodes if isinstance(node, Op) and not is_index(node))
    sizes = [[nest.extents[name] for name in nest.ordered(stmt.loops)] for nest, stmt in placed]
    largest = max(sizes, key=math.prod, default=[])
    return Outline(skeleton=" ".join([device, *dtypes, *bones]), ops=tuple(ops), sizes=tuple(largest))


def _bone(nest: Nest, stmt: Stmt) -> str:
    if stmt.along:
        return f"scan-{stmt.reducer}"
    # Each operand of a contraction leaves out a loop, and is read again on each of its steps.
    if sum(nest.loops_of(*load.index) < stmt.loops for load in stmt.loads if load.index != stmt.index) > 1:
        return "contraction"
    innermost = nest.ordered(stmt.loops)[-1:]
    return f"{stmt.reducer}" if nest.carried(stmt).issuperset(innermost) else f"{stmt.reducer}-across"

"""How alike two problems are: by what their programs do, by their sizes, and by their hardware."""

import math
from collections import Counter
from collections.abc import Sequence

from hotloop.memory.records import Outline, Problem
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.expr import Op, walk
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.program import Program

# Distances are in doublings of a size.
OTHER_STRUCTURE = 4.0
OTHER_OPS = 8.0  # when no scalar operation is shared
OTHER_RULES = 2.0  # another precision, or frozen weights
OTHER_HARDWARE = 16.0


def distance(ours: Problem, theirs: Problem) -> float:
    total = size_distance(ours.outline.sizes, theirs.outline.sizes)
    if ours.structure != theirs.structure:
        a, b = Counter(ours.outline.ops), Counter(theirs.outline.ops)
        total += OTHER_STRUCTURE + OTHER_OPS * ((a - b) + (b - a)).total() / max((a | b).total(), 1)
    total += OTHER_RULES * ((ours.precision, ours.frozen_weights) != (theirs.precision, theirs.frozen_weights))
    return total + OTHER_HARDWARE * (ours.hardware != theirs.hardware)


def size_distance(ours: Sequence[int], theirs: Sequence[int]) -> float:
    """Shapes of different ranks are compared as rows and a last axis."""
    if len(ours) != len(theirs):
        ours, theirs = ((math.prod(sizes[:-1]), math.prod(sizes[-1:])) for sizes in (ours, theirs))
    return sum(abs(math.log2(max(a, 1)) - math.log2(max(b, 1))) for a, b in zip(ours, theirs, strict=True))


def outline(program: Program, device: str) -> Outline:
    """Reduces a program to what similar ones share."""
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

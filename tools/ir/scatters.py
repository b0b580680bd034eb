"""Sums by index: which points of a scatter may meet in one element, and sums of runs, in which none do."""

from hotloop.tools.ir.expr import Expr, Load, Op, Var, op, walk
from hotloop.tools.ir.index import CheckedPositions, bounds, is_index, linear, offset
from hotloop.tools.ir.nest import Buffer, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import decided


def colliding(nest: Nest, stmt: Stmt, target: Buffer) -> frozenset[str]:
    """The loops of which two steps may write one element. Points that differ in any other loop never do."""
    if not stmt.scatter:
        return frozenset()
    checked = CheckedPositions(nest.extents)
    index: list[Expr] = []
    for position, size in zip(map(checked.named, stmt.index), target.shape, strict=True):
        index.append(position if is_index(position) else checked.name(position, size))
    extents, strides = checked.extents, Buffer.dense(target.dtype, target.shape).strides
    terms, span = linear(offset(Load(stmt.name, tuple(index)), strides, extents), extents).terms, 0.0
    for atom, step in sorted(terms.items(), key=lambda term: abs(term[1])):
        if abs(step) <= span:
            terms = {}
        span += abs(step) * bounds(atom, extents)[1]
    apart = decided(nest, frozenset(atom.name for atom in terms if isinstance(atom, Var)))
    return frozenset(loop for loop in stmt.loops - apart if nest.extents[loop] > 1)


def colliding_in(program: Program, nest: Nest) -> frozenset[str]:
    return frozenset().union(*(colliding(nest, stmt, program.buffers[stmt.name]) for stmt in nest.stmts))


def depends_on_order(program: Program, nest: Nest, stmt: Stmt) -> bool:
    """Whether a GPU may give other bits from one run to the next."""
    target = program.buffers[stmt.name]
    loops = colliding(nest, stmt, target)
    if stmt.scatter == "set":
        return bool(loops & nest.loops_of(*stmt.values))
    return bool(loops) and stmt.scatter == "sum" and target.floating


def in_run(start: Load, step: Expr) -> Expr:
    """A position in a run that starts where data says. A GPU takes half the instructions for it in 32 bits."""
    return op("int32", start + step)


def reads_runs(nest: Nest) -> bool:
    """Whether it starts with a reduction whose terms lie at such positions, and whose length comes from data too."""
    stmt = nest.stmts[0]
    if not (stmt.reduces and any(test.loads for test in stmt.when)):
        return False
    for node in walk(*stmt.values):
        match node:
            case Op("int32", (Op("add", (Load(), Var(step))),)) if nest.loops_of(Var(step)) <= nest.carried(stmt):
                return True
    return False

"""Which points of a scatter may meet in one element."""

from hotloop.tools.ir.expr import Expr, Load, Var
from hotloop.tools.ir.index import CheckedPositions, bounds, is_index, linear, offset
from hotloop.tools.ir.program import Buffer, Nest, Program, Stmt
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

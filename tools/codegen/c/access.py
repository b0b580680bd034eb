"""Rewrites a nest's expressions in terms of its loops alone, with each load as an offset and a condition."""

from hotloop.tools.codegen.c.layout import Array, Layout
from hotloop.tools.ir.expr import TRUE, ZERO, Expr, Load, Var, all_of, walk, where, with_children
from hotloop.tools.ir.index import bounds, inside, is_index, offset
from hotloop.tools.ir.program import Stmt


def cell(array: Array) -> Load:
    """The element of an array that belongs to the current steps of its loops."""
    steps = (Var(loop) * stride for loop, stride in zip(array.loops, array.buffer.strides, strict=True))
    return Load(array.name, (sum(steps, ZERO), TRUE) if array.loops else ())


class Addressing:
    def __init__(self, layout: Layout) -> None:
        self.nest, self.locals = layout.nest, layout.locals
        self.buffers = layout.program.buffers
        self._lowered: dict[Expr, Expr] = {}

    def lower(self, expr: Expr) -> Expr:
        if expr not in self._lowered:
            if isinstance(expr, Var):
                self._lowered[expr] = self.nest.expand(expr)
            elif isinstance(expr, Load):
                place, within = self.place(expr)
                local = expr.name in self.locals
                zero = self.buffers[expr.name].zero
                self._lowered[expr] = where(within, place, zero) if local else Load(expr.name, (place.index[0], within))
            else:
                self._lowered[expr] = with_children(expr, map(self.lower, expr.children))
        return self._lowered[expr]

    def place(self, element: Load) -> tuple[Load, Expr]:
        """Where an element lies, and whether it is inside its tensor."""
        index, buffer = tuple(map(self.lower, element.index)), self.buffers[element.name]
        extents = self.nest.extents
        if element.name in self.locals:
            return cell(self.locals[element.name]), all_of(inside(index, buffer.shape, extents))
        position = offset(Load(element.name, index), buffer.actual_strides, extents)
        return Load(element.name, (position, TRUE)), all_of(inside(index, buffer.actual_shape, extents))

    def counts(self, stmt: Stmt) -> Expr:
        return self.lower(all_of(self.nest.guards(stmt)))

    def parts(self, stmt: Stmt) -> list[Expr]:
        return [self.counts(stmt), *map(self.lower, (stmt.store, *stmt.values))]

    @property
    def counter(self) -> str:
        """The C type of loop counters. Vectors hold twice as many of 32 bits, so these are used where they are safe."""
        nodes = walk(*(part for stmt in self.nest.stmts for part in self.parts(stmt)))
        ends = [abs(end) for node in nodes if is_index(node) for end in bounds(node, self.nest.extents)]
        points = [self.nest.volume(stmt.loops) for stmt in self.nest.stmts]
        return "int" if max(*ends, *points, 0) < 2**30 else "int64_t"

"""Statements that change a part of a tensor where it lies, for the rules that write by slice or by index."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Expr, Index, Load
from hotloop.tools.ir.nest import Illegal, Nest, Stmt
from hotloop.tools.ir.scatters import colliding
from hotloop.tools.ir.tree import check
from hotloop.tools.lower.builder import Builder, Shape, Value, limits


@dataclass(frozen=True)
class Write:
    """Each point of a shape has a place in the tensor, and a value for it."""

    shape: Shape
    place: Callable[[Index], Index]
    value: Callable[[Index], Expr]

    def nest(self, b: Builder, memory: Value, scatter: str | None) -> Nest:
        """`memory` is a stored tensor, or a view of one."""
        index, loops = b.axes(self.shape)
        target, names = memory.at(self.place(index)), frozenset(loop.name for loop in loops)
        assert isinstance(target, Load)
        stmt = Stmt((target.name,), target.index, (self.value(index),), names, when=limits(index, self.shape))
        return Nest(loops, (replace(stmt, scatter=scatter),)).simplified()

    def scatter(self, b: Builder, memory: Value, how: str) -> None:
        b.steps.append(check(self.nest(b, memory, how)))

    def collides(self, b: Builder, memory: Value) -> bool:
        nest = self.nest(b, memory, "set")
        return bool(colliding(nest, nest.stmts[0], b.buffers[nest.stmts[0].name]))


def apart(b: Builder, operand: Value, x: Value) -> Value:
    """An operand of a write to x. One that is made from the memory which changes is stored first."""
    if not b.in_argument:
        return operand
    memory = b.element(x).loads[-1].name
    changes = any(load.name == memory for load in b.element(operand).loads)
    return b.store(operand, f"{b.name}_in") if changes else operand


def assign(b: Builder, x: Value, place: Callable[[Index], Index], new: Value) -> None:
    """Writes a part of a view of an argument. No two elements of the part have one place."""
    nest = Write(new.shape, place, new.at).nest(b, x, None)
    if nest.stmts[0].values == (nest.stmts[0].store,):
        return
    with suppress(Illegal):
        b.steps.append(check(nest))
        return
    write = Write(new.shape, place, apart(b, new, x).at)
    try:
        b.steps.append(check(write.nest(b, x, None)))
    except Illegal:  # the view merges axes, so the index divides
        write.scatter(b, x, "set")

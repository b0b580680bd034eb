"""Moves that let a backward pass take over work from its forward."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import permutations
from typing import ClassVar

from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, rewrite, substitute
from hotloop.tools.ir.index import inside, is_index, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.passes import boundary, in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, covers, is_whole, require_untiled


@dataclass(frozen=True)
class Reuse(Move):
    """y[i] = a[i] + b[i]; z[j] = f(a[j] + b[j])  ->  z[j] = f(y[j])

    A nest reads an earlier tensor wherever it would compute an element of that, and so takes it rounded, as eager does.
    """

    tensor: str

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        (reader, _), (source, stmt) = program.find(self.at), program.find(self.tensor)
        require_untiled(reader, "reuse")
        require_untiled(source, "reuse")
        start, stop = program.position(source), program.position(reader)
        if not (start < stop and is_whole(program, source) and program.written_once(self.tensor)):
            raise Illegal(f"one earlier nest must do nothing but assign all of {self.tensor}")
        if program.writers(source.reads, start, stop + 1):
            raise Illegal(f"what {self.tensor} is made from is overwritten before {self.at}")
        value = stmt.values[0]
        anchor = next((load for load in value.loads if {*map(Var, source.extents)} <= {*load.index}), None)

        def read(node: Expr) -> Expr | None:
            if node.depth < 2 or len(node.loads) != len(value.loads):
                return None
            if not anchor:
                return next(filter(None, (at_point(node, point) for point in _reorderings(source, reader))), None)
            pairs = zip(anchor.index, node.loads[value.loads.index(anchor)].index, strict=False)
            return at_point(node, {own.name: at for own, at in pairs if isinstance(own, Var)})

        def at_point(node: Expr, point: dict[str, Expr]) -> Expr | None:
            if not source.extents.keys() <= point.keys():
                return None
            if simplify(substitute(value, point), reader.extents) != node or not all(map(is_index, point.values())):
                return None
            load = Load(self.tensor, tuple(substitute(position, point) for position in stmt.index))
            return None if inside(load.index, program.buffers[self.tensor].shape, reader.extents) else load

        stmts = tuple(each.map(lambda expr: rewrite(expr, read)) for each in reader.stmts)
        if stmts == reader.stmts:
            raise Illegal(f"{self.at} does not compute {self.tensor} again")
        return program.swap(reader, check(replace(reader, stmts=stmts))).pruned(reader.reads)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> "Iterator[Reuse]":
        for step in program.readers(nest.reads, stop=program.position(nest)):
            if isinstance(step, Nest) and step.reads <= nest.reads:
                yield cls(program.label(nest), step.stmts[0].name)


def _reorderings(source: Nest, reader: Nest) -> Iterator[dict[str, Expr]]:
    """The ways to take one nest's loops for the other's."""
    for loops in permutations(reader.loops) if len(source.loops) == len(reader.loops) <= 4 else ():
        if [loop.extent for loop in loops] == [loop.extent for loop in source.loops]:
            yield {own.name: Var(loop.name) for own, loop in zip(source.loops, loops, strict=True)}


@dataclass(frozen=True)
class Advance(Move):
    """s[i] += g[i] * f(x[i, k])  ->  in the forward pass, u[i] += f(x[i, k]); and in the backward, s[i] = g[i] * u[i]

    The factors that are the same for all terms may need a cotangent, and no others.
    """

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        (nest, stmt), middle = program.find(self.at), boundary(program)
        require_untiled(nest, "advance")
        summed = len(nest.stmts) == 1 and stmt.reduces and stmt.reducer == "sum" and program.buffers[stmt.name].floating
        if not (middle and in_backward(program, nest) and summed and covers(program, nest, stmt.store)):
            raise Illegal(f"{self.at} must be a sum of floats in a backward pass, alone in its nest")
        carried, name = nest.carried(stmt), fresh(f"{stmt.name}_early", program.buffers)
        factors = _factors(stmt.values[0])
        inner = [each for each in factors if each.variables & carried]
        early = replace(stmt, targets=(name,), values=(reduce(Expr.__mul__, inner or [Const(1.0)]),))
        if program.writers(early.reads, program.position(middle)):
            raise Illegal(f"the terms of {self.at} need a cotangent, other than as a factor of them all")
        value = reduce(Expr.__mul__, [early.store, *(each for each in factors if each not in inner)])
        late = nest.with_stmts([Stmt(stmt.targets, stmt.index, (value,), stmt.loops - carried)])
        buffers = {name: Buffer.dense("f32", program.buffers[stmt.name].actual_shape)}
        return program.swap(nest, check(late)).swap(middle, nest.with_stmts([early]), middle, buffers=buffers)


def _factors(expr: Expr) -> list[Expr]:
    match expr:
        case Op("mul", (left, right)):
            return [*_factors(left), *_factors(right)]
        case Op("div", (left, right)) if left != Const(1.0):
            return [*_factors(left), 1.0 / right]
        case Op("neg", (inner,)):
            return [Const(-1.0), *_factors(inner)]
    return [expr]

"""Moves that let each part of a tensor be written by the nest that computes it, and that spare copies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import ClassVar, TypeGuard

from hotloop.tools.ir.elements import maker
from hotloop.tools.ir.expr import ZERO, Expr, Load, Op, Var, op, rewrite, substitute, walk, where
from hotloop.tools.ir.index import bounds, inside, is_index, linear, simplify, value_at
from hotloop.tools.ir.nest import Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.passes import in_backward, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, is_assignment, is_whole, require_untiled


@dataclass(frozen=True)
class Redirect(Move):
    """t[h, d] = f(h, d); y[i] = t[i // 4, i % 4]  ->  y[h * 4 + d] = f(h, d)

    The nests that write a tensor write its only copy instead, which may be transposed or have merged axes.
    """

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        copy, stmt = program.find(self.at)
        require_untiled(copy, "redirect")
        load = stmt.values[0]
        if not (isinstance(load, Load) and is_whole(program, copy) and program.written_once(stmt.name)):
            raise Illegal(f"{self.at} is not a plain copy")
        source, target = program.buffers[load.name], program.buffers[stmt.name]
        private = load.name not in (*program.inputs, *program.outputs) and len(program.readers([load.name])) == 1
        if not (private and (source.dtype, source.numel) == (target.dtype, target.numel)):
            raise Illegal(f"{self.at} must hold all of {load.name}, in its dtype, and nothing else may need that")
        places = _inverse(copy, load, source.shape)
        for nest in program.writers([load.name]):
            if not isinstance(nest, Nest) or in_backward(program, nest) != in_backward(program, copy):
                raise Illegal(f"nests of the same pass must write {load.name}")
            require_untiled(nest, "redirect")
            old = nest.writers[load.name]
            within = not inside(old.index, source.shape, nest.extents)
            if old.reducer or old.scatter or not within or program.position(nest) > program.position(copy):
                raise Illegal(f"{load.name} must be assigned, within its bounds, before it is copied")
            dims = {f"#{dim}": position for dim, position in enumerate(old.index)}
            index = tuple(simplify(substitute(substitute(at, places), dims), nest.extents) for at in stmt.index)
            program = program.swap(nest, check(nest.swap(old, replace(old, targets=stmt.targets, index=index))))
        return program.swap(copy).pruned([load.name])


@dataclass(frozen=True)
class ReadCopy(Move):
    """y[i, j] = t[j, i] in a forward pass: the backward reads y in place of t, which then need not be saved.

    y may be narrower, if t is made from tensors of y's dtype, which eager rounds it to.
    """

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        copy, stmt = program.find(self.at)
        require_untiled(copy, "read it instead")
        load, target = stmt.values[0], program.buffers[stmt.name]
        if not (isinstance(load, Load) and maker(program, stmt.name) and is_whole(program, copy)):
            raise Illegal(f"{self.at} is not a plain copy")
        source, readers = program.buffers[load.name], program.readers([load.name], start_of_backward(program))
        if in_backward(program, copy) or not readers:
            raise Illegal(f"a forward pass must make {self.at}, and its backward must read {load.name}")
        made_from = (name for step in program.writers([load.name]) for name in step.reads)
        if target.dtype not in {program.buffers[name].dtype for name in (load.name, *made_from)}:
            raise Illegal(f"{self.at} is less precise than {load.name}, and than all that is made from")
        places = _inverse(copy, load, source.shape)
        element = substitute(stmt.store, places)
        for reader in readers:
            if not isinstance(reader, Nest):
                raise Illegal(f"{reader.op} needs {load.name} itself")
            loads = [each for other in reader.stmts for each in other.loads if each.name == load.name]
            if any(inside(each.index, source.shape, reader.extents) for each in loads):
                raise Illegal(f"the backward may read outside {load.name}")
            moved: dict[Expr, Expr] = {
                each: simplify(substitute(element, {f"#{d}": at for d, at in enumerate(each.index)}), reader.extents)
                for each in loads
            }
            stmts = tuple(other.map(partial(rewrite, rule=moved.get)) for other in reader.stmts)
            program = program.swap(reader, check(replace(reader, stmts=stmts)))
        return program


def _inverse(nest: Nest, load: Load, shape: tuple[int, ...]) -> dict[str, Expr]:
    """Each loop in terms of the positions #0, #1, ... that it loads from."""
    dims = {f"#{dim}": size for dim, size in enumerate(shape)}
    places: dict[str, Expr] = dict.fromkeys(nest.extents, ZERO)
    for dim, position in enumerate(load.index):
        terms = linear(position, nest.extents).terms if is_index(position) else {}
        for atom, step in terms.items():
            if step > 0 and len(atom.variables) == 1:
                digit = Var(f"#{dim}") // step % (int(bounds(atom, nest.extents)[1]) + 1)
                divisors = (value_at(node.args[1], {}) for node in walk(atom) if _is_quotient(node))
                places[min(atom.variables)] += digit * max(divisors, default=1)
    back = tuple(simplify(substitute(position, places), dims) for position in load.index)
    fits = all(bounds(place, dims)[1] < nest.extents[loop] for loop, place in places.items())
    if not fits or back != tuple(Var(f"#{dim}") if size > 1 else ZERO for dim, size in enumerate(shape)):
        raise Illegal(f"the copy must only reorder and merge the axes of {load.name}")
    return places


def _is_quotient(node: Expr) -> TypeGuard[Op]:
    return isinstance(node, Op) and node.name == "floordiv"


@dataclass(frozen=True)
class Cut(Move):
    """y[i] = where(i < 4, f(i), g(i))  ->  y[i] = f(i); y[i + 4] = g(i + 4), which undoes `Splice`"""

    loop: str
    points: tuple[int, ...]

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "cut")
        loop = nest.loop(self.loop)
        edges = (0, *self.points, loop.extent)
        if len(nest.stmts) > 1 or stmt.reducer or stmt.scatter or not self.points or sorted({*edges}) != [*edges]:
            raise Illegal(f"cut a lone assignment, at rising steps from 1 to {loop.extent - 1}")
        parts = []
        for start, stop in pairwise(edges):
            single = stop - start == 1
            moved = {loop.name: (ZERO if single else Var(loop.name)) + start}
            part = stmt.map(lambda expr, moved=moved: substitute(expr, moved))  # type: ignore[misc]
            part = replace(part, loops=part.loops - {loop.name}) if single else part
            parts.append(check(nest.with_loop(replace(loop, extent=stop - start)).with_stmts([part]).simplified()))
        return program.swap(nest, *parts).pruned(stmt.reads)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> "Iterator[Cut]":
        """Where the value chooses by a loop's position alone."""
        points: dict[str, set[int]] = {}
        for node in walk(*nest.stmts[0].values):
            if isinstance(node, Op) and node.name in ("lt", "ge", "eq") and all(map(is_index, node.args)):
                gap = linear(node.args[0] - node.args[1], nest.extents)
                for atom in gap.terms if [*gap.terms.values()] == [1] else ():
                    if step := _step(atom):
                        found = {-gap.constant * step, (-gap.constant + (node.name == "eq")) * step}
                        points.setdefault(min(atom.variables), set()).update(found)
        for loop, found in sorted(points.items()):
            yield cls(program.label(nest), loop, tuple(sorted(at for at in found if 0 < at < nest.extents[loop])))


@dataclass(frozen=True)
class JoinParts(Move):
    """y[i] = a[i]; y[i + 4] = b[i]  ->  y[i + 4 * part] = where(part == 0, a[i], b[i])

    `at` and `other` name two parts of one tensor, which one kernel can then write.
    """

    other: str

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        (first, one), (second, two) = program.find(self.at), program.find(self.other)
        plain = is_assignment(first) and is_assignment(second)
        alike = one.name == two.name and first.loops == second.loops and one.name not in first.reads | second.reads
        if not (plain and alike and program.position(first) < program.position(second)):
            raise Illegal(f"{self.at} and then {self.other} must assign parts of one tensor, with the same loops")
        require_untiled(first, "join its parts")
        gaps = [linear(b - a, first.extents) for a, b in zip(one.index, two.index, strict=True)]
        if any(gap.terms for gap in gaps):
            raise Illegal(f"{self.at} and {self.other} must lie a fixed distance apart")
        part = Var(fresh("part", first.extents))
        index = tuple(position + part * gap.constant for position, gap in zip(one.index, gaps, strict=True))
        value = where(op("eq", part, 0), one.values[0], two.values[0])
        both = Nest((*first.loops, Loop(part.name, 2)), (Stmt(one.targets, index, (value,), one.loops | {part.name}),))
        between = program.position(first) + 1, program.position(second)
        if program.readers([one.name], *between) or program.writers(first.reads, *between):
            raise Illegal(f"a step between {self.at} and {self.other} must stay between them")
        return program.swap(first).swap(second, check(both.simplified()))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        later = program.writers(nest.writes, program.position(nest) + 1)
        return (cls(program.label(nest), program.label(step)) for step in later if isinstance(step, Nest))


def _step(atom: Expr) -> int:
    """How many steps of its loop raise a loop's counter or its quotient by one. Anything else gives 0."""
    match atom:
        case Var():
            return 1
        case Op("floordiv", (Var(), divisor)):
            return value_at(divisor, {})
    return 0

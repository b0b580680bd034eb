"""Moves that change which statements share a kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.expr import Expr, Load, Var, all_of, op, rewrite, substitute, unchecked, where
from hotloop.tools.ir.index import inside, is_index, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.steps import ASSERTION
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import align
from hotloop.tools.moves.base import Move, covers, require_untiled

MAX_DEPTH = 100  # expressions are walked by recursion, here and in Python's and Triton's parsers
MAX_SIZE = 20_000  # operations of one as a tree, which doubles with each step that uses the one before twice


def producer_of(program: Program, consumer: Nest) -> Step | None:
    """The last step before a nest that writes something which it reads."""
    return next(reversed(program.writers(consumer.reads, stop=program.position(consumer))), None)


def _independent(program: Program, step: Step, start: int, stop: int) -> bool:
    return not (program.writers(step.reads | step.writes, start, stop) or program.readers(step.writes, start, stop))


@dataclass(frozen=True)
class Fuse(Move):
    """A nest joins the last nest that it reads from, and takes each element there as it is made."""

    def apply(self, program: Program) -> Program:
        consumer, _ = program.find(self.at)
        producer = producer_of(program, consumer)
        if not isinstance(producer, Nest):
            raise Illegal(f"{self.at} does not follow a nest that it reads from")
        return joined(program, producer, consumer, fused(program, producer, consumer, pair=True))


def fused(program: Program, producer: Nest, consumer: Nest, pair: bool) -> Nest:
    require_untiled(producer, "fuse")
    require_untiled(consumer, "fuse")
    for stmt in consumer.stmts:
        for load in stmt.loads:
            if load.name in producer.writers and not program.written_once(load.name):
                raise Illegal(f"{load.name} is written in several places, so its readers must wait for all")
            if load.name in producer.writers and _may_leave(program, consumer, stmt, load):
                raise Illegal(f"{stmt.name} may read outside {load.name}; inline it instead")
    return check(align(producer, consumer, pair))


def joined(program: Program, first: Nest, second: Nest, both: Nest) -> Program:
    """With one nest for two, in the place of whichever the other can move to."""
    if in_backward(program, first) != in_backward(program, second):
        raise Illegal(f"{first.stmts[0].name} is in the forward pass; rematerialize it for {second.stmts[0].name}")
    between = program.position(first) + 1, program.position(second)
    if _independent(program, second, *between) and not program.writers([ASSERTION], *between):
        return program.swap(second).swap(first, both)
    if _independent(program, first, *between):
        return program.swap(first).swap(second, both)
    raise Illegal(f"a step between {first.stmts[0].name} and {second.stmts[0].name} must stay between them")


@dataclass(frozen=True)
class Chain(Fuse):
    """A nest joins the one that writes `tensor`, and keeps its other axes apart from that one's, even equal ones. A
    product's columns can so become the depth of the next."""

    tensor: str

    def apply(self, program: Program) -> Program:
        (consumer, _), (producer, _) = program.find(self.at), program.find(self.tensor)
        if self.tensor not in consumer.reads or program.position(producer) >= program.position(consumer):
            raise Illegal(f"{self.at} must read {self.tensor}, which an earlier nest must write")
        return joined(program, producer, consumer, fused(program, producer, consumer, pair=False))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), tensor) for tensor in sorted(nest.reads))


def _may_leave(program: Program, nest: Nest, stmt: Stmt, load: Load) -> bool:
    return not set(inside(load.index, program.buffers[load.name].shape, nest.extents)) <= set(stmt.when)


@dataclass(frozen=True)
class Fission(Move):
    """A statement and those after it leave for a nest of their own. What they read is then stored."""

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        place = nest.stmts.index(stmt)
        if place == 0:
            raise Illegal(f"{self.at} is already the first of its nest")
        return program.swap(nest, nest.with_stmts(nest.stmts[:place]), nest.with_stmts(nest.stmts[place:]))


@dataclass(frozen=True)
class Inline(Move):
    """t[i] = f(x[i]); y[j] = g(t[j + 1])  ->  y[j] = g(f(x[j + 1]))"""

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        axes = [position.name for position in stmt.index if isinstance(position, Var)]
        plain = all(isinstance(position, Var) or not position.variables for position in stmt.index)
        if stmt.reducer or stmt.scatter or stmt.when or not plain or not stmt.values[0].variables <= set(axes):
            raise Illegal(f"{self.at} is not a plain assignment to each element; inline before fusing or tiling it")
        if stmt.name in program.outputs or not program.written_once(stmt.name):
            raise Illegal(f"{self.at} is a result, or is written in several places")
        readers = program.readers([stmt.name])
        if readers and program.writers(stmt.reads, program.position(nest) + 1, program.position(readers[-1])):
            raise Illegal(f"what {self.at} reads is overwritten before its last reader")
        for reader in readers:
            if not isinstance(reader, Nest):
                raise Illegal(f"{reader.op} needs {self.at} in memory")
            inline = partial(_inlined, stmt, program.buffers[stmt.name], reader)
            stmts = tuple(other.map(inline) for other in reader.stmts)
            if max(value.depth for other in stmts for value in other.values) > MAX_DEPTH:
                raise Illegal(f"with {self.at} inlined, an expression would be over {MAX_DEPTH} deep")
            if max(value.size for other in stmts for value in other.values) > MAX_SIZE:
                raise Illegal(f"with {self.at} inlined, an expression would have over {MAX_SIZE} operations")
            program = program.swap(reader, check(replace(reader, stmts=stmts)))
        return program.pruned(nest.writes.union(*(reader.reads for reader in readers)))


def _inlined(source: Stmt, buffer: Buffer, reader: Nest, expr: Expr) -> Expr:
    def computed(node: Expr) -> Expr | None:
        if not (isinstance(node, Load) and node.name == source.name):
            return None
        index = [rewrite(position, computed) for position in node.index]
        bindings = {own.name: at for own, at in zip(source.index, index, strict=True) if isinstance(own, Var)}
        within = all_of(inside(index, buffer.shape, reader.extents))
        return simplify(where(within, substitute(source.values[0], bindings), buffer.zero), reader.extents)

    return rewrite(expr, computed)


def made_again(program: Program, tensor: str, reader: Step) -> tuple[Program, str]:
    """With a copy of the statements that make a tensor just before the reader, and the name of the tensor's copy."""
    source, _ = program.find(tensor)
    copy = source.making([tensor])
    overwritten = program.writers(copy.reads - copy.writes, program.position(source), program.position(reader))
    if overwritten or not copy.writes.isdisjoint(program.inputs):
        raise Illegal(f"what {tensor} is made from is overwritten before it is read")
    names = {name: fresh(f"{name}_again", program.buffers) for name in copy.writers}
    buffers = {new: program.buffers[old] for old, new in names.items()}
    return program.swap(reader, renamed(copy, names), reader, buffers=buffers), names[tensor]


@dataclass(frozen=True)
class Recompute(Move):
    """A nest gets a copy of the statements that make a tensor which it reads, so that it can fuse with the copy."""

    tensor: str

    def apply(self, program: Program) -> Program:
        reader, _ = program.find(self.at)
        if self.tensor not in reader.reads - reader.writes or not program.written_once(self.tensor):
            raise Illegal(f"{self.at} must read {self.tensor}, which one other nest must write")
        program, name = made_again(program, self.tensor, reader)
        return program.swap(reader, renamed(reader, {self.tensor: name})).pruned([self.tensor])

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), tensor) for tensor in sorted(nest.reads))


@dataclass(frozen=True)
class Pick(Move):
    """t[m, n] += a[m, k] * b[n, k]; y[m] = t[m, label[m]]  ->  u[m] += a[m, k] * b[label[m], k]; y[m] = u[m]

    A nest that gathers from a sum gets the elements that it needs summed anew, so the rest need not be stored for it.
    """

    tensor: str

    def apply(self, program: Program) -> Program:
        (reader, stmt), (source, total) = program.find(self.at), program.find(self.tensor)
        require_untiled(reader, "pick")
        require_untiled(source, "pick")
        loads = [load for load in stmt.loads if load.name == self.tensor and not all(map(is_index, load.index))]
        alone = len(source.stmts) == 1 and total.reduces and total.reducer == "sum" and program.written_once(total.name)
        if not (len(loads) == 1 and alone and covers(program, source, total.store)):
            raise Illegal(f"{self.at} must gather, in one way, from a sum that is alone in its nest")
        (load,), start = loads, program.position(source)
        if program.writers(source.reads, start, program.position(reader)) or reader.writes & {
            x.name for x in load.loads
        }:
            raise Illegal(f"what {self.tensor} is made from is overwritten, or its indices are made with {self.at}")

        index = [*map(unchecked, load.index)]
        kept = [loop for loop in reader.loops if loop.name in load.variables]
        summed = {
            axis: Loop(fresh(axis, reader.extents), source.extents[axis])
            for axis in source.ordered(source.carried(total))
        }
        bindings = {own.name: at for own, at in zip(total.index, index, strict=True) if isinstance(own, Var)}
        bindings |= {axis: Var(loop.name) for axis, loop in summed.items()}
        loops, name = (*kept, *summed.values()), fresh(f"{self.tensor}_picked", program.buffers)
        picked = total.map(lambda expr: substitute(expr, bindings))
        when = (*picked.when, *inside(index, program.buffers[self.tensor].shape, reader.extents))
        here, names = tuple(Var(loop.name) for loop in kept), frozenset(loop.name for loop in loops)
        picked = replace(picked, targets=(name,), index=here, loops=names, when=when)
        value = where(
            all_of(op("ge", at, 0) for at in load.index if at.checks), picked.store, 0.0
        )  # it keeps its checks
        changed = reader.swap(stmt, stmt.map(lambda expr: rewrite(expr, {load: value}.get)))  # type: ignore[arg-type]
        buffers = {name: Buffer.dense("f32", [loop.extent for loop in kept])}
        return program.swap(reader, check(Nest(loops, (picked,))), check(changed), buffers=buffers).pruned(
            [self.tensor]
        )

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> "Iterator[Pick]":
        for stmt in nest.stmts:
            gathered = {load.name for load in stmt.loads if not all(map(is_index, load.index))}
            yield from (cls(program.label(nest, stmt), tensor) for tensor in sorted(gathered))

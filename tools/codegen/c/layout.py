"""The loops of one C function, the arrays that live among them (accumulators, and tensors that are never stored), and
where each element lies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from hotloop.tools.codegen.c.ordering import outside_own_loops, own_loops
from hotloop.tools.ir import recurrence, tree
from hotloop.tools.ir.expr import TRUE, ZERO, Const, Expr, Load, Var, all_of, walk, where, with_children
from hotloop.tools.ir.index import bounds, inside, is_index, offset
from hotloop.tools.ir.nest import Buffer, Loop, Nest, Stmt
from hotloop.tools.ir.ordering import TOP, Ordering, orderings
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.reducers import REDUCERS

VECTOR_KINDS = ("lane", "dot")
MAX_UNROLLED = 64  # copies of one statement
MAX_FLOAT_TERMS = 512  # added one after another in float32; a longer chain accumulates in double


@dataclass(eq=False)
class LoopBlock:
    """One loop in the C text. Two passes over an axis are two blocks."""

    loop: Loop
    body: list[LoopBlock | Stmt]
    arrays: list[Array] = field(default_factory=list)  # declared at the top of the body
    scans: bool = False  # a SIMD loop that a scan runs along, so that its steps must stay in order

    @property
    def stmts(self) -> Iterator[Stmt]:
        for item in self.body:
            yield from item.stmts if isinstance(item, LoopBlock) else [item]

    @property
    def flat(self) -> bool:
        """Whether the body is straight-line code once it is unrolled."""
        return all(
            item.loop.kind == "unroll" and item.flat if isinstance(item, LoopBlock) else item.reducer != TOP
            for item in self.body
        )

    @property
    def vector(self) -> bool:
        return self.loop.kind in VECTOR_KINDS and self.flat and not self.scans


@dataclass(frozen=True)
class Array:
    name: str
    loops: tuple[str, ...]  # one for each dimension
    buffer: Buffer

    @property
    def cell(self) -> Load:
        """The element that belongs to the current steps of its loops."""
        steps = (Var(loop) * stride for loop, stride in zip(self.loops, self.buffer.strides, strict=True))
        return Load(self.name, (sum(steps, ZERO), TRUE) if self.loops else ())


@dataclass(frozen=True)
class Accumulator:
    """The state of a reduction or a scan, with an array for each of its targets."""

    arrays: tuple[Array, ...]
    identity: tuple[Expr, ...]
    around: LoopBlock | Stmt  # it is set before this, and a reduction is finished after it
    kept: tuple[Loop, ...]  # the loops inside `around` that each have their own result
    lanes: Loop | None  # a SIMD loop that is reduced: each lane accumulates alone, and they are combined at the end

    @property
    def cells(self) -> tuple[Load, ...]:
        return tuple(array.cell for array in self.arrays)


class Layout:
    def __init__(self, program: Program, nest: Nest) -> None:
        self.program, self.nest = program, nest
        self._stmts = outside_own_loops(program, nest)
        self.root = LoopBlock(Loop("", 1), self._grow(tree.tree(replace(nest, stmts=tuple(self._stmts))), 1))
        self.paths = dict(_paths(self.root, ()))  # the blocks around each statement, from the root in
        self.locals = {name: self._local(name) for name in nest.writers if name not in program.stored}
        self.accumulators = {
            stmt: self._accumulator(stmt) for stmt in nest.stmts if stmt.reducer in (*REDUCERS, recurrence.RECUR)
        }
        self.terms = {stmt: self._terms(stmt) for stmt in orderings(nest)}

    def outlives(self, stmt: Stmt, block: LoopBlock) -> bool:
        """Whether a statement under a block has an accumulator that is set outside it."""
        path = self.paths[stmt]
        return stmt in self.accumulators and self.accumulators[stmt].around in path[: path.index(block) + 1]

    def repeatable(self, block: LoopBlock) -> bool:
        """Whether running a step of a SIMD loop a second time changes nothing."""
        stmts = list(block.stmts)
        for place, stmt in enumerate(stmts):
            if self.outlives(stmt, block) or any(each.reads & set(stmt.targets) for each in stmts[: place + 1]):
                return False
        return block.vector and not any(stmt.scatter for stmt in stmts)

    def _grow(self, items: Sequence[tree.Block | Stmt], unrolled: int) -> list[LoopBlock | Stmt]:
        grown: list[LoopBlock | Stmt] = []
        for item in items:
            if isinstance(item, Stmt):
                grown.append(self._stmts[item])
                continue
            loop = item.loop
            if loop.kind == "unroll" and unrolled * loop.extent > MAX_UNROLLED:
                loop = replace(loop, kind="serial")
            block = LoopBlock(loop, self._grow(item.body, unrolled * (loop.extent if loop.kind == "unroll" else 1)))
            recurs = any(stmt.reducer == recurrence.RECUR for stmt in block.stmts)
            grown += self._around_scans(block) if block.vector or (recurs and loop.kind in VECTOR_KINDS) else [block]
        return grown

    def _around_scans(self, block: LoopBlock) -> list[LoopBlock]:
        """A scan cannot run in lanes, so it takes a loop of its own and leaves its neighbours theirs."""
        parts = [LoopBlock(block.loop, [])]
        for item in block.body:
            alone = LoopBlock(block.loop, [item], scans=True)
            if any(stmt.along and block.loop.name in self.nest.carried(stmt) for stmt in alone.stmts):
                parts += [alone, LoopBlock(block.loop, [])]
            else:
                parts[-1].body.append(item)
        return [part for part in parts if part.body]

    def _local(self, name: str) -> Array:
        """It has a dimension for each loop that its writer does not share with all of its readers."""
        writer = self.nest.writers[name]
        readers = [self.paths[stmt] for stmt in self.nest.stmts if name in stmt.reads]
        own = self.paths[writer]
        reduced = self.nest.carried(writer) if writer.reduces else frozenset()
        shared = 0
        while shared < len(own) and own[shared].loop.name not in reduced and all(own[shared] in way for way in readers):
            shared += 1
        loops = [block.loop for block in own[shared:] if block.loop.name not in reduced]
        loops += own_loops(Ordering(self.program, self.nest, writer))[1] if writer.reducer == TOP else []
        array = _array(name, self.program.buffers[name].dtype, loops)
        own[shared - 1].arrays.append(array)
        return array

    def _terms(self, stmt: Stmt) -> list[Array]:
        """The keys and the positions that a statement orders."""
        row, _ = own_loops(Ordering(self.program, self.nest, stmt))
        arrays = [_array(f"{name}.terms", dtype, row) for name, dtype in zip(stmt.targets, ("i64", "i32"), strict=True)]
        self.paths[stmt][-1].arrays += arrays
        return arrays

    def _accumulator(self, stmt: Stmt) -> Accumulator:
        path, carried = self.paths[stmt], self.nest.carried(stmt)
        start = next((place for place, block in enumerate(path) if block.loop.name in carried), len(path))
        kept = [block.loop for block in path[start:] if block.loop.name not in carried]
        lanes = [block.loop for block in path[start:] if block.loop.name in carried and block.vector]
        terms = self.nest.volume(carried) // math.prod(loop.extent for loop in lanes)
        # Lanes are combined in halves, so there is a power of two of them.
        loops = [*kept, *(replace(loop, extent=1 << (loop.extent - 1).bit_length()) for loop in lanes)]
        if stmt.reducer == recurrence.RECUR:
            identity, kinds = recurrence.starts(stmt), (self.program.buffers[name] for name in stmt.targets)
            dtypes = ["f32" if kind.floating else "bool" if kind.dtype == "bool" else "i64" for kind in kinds]
        else:
            wide = stmt.along or (terms > MAX_FLOAT_TERMS and stmt.reducer not in ("max", "min", "argmax"))
            identity = REDUCERS[stmt.reducer or ""].start(self.program.buffers[stmt.name].floating)
            floats = [isinstance(empty, Const) and isinstance(empty.value, float) for empty in identity]
            dtypes = [("f64" if wide else "f32") if floating else "i64" for floating in floats]
        arrays = [_array(f"{name}.acc", dtype, loops) for name, dtype in zip(stmt.targets, dtypes, strict=True)]
        path[start - 1].arrays += arrays
        around = path[start] if start < len(path) else stmt
        return Accumulator(tuple(arrays), identity, around, tuple(kept), loops[-1] if lanes else None)


def _array(name: str, dtype: str, loops: Sequence[Loop]) -> Array:
    return Array(name, tuple(loop.name for loop in loops), Buffer.dense(dtype, (loop.extent for loop in loops)))


def _paths(block: LoopBlock, above: tuple[LoopBlock, ...]) -> Iterator[tuple[Stmt, tuple[LoopBlock, ...]]]:
    for item in block.body:
        yield from _paths(item, (*above, block)) if isinstance(item, LoopBlock) else [(item, (*above, block))]


class Addressing:
    """Rewrites a nest's expressions in terms of its loops alone, with each load as an offset and a condition."""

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
            return self.locals[element.name].cell, all_of(inside(index, buffer.shape, extents))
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

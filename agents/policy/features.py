"""Describes a move by what it touches. No word holds a name or an exact size, so what is learned carries over."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Fuse, Interchange, Launch, Map, Merge, Move, Split, SplitReduction
from hotloop.tools.moves.fusion import producer_of

Words = tuple[str, ...]


def describe(program: Program, moves: Sequence[Move]) -> list[Words]:
    total = sum(_work(nest, stmt) for nest in program.nests for stmt in nest.stmts)
    views = {id(nest): _View(program, nest, total) for nest in program.nests}
    joins = [program.find(move.at)[0] for move in moves if isinstance(move, Fuse)]
    fusable = {id(each) for nest in joins for each in (nest, producer_of(program, nest))}
    described = []
    for move in moves:
        nest, stmt = program.find(move.at)
        view = views[id(nest)]
        facts = ["", *view.words, f"fusable {id(nest) in fusable}", *_particulars(move, view, stmt)]
        if isinstance(move, Fuse):
            facts += [f"producer {word}" for word in views[id(producer_of(program, nest))].words]
        kind = f"Map {move.kind}" if isinstance(move, Map) else type(move).__name__
        described.append(tuple(f"{kind}: {fact}" for fact in facts))
    return described


def _work(nest: Nest, stmt: Stmt) -> int:
    return nest.volume(stmt.loops) * (4 + sum(value.size for value in stmt.values))


def _order_of(number: float) -> int:
    """Powers of four."""
    return round(math.log(max(number, 1), 4))


@dataclass
class _View:
    program: Program
    nest: Nest
    total: int  # the work of the whole program

    def share(self, stmts: Sequence[Stmt]) -> int:
        """0 for most of the program's work, 1 for about a quarter, and 3 for next to none."""
        return min(3, _order_of(self.total / max(1, sum(_work(self.nest, stmt) for stmt in stmts))))

    @cached_property
    def heavy(self) -> list[Stmt]:
        most = max(self.nest.volume(stmt.loops) for stmt in self.nest.stmts)
        return [stmt for stmt in self.nest.stmts if 8 * self.nest.volume(stmt.loops) > most]

    @cached_property
    def words(self) -> list[str]:
        nest = self.nest
        found = [f"share {self.share(nest.stmts)}", f"statements {min(len(self.heavy), 3)}"]
        found.append(f"reshaped {min(len(nest.derived), 3)}")
        found += [f"has {loop.kind}" for loop in nest.loops if loop.kind != "serial"]
        found += [f"reducer {stmt.reducer}" for stmt in self.heavy]
        for name in {name for stmt in self.heavy for name in nest.ordered(stmt.loops)[-1:]}:
            role, _, kind, step, length = self.loops[name]
            found += [f"innermost {role} {kind}", f"innermost {step}", f"innermost {kind} {length}"]
        return sorted(set(found))

    @cached_property
    def loops(self) -> dict[str, tuple[str, ...]]:
        return {loop.name: self._loop(loop.name) for loop in self.nest.loops}

    def _loop(self, name: str) -> tuple[str, ...]:
        nest, buffers = self.nest, self.program.buffers
        under = [stmt for stmt in self.heavy if name in stmt.loops]
        if not under:
            return "light", "depth 0", nest.loop(name).kind, "step none", "length 0"
        carriers = [stmt for stmt in under if name in nest.carried(stmt)]
        role = "scanned" if any(stmt.along for stmt in carriers) else "reduced" if carriers else "parallel"
        depth = min(nest.ordered(stmt.loops)[::-1].index(name) for stmt in under)
        # The largest tensors decide how a loop walks memory.
        accesses = [load for stmt in under for load in (*stmt.loads, stmt.store)]
        largest = max(buffers[load.name].numel for load in accesses)
        large = [load for load in accesses if 8 * buffers[load.name].numel > largest]
        steps = {min(nest.stride(load, buffers[load.name], name), 17) for load in large} - {0}
        walks = sorted({"unit" if step == 1 else "short" if step <= 16 else "long" for step in steps})
        length = min(_order_of(nest.extents[name]), 5)
        return role, f"depth {min(depth, 3)}", nest.loop(name).kind, f"step {'+'.join(walks)}", f"length {length}"


def _particulars(move: Move, view: _View, stmt: Stmt) -> Iterator[str]:
    named: Sequence[str] = ()
    match move:
        case Split(loop=loop, factor=factor):
            named = [loop]
            yield f"factor {factor}"
            yield f"factor {factor} {view.loops[loop][0]}"
            yield f"ragged {view.nest.extents[loop] % factor > 0}"
        case Map(loop=loop):
            named = [loop]
        case Merge(loops=loops) | Interchange(order=loops) | SplitReduction(keep=loops):
            named = loops
        case Launch(warps=warps):
            yield f"warps {warps}"
        case _:
            yield f"statement {stmt.reducer} share {view.share([stmt])}"
    for place, name in enumerate(named):
        role, depth, _, step, _ = facts = view.loops[name]
        yield from (f"loop {place} {fact}" for fact in (*facts, f"{role} {depth}", f"{step} {depth}"))

"""Moves that reshape, reorder and map a nest's loops. None of them touches what a statement computes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Var
from hotloop.tools.ir.nest import Derived, Illegal, Loop, Nest, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check, check_grid
from hotloop.tools.moves.base import Move


def _serial(nest: Nest, name: str) -> Loop:
    loop = nest.loop(name)
    if loop.kind != "serial":
        raise Illegal(f"{name} is already mapped to {loop.kind}; reshape loops before mapping them")
    return loop


def exchange(nest: Nest, old: Sequence[str], new: Sequence[Loop]) -> Nest:
    """Puts new loops where the first of the old ones stood, in the nest and in the statements under it."""
    loops = [each for loop in nest.loops for each in (new if loop.name == old[0] else [loop]) if each.name not in old]
    names = {loop.name for loop in new}
    stmts = [
        replace(stmt, loops=stmt.loops - set(old) | names) if old[0] in stmt.loops else stmt for stmt in nest.stmts
    ]
    return replace(nest, loops=tuple(loops), stmts=tuple(stmts))


@dataclass(frozen=True)
class Split(Move):
    """m:100  ->  m.o:7 m.i:16, with m = m.o * 16 + m.i and the ragged tail skipped"""

    loop: str
    factor: int

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        loop = _serial(nest, self.loop)
        if not 1 < self.factor < loop.extent:
            raise Illegal(f"{self.loop} has {loop.extent} steps; the factor must be above 1 and below that")
        outer, inner = Loop(f"{self.loop}.o", -(-loop.extent // self.factor)), Loop(f"{self.loop}.i", self.factor)
        whole = Derived(self.loop, loop.extent, Var(outer.name) * self.factor + Var(inner.name))
        split = exchange(nest, [self.loop], [outer, inner])
        return program.swap(nest, replace(split, derived=(*nest.derived, whole)))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), loop.name, factor) for loop in nest.loops for factor in (2, 4, 16, 128))


@dataclass(frozen=True)
class Merge(Move):
    """h:5 w:7  ->  hw:35, with h = hw // 7 and w = hw % 7"""

    loops: tuple[str, ...]

    def name(self, nest: Nest) -> str:
        return fresh("".join(self.loops).replace(".", ""), nest.extents)

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        if len(set(self.loops)) != len(self.loops) or len(self.loops) < 2:
            raise Illegal("name two or more different loops")
        sizes = [_serial(nest, name).extent for name in self.loops]
        for stmt in nest.stmts:
            if stmt.loops.intersection(self.loops) and not stmt.loops.issuperset(self.loops):
                raise Illegal(f"{stmt.name} runs under only some of {', '.join(self.loops)}")
            if stmt.along and nest.carried(stmt).intersection(self.loops):
                raise Illegal(f"{stmt.name} scans along one of {', '.join(self.loops)}")
        merged = Loop(self.name(nest), nest.volume(self.loops))
        parts: list[Derived] = []
        below = merged.extent
        for name, size in zip(self.loops, sizes, strict=True):
            below //= size
            digit = Var(merged.name) // below if below > 1 else Var(merged.name)
            parts.append(Derived(name, size, digit % size if parts else digit))
        result = replace(exchange(nest, self.loops, [merged]), derived=(*nest.derived, *parts))
        return program.swap(nest, check(result))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), (a.name, b.name)) for a, b in itertools.pairwise(nest.loops))


@dataclass(frozen=True)
class Reverse(Move):
    """m:9  ->  m.r:9, with m = 8 - m.r"""

    loop: str

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        loop = nest.loop(self.loop)
        if loop.kind != "grid" or nest.persist:
            raise Illegal("only a grid loop can be reversed, outside a megakernel")
        back = replace(loop, name=f"{loop.name}.r")
        whole = Derived(loop.name, loop.extent, loop.extent - 1 - Var(back.name))
        return program.swap(nest, replace(exchange(nest, [loop.name], [back]), derived=(*nest.derived, whole)))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), loop.name) for loop in nest.loops if loop.kind == "grid")


@dataclass(frozen=True)
class Interchange(Move):
    """The named loops take this order, in the places that they held."""

    order: tuple[str, ...]

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        if len(set(self.order)) != len(self.order):
            raise Illegal("name each loop once")
        moved = iter([nest.loop(name) for name in self.order])
        loops = tuple(next(moved) if loop.name in self.order else loop for loop in nest.loops)
        return program.swap(nest, check(replace(nest, loops=loops)))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), (b.name, a.name)) for a, b in itertools.combinations(nest.loops, 2))


@dataclass(frozen=True)
class Map(Move):
    """Says how a loop runs: `grid` (GPU programs, CPU threads), `lane` (a tile, a SIMD vector), `unroll`,
    `pipeline` (with loads issued `stages` ahead) or `serial`."""

    loop: str
    kind: str
    stages: int = 0

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        loop = nest.loop(self.loop)
        if self.kind not in ("grid", "lane", "unroll", "pipeline", "serial"):
            raise Illegal(f"a loop maps to grid, lane, unroll, pipeline or serial, not to {self.kind}")
        if self.stages not in (range(1, 9) if self.kind == "pipeline" else [0]):
            raise Illegal("a pipeline takes 1 to 8 stages, and no other kind takes any")
        if self.kind == "unroll" and loop.extent > 128:
            raise Illegal(f"{self.loop} has {loop.extent} steps; split it, then unroll at most 128")
        mapped = Loop(loop.name, loop.extent, self.kind, self.stages or None)
        return program.swap(nest, check_grid(nest.with_loop(mapped)))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        loops = [loop.name for loop in nest.loops if loop.kind == "serial"]
        return (cls(program.label(nest), name, kind) for name in loops for kind in ("grid", "lane", "unroll"))


@dataclass(frozen=True)
class Launch(Move):
    """Sets how many warps run each GPU program of a nest."""

    warps: int

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        if self.warps not in (1, 2, 4, 8, 16, 32):
            raise Illegal("warps must be a power of two from 1 to 32")
        return program.swap(nest, replace(nest, warps=self.warps))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), warps) for warps in (2, 4, 8) if warps != nest.warps)

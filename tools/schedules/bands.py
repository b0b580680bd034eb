"""A tiling, said as what becomes of each group of axes, and the moves that carry it out."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import HELD, Buffer, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import (
    Hold,
    Interchange,
    Interleave,
    Launch,
    Map,
    Merge,
    Move,
    Split,
    SplitReduction,
    Tensorize,
)
from hotloop.tools.schedules.script import Script

Axes = tuple[str, ...]
_RUN = 8  # float32 values in a sector of memory


@dataclass(frozen=True)
class Band:
    """Axes that are merged into one and cut in up to three: an outer loop, serial steps, and lanes."""

    axes: Axes
    outer: str = "grid"  # a kind of loop, or HELD for a lane that each thread holds
    lanes: int = 1
    steps: int = 1
    dot: str | None = None  # the lanes are a dot's inner dimension, in this format
    swizzle: int = 0  # so many neighbours run together against each tile of the later bands, to share the L2 cache
    interleaved: bool = False  # threads take its lanes one at a time
    unrolled: bool = False  # its steps are unrolled, inside an outer loop that is not on the grid
    dealt: bool = False  # programs take its steps in turn, so that all have work if a run-time size ends it early
    consecutive: bool = False  # each lane's steps are neighbours, where they would lie a tile apart

    def count(self, nest: Nest) -> int:
        return -(-nest.volume(self.axes) // (self.lanes * self.steps))


@dataclass(frozen=True)
class Tiling:
    """Loops of each kind keep the order of their bands. A reduction over the grid is split."""

    bands: tuple[Band, ...]
    warps: int
    stages: int = 1
    first_lanes: Axes = ()  # lanes of these axes come before the others
    efficient: bool = True  # false if the nest would run better in parts
    parts: int = 0  # of a product's epilogue, for which its stages leave room

    def programs(self, nest: Nest) -> int:
        return math.prod(band.count(nest) for band in self.bands if band.outer == "grid")

    def steps(self, nest: Nest) -> int:
        """Those of one program, if its loops follow one another."""
        return sum(band.count(nest) if band.outer == "serial" else band.steps - 1 for band in self.bands)


def tile(script: Script, at: str, tiling: Tiling) -> Script:
    tiler = _Tiler(script, script.program.position(script.nest(at)))
    # Axes that a statement reduces cannot merge with ones that it keeps, until the reduction is split over them.
    merged = [band.axes for band in tiling.bands if band.outer == "grid" and band.lanes > 1]
    tiler.split_reductions(lambda gone: [a for axes in merged if not gone.issuperset(axes) for a in axes if a in gone])
    for band in tiling.bands:
        tiler.cut(band, "pipeline" if tiling.stages > 1 or any(each.dot for each in tiling.bands) else "serial")
    tiler.split_reductions(lambda gone: [name for name in (*tiler.grid, *tiler.swizzled) if name in gone])
    return tiler.mapped(tiling)


@dataclass
class _Tiler:
    script: Script
    position: int  # splitting a reduction renames it, so the nest is known by its place
    grid: list[str] = field(default_factory=list)
    swizzled: list[str] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    serial: dict[str, str] = field(default_factory=dict)
    lanes: dict[str, Band] = field(default_factory=dict)

    @property
    def nest(self) -> Nest:
        nest = self.script.program.steps[self.position]
        assert isinstance(nest, Nest)
        return nest

    @property
    def at(self) -> str:
        return self.script.program.label(self.nest)

    def split_reductions(self, keep: Callable[[frozenset[str]], list[str]]) -> None:
        nest = self.nest
        kept = {stmt.name: tuple(keep(nest.carried(stmt))) for stmt in nest.stmts if stmt.reduces}
        moves = (SplitReduction(name, axes, self._stores_rows(name)) for name, axes in kept.items() if axes)
        self.script = self.script.then(*moves)

    def _stores_rows(self, tensor: str) -> bool:
        """Whether a program holds a run of neighbouring results. Each part must then be stored in one piece."""
        nest = self.nest
        stmt = nest.writers[tensor]
        along = Access(nest, stmt.store, self.script.program.buffers[tensor], True).stride
        return any(along(name) == 1 and nest.extents[name] >= _RUN for name in self.lanes)

    def cut(self, band: Band, steps_kind: str) -> None:
        outer = list(band.axes)
        if len(outer) > 1 and (band.lanes > 1 or band.outer == "pipeline" or band.dealt or band.consecutive):
            merge = Merge(self.at, band.axes)
            outer, self.script = [merge.name(self.nest)], self.script.then(merge)
        if band.consecutive:
            self.serial[self._inner(outer, band.steps)] = steps_kind
            band = replace(band, steps=1)
        if outer and band.lanes > 1:
            self.lanes[self._inner(outer, band.lanes)] = band
        if outer and band.dealt and 1 < band.steps < self.nest.extents[outer[-1]]:
            programs = self._inner(outer, -(-self.nest.extents[outer[-1]] // band.steps))
            self.serial[outer.pop()] = steps_kind
            outer.append(programs)
        elif outer and band.steps > 1 and band.unrolled:
            inner = self._inner(outer, band.steps)
            self.serial |= dict.fromkeys(outer, band.outer) | {inner: "unroll"}
        elif outer and band.steps > 1:
            self.serial[self._inner(outer, band.steps)] = steps_kind
        if outer and band.swizzle:
            self.swizzled.append(self._inner(outer, band.swizzle))
        if band.outer == "grid":
            self.grid += outer
        elif band.outer == HELD:
            self.lanes |= dict.fromkeys(outer, band)
            self.held += outer
        else:
            self.serial |= dict.fromkeys(outer, band.outer)

    def _inner(self, outer: list[str], factor: int) -> str:
        """Takes an inner loop off the one in `outer`, leaving there what remains of it."""
        name = outer.pop()
        if factor >= self.nest.extents[name]:
            return name
        self.script = self.script.then(Split(self.at, name, factor))
        outer.append(f"{name}.o")
        return f"{name}.i"

    def mapped(self, tiling: Tiling) -> Script:
        nest, at, grid = self.nest, self.at, (*self.grid, *self.swizzled)
        # A loop that more statements share goes outside one that fewer do.
        serial = sorted(self.serial, key=lambda name: -sum(name in stmt.loops for stmt in nest.stmts))
        lanes = sorted(self.lanes, key=lambda name: self.lanes[name].axes[0] not in tiling.first_lanes)
        order = (*grid, *serial, *lanes)
        moves: list[Move] = [Interchange(at, order)] if order != nest.ordered(order) else []
        moves += [Map(at, name, "grid") for name in grid]
        for name, kind in self.serial.items():
            moves += [Map(at, name, kind, tiling.stages * (kind == "pipeline"))] * (kind != "serial")
        for name, band in self.lanes.items():
            moves.append(Tensorize(at, name, band.dot) if band.dot else Map(at, name, "lane"))
            moves += [Interleave(at, name)] * band.interleaved
        moves += [Hold(at, name) for name in self.held]
        return self.script.then(*moves, Launch(at, tiling.warps))


def classes(nest: Nest, axes: Iterable[str], stmts: Sequence[Stmt]) -> list[Axes]:
    """Groups the axes that each of the statements treats alike: keeps them, reduces them, or does without them."""
    groups: dict[tuple[tuple[bool, bool], ...], list[str]] = {}
    for axis in axes:
        groups.setdefault(tuple((axis in s.loops, axis in nest.carried(s)) for s in stmts), []).append(axis)
    return [tuple(group) for group in groups.values()]


def revisited(nest: Nest, axes: Axes) -> bool:
    """Whether a statement runs over these axes again, once a reduction over them has ended."""
    places = [place for place, stmt in enumerate(nest.stmts) if axes[0] in stmt.loops]
    waiting: set[str] = set()
    for stmt in nest.stmts[: places[-1] + 1]:
        if stmt.reads & waiting and axes[0] in stmt.loops:
            return True
        if stmt.reads & waiting or (stmt.reduces and axes[0] in nest.carried(stmt)):
            waiting.update(stmt.targets)
    return False


def is_final(nest: Nest, stmt: Stmt) -> bool:
    """A reduction that nothing in its nest waits for can be split over the grid."""
    return stmt.reduces and nest.reads.isdisjoint(stmt.targets)


@dataclass(frozen=True)
class Access:
    """One statement's use of a stored tensor."""

    nest: Nest
    load: Load
    buffer: Buffer
    writes: bool

    @cached_property
    def nbytes(self) -> int:
        share = min(self.nest.volume(self.nest.loops_of(self.load)) / self.buffer.numel, 1)
        return int(self.buffer.nbytes * share)

    def stride(self, axis: str) -> int:
        return self.nest.stride(self.load, self.buffer, axis)

    @cached_property
    def densest(self) -> str | None:
        """The axis along which neighbouring lanes should lie."""
        moving = {
            axis: step for axis in self.nest.ordered(self.nest.loops_of(self.load)) if (step := self.stride(axis))
        }
        return min(moving, key=lambda axis: (moving[axis], -self.nest.extents[axis]), default=None)


def accesses(program: Program, nest: Nest) -> list[Access]:
    """The largest first."""
    loads = dict.fromkeys(load for stmt in nest.stmts for load in stmt.loads if load.name not in nest.writers)
    stores = [stmt.store for stmt in nest.stmts if stmt.name in program.stored or not loads]
    found = [Access(nest, each, program.buffers[each.name], each in stores) for each in (*loads, *stores)]
    return sorted(found, key=lambda access: -access.nbytes)


def trailing(nest: Nest, axes: Axes, lanes: int, uses: Sequence[Access] = ()) -> tuple[Axes, Axes]:
    """Cuts axes in two. The back holds enough to fill tiles well, and whatever else costs no index arithmetic."""
    cut = len(axes) - 1
    while cut > 0:
        volume = nest.volume(axes[cut:])
        free = uses and all(
            use.stride(axes[cut - 1]) == use.stride(axes[cut]) * nest.extents[axes[cut]] for use in uses
        )
        if not free and (volume % lanes == 0 or volume >= 32 * lanes):
            break
        cut -= 1
    return axes[:cut], axes[cut:]

"""A tiling, said as what becomes of each group of axes, and the moves that carry it out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.program import Buffer, Nest, Program, Stmt
from hotloop.tools.moves import Interchange, Launch, Map, Merge, Move, Split, SplitReduction, Tensorize
from hotloop.tools.schedules.script import Script

Axes = tuple[str, ...]
_SWIZZLE = 8


@dataclass(frozen=True)
class Band:
    """Axes that are merged into one and cut in up to three: an outer loop, serial steps, and lanes."""

    axes: Axes
    outer: str = "grid"
    lanes: int = 1
    steps: int = 1
    dot: str | None = None  # the lanes are a dot's inner dimension, in this format
    swizzle: bool = False  # a few neighbours run together against each tile of the later bands, to share the L2 cache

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

    def programs(self, nest: Nest) -> int:
        return math.prod(band.count(nest) for band in self.bands if band.outer == "grid")


def tile(script: Script, at: str, tiling: Tiling) -> Script:
    position = script.program.position(script.nest(at))
    grid: list[str] = []
    swizzled: list[str] = []
    serial: list[tuple[str, str]] = []
    lanes: list[tuple[str, Band]] = []
    keeps: dict[str, list[str]] = {}
    original = script.nest(at)

    for band in tiling.bands:
        outer = list(band.axes)
        if band.lanes > 1:
            if len(outer) > 1:
                merge = Merge(at, band.axes)
                outer, script = [merge.name(script.nest(at))], script.then(merge)
            script, outer, lane = _cut(script, at, outer, band.lanes)
            lanes.append((lane, band))
            if outer and band.steps > 1:
                script, outer, step = _cut(script, at, outer, band.steps)
                serial.append((step, "pipeline" if band.dot else "serial"))
        if band.outer != "grid":
            serial += [(name, band.outer) for name in outer]
            continue
        for stmt in original.stmts:
            reduced = [axis for axis in band.axes if stmt.reduces and axis in original.carried(stmt)]
            keeps.setdefault(stmt.name, []).extend(outer if len(reduced) == len(band.axes) else reduced)
        if band.swizzle and outer:
            script, outer, near = _cut(script, at, outer, _SWIZZLE)
            swizzled.append(near)
        grid += outer

    script = script.then(*(SplitReduction(name, tuple(keep)) for name, keep in keeps.items() if keep))
    nest = script.program.steps[position]
    assert isinstance(nest, Nest)
    at = script.program.label(nest)
    # A loop that more statements share goes outside one that fewer do.
    serial.sort(key=lambda loop: -sum(loop[0] in stmt.loops for stmt in nest.stmts))
    lanes.sort(key=lambda lane: lane[1].axes[0] not in tiling.first_lanes)
    order = (*grid, *swizzled, *(name for name, _ in serial), *(name for name, _ in lanes))
    moves: list[Move] = [Interchange(at, order)] if order != nest.ordered(order) else []
    moves += [Map(at, name, "grid") for name in (*grid, *swizzled)]
    moves += [Map(at, name, kind, tiling.stages * (kind == "pipeline")) for name, kind in serial if kind != "serial"]
    moves += [Tensorize(at, name, band.dot) if band.dot else Map(at, name, "lane") for name, band in lanes]
    return script.then(*moves, Launch(at, tiling.warps))


def _cut(script: Script, at: str, loops: Sequence[str], factor: int) -> tuple[Script, list[str], str]:
    (name,) = loops
    if factor >= script.nest(at).extents[name]:
        return script, [], name
    return script.then(Split(at, name, factor)), [f"{name}.o"], f"{name}.i"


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

    @property
    def nbytes(self) -> int:
        share = min(self.nest.volume(self.nest.loops_of(self.load)) / self.buffer.numel, 1)
        return int(self.buffer.nbytes * share)

    def stride(self, axis: str) -> int:
        return self.nest.stride(self.load, self.buffer, axis)

    @property
    def densest(self) -> str | None:
        """The axis along which neighbouring lanes should lie."""
        moving = [axis for axis in self.nest.ordered(self.nest.loops_of(self.load)) if self.stride(axis)]
        return min(moving, key=lambda axis: (self.stride(axis), -self.nest.extents[axis]), default=None)


def accesses(program: Program, nest: Nest) -> list[Access]:
    """The largest first."""
    loads = dict.fromkeys(load for stmt in nest.stmts for load in stmt.loads if load.name not in nest.writers)
    stores = [stmt.store for stmt in nest.stmts if stmt.name in program.stored]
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

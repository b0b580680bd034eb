"""GPU tilings of rows by columns for a training step, whose sums down columns give weights and biases their gradients.

A few programs for each multiprocessor walk the rows. They do all that the nest does along a row, and keep their share
of each column's sum in registers. A small nest then adds up the shares.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.expr import variables
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules import streaming
from hotloop.tools.schedules.bands import Access, Axes, Band, Tiling, accesses, classes, is_final, revisited, trailing
from hotloop.tools.schedules.streaming import Streaming
from hotloop.tools.target import Target

_WARPS = 16  # the most of a program, which leaves each thread 128 registers
_VALUES = 96  # of those, what is left for tiles
_FEW_ROWS = 2048  # that one program sums alone
_SHARES = 16 << 20  # bytes, which are still in the L2 cache when they are added up
_LEAST_ROWS = 16  # for each share, so that storing it costs little
_LARGE = 1 << 20  # points, which the few programs that could each keep whole sums would take long over
_TILE = 4096  # elements of a small nest's
_IMAGE = 512  # rows that are worth programs of their own
_STAGES = 8
_SECTOR = 8  # float32 values


@dataclass(frozen=True)
class Walking:
    walk_warps: int = 4  # of a program, or more if a row needs them
    walk_resident: int = 12  # warps on each multiprocessor, rounded up to whole programs
    walk_per_thread: int = 16  # or fewer, if the registers would not hold them
    walk_ahead: int = 64  # KiB that each multiprocessor loads before it needs them


@dataclass(frozen=True)
class Table:
    """A nest's axes, as they lie in its largest tensor."""

    outer: Axes  # some sum keeps them apart, as a batch
    rows: Axes  # every sum down columns runs over these
    across: Axes  # columns that programs may share out
    held: Axes  # columns that a statement reduces, so that a program needs them all
    sums: tuple[Stmt, ...]

    @property
    def columns(self) -> Axes:
        return (*self.across, *self.held)


def _table(nest: Nest, uses: Sequence[Access]) -> Table | None:
    """If the nest sums down the columns of a tensor that it reads once."""
    largest, dense = uses[0], uses[0].densest
    sums = tuple(stmt for stmt in nest.stmts if stmt.reducer == "sum" and dense in stmt.loops - nest.carried(stmt))
    if not sums or largest.buffer.numel < nest.points or any(stmt.along for stmt in nest.stmts):
        return None
    axes = sorted(nest.extents, key=lambda axis: -largest.stride(axis))
    rows = tuple(axis for axis in axes if all(axis in nest.carried(stmt) for stmt in sums))
    if not rows or not all(map(largest.stride, axes)):
        return None
    columns = axes[axes.index(rows[-1]) + 1 :]
    held = tuple(axis for axis in columns if axis not in nest.parallel)
    outer = tuple(axis for axis in axes if axis not in (*rows, *columns))
    return Table(outer, rows, tuple(axis for axis in columns if axis not in held), held, sums)


def _rows_are_apart(nest: Nest, table: Table) -> bool:
    """Whether each row is done by itself, but for sums that nothing in the nest waits for."""
    down = {*table.outer, *table.rows}
    apart = all(down <= stmt.loops and (is_final(nest, stmt) or not down & nest.carried(stmt)) for stmt in nest.stmts)
    return apart and len(classes(nest, table.held, nest.stmts)) <= 1


def walkable(program: Program, nest: Nest) -> Table | None:
    """That of a nest in a backward pass whose rows can be shared out."""
    table = _table(nest, accesses(program, nest)) if in_backward(program, nest) else None
    return table if table and _rows_are_apart(nest, table) else None


def plan(program: Program, nest: Nest, target: Target, knobs: Walking, usual: Streaming) -> Tiling:
    uses = accesses(program, nest)
    if found := _ending(nest, uses, target) or _tiny(nest, uses):
        return found
    if not (table := _table(nest, uses)):
        return streaming.plan(program, nest, target, usual)
    tiles = [use for use in uses if nest.loops_of(use.load) & {*table.columns}]
    alike = all(use.densest in table.columns for use in tiles if use.nbytes * 8 >= uses[0].nbytes)
    if alike and _rows_are_apart(nest, table):
        return _walk(nest, table, tiles, target, knobs)
    tiling = streaming.plan(program, nest, target, usual)
    long = nest.points > _LARGE and nest.volume(table.rows) >= _IMAGE
    return replace(tiling, efficient=False) if alike and (long or not table.across) else tiling


def _ending(nest: Nest, uses: Sequence[Access], target: Target) -> Tiling | None:
    """Sums of few rows take narrow tiles, so that nearly all of their loads are in flight at once."""
    largest = uses[0]
    kept = sorted(nest.parallel, key=lambda axis: -largest.stride(axis))
    summed = classes(nest, (loop.name for loop in nest.loops if loop.name not in kept), nest.stmts)
    down = [frozenset(), *map(frozenset, summed)]
    plain = all(stmt.loops - {*kept} == nest.carried(stmt) in down and not stmt.along for stmt in nest.stmts)
    if not (plain and summed and largest.densest in kept and largest.buffer.numel >= nest.points):
        return None
    rows, columns = max(map(nest.volume, summed)), nest.volume(kept)
    if rows > _FEW_ROWS or largest.nbytes > _SHARES or any(revisited(nest, group) for group in summed):
        return None
    width = min(max(power_of_two(columns // (2 * target.cores) + 1), _SECTOR), power_of_two(columns), 256)
    height = min(power_of_two(rows), _TILE // width)
    front, back = trailing(nest, tuple(kept), width, uses)
    bands = (Band(front), *(Band(group, "serial", height) for group in summed), Band(back, lanes=width))
    return Tiling(tuple(band for band in bands if band.axes), min(max(width * height // 256, 1), 8))


def _tiny(nest: Nest, uses: Sequence[Access]) -> Tiling | None:
    """Small sums of sums, as a GroupNorm has, take all that they reduce as one tile."""
    summed = classes(nest, (loop.name for loop in nest.loops if loop.name not in nest.parallel), nest.stmts)
    size = math.prod(power_of_two(nest.volume(group)) for group in summed)
    sums = all(stmt.reducer in (None, "sum") and not stmt.along for stmt in nest.stmts)
    if not (sums and len(summed) > 1 and size <= 2 * _TILE and nest.volume(nest.parallel) <= _FEW_ROWS):
        return None
    scattered = uses[0].densest in nest.parallel  # each value is then a sector of its own
    if nest.points > _LARGE // (_SECTOR if scattered else 1) or uses[0].buffer.numel < nest.points:
        return None
    bands = (Band(nest.parallel), *(Band(group, "serial", nest.volume(group)) for group in summed))
    return Tiling(tuple(band for band in bands if band.axes), min(max(size // 256, 1), 8))


def broadcasting(program: Program, nest: Nest, usual: Streaming) -> Tiling | None:
    """A map with several values for each column, or for each row, takes a tile of rows by columns, and so loads and
    combines those once. A flat tile would do that for each element."""
    if nest.points < _LARGE or any(stmt.reducer or stmt.when or stmt.loops != {*nest.extents} for stmt in nest.stmts):
        return None
    uses = accesses(program, nest)
    axes = tuple(sorted(nest.extents, key=lambda axis: -(uses[0].stride(axis) or math.inf)))
    small = [use.load.variables for use in uses if use.nbytes * 64 < uses[0].nbytes and use.load.variables]
    if len(small) < 3 or any(use.densest != axes[-1] for use in uses if use.nbytes * 8 >= uses[0].nbytes):
        return None
    if by_column := [each for each in small if axes[-1] in each]:
        rows = tuple(axis for axis in axes[:-1] if not any(axis in each for each in by_column))
        columns, width = axes[-1:], _width(nest.extents[axes[-1]], 128)
        if len(by_column) < 3 or nest.volume(rows) < 64:
            return None
    else:
        cut = 1 + max(axes.index(axis) for each in small for axis in each)
        rows, columns, width = axes[:cut], axes[cut:], _width(nest.volume(axes[cut:]), usual.tile)
    outer = tuple(axis for axis in axes if axis not in (*rows, *columns))
    bands = (Band(outer), Band(rows, lanes=max(usual.tile // width, 1)), Band(columns, lanes=width))
    warps = min(max(usual.tile // (32 * usual.per_thread), 1), 8)
    return Tiling(tuple(band for band in bands if band.axes), warps) if width >= 32 else None


def _walk(nest: Nest, table: Table, tiles: Sequence[Access], target: Target, knobs: Walking) -> Tiling:
    loads = [use for use in tiles if not use.writes]
    streams = [use for use in loads if use.stride(table.rows[-1])]
    held = power_of_two(nest.volume(table.held))
    # A thread has several rows of a narrow tile, but keeps only one of a weight.
    values = len(streams) + len(table.sums) + (len(loads) - len(streams)) // (2 if held <= 32 * _SECTOR else 1)
    per_thread = min(knobs.walk_per_thread, max(power_of_two(_VALUES // values + 1) // 2, 1))
    size = max(32 * knobs.walk_warps * per_thread, held)
    warps = size // (32 * per_thread)
    across = _width(nest.volume(table.across), size // held)
    height = min(size // (held * across), power_of_two(nest.volume(table.rows)))

    before, walked, tall = _rows(nest, table, loads, height)
    if (
        tall and warps <= _WARPS // 4 and tall[0].count(nest) == 2
    ):  # on an H100, half a token's heads took twice as long
        return _walk(nest, table, tiles, target, replace(knobs, walk_warps=2 * warps))
    after = (*tall, Band(table.across, lanes=across), Band(table.held, "serial", held))
    others = Tiling((before, *after), warps).programs(nest)
    count, resident = walked.count(nest), -(-knobs.walk_resident // warps)
    steps = _steps(count, others, target.cores * resident)
    steps = max(steps, min(-(-_LEAST_ROWS // height), _steps(count, others, target.cores)))

    step_bytes = resident * height * across * sum(use.buffer.itemsize for use in streams)  # for each held column
    wanted = -(-1024 * knobs.walk_ahead // max(step_bytes * nest.volume(table.held), 1))
    ahead = min(max(wanted, 2 * bool(wanted)), 3 * target.shared_bytes // (4 * max(step_bytes, 1) * held))
    bands = (before, replace(walked, steps=steps, dealt=True), *after)
    stages = min(ahead + 1, steps, _STAGES)
    return Tiling(tuple(band for band in bands if band.axes), min(warps, _WARPS), stages, efficient=warps <= _WARPS)


def _rows(nest: Nest, table: Table, loads: Sequence[Access], height: int) -> tuple[Band, Band, list[Band]]:
    """Those that only the grid takes, those that a program walks, and any that are only lanes.

    A program stays within one image if that has operands of its own. Shorter runs of rows that share an operand, as
    the heads of a token share its angles, make one tile. An axis whose size varies is walked by itself, so that the
    size ends the loop.
    """
    rows, last, tall = table.rows, table.rows[-1], []
    varying = tuple(axis for axis in rows if axis in variables(table.sums[0].when))[-1:]
    shared = [axis for axis in rows if any(use.stride(axis) and not use.stride(last) for use in loads)]
    if shared and nest.volume(within := rows[rows.index(shared[-1]) + 1 :]) >= _IMAGE:
        rows, shared = within, []
    if last not in varying and (shared or varying):
        rows, tall = rows[:-1], [Band((last,), lanes=_width(nest.extents[last], height, least=1))]
    walked = Band(varying or rows, lanes=height // math.prod(band.lanes for band in tall))
    taken = {axis for band in (walked, *tall) for axis in band.axes}
    return Band((*table.outer, *(axis for axis in table.rows if axis not in taken))), walked, tall


def _width(columns: int, most: int, least: int = 32) -> int:
    """The widest tile that wastes few lanes past the last column."""
    width = min(power_of_two(columns), most)
    while width > least and -columns % width * 8 > columns:
        width //= 2
    return width


def _steps(count: int, others: int, places: int) -> int:
    """The fewest with which all programs run at once, or a few more if those leave no ragged end."""
    least = -(-count // max(places // others, 1))
    return next((steps for steps in range(least, least + least // 12 + 1) if count % steps == 0), least)

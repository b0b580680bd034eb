"""GPU tilings for nests that are bound by memory: maps, transposes, windows, reductions and scans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.picks import picked_axes
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules import statistics
from hotloop.tools.schedules.bands import Access, Axes, Band, Tiling, accesses, classes, is_final, revisited, trailing
from hotloop.tools.schedules.windows import is_jammed, slides
from hotloop.tools.target import Target

ON_CHIP = 1 << 15  # elements that one program can keep in registers between passes
_WINDOW = 128  # at most this many points are a loop within each thread
_UNROLLED = 32
_NARROWEST = 8  # lanes that fill a sector of memory
_CACHED = 1 << 22  # bytes that stay in the L2 cache while others stream past
_ALONE = 1 << 16  # elements that one program gets through in a few microseconds


@dataclass(frozen=True)
class Streaming:
    tile: int = 2048  # elements of a program's tile
    per_thread: int = 16
    reread: int = 0  # rows up to this long are read twice by one program, the second time from the L2 cache
    interleave: int = 0  # threads take single elements of a lane along which windows slide
    jam: int = 1  # at most so many of those windows, one below the other, are computed from the same loads
    rows: int = 16  # of the tile of a reduction down columns


def plan(program: Program, nest: Nest, target: Target, knobs: Streaming) -> Tiling:
    uses = accesses(program, nest)
    if channels := statistics.channel_axes(nest, uses[0]):
        if len(nest.stmts) == 1:
            return statistics.plan(nest, uses[0], channels, target)
        return replace(_plan(nest, uses, target, knobs), efficient=False)
    return _plan(nest, uses, target, knobs)


def _plan(nest: Nest, uses: Sequence[Access], target: Target, knobs: Streaming) -> Tiling:
    heavy = [use for use in uses if use.nbytes * (64 if use.writes else 8) >= uses[0].nbytes]
    axes = sorted(nest.extents, key=lambda axis: -(uses[0].stride(axis) or math.inf))
    parallel = tuple(axis for axis in axes if axis in nest.parallel)
    dense = [axis for use in sorted(heavy, key=lambda use: use.writes) if (axis := use.densest)]
    inner = classes(nest, (axis for axis in axes if axis not in parallel), nest.stmts)
    sliding = _slides_along_lanes(nest, uses[0])
    single = sliding and bool(knobs.interleave)
    jammed = [group for group in inner if is_jammed(nest, group)]
    inner = [group for group in inner if group not in jammed]
    windows = [group for group in inner if _is_window(nest, group, parallel, () if single else dense)]
    dense = [parallel[-1] if any(axis in group for group in windows) else axis for axis in dense]

    groups = [part for group in (parallel, *inner) if group and group not in windows for part in _apart(group, dense)]
    groups.sort(key=lambda group: any(axis in group for axis in dense))
    transposes = len({*dense} & {*parallel}) > 1 and all(use.buffer.itemsize == 2 for use in heavy)
    budget, per_thread = _tile_size(knobs, bool(windows), bool(jammed) and not sliding, transposes)
    # A small problem takes small tiles, so that it still has a program for each multiprocessor.
    programs = min(4 * target.cores, nest.volume(parallel))
    budget = max(min(budget, power_of_two(math.prod(map(nest.volume, groups)) // programs)), 128)
    lanes = _share(nest, groups, parallel, dense, budget, knobs.rows)

    bands: list[Band] = []
    for group in groups:
        if group[0] not in parallel:
            bands.append(Band(group, "serial", lanes[group]))
        elif lanes[group] == 1:
            bands.append(Band(group))
        else:
            front, back = trailing(nest, group, lanes[group], uses)
            # A large operand that the front axes share is read once from memory if they vary fastest.
            shared = any(use.nbytes > _CACHED and not any(map(use.stride, front)) for use in uses)
            bands += [Band(front), Band(back, lanes=lanes[group], interleaved=single)][:: -1 if shared else 1]
    bands += _window_bands(nest, windows, math.prod(map(nest.volume, jammed)))
    bands += [Band(group, "unroll") for group in jammed]

    size = math.prod(lanes.values())
    warps = min(max(size // (32 * per_thread), 1), 16 if size > 4096 else 8)
    tiling = Tiling(tuple(band for band in bands if band.axes), power_of_two(warps))
    # An axis that nothing reduces ought to be parallel. It is not if an earlier statement does without it.
    if any(all(group[0] not in nest.carried(stmt) for stmt in nest.stmts) for group in inner):
        return replace(tiling, efficient=False)
    return _balanced(nest, tiling, target, knobs, heavy)


def slides_along_lanes(program: Program, nest: Nest) -> bool:
    return bool(nest.stmts[0].reduces) and _slides_along_lanes(nest, accesses(program, nest)[0])


def _slides_along_lanes(nest: Nest, largest: Access) -> bool:
    lane = min(filter(largest.stride, reversed(nest.parallel)), key=largest.stride, default=None)
    taps = nest.carried(nest.stmts[0])
    return lane is not None and nest.volume(taps) <= _WINDOW and slides(nest, lane) and largest.densest in (lane, *taps)


def sums_columns(program: Program, nest: Nest) -> bool:
    """Whether a long reduction runs across the rows of what it reads."""
    stmt = nest.stmts[0]
    long = stmt.reduces and nest.volume(nest.carried(stmt)) > _WINDOW
    return long and accesses(program, nest)[0].densest in nest.parallel


def _tile_size(knobs: Streaming, windows: bool, channels_jammed: bool, narrow_transpose: bool) -> tuple[int, int]:
    """Its elements, and those of each thread."""
    if channels_jammed:  # each element stands for a dozen running sums, and one warp needs no barrier
        return knobs.tile // 16, 4
    if narrow_transpose:  # 64 by 64 elements of 16 bits are whole lines of memory on both sides
        return knobs.tile * 2, knobs.per_thread * 2
    return (knobs.tile // 2, knobs.per_thread // 2) if windows else (knobs.tile, knobs.per_thread)


def _is_window(nest: Nest, group: Axes, parallel: Axes, dense: Sequence[str]) -> bool:
    """A short reduction whose neighbouring results read neighbouring memory, or nearly."""
    scanned = any(stmt.along in group for stmt in nest.stmts)
    wide = any(axis in dense and nest.extents[axis] >= 8 for axis in group)
    small = nest.volume(group) <= _WINDOW and nest.volume(parallel) >= nest.volume(group)
    wide |= not picked_axes(nest).isdisjoint(group)
    return small and not (scanned or wide or revisited(nest, group) or _wants_tree(nest, group))


def _wants_tree(nest: Nest, group: Axes) -> bool:
    """A long running sum drops small terms, and in a small nest there are too few threads to hide its latency."""
    return nest.volume(group) > _UNROLLED and nest.volume(nest.extents) <= 4 * _ALONE


def _window_bands(nest: Nest, windows: Sequence[Axes], unrolled: int) -> list[Band]:
    bands = []
    for axis in reversed([axis for group in windows for axis in group]):
        unrolled *= nest.extents[axis]
        bands.append(Band((axis,), "unroll" if unrolled <= _UNROLLED else "serial"))
    return bands[::-1]


def _apart(group: Axes, dense: Sequence[str]) -> list[Axes]:
    """A transpose needs lanes along both what it reads and what it writes."""
    wanted = list(dict.fromkeys(axis for axis in dense if axis in group))
    if len(wanted) < 2:
        return [group]
    return [tuple(axis for axis in group if axis != wanted[-1]), (wanted[-1],)]


def _share(
    nest: Nest, groups: Sequence[Axes], parallel: Axes, dense: Sequence[str], budget: int, height: int
) -> dict[Axes, int]:
    """Shares a tile's elements out among the groups of axes."""
    full = {group: power_of_two(nest.volume(group)) for group in groups}
    contiguous = [group for group in groups if any(axis in dense for axis in group)]
    reduced = [group for group in groups if group[0] not in parallel]
    lanes = {group: min(full[group], 32) if group in contiguous else 1 for group in groups}
    lanes |= {group: full[group] for group in contiguous if full[group] == 64}  # whole rows of a packed copy
    lanes |= {group: 16 for group in reduced if group not in contiguous and _wants_tree(nest, group)}
    held = lanes | {group: full[group] for group in reduced if revisited(nest, group)}
    if math.prod(held.values()) <= ON_CHIP:
        lanes = held
    else:
        budget = ON_CHIP // 2  # few, large programs, so that the rows in flight fit the L2 cache
    rows = [group for group in contiguous if group in reduced]
    turns = [
        (contiguous, 128),
        (rows, budget),
        (reduced, height),
        (contiguous, budget),
        (reduced, budget),
        (groups, budget),
    ]
    for growing, limit in turns:
        while math.prod(lanes.values()) < budget:
            open_groups = [group for group in growing if lanes[group] < min(full[group], limit)]
            if not open_groups:
                break
            lanes[min(open_groups, key=lanes.__getitem__)] *= 2
    for group in reduced:  # sums that only meet in their results do not share a tile
        beside = [other for other in groups if any({group[0], other[0]} <= stmt.loops for stmt in nest.stmts)]
        if beside == [group]:
            lanes[group] = max(lanes[group], min(full[group], budget))
    return lanes


def _balanced(nest: Nest, tiling: Tiling, target: Target, knobs: Streaming, heavy: Sequence[Access]) -> Tiling:
    """Spreads long reductions over the grid where that is allowed, and says whether the result fills the GPU."""
    windows = [band.axes for band in tiling.bands if band.lanes == 1 and band.count(nest) <= _WINDOW]
    looped = [
        band for band in tiling.bands if band.outer == "serial" and band.count(nest) > 1 and band.axes not in windows
    ]
    programs, work = tiling.programs(nest), nest.points
    if nest.conditional:
        # Its programs usually leave at once, so there should be few of them.
        longest = max(tiling.bands, key=lambda band: band.count(nest) * (band.lanes > 1))
        return _with(tiling, longest, replace(longest, steps=32))
    if not looped:
        return replace(tiling, efficient=work <= programs * _ALONE or programs >= target.cores)

    longest = max(looped, key=lambda band: band.count(nest))
    carriers = [stmt for stmt in nest.stmts if longest.axes[0] in nest.carried(stmt)]
    everywhere = all(longest.axes[0] in stmt.loops for stmt in nest.stmts)
    crowded = programs >= 32 * target.cores
    if everywhere and all(is_final(nest, stmt) for stmt in carriers) and not crowded and longest.count(nest) > 8:
        wanted = 32 * target.cores
        steps = min(power_of_two(max(programs * longest.count(nest) // wanted, 1)), 16)
        stores = any(use.writes for use in heavy)
        return _with(tiling, longest, replace(longest, outer="grid", steps=min(steps, 2) if stores else steps))
    if any(revisited(nest, band.axes) for band in looped):
        return replace(tiling, efficient=crowded and work <= programs * knobs.reread)
    tiling = replace(tiling, efficient=programs >= 8 * target.cores or work <= programs * _ALONE)
    return tiling if any(stmt.along for stmt in nest.stmts) else _narrowed(nest, tiling, longest, target)


def _narrowed(nest: Nest, tiling: Tiling, summed: Band, target: Target) -> Tiling:
    """A few programs that each walk a long sum wait for one load after another. Narrower, taller tiles take fewer."""
    kept = next((band for band in tiling.bands if band.outer == "grid" and band.lanes > _NARROWEST), None)
    if kept is None or summed.count(nest) <= 8:
        return tiling
    factor = min(power_of_two(max(target.cores // tiling.programs(nest), 1)), kept.lanes // _NARROWEST)
    taller = replace(summed, lanes=min(summed.lanes * factor, power_of_two(nest.volume(summed.axes))))
    return _with(_with(tiling, kept, replace(kept, lanes=kept.lanes // factor)), summed, taller)


def _with(tiling: Tiling, old: Band, new: Band) -> Tiling:
    return replace(tiling, bands=tuple(new if band is old else band for band in tiling.bands))

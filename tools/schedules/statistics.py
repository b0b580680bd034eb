"""The GPU tiling for the statistics of a GroupNorm or a BatchNorm on channels-last data."""

import math

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.nest import Nest
from hotloop.tools.schedules.bands import Access, Axes, Band, Tiling
from hotloop.tools.target import Target

_LINE = 128  # bytes
_PIXELS = 32  # of a tile
_MOST_PARTS = 4096
_LARGE = 1 << 21  # points; a smaller nest is bound by its launches


def channel_axes(nest: Nest, image: Access) -> Axes:
    """The axes of a pixel's channels, if a large nest starts by taking their moments over many pixels.

    A group may be a few channels. Reading one group at a time would use a small part of each line of memory.
    """
    stmt, last = nest.stmts[0], image.densest
    if stmt.reducer != "moments" or len(image.buffer.shape) < 4 or image.buffer.contiguous or not last:
        return ()
    reduced, width = nest.carried(stmt), nest.extents[last]
    if image.load not in stmt.loads or nest.points < _LARGE or nest.volume(reduced - {last}) < 8 * _PIXELS:
        return ()
    groups = tuple(axis for axis in nest.parallel if image.stride(axis) == width)
    if last not in reduced:
        return (last,)
    return (groups[0], last) if groups and width * image.buffer.itemsize < _LINE else ()


def plan(nest: Nest, image: Access, channels: Axes, target: Target) -> Tiling:
    """Each channel gets moments of its own. Each step folds its tile, so a program is one warp and needs no barrier."""
    reduced, count = nest.carried(nest.stmts[0]), nest.volume(channels)
    others = sorted((axis for axis in nest.extents if axis not in channels), key=lambda axis: -image.stride(axis))
    images, pixels = (tuple(axis for axis in others if (axis in reduced) == summed) for summed in (False, True))
    width = min(power_of_two(count), _LINE // image.buffer.itemsize, max(math.gcd(count, _LINE), 32))
    tiles = nest.points // (width * _PIXELS)
    steps = power_of_two(max(tiles // (16 * target.cores), 1))
    bands = (Band(images), Band(pixels, lanes=_PIXELS, steps=steps), Band(channels, lanes=width))
    return Tiling(tuple(band for band in bands if band.axes), warps=1)


def merging(nest: Nest, target: Target) -> Tiling | None:
    """For the moments that another kernel's tiles have left. A program takes all those of a channel in one step."""
    stmt, parts = nest.stmts[0], nest.carried(nest.stmts[0])
    if stmt.reducer != "moments" or not stmt.values[0].loads or not nest.parallel or nest.volume(parts) > _MOST_PARTS:
        return None
    if any(each.loops != {*nest.parallel} for each in nest.stmts[1:]):
        return None
    count = power_of_two(nest.volume(parts))
    channels = min(power_of_two(-(-nest.volume(nest.parallel) // (2 * target.cores))), _MOST_PARTS // count)
    bands = (Band(nest.parallel, lanes=channels), Band(nest.ordered(parts), "serial", count))
    return Tiling(bands, warps=min(max(count * channels // 256, 1), 8))

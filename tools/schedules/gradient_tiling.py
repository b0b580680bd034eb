"""GPU tilings for the kernels of a chain's backward: rows on the grid, and a pipeline over what is summed."""

from collections.abc import Sequence
from dataclasses import replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.expr import Load, Var, substitute
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules.bands import Band, Tiling
from hotloop.tools.schedules.chain_tiling import Chaining, Shape, dot_format, require_one_pass
from hotloop.tools.schedules.script import Knobs, Space
from hotloop.tools.target import Target

_LEAST_STEPS = 8  # of a part of a split sum
_WAVES = 8  # programs for each core, of a sum that is split
SPACE: Space = {
    "dq_m": (64, 128),
    "dq_n": (16, 32, 64, 128),
    "dq_stages": (1, 2, 3, 4),
    "dq_warps": (4, 8),
    "dkv_m": (64, 128),
    "dkv_n": (16, 32, 64, 128),
    "dkv_stages": (1, 2, 3, 4),
    "dkv_warps": (4, 8),
}
# In the order of SPACE, by the bytes of a key and its value. They start from the tiles of FlexAttention's backward and
# of Triton's tutorial. Four warps come first: with eight, ptxas often runs the products one at a time.
_TILES = {
    256: [(64, 64, 3, 4, 64, 64, 3, 4), (64, 64, 4, 4, 64, 32, 4, 4), (128, 32, 3, 4, 128, 32, 3, 4)],
    512: [(64, 64, 3, 4, 64, 64, 2, 4), (64, 64, 3, 4, 64, 32, 3, 4), (128, 64, 3, 8, 128, 64, 3, 8)],
    4096: [(128, 32, 3, 8, 64, 32, 2, 4), (64, 32, 2, 4, 64, 16, 2, 4), (64, 64, 2, 4, 128, 16, 2, 8)],
}
# A step's product of float32 operands is scaled before it is added, so it needs registers of its own.
_FLOAT32 = [(64, 32, 2, 4, 64, 16, 2, 4), (128, 32, 2, 8, 128, 16, 2, 8), (64, 64, 2, 4, 64, 32, 2, 4)]


def seeds(forward: Sequence[Knobs], width: int, narrow: bool) -> list[Knobs]:
    """The forward's settings, with tiles for the backward."""
    tiles = next(tiles for most, tiles in _TILES.items() if width <= most) if narrow else _FLOAT32
    first, *others = (dict(zip(SPACE, tile, strict=True)) for tile in tiles)
    usual = forward[width > 512]  # a wide forward that also stores its result for the backward may not fit 128 rows
    found = [{**forward[0], **first}, {**forward[1], **first}, *({**usual, **tile} for tile in others)]
    return [*found, {**forward[0], **others[0], "skip": "biases"}, {**forward[-1], **others[0]}]


def plan(program: Program, nest: Nest, found: Shape, target: Target, knobs: Chaining) -> Tiling:
    own = frozenset().union(*(parts.stmt.loops for parts in (*found.firsts, *found.seconds)))
    halves = tuple(axis for axis, extent in nest.extents.items() if axis not in own and extent == 2)
    require_one_pass(nest, found, halves)
    kind = "dkv" if len(found.seconds) > 1 else "dq"
    height, width, stages, warps = (getattr(knobs, f"{kind}_{name}") for name in ("m", "n", "stages", "warps"))
    *groups, keys = sorted(found.keys, key=nest.extents.__getitem__)
    height, width = (min(n, power_of_two(nest.extents[axis])) for n, axis in ((height, found.rows[-1]), (width, keys)))
    formats = [dot_format(program, parts, knobs.arithmetic) for parts in (*found.firsts, *found.seconds)]
    rows, heads = Band(found.rows[-1:], lanes=height), [Band((axis,)) for axis in (*found.batch, *found.rows[:-1])]
    depths = [
        Band(parts.summed, "serial", nest.volume(parts.summed), dot=format)
        for parts, format in zip(found.firsts, formats, strict=False)
    ]
    if found.seconds:
        loop = Band((keys,), "pipeline", width, dot=formats[-1])
        columns = dict.fromkeys(tuple(a for a in found.values if a in parts.stmt.loops) for parts in found.seconds)
        outer = [*_with_rows(nest, heads, rows, target, knobs), *(Band((axis,), "serial") for axis in groups)]
        inner = [*depths, *(Band(axes, "serial", nest.volume(axes)) for axes in columns)]
        inner += [Band((axis,), "unroll") for axis in halves]
    else:
        outer, loop, inner = _without_seconds(nest, heads, rows, Band((keys,), lanes=width), depths)

    programs, steps = Tiling((*outer, *inner), warps).programs(nest), loop.count(nest)
    parts = min(_WAVES * target.cores // programs, steps // _LEAST_STEPS) if loop.outer == "pipeline" else 1
    splits = parts > 1 and programs < (target.cores if found.seconds else _WAVES * target.cores // 2)
    ends = any(keys not in stmt.loops for stmt in nest.stmts)
    if splits and not ends:
        parts = next((count for count in range(parts, parts // 2, -1) if steps % count == 0), parts)
        loop = replace(loop, outer="grid", steps=-(-steps // parts))
        outer = outer if found.seconds else [loop, *outer]  # programs that run together read the same operands
    bands = tuple(dict.fromkeys([*outer, loop, *inner]))
    if steps == 1 and found.seconds and not groups:
        longest = max((band for band in bands if band.outer == "grid"), key=lambda band: band.count(nest))
        each = max(min(knobs.chain_steps, programs // (8 * target.cores)), 1)
        bands = tuple(replace(band, steps=each) if band is longest else band for band in bands)

    kept, streamed = _bytes(program, nest, found, loop, {found.rows[-1]: height, keys: width})
    across = sum(power_of_two(nest.volume(set(found.values) & parts.stmt.loops)) for parts in found.seconds)
    warps = max(min(warps, height // 16), 8 if height * across > 1 << 14 else 4)
    room = (target.shared_bytes - 4096 - kept) // max(streamed, 1)
    if warps == 4 and (beside := (target.shared_bytes // 2 - kept) // max(streamed, 1)) > 1:
        room = beside  # a second program computes its exponents while this one waits for a product
    return Tiling(bands, warps, max(min(stages, room), 1), first_lanes=found.rows[-1:], efficient=not (splits and ends))


def _with_rows(nest: Nest, heads: list[Band], rows: Band, target: Target, knobs: Chaining) -> list[Band]:
    """Under a mask, a grid of few waves ends sooner if the longest rows of all heads start first."""
    masked = any(stmt.when for stmt in nest.stmts)
    if masked and Tiling((*heads, rows), 4).programs(nest) <= 4 * target.cores:
        return [rows, *heads]
    place = max(len(heads) - knobs.chain_across * masked, 0)
    return [*heads[:place], rows, *heads[place:]]


def _without_seconds(
    nest: Nest, heads: list[Band], rows: Band, keys: Band, depths: list[Band]
) -> tuple[list[Band], Band, list[Band]]:
    """The bands before the loop, the loop, and the bands after it. It is over the keys, or over what shares a bias."""
    others = nest.stmts[len(depths) :]
    scores = {axis for band in (*heads, rows, keys) for axis in band.axes}
    if len({nest.carried(stmt) for stmt in others}) != 1 or any(stmt.loops != scores or stmt.along for stmt in others):
        raise Illegal("without a second product, all that follows the scores must sum them alike")
    summed = nest.carried(others[0])
    kept = [band for band in heads if summed.isdisjoint(band.axes)]
    serial = [replace(band, outer="serial") for band in (*heads, rows, keys) if not summed.isdisjoint(band.axes)]
    tiles = [band for band in (rows, keys) if summed.isdisjoint(band.axes)]
    if not serial:
        return [*kept, rows], keys, depths
    *before, loop = serial if len(tiles) < 2 else sorted(serial, key=lambda band: band.count(nest))
    return [*kept, *tiles, *before], replace(loop, outer="pipeline"), depths


def _bytes(program: Program, nest: Nest, found: Shape, loop: Band, lanes: dict[str, int]) -> tuple[int, int]:
    """Of shared memory, for the tiles that stay and for those of one step. Products that read one tile share it."""
    features = {axis: power_of_two(nest.extents[axis]) for axis in (*found.depths, *found.values)}
    widths, tiles = lanes | features, dict[Load, int]()
    for load in (load for stmt in nest.stmts if loop.axes[0] in stmt.loops or stmt.reduces for load in stmt.loads):
        sides = [widths[axis] for axis in load.variables if axis in widths]
        if len(sides) == 2 and load.name not in nest.writers:
            alike = tuple(substitute(position, dict.fromkeys(features, Var(""))) for position in load.index)
            tiles[Load(load.name, alike)] = sides[0] * sides[1] * program.buffers[load.name].itemsize
    streamed = sum(size for load, size in tiles.items() if loop.axes[0] in load.variables)
    return sum(tiles.values()) - streamed, streamed

"""GPU tilings for a nest that chains products: rows on the grid, and a pipeline over the keys."""

from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, is_product, weighted
from hotloop.tools.ir.expr import Var
from hotloop.tools.ir.program import Illegal, Nest, Program
from hotloop.tools.ir.spans import Spans
from hotloop.tools.moves import (
    ListTiles,
    Reverse,
)
from hotloop.tools.moves.tile_lists import TILE
from hotloop.tools.schedules.bands import Axes, Band, Tiling, tile
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import format_of
from hotloop.tools.target import Target


@dataclass(frozen=True)
class Chaining:
    chain_m: int = 64  # rows of a tile of scores
    chain_n: int = 64  # and its columns, the keys
    chain_stages: int = 3
    chain_warps: int = 4
    chain_tma: int = 0  # as `hardware.Choices.tma`
    chain_steps: int = 1  # tiles for each program, when one holds all the keys
    chain_across: int = 0  # programs go through the heads before the rows, so that the shortest rows end the grid
    skip: str = "bounds"  # bounds: by comparisons of indices alone; list: by any mask; biases: by a float tensor too
    arithmetic: str = "f16x3"


@dataclass(frozen=True)
class Shape:
    """The axes of a chain."""

    firsts: tuple[Contraction, ...]
    seconds: tuple[Contraction, ...]
    batch: Axes
    rows: Axes
    keys: Axes
    depths: Axes
    values: Axes


def shape(nest: Nest) -> Shape | None:
    """If the nest is a chain."""
    sums = (weighted(nest, stmt) for stmt in nest.stmts)
    found = [parts for stmt in sums if is_product(stmt) and (parts := contraction(nest, stmt)).rows and parts.columns]
    firsts = tuple(parts for parts in found if parts.stmt.reads.isdisjoint(nest.writes))
    seconds = tuple(parts for parts in found if parts not in firsts)
    if not (firsts and seconds) or len({parts.summed for parts in seconds}) > 1:
        return None
    keys, scores = seconds[0].summed, firsts[0].stmt.loops.difference(firsts[0].summed)
    rows = firsts[0].columns if set(keys) <= set(firsts[0].rows) else firsts[0].rows
    rows = tuple(axis for axis in rows if all(axis in (*each.rows, *each.columns) for each in (*firsts, *seconds)))
    depths = nest.ordered({axis for parts in firsts for axis in parts.summed})
    values = nest.ordered({axis for parts in seconds for axis in parts.stmt.loops - scores})
    if not (rows and all(set(keys) <= set(each.rows) or set(keys) <= set(each.columns) for each in firsts)):
        return None
    return Shape(firsts, seconds, nest.ordered(scores.difference(rows, keys)), rows, keys, depths, values)


def plan(program: Program, nest: Nest, found: Shape, target: Target, knobs: Chaining) -> Tiling:
    ending = [stmt for stmt in nest.stmts if stmt.loops.isdisjoint(found.keys)]
    outer = {*found.batch, *found.rows}
    if any(
        stmt.along or not outer <= stmt.loops - nest.carried(stmt) or not stmt.loops <= {*outer, *found.values}
        for stmt in ending
    ):
        raise Illegal("what follows a chain may only map its rows, and map or reduce its columns")
    if len(found.depths) != len(found.firsts) or nest.stmts[len(nest.stmts) - len(ending) :] != tuple(ending):
        raise Illegal("a chain makes one pass over its keys")
    # A mask or a bias that tells rows apart needs them as they are, and not merged with a group of heads.
    apart = any(stmt.when for stmt in nest.stmts) or nest.extents[found.rows[-1]] >= 512
    front, rows = (found.rows[:-1], found.rows[-1:]) if apart else ((), found.rows)
    height, width = (
        min(block, power_of_two(nest.volume(axes)))
        for block, axes in ((knobs.chain_m, rows), (knobs.chain_n, found.keys))
    )

    def format(parts: Contraction) -> str:
        stored = (each for each in parts.operands if nest.writes.isdisjoint(load.name for load in each.loads))
        return max((format_of(program, each, knobs.arithmetic) for each in stored), key=len, default=knobs.arithmetic)

    columns = [tuple(axis for axis in found.values if axis in parts.stmt.loops) for parts in found.seconds]
    heads = [Band((axis,)) for axis in (*found.batch, *front)]
    place = max(len(heads) - knobs.chain_across * any(stmt.when for stmt in nest.stmts), 0)
    bands = [
        *heads[:place],
        Band(rows, lanes=height),
        *heads[place:],
        Band(found.keys, "pipeline", width, dot=format(found.seconds[0])),
        *(Band(parts.summed, "serial", nest.volume(parts.summed), dot=format(parts)) for parts in found.firsts),
        *(Band(axes, "serial", nest.volume(axes)) for axes in dict.fromkeys(columns)),
    ]
    if nest.volume(found.keys) <= width:  # what its tiles share, such as a bias or the keys, is then loaded once
        longest = max((band for band in bands if band.outer == "grid"), key=lambda band: band.count(nest))
        steps = max(min(knobs.chain_steps, Tiling(tuple(bands), 4).programs(nest) // (8 * target.cores)), 1)
        bands[bands.index(longest)] = replace(longest, steps=steps)
    depth, across = (
        sum(power_of_two(band.lanes) for band in bands if band.axes[0] in axes) for axes in (found.depths, found.values)
    )
    itemsize = 4 if format(found.seconds[0]) == "f16x3" else 2
    room = (target.shared_bytes - 2048 - height * depth * itemsize) // (width * (depth + across) * itemsize)
    warps = max(min(knobs.chain_warps, height // 16), 8 if height * across > 1 << 14 else 4)
    return Tiling(tuple(bands), warps, max(min(knobs.chain_stages, room), 1))


def tiled(script: Script, at: str, found: Shape, tiling: Tiling, knobs: Chaining) -> Script:
    script = tile(script, at, tiling)
    nest = script.nest(at)
    keys = next((loop for loop in nest.loops if loop.kind == "pipeline"), None)
    if not (keys and (tests := ListTiles.tests(nest, keys.name))):
        return script
    grid = {loop.name for loop in nest.loops if loop.kind == "grid"}
    solved = all(map(Spans(script.program, nest, keys, grid).solves, tests))
    # Under a causal mask the last rows take longest, so they start first.
    rows = nest.ordered(grid & nest.loops_of(*tests) & nest.loops_of(Var(found.rows[-1])))
    script = script.then(*(Reverse(at, name) for name in rows))
    if knobs.skip == "bounds" or solved:
        return script
    start, script = script.program.position(script.nest(at)), script.then(ListTiles(at, keys.name))
    for step in script.program.steps[start : script.program.position(script.nest(at))]:
        assert isinstance(step, Nest)
        script = tile(script, step.stmts[0].name, _before_the_chain(step))
    return script


def _before_the_chain(nest: Nest) -> Tiling:
    """A warp counts the entries of one tile, and a program lists the tiles of one row."""
    grid = [Band((axis,)) for axis in nest.parallel]
    inner = [axis for axis in nest.extents if axis not in (*nest.parallel, TILE.name)]
    if TILE.name in nest.parallel:
        lanes = (Band((axis,), "serial", nest.extents[axis] if axis == inner[-1] else 16) for axis in inner)
        return Tiling((*grid, *lanes), 1)
    count = nest.extents[TILE.name]
    lanes = (Band((axis,), "serial", max(8192 // power_of_two(count), 1)) for axis in inner)
    return Tiling((*grid, Band((TILE.name,), "serial", count), *lanes), 8)

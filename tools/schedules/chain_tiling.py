"""GPU tilings for a nest that chains products: rows on the grid, and a pipeline over the keys."""

from dataclasses import dataclass, replace
from functools import partial

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, is_product, weighted
from hotloop.tools.ir.expr import Var
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.spans import Spans
from hotloop.tools.moves import (
    ListTiles,
    Reverse,
)
from hotloop.tools.moves.tile_lists import TILE
from hotloop.tools.schedules import short_chains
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
    dq_m: int = 64  # as chain_m and so on, for a backward's kernels with at most one second product
    dq_n: int = 64
    dq_stages: int = 3
    dq_warps: int = 4
    dkv_m: int = 64  # and for those with more. Their rows are keys, and their loop is over the queries
    dkv_n: int = 32
    dkv_stages: int = 3
    dkv_warps: int = 4
    one_tile: int = 0  # the backward of a short chain is one kernel, with dq_stages


WIDEST = 256  # of a head: the first product's depth, and the second's columns


@dataclass(frozen=True)
class Shape:
    """The axes of a chain. In a backward pass it may have no second product, and only sum what its first ones give."""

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
    products = [contraction(nest, stmt) for stmt in sums if is_product(stmt)]
    found = [parts for parts in products if parts.rows and parts.columns]
    if lone := not found and any(stmt.reducer == "softmax" and stmt.values[1].loads for stmt in nest.stmts):
        found = [parts for parts in products if parts.depth and (parts.rows or parts.columns)]  # of one row
    firsts = tuple(parts for parts in found if parts.stmt.reads.isdisjoint(nest.writes))
    seconds = tuple(parts for parts in found if parts not in firsts)
    if len(firsts) > 1 and not (seconds or lone):
        return _without_seconds(nest, firsts)
    if not (firsts and seconds) or len({parts.summed for parts in seconds}) > 1:
        return None
    keys, scores = seconds[0].summed, firsts[0].stmt.loops.difference(firsts[0].summed)
    rows = firsts[0].columns if set(keys) <= set(firsts[0].rows) else firsts[0].rows
    rows = tuple(axis for axis in rows if all(axis in (*each.rows, *each.columns) for each in (*firsts, *seconds)))
    depths = nest.ordered({axis for parts in firsts for axis in parts.summed})
    values = nest.ordered({axis for parts in seconds for axis in parts.stmt.loops - scores})
    if not ((rows or lone) and all(set(keys) <= set(each.rows) or set(keys) <= set(each.columns) for each in firsts)):
        return None
    return Shape(firsts, seconds, nest.ordered(scores.difference(rows, keys)), rows, keys, depths, values)


def _without_seconds(nest: Nest, firsts: tuple[Contraction, ...]) -> Shape | None:
    first, depths = firsts[0], nest.ordered({axis for parts in firsts for axis in parts.summed})
    scores = {parts.stmt.loops.difference(parts.summed) for parts in firsts}
    if len(depths) != len(firsts) or len(scores) > 1 or any(nest.extents[axis] > WIDEST for axis in depths):
        return None
    summed = nest.carried(nest.stmts[-1])
    rows, keys = sorted((first.rows[-1:], first.columns[-1:]), key=summed.issuperset)
    return Shape(firsts, (), nest.ordered(scores.pop().difference(rows, keys)), rows, keys, depths, ())


def dot_format(program: Program, parts: Contraction, arithmetic: str) -> str:
    stored = (each for each in parts.operands if parts.nest.writes.isdisjoint(load.name for load in each.loads))
    return max((format_of(program, each, arithmetic) for each in stored), key=len, default=arithmetic)


def require_one_pass(nest: Nest, found: Shape, parts: Axes = ()) -> None:
    """`parts` are further axes of what follows the chain."""
    ending = [stmt for stmt in nest.stmts if stmt.loops.isdisjoint(found.keys)]
    outer, inner = {*found.batch, *found.rows}, {*found.values, *parts}
    if any(
        stmt.along or not outer <= stmt.loops - nest.carried(stmt) or not stmt.loops <= outer | inner for stmt in ending
    ):
        raise Illegal("what follows a chain may only map its rows, and map or reduce its columns")
    if len(found.depths) != len(found.firsts) or nest.stmts[len(nest.stmts) - len(ending) :] != tuple(ending):
        raise Illegal("a chain makes one pass over its keys")


def plan(program: Program, nest: Nest, found: Shape, target: Target, knobs: Chaining) -> Tiling:
    require_one_pass(nest, found)
    # A mask or a bias that tells rows apart needs them as they are, and not merged with a group of heads.
    apart = any(stmt.when for stmt in nest.stmts) or nest.extents[found.rows[-1]] >= 512
    front, rows = (found.rows[:-1], found.rows[-1:]) if apart else ((), found.rows)
    height, width = (
        min(block, power_of_two(nest.volume(axes)))
        for block, axes in ((knobs.chain_m, rows), (knobs.chain_n, found.keys))
    )
    format = partial(dot_format, program, arithmetic=knobs.arithmetic)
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
        longest = short_chains.walked(program, nest, bands, (found.rows[-1], *found.keys))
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
    spans = Spans(script.program, nest, keys, grid)
    solved = all(map(spans.solves, tests))
    # Under a causal mask the last queries take longest, so they start first. Of the keys, the first ones do.
    rows = nest.ordered(grid & nest.loops_of(*tests) & nest.loops_of(*map(Var, found.rows[-1:])))
    if in_backward(script.program, nest) and not spans.common(*filter(None, map(spans.live, tests))).stop.variables:
        rows = ()
    script = script.then(*(Reverse(at, name) for name in rows))
    if knobs.skip == "bounds" or solved:
        return script
    start, script = script.program.position(script.nest(at)), script.attempt(ListTiles(at, keys.name)) or script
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

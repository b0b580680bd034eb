"""Chains whose scores fit one tile, as those of attention in windows do. A program walks a batch of them.

The backward is then one kernel: it holds all the rows and all the keys, so it can sum over either.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of, is_product
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Regroup
from hotloop.tools.schedules.bands import Axes, Band, Tiling, accesses
from hotloop.tools.schedules.script import Knobs, Script
from hotloop.tools.target import Target

TILE = 64  # rows, keys, and features of a head. With more, the backward's tiles would not fit the registers
_RESIDENT = 2  # programs of a backward on each multiprocessor
_START = 3  # steps that take as long as a program's first loads and last stores


def fits(program: Program, first: Contraction, second: Contraction) -> bool:
    sides = (each.nest.volume(axes) for each in (first, second) for axes in (each.rows, each.columns, each.depth))
    narrow = all(dtype_of(program, operand) != "f32" for operand in first.operands)
    return narrow and max(sides) <= TILE and not program.sizes


def seeds(usual: Sequence[Knobs]) -> list[Knobs]:
    """Of the usual ones, the first stays, and the last with its accurate functions."""
    whole: Knobs = {**usual[0], "one_tile": 1}
    return [whole, {**whole, "dq_stages": 2}, {**usual[0], "one_tile": 0}, {**usual[-1], "one_tile": 1}]


def with_periods_apart(script: Script, at: str, batch: Axes, scores: Axes) -> Script:
    """A mask that repeats along the batch gets an axis of its own, so that a program can stay with one tile of it."""
    program, nest = script.program, script.nest(at)
    for load in _biases(program, nest, scores):
        reader = nest.with_stmts([replace(nest.stmts[0], values=(load,))])
        for move in (move for move in Regroup.proposals(program, reader) if move.loop in batch):
            script = script.attempt(move) or script
    return script


def walked(program: Program, nest: Nest, bands: Sequence[Band], scores: Axes) -> Band:
    """The longest band of the grid, of those along which the fewest biases change."""
    biases = [nest.loops_of(load) for load in _biases(program, nest, scores)]
    grid = [band for band in bands if band.outer == "grid"]
    long = [band for band in grid if band.count(nest) >= 8] or grid
    return max(long, key=lambda band: (-sum(not each.isdisjoint(band.axes) for each in biases), band.count(nest)))


def _biases(program: Program, nest: Nest, scores: Axes) -> list[Load]:
    return [use.load for use in accesses(program, nest) if not use.writes and {*scores} <= use.load.variables]


@dataclass(frozen=True)
class Backward:
    firsts: tuple[Contraction, ...]
    batch: Axes
    scores: Axes  # the rows and the keys


def backward_of(nest: Nest) -> Backward | None:
    """If some of the nest's products sum over the rows of its scores, and some over their keys."""
    products = [contraction(nest, stmt) for stmt in nest.stmts if is_product(stmt)]
    products = [parts for parts in products if parts.rows and parts.columns]
    firsts = tuple(parts for parts in products if parts.stmt.reads.isdisjoint(nest.writes))
    summed = {parts.summed for parts in products if parts not in firsts}
    if not firsts or summed != {firsts[0].rows, firsts[0].columns} or any(len(axes) > 1 for axes in summed):
        return None
    return Backward(firsts, firsts[0].batch, (*firsts[0].rows, *firsts[0].columns))


def require_tiles(nest: Nest, found: Backward) -> None:
    inner = [axis for axis in nest.extents if axis not in found.batch]
    for stmt in nest.stmts:
        waited = not nest.reads.isdisjoint(stmt.targets) and not nest.carried(stmt).isdisjoint(found.batch)
        tile = stmt.loops.intersection(inner)
        if stmt.along or waited or not {*found.batch} <= stmt.loops or len(tile) > 2 + is_product(stmt):
            raise Illegal("what follows a short chain's backward must take its tiles one by one")
    if any(nest.extents[axis] > TILE for axis in inner):
        raise Illegal(f"a short chain has no axis of over {TILE}, but for its batch")


def plan(program: Program, nest: Nest, found: Backward, target: Target, stages: int) -> Tiling:
    require_tiles(nest, found)
    depths = {axis for parts in found.firsts for axis in parts.summed}
    inner = [axis for axis in nest.extents if axis not in found.batch]
    format = dtype_of(program, found.firsts[0].operands[0])
    bands = [Band((axis,)) for axis in found.batch]
    if bands:
        band, programs = walked(program, nest, bands, found.scores), nest.volume(found.batch)
        count = band.count(nest)

        def time(steps: int) -> int:
            waves = math.ceil(programs // count * -(-count // steps) / (_RESIDENT * target.cores))
            return waves * (steps + _START)

        bands[bands.index(band)] = replace(band, steps=min(range(1, min(count, 128) + 1), key=time))
    for axis in (*found.scores, *(axis for axis in inner if axis not in found.scores)):
        bands.append(
            Band((axis,), "serial", nest.extents[axis], dot=format if axis in (*depths, *found.scores) else None)
        )
    return Tiling(tuple(bands), 4, stages)

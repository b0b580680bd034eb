"""The GPU schedule of writes and sums by index."""

import itertools
from dataclasses import dataclass

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.program import Nest, Program, Step
from hotloop.tools.ir.scatters import colliding_in
from hotloop.tools.moves import Together
from hotloop.tools.moves.base import covers
from hotloop.tools.schedules.bands import Band, Tiling
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Target

_SHORT = 1 << 24  # points of a nest beside whose time a launch still shows
_THREADS = 128
_VECTOR = 4  # floats of one atomic


@dataclass(frozen=True)
class Summing:
    neighbours: int = 32  # positions that a thread takes in turn, and sums in registers while they are equal
    columns: int = 128  # of a tile. All positions are done for these before the next, which then fit the L2 cache


def plan(program: Program, nest: Nest, target: Target, knobs: Summing) -> Tiling | None:
    """For a scatter's sum and what is only elementwise before it."""
    if not any(stmt.scatter == "sum" for stmt in nest.stmts):
        return None
    rows = nest.ordered(colliding_in(program, nest))
    if not rows or any(stmt.reducer or stmt.loops != nest.stmts[0].loops for stmt in nest.stmts):
        return None
    others = [loop.name for loop in nest.loops if loop.name not in rows]
    columns = tuple(name for name in others if nest.ordered({name, rows[-1]})[-1] == name)
    width = min(power_of_two(nest.volume(columns)), knobs.columns)
    if width < _VECTOR:  # a thread's steps would each load a sector of their own
        return None
    height = max(_THREADS * _VECTOR // width, 1)
    steps = min(knobs.neighbours, power_of_two(nest.points // (height * width * 16 * target.cores) + 1))
    positions = Band(rows, lanes=height, steps=steps, consecutive=steps > 1)
    bands = (Band(tuple(name for name in others if name not in columns)), Band(columns, lanes=width), positions)
    return Tiling(tuple(band for band in bands if band.axes), _THREADS // 32, first_lanes=rows)


def in_few_launches(script: Script) -> Script:
    """A write to a cache is shorter than a launch, so it shares one with the short nests around it."""
    program = script.program
    if program.cotangents:
        return script
    runs = [[*run] for short, run in itertools.groupby(program.steps, _is_short) if short]
    for run in ([step for step in run if isinstance(step, Nest)] for run in runs):
        if run[1:] and any(_writes_in_part(program, nest) for nest in run):
            script = script.attempt(Together(*map(script.program.label, (run[0], run[-1])))) or script
    return script


def _is_short(step: Step) -> bool:
    if not isinstance(step, Nest) or step.approximate or step.conditional:
        return False
    return step.points <= _SHORT and all(loop.kind != "dot" for loop in step.loops)


def _writes_in_part(program: Program, nest: Nest) -> bool:
    changes = (stmt for stmt in nest.stmts if stmt.name in program.inputs)
    return any(stmt.scatter or not covers(program, nest, stmt.store) for stmt in changes)

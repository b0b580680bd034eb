"""The GPU schedule of writes and sums by index."""

import itertools
from dataclasses import replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.nest import Nest, fresh
from hotloop.tools.ir.ordering import orderings
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.picks import picked_axes
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.scatters import colliding_in
from hotloop.tools.moves import Inline, SumRuns, Together
from hotloop.tools.moves.base import covers
from hotloop.tools.schedules import streaming
from hotloop.tools.schedules.bands import Band, Tiling
from hotloop.tools.schedules.runs import Summing, sums_runs
from hotloop.tools.schedules.script import Script, Strategy
from hotloop.tools.target import Target

_SHORT = 1 << 24  # points of a nest beside whose time a launch still shows
_THREADS = 128
_VECTOR = 4  # floats of one atomic
_SINGLE = streaming.Streaming(tile=512, per_thread=4)
_WORTH_MARKING = 1 << 22  # points of a sum that takes longer than the launches which find its runs
_RUNS = {"run_columns": (32, 64, 128, 256), "run_terms": (4, 8, 16), "run_rows": (1, 2, 4, 8)}
_RUN_SEEDS = [(128, 8, 2), (64, 4, 4), (128, 4, 1), (64, 8, 4)]  # in that order
_ATOMICS = {"scatter_columns": (32, 64, 128), "neighbours": (1, 8, 32, 128)}
_ATOMIC_SEEDS = [(128, 32), (32, 8)]


def with_knobs(program: Program, strategies: list[Strategy], library: Strategy) -> list[Strategy]:
    """The first strategy tries ways to sum by index. A bag may also be left to the library."""
    forward = [nest for nest in program.nests if not in_backward(program, nest)]
    sums = [nest for nest in forward if _sums_rows(program, nest)]
    bags = any(sums_runs(program, nest) for nest in forward)
    if not (sums or bags):
        return strategies
    large = (program.label(nest) for nest in sums if nest.points >= _WORTH_MARKING)
    marked = any(Script(program).attempt(SumRuns(at)) for at in large)
    by_runs = [dict(zip(_RUNS, seed, strict=True), runs=int(marked)) for seed in _RUN_SEEDS if marked or bags]
    atomic = [dict(zip(_ATOMICS, seed, strict=True), runs=0) for seed in _ATOMIC_SEEDS if sums]
    ways = [*by_runs[:2], *atomic, *by_runs[2:]]
    space = {**(_RUNS if by_runs else {}), **(_ATOMICS if sums else {}), "runs": (0, 1)[: 1 + marked]}
    usual = {knob: value for knob, value in vars(Summing()).items() if knob in space}
    found: list[Strategy] = []
    for each in strategies:
        seeds = [{**seed, **usual, **ways[0]} for seed in each.seeds]
        if not found:  # products need tries of their own
            seeds[1:1] = ({**seeds[0], **way} for way in ways[1 : 3 if "stages" in each.space else None])
        found.append(replace(each, space={**each.space, **space}, seeds=tuple(seeds)))
    return found + [library] * (bags and all(each.name != library.name for each in found))


def in_runs(script: Script) -> Script:
    for nest in [nest for nest in script.program.nests if _sums_rows(script.program, nest)]:
        start = fresh(f"{nest.stmts[0].name}_start", script.program.buffers)
        if marked := script.attempt(SumRuns(script.program.label(nest))):
            script = marked.attempt(Inline(start)) or marked
    return script


def _sums_rows(program: Program, nest: Nest) -> bool:
    summed = any(stmt.scatter == "sum" for stmt in nest.stmts) and colliding_in(program, nest)
    return bool(summed) and nest.points >= _VECTOR * nest.volume(colliding_in(program, nest))


def plan(program: Program, nest: Nest, target: Target, knobs: Summing) -> Tiling | None:
    """For a scatter's sum and what is only elementwise before it, and for a scatter that has no vectors to write."""
    extreme = len(nest.stmts) == 1 and nest.stmts[0].scatter in ("max", "min")
    if (len(nest.loops) == 1 or extreme) and colliding_in(program, nest):
        tiling = streaming.plan(program, nest, target, _SINGLE)
        return replace(tiling, bands=tuple(replace(band, interleaved=band.lanes > 1) for band in tiling.bands))
    if not any(stmt.scatter == "sum" for stmt in nest.stmts):
        return None
    rows = nest.ordered(colliding_in(program, nest))
    if not rows or any(stmt.reducer or stmt.loops != nest.stmts[0].loops for stmt in nest.stmts):
        return None
    others = [loop.name for loop in nest.loops if loop.name not in rows]
    columns = tuple(name for name in others if nest.ordered({name, rows[-1]})[-1] == name)
    width = min(power_of_two(nest.volume(columns)), knobs.scatter_columns)
    if width < _VECTOR:  # a thread's steps would each load a sector of their own
        return None
    height = max(_THREADS * _VECTOR // width, 1)
    steps = power_of_two(nest.points // (height * width * 16 * target.cores) + 1)
    steps = min(steps, 8 * knobs.neighbours if nest.conditional else knobs.neighbours)  # most such programs just leave
    positions = Band(rows, lanes=height, steps=steps, consecutive=steps > 1)
    bands = (Band(tuple(name for name in others if name not in columns)), Band(columns, lanes=width), positions)
    return Tiling(tuple(band for band in bands if band.axes), _THREADS // 32, first_lanes=rows)


def in_few_launches(script: Script) -> Script:
    """A write to a cache or a rotation is shorter than a launch, so it shares one with the short nests around it."""
    program = script.program
    if program.cotangents:
        return script
    runs = [[*run] for short, run in itertools.groupby(program.steps, _is_short) if short]
    for run in ([step for step in run if isinstance(step, Nest)] for run in runs):
        if run[1:] and any(_writes_in_part(program, nest) or picked_axes(nest) for nest in run):
            script = script.attempt(Together(*map(script.program.label, (run[0], run[-1])))) or script
    return script


def _is_short(step: Step) -> bool:
    if not isinstance(step, Nest) or step.approximate or step.conditional:
        return False
    if orderings(step) or any(stmt.along for stmt in step.stmts):  # these are tuned to their own warps
        return False
    return step.points <= _SHORT and all(loop.kind != "dot" for loop in step.loops)


def _writes_in_part(program: Program, nest: Nest) -> bool:
    changes = (stmt for stmt in nest.stmts if stmt.name in program.inputs)
    return any(stmt.scatter or not covers(program, nest, stmt.store) for stmt in changes)

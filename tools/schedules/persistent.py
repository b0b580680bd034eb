"""The megakernel's schedule and strategy, for programs of many small dependent kernels.

Each nest on the critical path costs a trip through the L2 cache, so small nests are computed inside their readers.
Tiles are sized in bytes, so that all tasks take about as long and a tile's weights fit the registers.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.index import bounds
from hotloop.tools.ir.nest import MOST_TENSORS, Nest
from hotloop.tools.ir.ordering import orderings
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.megakernel.plan import MOST_TASKS
from hotloop.tools.moves import Absorb, Inline, InPlace, Persist, Splice, Together
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.schedules import chain_tiling, decoding, gpu, ordering, streaming
from hotloop.tools.schedules.bands import Access, Band, Tiling, accesses, tile
from hotloop.tools.schedules.fusing import drop_copies, join
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import NVIDIA, Target

_FEWEST_KERNELS = 4
_SHORT_US = 12.0  # a boundary between kernels costs 1 to 3 microseconds, so above this mean there is little to gain
_FEW_ROWS = 8  # so many may share one load of a weight
_MOST_INLINED = 32  # operations

_ROW_TILES: Space = {
    "tile_kb": (4, 8, 16, 32, 64, 128),
    "late_kb": (8, 16, 32, 64),
    "warps": (4, 8, 16),
    "per_sm": (1, 2, 4),
}
_DOT_TILES: Space = {"block_n": (16, 32, 64, 128), "block_k": (64, 128), "stages": (2, 3, 5), "per_sm": (1, 2)}
_SMALL_DOT: Knobs = {"block_m": 64, "block_n": 16, "block_k": 128, "stages": 3, "warps": 4}
_SPACE: Space = {
    "schedule": ("static", "tickets"),
    "sync": ("counters", "barriers"),
    "weights": ("early", "late"),
    "span": (0, 8, 32),
    "alone": (0, 2, 16),
    "absorb": (0, 1),
}


@dataclass(frozen=True)
class Settings:
    tile_kb: int = 64  # of the weights that one task reads
    late_kb: int = 32  # the same for a task whose largest operand must be waited for, so is on the critical path
    warps: int = 8
    per_sm: int = 2  # while one program waits or adds up, another's loads keep the memory busy
    schedule: str = "static"
    sync: str = "counters"
    weights: str = "early"
    span: int = 0  # if not 0, the most nests in one kernel
    alone: int = 0  # if not 0, a nest with over this many tiles for each program keeps a kernel of its own
    absorb: int = 0  # whether a norm with several steps is inlined, so that its products can absorb it


def strategies(program: Program, target: Target) -> list[Strategy]:
    """One strategy if launches dominate, and otherwise none."""
    kernels = [nest for nest in program.nests if nest.stmts[0].reducer and not orderings(nest)]
    if len(kernels) < _FEWEST_KERNELS or not target.gpu.megakernels or program.sizes:
        return []
    sizes = sorted(sum(use.nbytes for use in accesses(program, nest)) for nest in kernels)
    flops = sum(2 * nest.volume(nest.stmts[0].loops) for nest in kernels)
    work_us = max(sum(sizes) / target.gpu.bytes_per_us, flops / target.gpu.flops_per_us)
    if work_us > _SHORT_US * target.cores * len(kernels):
        return []
    # A nest of the larger kind should have about one tile for each multiprocessor.
    tile_kb = min(max(power_of_two(sizes[len(sizes) * 3 // 4] // target.cores // 1024 or 1), 4), 64)
    first: dict[str, int | str] = {"persist": 1}
    first |= vars(Settings(tile_kb, min(max(tile_kb, 8), 32), 8 if tile_kb > 16 else 4))
    tiles, second = _ROW_TILES, first | {"per_sm": 1, "warps": 8}
    if _wants_tensor_cores(program):
        first |= {**_SMALL_DOT, "per_sm": 1}  # pipelines may fill a multiprocessor's shared memory
        tiles, second = _DOT_TILES, first | {"block_n": 64}
    seeds: tuple[Knobs, ...] = (first, second, {**first, "schedule": "tickets", "alone": 16})
    why = "launches dominate: run the kernels as one, with counters between their tiles"
    return [Strategy("persist", why, {**tiles, **_SPACE}, seeds)]


def schedule(program: Program, target: Target, knobs: Knobs) -> Script:
    settings: Settings = gpu.settings(Settings, knobs)
    script = _without_copies(Script(program))
    if _wants_tensor_cores(program) and "apart" not in knobs:
        script = gpu.schedule(script, target, {**_SMALL_DOT, **knobs})
    else:
        keys: decoding.Decoding = gpu.settings(decoding.Decoding, knobs)
        script = ordering.shortened(script, ordering.Sorting())
        script = decoding.chained(script, decoding.pairs(script.program))[0] if keys.decode else script
        script = _tiled(_shortened(script, settings), target, settings, keys)
    if knobs.get("apart"):
        return _apart(script)
    choices = (target.cores, settings.per_sm, settings.schedule, settings.sync, settings.weights)
    ends = [map(script.program.label, (run[0], run[-1])) for run in _runs(script.program, target, settings) if run[1:]]
    return script.then(*(Persist(first, last, *choices) for first, last in ends))


def _wants_tensor_cores(program: Program) -> bool:
    """Whether most of its work is in products of more than a few rows."""
    work = [(nest.volume(nest.stmts[0].loops), bool(product_of(nest))) for nest in program.nests]
    return 2 * sum(points for points, product in work if product) > sum(points for points, _ in work)


def _without_copies(script: Script) -> Script:
    """Caches are updated in place, and two joined halves are read where they come from."""
    script = drop_copies(script)
    program = script.program
    for nest in program.nests:
        stmt = nest.stmts[0]
        if stmt.name in program.inputs:
            for name in sorted(stmt.reads):
                script = script.attempt(InPlace(name)) or script
    for name in program.buffers:
        if len(program.writers([name])) == 2 and name not in program.inputs:
            script = script.attempt(Splice(name), Inline(name)) or script
    return script


def _shortened(script: Script, settings: Settings) -> Script:
    """With as few nests as possible, one after the other."""
    for at in script.labels:
        script = _fused(script, at, _follows_a_sum if settings.absorb else _is_epilogue)
    for nest in reversed(list(script.program.nests)):
        if len(nest.stmts) == 1 and not nest.stmts[0].reducer and _is_cheap(script.program, nest):
            script = script.attempt(Inline(nest.stmts[0].name)) or script
    for nest in reversed(list(script.program.nests)):
        script = script if chain_tiling.shape(nest) else _absorbed(script, nest)
    for at in script.labels:
        script = _fused(script, at, _is_another_pass)
    return script


def _apart(script: Script) -> Script:
    """As separate kernels. Those that need nothing of each other share a launch."""
    runs = [[step for step in run if isinstance(step, Nest)] for _, run in groupby(script.program.steps, type)]
    for first, last in [map(script.program.label, (run[0], run[-1])) for run in runs if run[1:]]:
        script = script.attempt(Together(first, last)) or script
    return script


def _is_even(nest: Nest) -> bool:
    """Whether all of its statements keep the same axes, and those that reduce do so over the same axes."""
    kept = {stmt.loops - nest.carried(stmt) for stmt in nest.stmts}
    summed = {nest.carried(stmt) for stmt in nest.stmts if stmt.reducer}
    return len(kept) == 1 and len(summed) <= 1 and not any(stmt.along for stmt in nest.stmts)


def _fused(script: Script, at: str, good: Callable[[Nest, Nest], bool]) -> Script:
    """A nest joins its producer if their nest is good. That may do the same, as a gated layer's two products do."""
    while isinstance(producer := producer_of(script.program, script.nest(at)), Nest):
        fused = join(script, at)
        if not (fused and good(producer, fused.nest(at))) or chain_tiling.shape(script.nest(at)):
            break
        script = fused
    return script


def _is_another_pass(producer: Nest, fused: Nest) -> bool:
    """Over rows that the producer has walked, as in a softmax that nothing absorbed. It costs no parallelism."""
    sizes = [(nest.volume(nest.extents), nest.volume(nest.parallel)) for nest in (producer, fused)]
    return sizes[0] == sizes[1] and not any(stmt.along for stmt in fused.stmts)


def _is_epilogue(producer: Nest, fused: Nest) -> bool:
    chained = any(stmt.reducer and stmt.reads & fused.writes for stmt in fused.stmts)
    return _is_another_pass(producer, fused) and _is_even(fused) and not chained


def _follows_a_sum(producer: Nest, fused: Nest) -> bool:
    return _is_epilogue(producer, fused) and any(stmt.reducer for stmt in producer.stmts)


def _is_cheap(program: Program, nest: Nest) -> bool:
    stmt = nest.stmts[0]
    readers = [each for each in program.readers([stmt.name]) if isinstance(each, Nest)]
    values = [value for each in (nest, *readers) for other in each.stmts for value in other.values]
    return max(value.size for value in values) <= _MOST_INLINED and not any(map(_slides, readers))


def _slides(nest: Nest) -> bool:
    """Whether it reads through a window, so takes each element several times."""
    for stmt in nest.stmts:
        for position in (position for load in stmt.loads for position in load.index):
            low, high = bounds(position, nest.extents)
            moving = len(position.variables) > 1 and position.variables & nest.carried(stmt)
            if moving and nest.volume(position.variables) > 1.5 * (high - low + 1):
                return True
    return False


def _absorbed(script: Script, nest: Nest) -> Script:
    stmt = nest.stmts[0]
    while stmt.reduces and not orderings(nest) and stmt.name in script.program.buffers:
        moves = Absorb.proposals(script.program, script.nest(stmt.name))
        if not (absorbed := next(filter(None, map(script.attempt, moves)), None)):
            break
        script = absorbed
    return script


def _tiled(script: Script, target: Target, settings: Settings, keys: decoding.Decoding) -> Script:
    merges: set[str] = set()
    position = 0
    while position < len(script.program.steps):  # a split reduction adds a nest
        program, nest = script.program, script.program.steps[position]
        if isinstance(nest, Nest) and orderings(nest):
            script = ordering.tiled(script, program.label(nest), target, ordering.Sorting())
        elif isinstance(nest, Nest) and keys.decode and (chain := chain_tiling.shape(nest)):
            at, plan = program.label(nest), decoding.plan(program, nest, chain, target, keys)
            script = chain_tiling.tiled(script, at, chain, plan, chain_tiling.Chaining())
            position = script.program.position(script.nest(at))
            if script.nest(at).writes != nest.writes:
                script, merged = decoding.with_one_maximum(script, at)
                script = decoding.merged(script, merged, _merges_in_rows)
                merges |= merged
        elif isinstance(nest, Nest) and nest.writes & merges:
            script = tile(script, program.label(nest), decoding.merge_plan(nest, merges))
        elif isinstance(nest, Nest):
            tiling = _tiling(program, nest, settings) or streaming.plan(program, nest, target, streaming.Streaming())
            script = tile(script, program.label(nest), Tiling(tiling.bands, settings.warps))
        position += 1
    return script


def _merges_in_rows(before: Script, after: Script, at: str) -> bool:
    """A product that merged the parts of attention would do so in each of its tiles."""
    return not any(stmt.reducer for stmt in before.nest(at).stmts)


def _tiling(program: Program, nest: Nest, settings: Settings) -> Tiling | None:
    """A few results, each with the whole of its sum if that fits. None for a nest that streaming tiles better."""
    parallel = nest.parallel
    summed = tuple(axis for axis in nest.extents if axis not in parallel)
    if not _is_even(nest) or _slides(nest):
        return None
    uses = accesses(program, nest)
    points = [nest.volume(nest.loops_of(use.load)) for use in uses]
    full = [use for use, count in zip(uses, points, strict=True) if count == max(points)]
    largest, depth = full[0], power_of_two(nest.volume(summed))
    constant = largest.load.name in program.inputs and not program.writers([largest.load.name])
    kilobytes = settings.tile_kb if constant else settings.late_kb
    elements = kilobytes * 1024 // power_of_two(sum(use.buffer.itemsize for use in full))
    if any(stmt.when for stmt in nest.stmts) and not summed:  # it writes a few elements of many
        elements *= 2
    elif not summed:
        elements = min(elements, 512 * settings.warps)
    least = NVIDIA.sector_bytes // largest.buffer.itemsize if largest.densest in parallel and summed else 1
    lanes = depth
    if depth * least > elements:
        if nest.volume(parallel) < 16 * least:
            return None
        elements //= 4  # a loop keeps a float32 total for each element of the tile
        lanes = max(elements // least, 1)
    bands = _kept_bands(nest, parallel, largest, max(elements // lanes, 1))
    return Tiling((*bands, *([Band(summed, "serial", lanes)] if summed else [])), settings.warps)


def _kept_bands(nest: Nest, axes: tuple[str, ...], largest: Access, results: int) -> list[Band]:
    """Lanes go first to the axes along which the largest operand is densest. The grid keeps the nest's own order."""
    sharing = [axis for axis in axes if axis not in nest.loops_of(largest.load)]
    lanes = {axis: nest.extents[axis] for axis in sharing} if nest.volume(sharing) <= _FEW_ROWS else {}
    for axis in sorted(set(axes) - lanes.keys(), key=lambda axis: (largest.stride(axis) or math.inf, axis)):
        lanes[axis] = min(results, power_of_two(nest.extents[axis]))
        results //= lanes[axis]
    return [Band((axis,), lanes=lanes[axis]) for axis in axes]


def _runs(program: Program, target: Target, settings: Settings) -> Iterator[list[Nest]]:
    """Cuts at calls and orderings, where the knobs say, and before a kernel would outgrow its limits."""
    most_tiles = min(settings.alone * settings.per_sm * target.cores or MOST_TASKS, MOST_TASKS)
    run: list[Nest] = []
    for step in program.steps:
        apart = isinstance(step, Call) or step.tiles > most_tiles or bool(orderings(step))
        if apart or len(run) == settings.span > 0 or not _fits(program, [*run, step]):
            yield run
            run = []
        if isinstance(step, Nest) and not apart:
            run.append(step)
    yield run


def _fits(program: Program, steps: list[Step]) -> bool:
    nests = [step for step in steps if isinstance(step, Nest)]
    written = frozenset().union(*(nest.writes for nest in nests))
    given = frozenset().union(*(nest.reads for nest in nests)) - written
    results = written.intersection((*program.inputs, *program.outputs))
    # Tensors that cross the cut are arguments too, so some room is left for them.
    return len(given | results) <= MOST_TENSORS * 0.9 and sum(nest.tiles for nest in nests) <= MOST_TASKS

"""GPU schedules for topk and sort: shorten a long row, and give each program whole rows."""

import math
from dataclasses import dataclass, replace
from itertools import cycle

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.nest import HELD, Nest, Stmt
from hotloop.tools.ir.ordering import LONGEST_ROW, SURELY_OURS, TOP, Ordering, orderings
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import CompareAsDoubles, Fuse, Inline, SplitOrder
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.schedules.bands import Axes, Band, Tiling, accesses, tile, trailing
from hotloop.tools.schedules.script import Script, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_MOST_BESIDE = 16384  # elements of a row of any other statement in the nest
_BUSY = 512  # threads of each multiprocessor, below which a thread should rather hold fewer terms
_SPACE = {
    "order_row": (256, 512, 1024, 2048, 4096),
    "order_per_thread": (4, 8, 16, 32, 64),
    "order_warps": (1, 2, 4, 8),
    "order_doubles": (0, 1),
}
_SHORT_SEEDS = [(1024, 32, 4, 1), (1024, 16, 2, 1), (1024, 32, 1, 1), (1024, 16, 4, 0)]  # in that order
_LONG_SEEDS = [(1024, 8, 4, 1), (1024, 4, 4, 1), (2048, 16, 4, 1), (1024, 8, 4, 0)]


@dataclass(frozen=True)
class Sorting:
    order_row: int = 1024  # a longer row is split, if that leaves fewer terms
    order_per_thread: int = 32
    order_warps: int = 4  # or more, if one row needs them
    order_doubles: int = 1


def with_knobs(program: Program, strategies: list[Strategy], library: Strategy) -> list[Strategy]:
    """Their seeds take turns with a few ways to order. The library's is added where torch's sort may be faster."""
    orders = [Ordering(program, nest, stmt) for nest in program.nests for stmt in orderings(nest)]
    if not orders:
        return strategies
    ways = _LONG_SEEDS if max(order.nest.volume(order.row) for order in orders) > 512 else _SHORT_SEEDS
    chosen = [dict(zip(_SPACE, way, strict=True)) for way in ways]
    if any(order.nest.volume(order.ranks) > SURELY_OURS for order in orders):
        strategies = strategies + [library] * all(each.name != library.name for each in strategies)
    seeds = ([{**seed, **way} for seed, way in zip(each.seeds, cycle(chosen))] for each in strategies)
    return [replace(each, space={**each.space, **_SPACE}, seeds=tuple(next(seeds))) for each in strategies]


def shortened(script: Script, knobs: Sorting) -> Script:
    """The maxima of a row's groups are a row again."""
    for at in [nest.stmts[0].name for nest in script.program.nests if nest.stmts[0].reducer == TOP]:
        while size := _group_size(Ordering(script.program, *script.program.find(at)), knobs):
            place = script.program.position(script.nest(at))
            if not (split := script.attempt(SplitOrder(at, size))):
                break
            script, at = split, min(name for name in split.program.steps[place + 1].writes if "_key" in name)
    return script


def _group_size(order: Ordering, knobs: Sorting) -> int:
    """About as many groups as candidates, if the candidates then make a short row."""
    length, count = order.nest.volume(order.row), power_of_two(order.nest.volume(order.ranks))
    if length <= min(max(knobs.order_row, 8 * count), LONGEST_ROW):
        return 0
    return min(power_of_two(math.isqrt(length // count)), max(knobs.order_row // count, 4))


def prepared(script: Script, knobs: Sorting) -> Script:
    return _in_two_passes(_without_gathered(shortened(script, knobs)))


def _in_two_passes(script: Script) -> Script:
    """A softmax before an ordering has its row in registers, where its online form would take each exp twice."""
    for nest in list(filter(orderings, script.program.nests)):
        length = nest.volume(nest.carried(nest.stmts[0]))
        for made in (step for step in script.program.writers(nest.reads) if isinstance(step, Nest)):
            stmt, top = made.stmts[0], producer_of(script.program, made)
            softmax = stmt.reducer == "sum" and isinstance(top, Nest) and top.stmts[0].reducer == "max"
            if softmax and made.volume(made.carried(stmt)) == length and made.points <= nest.points:
                script = script.attempt(Fuse(stmt.name)) or script
    return script


def _without_gathered(script: Script) -> Script:
    """What is gathered at the positions that an order gives is computed again there, so it need not be stored."""
    places = {stmt.targets[1] for nest in script.program.nests for stmt in orderings(nest)}
    readers = [step for step in script.program.readers(places) if isinstance(step, Nest)]
    waiting = [name for nest in readers for name in _gathered(nest, places)]
    for name in waiting:
        made = [step for step in script.program.writers([name]) if isinstance(step, Nest)]
        if len(made) == 1 and _is_light(script.program, made[0]) and (inlined := script.attempt(Inline(name))):
            script = inlined
            waiting += sorted(made[0].reads)
    return script


def _gathered(nest: Nest, places: set[str]) -> list[str]:
    loads = (load for stmt in nest.stmts for load in stmt.loads)
    return [load.name for load in loads if any(each.name in places for at in load.index for each in at.loads)]


def _is_light(program: Program, nest: Nest) -> bool:
    """Whether it is elementwise, and its readers would load at most twice as much in its place."""
    stmt, read = nest.stmts[0], sum(use.nbytes for use in accesses(program, nest) if not use.writes)
    users = [step for step in program.readers([stmt.name]) if isinstance(step, Nest)]
    return not (stmt.reducer or any(map(product_of, users))) and read <= 2.5 * program.buffers[stmt.name].nbytes


def plan(program: Program, nest: Nest, target: Target, knobs: Sorting) -> Tiling:
    """Every axis but those of the rows is a whole lane."""
    orders, uses = [Ordering(program, nest, stmt) for stmt in orderings(nest)], accesses(program, nest)
    ranks = {name for order in orders for name in nest.loops_of(order.rank)}
    axes = sorted(nest.extents, key=lambda axis: -(uses[0].stride(axis) or math.inf))
    rows = tuple(axis for axis in axes if axis in nest.parallel and axis not in ranks)

    def size(stmt: Stmt) -> int:
        apart = {*rows, *(Ordering(program, nest, stmt).ranks if stmt.reducer == TOP else ())}
        return math.prod(power_of_two(nest.extents[axis]) for axis in stmt.loops - apart)

    largest = max(orders, key=lambda order: size(order.stmt))
    terms, widest = size(largest.stmt), max(map(size, nest.stmts))
    spread = power_of_two(max(nest.volume(rows) * terms // (_BUSY * target.cores), 4))
    threads = min(max(terms // min(knobs.order_per_thread, spread), widest // 64, 1), 512)  # of one row
    height = min(max(32 * knobs.order_warps // threads, 1), power_of_two(nest.volume(rows)))
    front, back = trailing(nest, rows, height, uses) if height > 1 else (rows, ())
    inner = {axis: Band((axis,), "serial", power_of_two(nest.extents[axis])) for axis in axes if axis not in rows}
    if height > 1 and threads < 32 and uses[0].densest in largest.row:
        own = tuple(axis for axis in inner if axis in largest.stmt.loops - {*largest.ranks})
        inner |= _held(nest, own, ranks, threads * 16 // uses[0].buffer.itemsize)
    bands = (Band(front), Band(back, lanes=height), *inner.values())
    whole = all(order.takes_all_ranks for order in orders)
    fits = terms <= LONGEST_ROW and widest <= _MOST_BESIDE and not _multiplies(nest)
    return Tiling(tuple(band for band in bands if band.axes), max(height * threads // 32, 1), efficient=whole and fits)


def _multiplies(nest: Nest) -> bool:
    return any(product_of(nest.with_stmts([stmt])) for stmt in nest.stmts)


def _held(nest: Nest, axes: Axes, ranks: set[str], lanes: int) -> dict[str, Band]:
    """A few threads share a row, each with one vector of every `lanes` elements, so that most steps need no shuffle."""
    bands = {}
    for axis in reversed(axes):
        width = power_of_two(nest.extents[axis])
        scanned = any(stmt.along == axis for stmt in nest.stmts)
        if lanes < width and axis not in ranks and not scanned:
            bands[axis] = Band((axis,), HELD, lanes)
        lanes = max(lanes // width, 1)
    return bands


def tiled(script: Script, at: str, target: Target, knobs: Sorting) -> Script:
    script = tile(script, at, plan(script.program, script.nest(at), target, knobs))
    for stmt in orderings(script.nest(at)) if knobs.order_doubles and target.gpu.quick_doubles else ():
        script = script.attempt(CompareAsDoubles(stmt.name)) or script
    return script

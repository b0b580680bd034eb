"""Schedules for the CPU: fuse what can stay in cache, give outer loops to threads and a contiguous one to SIMD.

The knobs: `lanes` is the length of a SIMD loop, which is several registers; `tile` is how many results a reduction
across rows accumulates at once; `fuse` says whether nests are joined; `library` = 0 lowers contractions too.
"""

import math
from functools import partial

from hotloop.tools.codegen.c.expressions import COSTLY
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.expr import ZERO, Expr, Load, Op, rewrite, walk
from hotloop.tools.ir.index import inside, is_digit, simplify
from hotloop.tools.ir.measures import LINE
from hotloop.tools.ir.nest import Nest, Stmt, fresh
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.recurrence import RECUR
from hotloop.tools.ir.scatters import colliding_in
from hotloop.tools.moves import Interchange, Library, Map, Merge, Split, SplitReduction, TrainAttention
from hotloop.tools.schedules import backward, chains, experts, recurrences, saving, updates
from hotloop.tools.schedules.columns import walkable
from hotloop.tools.schedules.fusing import drop_copies, inline_cheap, join
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_DEFAULTS = {"lanes": 64, "tile": 1024, "fuse": 1}
_SPACE = {"lanes": (16, 32, 64, 128), "tile": (256, 1024, 4096), "fuse": (0, 1)}
_THREADED_POINTS = 1 << 15  # waking threads costs more than a smaller nest takes
_TASKS_PER_THREAD = 8  # so that an uneven share costs little
_GATHERS = ("aten.embedding_dense_backward.default", "aten.index_put.default", "aten.index_add.default")
_MIN_LANES = 8
_BAND = 256  # rows whose columns are summed at a time; the C back end would sum many more in double
_MAX_WINDOW = 49  # taps that are unrolled inside a SIMD loop
_THIN_DEPTH = 49  # a contraction of no more terms is bound by memory, and may gain more by fusing than by a library


def strategies(program: Program, target: Target) -> list[Strategy]:
    calls = [step for step in program.steps if isinstance(step, Call)]
    why = "one pass over memory for each group of ops, on all threads, in SIMD"
    seeds = (_DEFAULTS, {**_DEFAULTS, "lanes": 32, "tile": 4096})
    found = [Strategy("fused", f"{why}, between PyTorch's own calls" if calls else why, _SPACE, seeds)]
    if any(experts.selections(program)):
        why = "each row is multiplied by the weight that it selects, which rounds less often than a library does"
        found.append(Strategy("by-row", why, {**_SPACE, "group": (0,)}, ({**_DEFAULTS, "group": 0},)))
    # A bag and a gather's gradient need loops that data bounds, which C has not.
    gathered = any((call.op in _GATHERS and in_backward(program, call)) or "embedding_bag" in call.op for call in calls)
    if not gathered and any(_depth(program, call) <= _THIN_DEPTH for call in calls):
        why = "a contraction of few terms runs in the same loops as the ops around it"
        found.insert(0, Strategy("direct", why, {**_SPACE, "library": (0,)}, ({**_DEFAULTS, "library": 0},)))
    return found


def with_fused_attention(program: Program) -> list[Strategy]:
    """For a program whose contractions are nests, if it trains attention. Other strategies save the scores."""
    if not any(Script(program).attempt(TrainAttention(second.stmt.name, "cpu")) for _, second in chains.pairs(program)):
        return []
    why = "attention and its backward are PyTorch's fused calls, so the scores are never saved"
    fixed: Knobs = {"library": 0, "attention": "library"}
    return [Strategy("attention", why, {**_SPACE, **{k: (v,) for k, v in fixed.items()}}, ({**_DEFAULTS, **fixed},))]


def _called(script: Script) -> Script:
    for _, second in chains.pairs(script.program):
        script = script.attempt(TrainAttention(second.stmt.name, "cpu")) or script
    for at in [nest.stmts[0].name for nest in script.program.nests if product_of(nest)]:
        script = script.attempt(Library(at)) or script
    return script


def _depth(program: Program, call: Call) -> float:
    """About how many products a call sums for each result, if it is a contraction."""
    operands = [program.buffers[name] for name in call.tensors]
    name = call.op.split(".")[1]
    if len(operands) < 2 + (name == "addmm") or not all(each.numel for each in operands):  # some are empty
        return math.inf
    if name == "convolution":
        return operands[1].numel / program.buffers[call.targets[0]].shape[1]
    if name in ("mm", "bmm", "addmm", "linear"):
        return operands[name == "addmm"].numel / math.prod(program.buffers[call.targets[0]].shape[:-1])
    return math.inf


def schedule(program: Program, target: Target, knobs: Knobs) -> Script:
    settings = {name: int(knobs.get(name, default)) for name, default in _DEFAULTS.items()}
    script = updates.in_place(Script(program)) if updates.applies(program) else Script(program)
    script = _called(script) if knobs.get("attention") == "library" else script
    script = experts.grouped(script, {"group": knobs.get("group", "library")})
    script = drop_copies(backward.prepare(saving.choose_saved(script, knobs), advance=False))
    if settings["fuse"]:
        script = recurrences.prepared(script)
        accept = partial(_runs_well, target)
        script = _fuse(backward.join_norms(script, accept), target)
        script = inline_cheap(script, lambda nest: not any(stmt.reduces for stmt in nest.stmts))
        script = backward.share_passes(script, accept)
    for at in script.labels if program.cotangents else ():
        script = _share_rows(script, at, target)
    for at in script.labels:
        if not colliding_in(script.program, script.nest(at)):
            script = _share_reduction(_merge(script, at), at, target)
    for at in script.labels:
        if colliding_in(script.program, script.nest(at)):
            script = _map_scatter(script, at, target)
        else:
            script = _map(script, at, target, settings["lanes"], settings["tile"])
    return script


def _starved(program: Program, nest: Nest, target: Target) -> bool:
    """Whether a nest is worth threads, yet would leave half of them idle."""
    if nest.points < _THREADED_POINTS:
        return False
    lanes = _lanes(program, nest)
    shares = (
        max(1, nest.extents[name] // (4 * LINE)) if name in lanes else nest.extents[name] for name in nest.parallel
    )
    return 2 * math.prod(shares) <= target.cores


def _fuse(script: Script, target: Target) -> Script:
    for at in script.labels:
        nest, stmt = script.program.find(at)
        if stmt.reduces and len(nest.loops) > 1 and not nest.parallel and nest.points >= _THREADED_POINTS:
            # A total over all rows can join the nest of those rows once each row has a total of its own.
            rows = script.attempt(SplitReduction(at, (nest.loops[0].name,))) or script
            part = fresh(f"{stmt.name}_part", script.program.buffers)
            if rows is not script and (joined := _join(rows, part, target)) is not rows:
                script = joined
        script = _join(script, at, target)
    return script


def _join(script: Script, at: str, target: Target) -> Script:
    """Joins a nest to those that it reads from, for as long as that costs neither threads nor SIMD."""
    while (fused := join(script, at)) and _runs_well(target, script, fused, at):
        script = fused
    return script


def _runs_well(target: Target, before: Script, after: Script, at: str) -> bool:
    program, nest = after.program, after.nest(at)
    parts = [each for each in before.program.writers(nest.writes) if isinstance(each, Nest)]
    if colliding_in(program, nest):
        return False
    if _starved(program, nest, target) and not walkable(program, nest):
        return False
    if nest.points >= _THREADED_POINTS and not walkable(program, nest):
        tables = (walkable(before.program, part) for part in parts)
        if any(table and table.held for table in tables):
            return False
    return _traffic(program, nest) <= 2 * sum(_traffic(before.program, part) for part in parts)


def _share_rows(script: Script, at: str, target: Target) -> Script:
    """Where a backward pass sums down columns, each thread takes bands of rows and keeps its share of the sums."""
    nest = script.nest(at)
    if not (table := walkable(script.program, nest)):
        return script
    script = script.then(Interchange(at, (*table.outer, *table.rows, *table.columns)))
    height = min(nest.volume((*table.outer, *table.rows)) // (2 * target.cores), _BAND)
    if nest.points < _THREADED_POINTS or not _MIN_LANES <= height < nest.volume(table.rows):
        return script
    bands = list(table.rows)
    while height >= nest.extents[bands[-1]]:
        height //= nest.extents[bands.pop()]
    if height > 1:
        script, bands[-1] = script.then(Split(at, bands[-1], height)), f"{bands[-1]}.o"
    nest = script.nest(at)
    kept = {stmt.name: nest.ordered(nest.carried(stmt) & {*table.outer, *bands}) for stmt in nest.stmts}
    return script.then(*(SplitReduction(name, axes, leading=True) for name, axes in kept.items() if axes))


def _cost(program: Program, nest: Nest, stmt: Stmt, lane: str) -> float:
    """The accesses of a statement with this loop innermost. One that skips elements costs what it skips."""
    steps = [nest.stride(load, program.buffers[load.name], lane) for load in (*stmt.loads, stmt.store)]
    empty = max(1.0, LINE / nest.extents[lane]) * (LINE if nest.extents[lane] < _MIN_LANES else 1)
    if stmt.reducer == RECUR and lane in nest.carried(stmt):  # it then runs in no SIMD
        steps += [LINE] * 4 * sum(isinstance(node, Op) and node.name in COSTLY for node in walk(*stmt.values))
    return nest.volume(stmt.loops) * empty * sum(min(max(step, 1), LINE) for step in steps)


def _traffic(program: Program, nest: Nest) -> float:
    lanes = _lanes(program, nest)
    return sum(_cost(program, nest, stmt, lane) for stmt in nest.stmts for lane in lanes if lane in stmt.loops)


def _lanes(program: Program, nest: Nest) -> list[str]:
    """For each large statement, a loop that walks its tensors most nearly in order. The largest choose first."""
    chosen: list[str] = []
    for stmt in sorted(nest.stmts, key=lambda stmt: -nest.volume(stmt.loops)):
        if stmt.loops and stmt.loops.isdisjoint(chosen) and nest.volume(stmt.loops) * _MIN_LANES > nest.points:
            alike = [other for other in nest.stmts if other.loops == stmt.loops]
            costs = {loop: sum(_cost(program, nest, each, loop) for each in alike) for loop in nest.ordered(stmt.loops)}
            chosen.append(min(reversed(costs), key=costs.__getitem__))
    return chosen


def _divides(program: Program, nest: Nest) -> int:
    """How many quotients and remainders of indices a nest computes."""
    exprs = []
    for stmt in nest.stmts:
        for load in (*stmt.loads, stmt.store):
            buffer = program.buffers[load.name]
            exprs += [nest.address(load, buffer), *inside(load.index, buffer.shape, nest.extents)]
        exprs += [rewrite(expr, _without_loads) for expr in (*stmt.values, *stmt.when)]
    nodes = walk(*(simplify(nest.expand(expr), nest.extents) for expr in exprs))
    return sum(map(is_digit, nodes))


def _without_loads(node: Expr) -> Expr | None:
    return ZERO if isinstance(node, Load) else None


def _merge(script: Script, at: str) -> Script:
    """Makes each SIMD loop longer, by joining it with the loops that continue it in every tensor."""
    for lane in _lanes(script.program, script.nest(at)):
        nest, group, best = script.nest(at), [lane], script
        before = _divides(script.program, nest)
        for loop in [*reversed(nest.loops)] * 2:
            merged = script.attempt(Merge(at, (loop.name, *group)))
            if merged and _divides(merged.program, merged.nest(at)) <= before:
                group, best = [loop.name, *group], merged
        script = best
    return script


def _share_reduction(script: Script, at: str, target: Target) -> Script:
    """A large reduction with too few results to share out gives each thread partial results."""
    nest, stmt = script.program.find(at)
    if not (stmt.reduces and nest.carried(stmt) and _starved(script.program, nest, target)):
        return script
    loop = nest.loop(nest.ordered(nest.carried(stmt))[0])
    factor = -(-loop.extent // (target.cores * _TASKS_PER_THREAD))
    if factor < 2:
        return script.attempt(SplitReduction(at, (loop.name,))) or script
    factor = -(-factor // 128) * 128 if factor > 128 else factor
    return script.attempt(Split(at, loop.name, factor), SplitReduction(at, (f"{loop.name}.o",))) or script


def _map_scatter(script: Script, at: str, target: Target) -> Script:
    """Loops whose steps may write one element keep their order. Threads share out the others, or else the columns."""
    nest = script.nest(at)
    ordered = nest.ordered(colliding_in(script.program, nest))
    outer, threaded = [loop.name for loop in nest.loops if loop.name not in ordered], nest.points >= _THREADED_POINTS
    lanes = [outer.pop()] if outer and outer[-1] == nest.loops[-1].name else []
    if lanes and threaded and nest.volume(outer) < target.cores:
        width = -(-nest.extents[lanes[0]] * nest.volume(outer) // (target.cores * 2 * LINE)) * 2 * LINE
        if split := script.attempt(Split(at, lanes[0], width)):
            script, outer, lanes = split, [*outer, f"{lanes[0]}.o"], [f"{lanes[0]}.i"]
    kinds = {**dict.fromkeys(outer if threaded else (), "grid"), **dict.fromkeys(lanes, "lane")}
    return script.then(Interchange(at, (*outer, *ordered, *lanes)), *(Map(at, *each) for each in kinds.items()))


def _map(script: Script, at: str, target: Target, width: int, tile: int) -> Script:
    """Orders a nest as: parallel loops, reduced ones, strips of a tile, lanes, and an unrolled window."""
    strips: list[str] = []
    kinds: dict[str, str] = {}
    lanes = _lanes(script.program, script.nest(at))
    for lane in [*recurrences.steps_around(script.nest(at), lanes), *lanes]:
        nest = script.nest(at)
        under = [stmt for stmt in nest.stmts if lane in stmt.loops]
        carried = frozenset().union(*(nest.carried(stmt) for stmt in under))
        across = bool(carried) and lane not in carried
        window = across and nest.volume(carried) <= _MAX_WINDOW and not any(stmt.along for stmt in under)
        if across and not window:
            others = nest.volume(set(nest.parallel) - {lane})
            pieces = max(-(-nest.extents[lane] // tile), -(-target.cores // others))
            factor = -(-nest.extents[lane] // (pieces * width)) * width
            if split := script.attempt(Split(at, lane, factor)):
                script, lane = split, f"{lane}.i"
        reduced = any(stmt.reduces and lane in nest.carried(stmt) for stmt in under)
        if (reduced or script.nest(at).extents[lane] > 2 * width) and (split := script.attempt(Split(at, lane, width))):
            strips += [f"{lane}.o"] if across and not window else []
            script, lane = split, f"{lane}.i"
        kinds |= {lane: "lane"} | dict.fromkeys(nest.ordered(carried) if window else (), "unroll")

    nest = script.nest(at)
    inner = [*strips, *sorted(kinds, key=lambda name: kinds[name] == "unroll")]
    parallel = [name for name in nest.parallel if name not in inner]
    order = (*parallel, *(loop.name for loop in nest.loops if loop.name not in (*parallel, *inner)), *inner)
    if order != nest.ordered(order):
        script = script.attempt(Interchange(at, order)) or script
    for count, name in enumerate(parallel):
        if nest.points >= _THREADED_POINTS and nest.volume(parallel[:count]) < target.cores * _TASKS_PER_THREAD:
            kinds[name] = "grid"
    for name, kind in kinds.items():
        script = script.attempt(Map(at, name, kind)) or script
    return script

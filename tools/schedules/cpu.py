"""Schedules for the CPU: fuse what can stay in cache, give outer loops to threads and a contiguous one to SIMD."""

from hotloop.tools.ir.expr import ZERO, Load, Op, rewrite, walk
from hotloop.tools.ir.index import inside, simplify
from hotloop.tools.ir.program import Call, Nest, Program, Stmt
from hotloop.tools.moves import Fuse, Interchange, Map, Merge, Split, SplitReduction
from hotloop.tools.schedules.fusing import drop_copies, inline_cheap
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.target import Target

_DEFAULTS = {"lanes": 64, "tile": 1024, "fuse": 1}
_THREADED_POINTS = 1 << 15  # waking threads costs more than a smaller nest takes
_TASKS_PER_THREAD = 8  # so that an uneven share costs little
_MIN_LANES = 8
_MAX_WINDOW = 49  # taps that are unrolled inside a SIMD loop
_THIN_DEPTH = 32  # a contraction that sums fewer terms is bound by memory, and gains more by fusing than by BLAS


def strategies(program: Program, target: Target) -> list[Strategy]:
    space: dict[str, tuple[int | str, ...]] = {"lanes": (16, 32, 64, 128), "tile": (256, 1024, 4096), "fuse": (0, 1)}
    reduces = any(stmt.reduces for nest in program.nests for stmt in nest.stmts)
    seeds: list[Knobs] = [_DEFAULTS, *[{**_DEFAULTS, "lanes": 32, "tile": 256}] * reduces]
    calls = [step for step in program.steps if isinstance(step, Call)]
    why = "one pass over memory for each group of ops, on all threads, in SIMD"
    found = [Strategy("fused", why + ", around the library's contractions" * bool(calls), space, tuple(seeds))]
    if any(_is_thin(program, call) for call in calls):
        why = "the contraction sums few terms, so it runs in the same loops as the ops around it"
        found.insert(0, Strategy("direct", why, {**space, "library": (0,)}, ({**_DEFAULTS, "library": 0},)))
    return found


def _is_thin(program: Program, call: Call) -> bool:
    """Judged by the weights for each output channel, or by the operands' sizes for a matrix product."""
    result = program.buffers[call.targets[0]] if call.targets[0] != "_" else None
    operands = [program.buffers[name] for name in call.reads]
    if result is None or not operands or not result.shape:
        return False
    if "convolution" in call.op:
        filters = [each.numel for each in operands if len(each.shape) == len(result.shape)]
        return bool(filters) and min(filters) <= _THIN_DEPTH * result.shape[1]
    product = call.op.split(".")[1] in ("mm", "bmm", "addmm", "linear")
    return product and max(each.numel for each in operands) * result.shape[-1] <= _THIN_DEPTH * result.numel


def schedule(program: Program, target: Target, knobs: Knobs) -> Script:
    settings = {name: int(knobs.get(name, default)) for name, default in _DEFAULTS.items()}
    script = drop_copies(Script(program))
    if settings["fuse"]:
        script = inline_cheap(_fuse(script, target), lambda nest: not any(stmt.reduces for stmt in nest.stmts))
    for at in script.labels:
        script = _merge(script, at)
    for at in script.labels:
        script = _share_reduction(script, at, target)
    for at in script.labels:
        script = _map(script, at, target, settings["lanes"], settings["tile"])
    return script


def _points(nest: Nest) -> int:
    return max(nest.volume(stmt.loops) for stmt in nest.stmts)


def _parallel(nest: Nest) -> tuple[str, ...]:
    return nest.ordered(frozenset.intersection(*(stmt.loops - nest.carried(stmt) for stmt in nest.stmts)))


def _tasks(nest: Nest, target: Target) -> int:
    """How many independent pieces a nest has, up to the number that is of any use."""
    enough = target.cores * _TASKS_PER_THREAD
    return enough if _points(nest) < _THREADED_POINTS else min(enough, nest.volume(_parallel(nest)))


def _fuse(script: Script, target: Target) -> Script:
    """Joins each nest to those that it reads from, for as long as every thread keeps its work."""
    for at in script.labels:
        nest, stmt = script.program.find(at)
        if stmt.reduces and not _parallel(nest) and len(nest.loops) > 1 and _points(nest) >= _THREADED_POINTS:
            # A total over all rows can join the rows' nest once each row has a total of its own.
            rows = script.attempt(SplitReduction(at, (nest.loops[0].name,)))
            part = rows and next(label for label in rows.labels if label not in script.labels)
            if rows and part and (joined := _join(rows, part, target)) is not rows:
                script = joined
                continue
        script = _join(script, at, target)
    return script


def _join(script: Script, at: str, target: Target) -> Script:
    while fused := script.attempt(Fuse(at)):
        nest = fused.nest(at)
        parts = [each for each in script.program.nests if each.writes & nest.writes]
        needed = max(_tasks(each, target) for each in parts if _points(each) == max(map(_points, parts)))
        if _tasks(nest, target) < min(needed, target.cores) or _loses_lanes(fused.program, nest, parts, script.program):
            break
        script = fused
    return script


def _loses_lanes(program: Program, nest: Nest, parts: list[Nest], before: Program) -> bool:
    """Whether a long reduction would have to share its loops with a statement that wants them in another order."""
    lanes = {_lane(program, nest, stmt) for stmt in nest.stmts if nest.volume(stmt.loops) == _points(nest)}
    return any(len(lanes & stmt.loops) > 1 for stmt in nest.stmts) and all(len(_lanes(before, p)) < 2 for p in parts)


def _accesses(program: Program, nest: Nest, stmt: Stmt) -> list[Load]:
    return [load for load in (*stmt.loads, stmt.store) if load.name in program.stored]


def _lane(program: Program, nest: Nest, stmt: Stmt) -> str | None:
    """The loop that walks a statement's tensors most nearly in order, if it is long enough to fill a vector."""

    def cost(loop: str) -> tuple[bool, float, int]:
        total = 0.0
        for load in _accesses(program, nest, stmt):
            step = nest.stride(load, program.buffers[load.name], loop)
            touched = nest.volume(nest.loops_of(load))
            total += touched * (1 if step <= 1 else min(step, 16))
            if loop not in nest.loops_of(load):
                continue
        steps = [nest.stride(load, program.buffers[load.name], loop) for load in _accesses(program, nest, stmt)]
        moves = any(steps) or not steps
        return nest.extents[loop] < _MIN_LANES, total if moves else float("inf"), -nest.ordered(stmt.loops).index(loop)

    return min(nest.ordered(stmt.loops), key=cost, default=None)


def _lanes(program: Program, nest: Nest) -> list[str]:
    """One loop for each statement, the largest statements choosing first."""
    chosen: list[str] = []
    for stmt in sorted(nest.stmts, key=lambda stmt: -nest.volume(stmt.loops)):
        if stmt.loops.isdisjoint(chosen) and nest.volume(stmt.loops) * _MIN_LANES > _points(nest):
            chosen += filter(None, [_lane(program, nest, stmt)])
    return chosen


def _divisions(program: Program, nest: Nest) -> int:
    """How many quotients and remainders the nest would compute."""
    exprs = []
    for stmt in nest.stmts:
        loads = [*stmt.loads, stmt.store]
        exprs += [nest.address(load, program.buffers[load.name]) for load in loads]
        exprs += [
            condition
            for load in loads
            for condition in inside(load.index, program.buffers[load.name].shape, nest.extents)
        ]
        exprs += [
            rewrite(expr, lambda node: ZERO if isinstance(node, Load) else None) for expr in (*stmt.values, *stmt.when)
        ]
    return sum(
        isinstance(node, Op) and node.name in ("floordiv", "mod")
        for node in walk(*(simplify(nest.expand(e), nest.extents) for e in exprs))
    )


def _merge(script: Script, at: str) -> Script:
    """Makes the SIMD loop longer by joining it with loops that continue it in every tensor."""
    for lane in _lanes(script.program, script.nest(at)):
        nest, group, best = script.nest(at), [lane], script
        for _ in nest.loops:
            for loop in reversed(nest.loops):
                merged = script.attempt(Merge(at, (loop.name, *group)))
                if merged and _divisions(merged.program, merged.nest(at)) <= _divisions(script.program, nest):
                    group, best = [loop.name, *group], merged
                    break
            else:
                break
        script = best
    return script


def _share_reduction(script: Script, at: str, target: Target) -> Script:
    """A large reduction with too few results to share out gives each thread partial results."""
    nest, stmt = script.program.find(at)
    if not stmt.reduces or _tasks(nest, target) >= target.cores:
        return script
    loop = nest.loop(nest.ordered(nest.carried(stmt))[0])
    pieces = target.cores * _TASKS_PER_THREAD
    factor = -(-loop.extent // pieces)
    if factor < 2:
        return script.attempt(SplitReduction(at, (loop.name,))) or script
    factor = -(-factor // 128) * 128 if factor > 128 else factor
    return script.attempt(Split(at, loop.name, factor), SplitReduction(at, (f"{loop.name}.o",))) or script


def _map(script: Script, at: str, target: Target, width: int, tile: int) -> Script:
    nest = script.nest(at)
    lanes, windows, strips = [], [], []
    for lane in _lanes(script.program, nest):
        under = [stmt for stmt in nest.stmts if lane in stmt.loops]
        reduced = any(stmt.reduces and lane in nest.carried(stmt) for stmt in under)
        across = frozenset().union(*(nest.carried(stmt) for stmt in under))
        if lane not in across and nest.volume(across) <= _MAX_WINDOW and not any(stmt.along for stmt in under):
            windows += nest.ordered(across)
        extent = nest.extents[lane]
        if (
            across
            and lane not in across
            and not windows
            and (split := script.attempt(Split(at, lane, _even(extent, tile))))
        ):
            script, lane = split, f"{lane}.i"
        extent = script.nest(at).extents[lane]
        if (reduced or extent > 2 * width) and (split := script.attempt(Split(at, lane, width))):
            script, lane = split, f"{lane}.i"
            if across and not reduced and not windows:
                strips.append(lane[:-1] + "o")
        lanes.append(lane)

    nest = script.nest(at)
    inner = [*strips, *lanes, *dict.fromkeys(windows)]
    parallel = [name for name in _parallel(nest) if name not in inner]
    serial = [loop.name for loop in nest.loops if loop.name not in (*parallel, *inner)]
    order = (*parallel, *_by_stride(script.program, nest, serial), *inner)
    if order != nest.ordered(order):
        script = script.attempt(Interchange(at, order)) or script
    kinds = dict.fromkeys(lanes, "lane") | dict.fromkeys(windows, "unroll")
    if _points(nest) >= _THREADED_POINTS:
        for count, name in enumerate(parallel):
            if nest.volume(parallel[:count]) < target.cores * _TASKS_PER_THREAD:
                kinds[name] = "grid"
    for name, kind in kinds.items():
        script = script.attempt(Map(at, name, kind)) or script
    return script


def _even(extent: int, tile: int) -> int:
    """About `tile`, in whole vectors, so that the last piece is not much shorter than the others."""
    pieces = -(-extent // tile)
    return extent if pieces == 1 else -(-extent // (pieces * 16)) * 16


def _by_stride(program: Program, nest: Nest, loops: list[str]) -> list[str]:
    return loops

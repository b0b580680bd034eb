"""Schedules a recurrence: what shares its nest, and on a GPU whether its steps are taken a tile at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, zip_longest

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir import recurrence
from hotloop.tools.ir.elements import maker, spread
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.ordering import orderings
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Delay, Inline
from hotloop.tools.schedules.bands import Band, Tiling, accesses, is_final, revisited, trailing
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.schedules.tensor_core import product_of

_MOST_BESIDE = 256  # points of the axes that a program must hold whole, such as a state that is summed
_SHARING = 8  # threads, about, that share those points
_MOST_PER_WARP = 2048  # elements of a tile of steps
_SPACE = {
    "scan_steps": (2, 4, 8, 16, 32, 64, 128, 256, 1024),
    "scan_width": (1, 4, 16, 32, 64, 128, 256, 512),
    "scan_warps": (1, 2, 4, 8),
    "scan_stages": (1, 2, 3, 4, 6),
    "scan_at_once": (0, 1),
}
# In the order of _SPACE. Triton loads ahead only if a thread takes at least 4 bytes of a tensor at a time.
_IN_TURN = [(8, 64, 1, 3, 0), (8, 32, 1, 4, 0), (4, 128, 1, 6, 0), (16, 128, 4, 2, 0)]
# By whether memory runs along the steps or across them, or each step sums its state.
_AT_ONCE = {
    "along": [(1024, 1, 4, 1, 1), (256, 1, 1, 3, 1), (128, 16, 4, 3, 1), (32, 16, 1, 3, 1)],
    "across": [(64, 32, 4, 3, 1), (32, 32, 1, 3, 1), (128, 16, 4, 3, 1), (256, 4, 4, 1, 1)],
    "summed": [(8, 128, 1, 3, 1), (4, 256, 1, 4, 1), (16, 64, 1, 3, 1), (8, 512, 4, 3, 1), (8, 64, 1, 3, 1)],
}
_BUSY = 1 << 14  # elements of a state that fill a GPU without help from the steps


@dataclass(frozen=True)
class Scanning:
    scan_steps: int = 8  # of one pass through the loop
    scan_width: int = 64  # states side by side in one program, or fewer if each has several elements
    scan_warps: int = 1
    scan_stages: int = 3
    scan_at_once: int = 0  # whether affine steps of one pass are lanes. Otherwise they are unrolled


def _first(nest: Nest) -> Stmt:
    return next(stmt for stmt in nest.stmts if stmt.reducer == recurrence.RECUR)


def prepared(script: Script) -> Script:
    """Where a loop's first steps differ, a reader chooses between their values and the states. It can then be fused."""
    for at in [nest.stmts[0].name for nest in script.program.nests if recurrence.recurs(nest)]:
        program, nest = script.program, script.nest(at)
        readers = [step for step in program.readers(nest.writes) if isinstance(step, Nest)]
        if any(in_backward(program, reader) != in_backward(program, nest) for reader in readers):
            continue
        for move in Delay.proposals(program, nest):
            script = script.attempt(move) or script
            for name in sorted(frozenset().union(*(reader.reads for reader in readers))):
                script = (_is_filled(script.program, name) and script.attempt(Inline(name))) or script
    return script


def _is_filled(program: Program, tensor: str) -> bool:
    """Whether it is made of far smaller tensors, as zeros are that a first step has been written into."""
    made = maker(program, tensor)
    sources = (program.buffers[name].numel for name in made[1].reads) if made else ()
    return bool(made) and 8 * sum(sources) <= program.buffers[tensor].numel


def steps_around(nest: Nest, lanes: Sequence[str]) -> list[str]:
    """On a CPU, the axis of the steps, if statements around the recurrence have no other to run in SIMD along."""
    along = str(_first(nest).along) if recurrence.recurs(nest) else ""
    return [along] * any(along in stmt.loops and stmt.loops.isdisjoint(lanes) for stmt in nest.stmts)


def plan(program: Program, nest: Nest, knobs: Scanning) -> Tiling:
    along, uses = str(_first(nest).along), accesses(program, nest)
    heavy = [use for use in uses if use.nbytes * 8 >= uses[0].nbytes]
    axes = sorted(nest.extents, key=lambda axis: -min(use.stride(axis) or math.inf for use in heavy))
    # A weight's gradient sums over the steps and the batch. Each program keeps a share of it.
    totals = [stmt for stmt in nest.stmts if stmt.reduces and nest.carried(stmt) > {along}]
    kept = tuple(axis for axis in axes if all(axis in each.loops for each in nest.stmts) and axis != along)
    kept = tuple(axis for axis in kept if all(axis not in nest.carried(x) or x in totals for x in nest.stmts))
    beside = [axis for axis in axes if axis not in (*kept, along)]
    whole = math.prod(power_of_two(nest.extents[axis]) for axis in beside)
    width = min(max(knobs.scan_width // min(whole, _SHARING), 1), power_of_two(nest.volume(kept)))
    front, back = trailing(nest, kept, width, uses) if width > 1 else (kept, ())
    steps = min(knobs.scan_steps, power_of_two(nest.extents[along]))
    loop = "pipeline" if knobs.scan_stages > 1 else "serial"
    if knobs.scan_at_once and is_affine(program, nest):
        most = max(_MOST_PER_WARP * knobs.scan_warps // (width * whole), 2)
        time = Band((along,), loop, lanes=min(steps, most))
    else:
        time = Band((along,), loop, steps=min(steps, 16), unrolled=True)
    inner = (Band((axis,), "serial", power_of_two(nest.extents[axis])) for axis in beside)
    bands = tuple(band for band in (Band(front), time, *inner, Band(back, lanes=width)) if band.axes)
    fits = whole <= _MOST_BESIDE and all(is_final(nest, x) for x in totals) and _is_one_pass(program, nest, along)
    return Tiling(bands, knobs.scan_warps, knobs.scan_stages, efficient=fits)


def is_affine(program: Program, nest: Nest) -> bool:
    steps = (stmt for stmt in nest.stmts if stmt.reducer == recurrence.RECUR)
    return all(program.buffers[stmt.name].floating and recurrence.affine(stmt) for stmt in steps)


def _is_one_pass(program: Program, nest: Nest, along: str) -> bool:
    """Whether all that runs along the steps shares one loop, and can go on doing so if more follows."""
    if product_of(nest) or orderings(nest) or any(stmt.along not in (None, along) for stmt in nest.stmts):
        return False
    places = [place for place, stmt in enumerate(nest.stmts) if along in stmt.loops]
    stepwise = (stmt.name for stmt in nest.stmts if along in stmt.store.variables)
    followed = any(isinstance(step, Nest) and step is not nest for step in program.readers(stepwise))
    ended = places[-1] < len(nest.stmts) - 1
    return places[-1] - places[0] == len(places) - 1 and not revisited(nest, (along,)) and not (ended and followed)


def with_knobs(program: Program, strategies: Sequence[Strategy]) -> list[Strategy]:
    """Each seed also tries a way to scan."""
    nests = [nest for nest in program.nests if recurrence.recurs(nest)]
    if not nests:
        return list(strategies)
    ways = _ways(program, max(nests, key=lambda nest: nest.points))
    found = []
    for place, strategy in enumerate(strategies):
        count = max(len(strategy.seeds), 0 if place else len(ways))
        seeds = [{**seed, **way} for seed, way, _ in zip(cycle(strategy.seeds), cycle(ways), range(count))]
        if count > 2 and all(seed.get("approximate") for seed in seeds):  # errors may add up over the steps
            seeds.insert(2, {**seeds[0], "approximate": 0})
        found.append(replace(strategy, space={**strategy.space, **_SPACE}, seeds=tuple(seeds)))
    return found


def _ways(program: Program, nest: Nest) -> list[Knobs]:
    along = str(_first(nest).along)
    kind = "along" if accesses(program, nest)[0].densest == along else "across"
    kind = "summed" if _is_summed(program, nest) else kind
    at_once = _AT_ONCE[kind] if is_affine(program, nest) else []
    in_turn_first = kind == "across" and nest.points >= _BUSY * nest.extents[along]
    ways = zip_longest(*((_IN_TURN, at_once) if in_turn_first else (at_once, _IN_TURN)))
    return [dict(zip(_SPACE, way, strict=True)) for pair in ways for way in pair if way]


def _is_summed(program: Program, nest: Nest) -> bool:
    """Whether a short sum runs over each step's state."""
    for reader in program.readers(spread(program, sorted(nest.writes))):
        if isinstance(reader, Nest) and (stmt := reader.stmts[0]).reduces and reader.points >= nest.points:
            terms = reader.volume(reader.carried(stmt))
            if terms <= _MOST_BESIDE and terms != nest.extents[str(_first(nest).along)]:
                return True
    return False

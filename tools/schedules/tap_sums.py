"""The gradient of a thin convolution's weights: for each tap, a sum over all pixels of all images.

A program walks a block of pixels, keeps a running sum for each tap, and stores those as its part of the total. Taps
are written out, so that they share their loads with each other, with the bias's sum and with what makes the cotangent.
"""

import math
from dataclasses import replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import Nest, fresh
from hotloop.tools.ir.passes import is_saved, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Inline, Layout, Map, Narrow, Rematerialize, Split, WriteOut
from hotloop.tools.moves.base import is_whole
from hotloop.tools.schedules.bands import Access, Axes, Band, Tiling, accesses, tile
from hotloop.tools.schedules.layouts import keep_channels_last
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.schedules.streaming import Streaming
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.schedules.windows import FEW_TAPS, TapSum, has_window, tap_sum
from hotloop.tools.target import Target

_LONGEST = 16  # taps along one axis that are written out
_MOST_TERMS = 100  # products that are written out in one step
_MOST_ROWS = 14
_PIXELS_PER_TAP = 16  # that a program sums if it can, so that the parts are small beside the images


def saving_less(script: Script, knobs: Knobs) -> Script:
    """A thin convolution of few taps is computed again where the backward needs it, from the image that the weights'
    gradient reads anyway. Any other is stored in its operands' dtype."""
    program = script.program
    for nest in program.nests if program.cotangents else ():
        stmt = nest.stmts[0]
        if not is_product(stmt) or product_of(nest) or not has_window(nest):
            continue
        if nest.points <= max(program.buffers[name].numel for name in stmt.reads):
            continue  # its windows do not overlap, as in a sum over each head's part of a row
        taps, again = nest.ordered(nest.carried(stmt)), fresh(f"{stmt.name}_again", program.buffers)
        if nest.volume(taps) <= FEW_TAPS and knobs.get("save") != "all" and _is_only_mapped(program, stmt.name):
            script = script.attempt(Rematerialize(stmt.name), WriteOut(again, taps), Inline(again)) or script
        elif knobs.get("narrow", 1):
            script = script.attempt(Narrow(stmt.name)) or script
    return script


def _is_only_mapped(program: Program, tensor: str) -> bool:
    """Whether only elementwise nests read it. The backward's one must not follow a reduction, whose epilogue it would
    become, with no registers to spare."""
    if not all(isinstance(step, Nest) and is_whole(program, step) for step in program.readers([tensor])):
        return False
    start = start_of_backward(program)
    later = program.readers([tensor], start)
    if len(later) != 1 or not is_saved(program, tensor):
        return False
    return not any(isinstance(step, Nest) and step.stmts[0].reducer for step in program.writers(later[0].reads, start))


def laid_out_as_images(script: Script) -> Script:
    """The cotangent of a thin convolution lies in memory as its image does, so that both gradients read along lanes."""
    start, program = script, script.program
    for found in filter(None, (tap_sum(program, nest) for nest in program.nests)):
        image = Access(found.nest, found.image, program.buffers[found.image.name], False)
        load = found.stmt.values[0].children[0]
        if isinstance(load, Load) and image.densest in found.channels and program.buffers[load.name].strides[1] > 1:
            script = script.attempt(Layout(load.name, (0, *range(2, len(load.index)), 1))) or script
    return script if script is start else keep_channels_last(script)


def with_knob(program: Program, strategy: Strategy) -> Strategy:
    """The later half of the seeds load ahead. That hides latency, but overlapping loads then skip the L1 cache."""
    if not any(tap_sum(program, nest) for nest in program.nests):
        return strategy
    half = len(strategy.seeds) // 2
    seeds = tuple({**seed, "tap_stages": 1 if place < half else 3} for place, seed in enumerate(strategy.seeds))
    return replace(strategy, space={**strategy.space, "tap_stages": (1, 2, 3)}, seeds=seeds)


def tiled(script: Script, at: str, found: TapSum, target: Target, knobs: Streaming, stages: int) -> Script:
    position, place = script.program.position(found.nest), found.nest.stmts.index(found.stmt)
    layout = _Layout(script.program, found, knobs)
    script = script.then(*(Split(at, axis, factor) for axis, factor in layout.splits.items()))
    script = tile(script, at, layout.tiling(script.nest(at), target))
    nest = script.program.steps[position]
    assert isinstance(nest, Nest)
    labels = {stmt: script.program.label(nest, stmt) for stmt in nest.stmts}
    walked = [loop.name for loop in nest.loops if loop.kind == "serial"]
    if stages > 1 and walked and layout.lane and not layout.rows:  # rows that are written out are loads enough
        script = script.then(Map(labels[nest.stmts[0]], walked[-1], "pipeline", stages))
    for stmt in (stmt for stmt in nest.stmts if stmt.reduces):
        if loops := nest.ordered(stmt.loops.intersection((*layout.rows, *layout.written))):
            script = script.then(WriteOut(labels[stmt], loops))
    total = nest.stmts[place]
    if total.name != found.stmt.name and layout.lane:  # each program stores runs of channels
        own = {*found.taps, *found.channels}
        keys = [(bool(each.variables & own), layout.lane in each.variables) for each in total.index]
        script = script.then(Layout(total.name, tuple(sorted(range(len(keys)), key=keys.__getitem__))))
    return script


class _Layout:
    """What becomes of each axis. Few taps are all written out. Of more, those along the first axis are, and those along
    the last are a lane. Rows of pixels along that first axis are written out too, since their windows overlap."""

    def __init__(self, program: Program, found: TapSum, knobs: Streaming) -> None:
        nest, self.found, self.knobs = found.nest, found, knobs
        uses = accesses(program, nest)
        dense = {use.densest for use in uses if use.nbytes * 8 >= uses[0].nbytes}
        self.lane = next((axis for axis in found.channels if axis in dense), None)
        self.along_pixels = self.lane is None or not dense.isdisjoint((*found.pixels, *found.taps))
        self.splits: dict[str, int] = {}
        moved = [(tap, at) for at in found.image.index for tap in nest.ordered(at.variables) if tap in found.taps]
        first, row = next((tap, each) for tap, at in moved for each in found.pixels if each in at.variables)
        self.written: Axes = found.taps if nest.volume(found.taps) <= FEW_TAPS else (first,)
        self.spread = tuple(axis for axis in found.taps if axis not in self.written)
        count = nest.volume(self.written)
        if count > _LONGEST:
            self.splits[first], count = 8, 8
            self.written, self.spread = (f"{first}.i",), (f"{first}.o", *self.spread)

        self.pixels, self.rows = found.pixels, Axes(())
        only_sums = all(stmt.reducer for stmt in nest.stmts)
        if only_sums and not (self.along_pixels and row == found.pixels[-1]):
            length, most = nest.extents[row], min(_MOST_TERMS // count, _MOST_ROWS if self.spread else 8)
            factor = min(range(1, min(most, length) + 1), key=lambda n: -(-length // n) * (n + 2))
            if factor == length:
                self.pixels, self.rows = tuple(axis for axis in found.pixels if axis != row), (row,)
            elif factor > 1:
                self.splits[row], self.rows = factor, (f"{row}.i",)
                self.pixels = tuple(f"{row}.o" if axis == row else axis for axis in found.pixels)

    def tiling(self, nest: Nest, target: Target) -> Tiling:
        lanes, per_thread = self._lanes(nest)
        warps = min(max(math.prod(map(power_of_two, lanes.values())) // (32 * per_thread), 1), 8)
        counts = {axis: -(-extent // lanes.get(axis, 1)) for axis, extent in nest.extents.items()}
        tiles = math.prod(counts[axis] for axis in (*self.pixels, *self.found.channels, *self.spread))
        at_once = nest.volume(self.rows) * math.prod(lanes.get(axis, 1) for axis in self.pixels)
        enough = max(_PIXELS_PER_TAP * nest.volume(self.found.taps) // at_once, 16)
        left = max(min(enough, tiles * warps // (8 * target.cores)), 1)
        steps = {}
        for axis in reversed(self.pixels):
            steps[axis] = -(-counts[axis] // max(round(counts[axis] / left), 1))
            left = max(left // steps[axis], 1)
        single = self.lane is None  # the windows slide along the lanes
        bands = [Band((axis,), lanes=lanes.get(axis, 1), steps=steps[axis], interleaved=single) for axis in self.pixels]
        kept = [Band((axis,), lanes=lanes.get(axis, 1)) for axis in (*self.spread, *self.found.channels)]
        unrolled = [Band((axis,), "unroll") for axis in (*self.rows, *self.written)]
        return Tiling((*(kept + bands if single else bands + kept), *unrolled), warps)

    def _lanes(self, nest: Nest) -> tuple[dict[str, int], int]:
        """Those of each axis, and the elements of a tile for each thread."""
        lanes = {axis: nest.extents[axis] for axis in self.spread[-1:] if nest.extents[axis] <= 32}
        transposes = self.lane is not None and self.along_pixels
        budget = self.knobs.tile if transposes else self.knobs.tile // 8 if lanes else self.knobs.tile // 4
        room = max(min(budget, 4096) // math.prod(map(power_of_two, lanes.values())), 1)
        if self.lane:
            count = nest.extents[self.lane]
            widest = 64 if transposes else max(min(room, 256), 32)
            lanes[self.lane] = min(power_of_two(count), widest, max(math.gcd(count, 256), 32))
            room //= lanes[self.lane]
        else:
            room = max(room, 32)
        for axis in reversed(self.pixels):
            lanes[axis] = max(min(room, power_of_two(nest.extents[axis])), 1)
            room //= lanes[axis]
        return lanes, min(self.knobs.per_thread, 16) if transposes else 4

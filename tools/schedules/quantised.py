"""Products that read quantised operands as they are stored, and unpack and scale them on the way to tensor cores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of, is_product
from hotloop.tools.ir.expr import NARROWING, Const, Expr, Load, substitute
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.program import Illegal, Nest, Program, Step
from hotloop.tools.ir.quantised import cuts_of, format_in_8_bits, holds_levels, level_loads, without_scales
from hotloop.tools.moves import Alias, EightBitLibrary, Inline, Pack, Planes, Prepare, Repack, ScaleSums, Settle, ShareLoads, Splice
from hotloop.tools.moves.quantised import MOST_PLANES, group_sizes, in_groups
from hotloop.tools.schedules.bands import Band, Tiling
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Target

_LEVELS = 20  # of temporaries between a product and its levels
_BYTES = 1.3  # that an operand may read for each of its elements
_LEAST_GROUP = 32  # terms, which is the depth of an 8-bit dot
_MOST_GROUP = 256


@dataclass(frozen=True)
class Unpacking:
    unpack: str = ""  # ours, or library wherever it takes the product
    unpack_m: int = 128  # a tile's most rows of activations
    unpack_n: int = 64  # its rows of weights
    unpack_k: int = 256
    unpack_stages: int = 4
    unpack_warps: int = 4
    unpack_tma: int = 0
    planes: int = 1
    repack: int = 0  # frozen weights are packed anew
    eight_bits: int = 1  # two quantised operands stay in 8 bits
    group_sums: int = 0  # a group's scale multiplies its sum even where only the weights are quantised


@dataclass(frozen=True)
class Unpacked:
    """What was chosen for a product that is ready to be tiled."""

    format: str
    left: int  # the operand on the dot's left, which Hopper takes from registers


def products(program: Program) -> Iterator[tuple[Contraction, list[bool]]]:
    """With whether each operand is quantised."""
    if program.cotangents or not any(holds_levels(x.dtype) and x.itemsize < 8 for x in program.buffers.values()):
        return
    for nest in (nest for nest in program.nests if is_product(nest.stmts[0]) and len(nest.stmts) == 1):
        parts = contraction(nest, nest.stmts[0])
        plain = len(parts.summed) == 1 and parts.depth and not parts.taps and all(x.loads for x in parts.operands)
        wide = max(map(nest.volume, (parts.rows, parts.columns))) >= 8 and nest.volume(parts.depth) >= 16
        if plain and wide and any(found := [_is_quantised(program, parts, each) for each in parts.operands]):
            yield parts, found


def _is_quantised(program: Program, parts: Contraction, operand: Expr) -> bool:
    loads = [load for load in operand.loads if parts.depth[0] in load.variables]
    roots = {root for load in loads for root in _unfolded(program, load.name)[1]}
    points = parts.nest.volume(parts.nest.loops_of(operand))
    sizes = {name: min(program.buffers[name].nbytes, points * program.buffers[name].itemsize) for name in roots}
    largest = max(sorted(sizes), key=sizes.__getitem__, default="")
    return (
        bool(largest) and holds_levels(program.buffers[largest].dtype) and sum(sizes.values()) <= _BYTES * points + 256
    )


def _unfolded(program: Program, tensor: str) -> tuple[list[str], set[str]]:
    """The temporaries to inline for one that expands what it is made from, and the tensors that then remain."""

    @cache
    def unfolded(name: str, levels: int) -> tuple[list[str], set[str]]:
        writers = program.writers([name])
        if not (levels and writers and all(map(_assigns, writers))) or name in (*program.inputs, *program.outputs):
            return [], {name}
        below = [unfolded(source, levels - 1) for source in sorted({each for step in writers for each in step.reads})]
        roots = set[str]().union(*(own for _, own in below))
        if sum(program.buffers[root].nbytes for root in roots) > 1.25 * program.buffers[name].nbytes + 256:
            return [], {name}
        return [*dict.fromkeys([name, *(each for inlined, _ in below for each in inlined)])], roots

    return unfolded(tensor, _LEVELS)


def _assigns(step: Step) -> bool:
    return isinstance(step, Nest) and len(step.stmts) == 1 and not (step.stmts[0].reducer or step.stmts[0].when)


def _inlined(script: Script, at: str, side: int) -> Script:
    operand = script.nest(at).stmts[0].values[0].children[side]
    names = [name for load in operand.loads for name in _unfolded(script.program, load.name)[0]]
    for name in dict.fromkeys(names):
        if name in script.program.buffers:
            script = script.attempt(Splice(name), Inline(name)) or script.attempt(Inline(name)) or script
    return script.attempt(Settle(at)) or script


def prepared(script: Script, target: Target, knobs: Unpacking) -> tuple[Script, dict[str, Unpacked]]:
    """With the choices for each product, by the tensor that its nest starts with."""
    found: dict[str, Unpacked] = {}
    for at in [parts.stmt.name for parts, _ in products(script.program)]:
        parts, quantised = next((each for each in products(script.program) if each[0].stmt.name == at), (None, []))
        if parts and script.program.written_once(at):
            script = _Preparer(script, parts, target, knobs, found).run(quantised) or script
    return script, found


class _Preparer:
    def __init__(
        self, script: Script, parts: Contraction, target: Target, knobs: Unpacking, found: dict[str, Unpacked]
    ) -> None:
        self.start, self.parts, self.target, self.knobs, self.found = script, parts, target, knobs, found
        self.at, program = parts.stmt.name, script.program
        own = [dtype_of(program, operand) for operand in parts.operands]
        dtypes = [*own, *(program.buffers[name].dtype for name in program.outputs)]
        self.half = next((dtype for dtype in dtypes if dtype in ("f16", "bf16")), None)  # what the code rounds to
        self.own = own

    def run(self, quantised: Sequence[bool]) -> Script | None:
        sides = [self.parts.nest.volume(each) for each in (self.parts.rows, self.parts.columns)]
        weights = max((0, 1), key=lambda side: (quantised[side], sides[side], side))
        if all(quantised) and (both := self._both(weights, min(sides))):
            return both
        script, other = _inlined(self.start, self.at, weights), self.own[1 - weights]
        half = other if other != "f32" else self.half
        if not half or sides[weights] < 8:
            return None
        script = self._repacked(script, weights) if self.knobs.repack else script
        whole = self.parts.nest.volume(self.parts.depth)
        script, name = self._scaled_sums(script, whole if not self.knobs.group_sums else _LEAST_GROUP)
        return self._in_16_bits(script, name, weights, half)

    def _repacked(self, script: Script, weights: int) -> Script:
        """Only if that is done once."""
        moved = script.attempt(Repack(self.at, weights))
        copies = sorted(moved.nest(self.at).reads - script.nest(self.at).reads) if moved else []
        return (moved and moved.attempt(*map(Prepare, copies))) or script

    def _both(self, weights: int, fewest: int) -> Script | None:
        """If both operands are levels alone, once their scales are taken out."""
        script = _inlined(_inlined(self.start, self.at, 0), self.at, 1)
        if self.knobs.unpack == "library" and (called := self._called(script)):
            return called
        script, name = self._scaled_sums(script, _LEAST_GROUP)
        program, nest = script.program, script.nest(name)
        parts = contraction(nest, nest.stmts[0])
        if not all(holds_levels(program.buffers[load.name].dtype) for load in parts.stmt.loads):
            return None
        format = format_in_8_bits(program, nest, parts.operands)
        # Levels take fewer instructions to unpack to 16 bits, which matters more than the dot if it has few rows.
        suits = fewest >= 128 or all(operand.size <= 1 for operand in parts.operands)
        if format in self.target.gpu.eight_bit_dots and self.knobs.eight_bits and suits:
            self.found[name] = Unpacked(str(format), weights if fewest < 128 else 0)
            return self._in_planes(script, name, weights, "same", words=False)
        return self._in_16_bits(script, name, weights, "f16" if format else self.half or "bf16")

    def _called(self, script: Script) -> Script | None:
        scaled, name = self._scaled_sums(script, self.parts.nest.volume(self.parts.depth))
        called = script.attempt(EightBitLibrary(self.at, self.half or "f32")) or scaled.attempt(EightBitLibrary(name))
        for step in called.program.readers([self.at]) if called else ():
            if called and isinstance(step, Nest):
                called = called.attempt(Alias(called.program.label(step))) or called
        return called

    def _scaled_sums(self, script: Script, least: int) -> tuple[Script, str]:
        """For the largest group that leaves as few tensors in the product as any does. With the product's name."""
        nest = script.nest(self.at)

        def left_over(group: int) -> int:
            parts = in_groups(nest, self.at, group)
            return sum(len(without_scales(each, parts.summed[-1])[0].loads) for each in parts.operands)

        sizes = group_sizes(nest)
        sizes[1:] = (size for size in sizes[1:] if size >= least)
        move = ScaleSums(self.at, min(sizes, key=left_over))
        scaled = script.attempt(move)
        return (scaled, move.name(script.program)) if scaled else (script, self.at)

    def _in_16_bits(self, script: Script, name: str, weights: int, half: str) -> Script:
        self.found[name] = Unpacked(f"{half}q", weights)
        return self._in_planes(script, name, weights, NARROWING[half], words=True)

    def _in_planes(self, script: Script, name: str, weights: int, copy: str, words: bool) -> Script:
        """Each plane of the weights' words gets a dot of its own, and the activations are copied in that order
        unless a plane's lie in runs."""
        scattered = False
        while self.knobs.planes and (
            move := _sharing_planes(script, name, weights) or (words and _planes_of_bytes(script, name, weights))
        ):
            script, scattered = script.then(move), scattered or move.stride % 8 != 0
        if len(_levels(script, name, weights)[2]) > 1:  # halves of the rows, perhaps
            script = script.attempt(ShareLoads(name)) or script
        nest = script.nest(name)
        other = nest.stmts[0].values[0].children[1 - weights]
        wide = (
            words and dtype_of(script.program, other) == "f32" and not level_loads(script.program, other, _depth(nest))
        )
        if not (scattered or wide) or (copy == "same" and other.size > 1):
            return script
        return script.attempt(Pack(name, *(copy, "none")[:: 1 if weights else -1])) or script


def _depth(nest: Nest) -> str:
    return nest.ordered(nest.carried(nest.stmts[0]))[-1]


def _levels(script: Script, at: str, side: int) -> tuple[Nest, str, set[Load]]:
    """The loads of an operand's levels in all of its planes."""
    nest = script.nest(at)
    *planes, depth = nest.ordered(nest.carried(nest.stmts[0]))
    operands = [nest.stmts[0].values[0].children[side]]
    for plane in planes:
        steps = ({plane: Const(step)} for step in range(nest.extents[plane]))
        operands = [simplify(substitute(each, step), nest.extents) for step in steps for each in operands]
    return nest, depth, {load for each in operands for load in level_loads(script.program, each, depth)}


def _sharing_planes(script: Script, at: str, side: int) -> Planes | None:
    """The digit of the depth that most lowers the number of loads for each term."""
    nest, depth, loads = _levels(script, at, side)
    extent, planes = nest.extents[depth], nest.volume(nest.carried(nest.stmts[0]) - {depth})
    cuts = sorted({1, extent, *(cut for load in loads for cut in cuts_of(load, depth))})
    cuts = sorted({*cuts, *cuts_of(nest.stmts[0].values[0].children[side], depth)})
    best, fewest = None, float(len(loads))
    for move in (Planes(at, depth, low, high // low) for low in cuts for high in cuts if high % low == 0):
        fits = planes * move.count <= MOST_PLANES and extent // move.count >= 16
        moved = script.attempt(move) if fits else None
        if moved and (count := len(_levels(moved, at, side)[2])) <= len(loads) and count / move.count < fewest:
            best, fewest = move, count / move.count
    return best


def _planes_of_bytes(script: Script, at: str, side: int) -> Planes | None:
    """Neighbouring bytes along the depth make a 16-bit word."""
    nest, depth, loads = _levels(script, at, side)
    buffers = script.program.buffers
    dense = all(buffers[x.name].dtype in ("u8", "i8") and nest.stride(x, buffers[x.name], depth) == 1 for x in loads)
    fits = nest.extents[depth] >= 32 and nest.extents[depth] % 2 == 0
    return Planes(at, depth, 1, 2) if loads and dense and fits else None


def plan(program: Program, nest: Nest, choices: Mapping[str, Unpacked], target: Target, knobs: Unpacking) -> Tiling:
    if not (chosen := choices.get(nest.stmts[0].name)):
        raise Illegal("a quantised product starts its nest")
    parts = contraction(nest, nest.stmts[0])
    *planes, depth = parts.summed
    groups = (
        nest.ordered(nest.carried(nest.stmts[1])) if nest.stmts[1:] and nest.stmts[1].reads >= {parts.stmt.name} else ()
    )
    groups = groups if {*groups} <= {*parts.batch} and is_product(nest.stmts[len(groups[:1])]) else ()
    kept, epilogue = parts.stmt.loops - {*parts.summed, *groups}, nest.stmts[1 + bool(groups) :]
    if any(stmt.reducer or stmt.loops != kept for stmt in epilogue):
        raise Illegal("the epilogue of a quantised product may only map its axes")

    left, right = (parts.rows, parts.columns)[:: -1 if chosen.left else 1]
    height = min(knobs.unpack_n, max(power_of_two(nest.volume(left)), 2))
    width = min(knobs.unpack_m, power_of_two(nest.volume(right)))
    sides = [Band(left, lanes=height), *([Band(right, lanes=width)] if right else [])]
    bands = [*(Band((axis,)) for axis in parts.batch if axis not in groups), *sides]
    if right and sides[0].count(nest) > 1 and sides[1].count(nest) > 4:
        bands[-2] = replace(sides[0], swizzle=8)

    length, count = nest.extents[depth], nest.volume(planes)
    most = max(knobs.unpack_k // count, _LEAST_GROUP if chosen.format in ("i8", "f8") else 16)
    lanes = min((most, most // 2, most // 4), key=lambda size: -(-length // size) * (max(size, 16) + 8))
    lanes = length if groups and length * count <= _MOST_GROUP else max(lanes, 16)
    summed = [Band(groups, "pipeline")] if groups else []
    summed.append(Band((depth,), "pipeline", lanes, dot=chosen.format))
    programs = math.prod(band.count(nest) for band in bands)
    pieces = min(2 * target.cores // programs, nest.volume((*groups, *parts.summed)) // 1024)
    splits = pieces > 1 and programs < target.cores and summed[0].count(nest) > 1
    if splits and not epilogue:
        summed[0] = replace(summed[0], outer="grid", steps=-(-summed[0].count(nest) // pieces))
    unrolled = (Band((plane,), "unroll") for plane in planes)

    terms, eight = power_of_two(lanes) * count, chosen.format in ("i8", "f8")
    levels = (program.buffers[x.name].itemsize for x in level_loads(program, parts.operands[chosen.left], depth))
    level_bytes = min(max(levels, default=1) * (2 if count > 1 else 1) / count, 1)
    stage_bytes = int(terms * (height * level_bytes + max(width, 16) * (1 if eight else 2)))
    stages = max(min(knobs.unpack_stages, (target.shared_bytes - 8192) // stage_bytes), 1)
    warps = min(knobs.unpack_warps, max(height // 16, 4)) if height * width <= 1 << 14 else 8
    return Tiling((*bands, *summed, *unrolled), warps, stages, left, efficient=not splits)

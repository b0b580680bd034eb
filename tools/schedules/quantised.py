"""Products that read quantised operands as they are stored, and unpack and scale them on the way to tensor cores."""

import itertools
from functools import cache, lru_cache

from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of, is_product
from hotloop.tools.ir.expr import NARROWING, Const, Expr, Load, Op, substitute, walk
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.quantised import cuts_of, format_in_8_bits, holds_levels, level_loads, without_scales
from hotloop.tools.moves import (
    Alias,
    EightBitLibrary,
    Inline,
    Pack,
    Planes,
    Prepare,
    Repack,
    ScaleSums,
    Settle,
    ShareLoads,
    Splice,
)
from hotloop.tools.moves.quantised import MOST_PLANES, group_sizes, in_groups
from hotloop.tools.schedules import chain_gradients, chains, decoding
from hotloop.tools.schedules.quantised_tiling import EIGHT_BIT_DEPTH, Unpacked, Unpacking
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Target

_LEVELS = 20  # of temporaries between a product and its levels
_BYTES = 1.3  # that an operand may read for each of its elements


def products(program: Program) -> list[Contraction]:
    """Those with a quantised operand, apart from attention's."""
    if not any(holds_levels(buffer.dtype) and buffer.itemsize < 8 for buffer in program.buffers.values()):
        return []
    every = (contraction(nest, nest.stmts[0]) for nest in program.nests if is_product(nest.stmts[0]))
    found = [x for x in every if _is_plain(program, x) and any(_is_quantised(program, x, each) for each in x.operands)]
    attention = chain_gradients.members(program, (x for x in chains.pairs(program) if x[0].batch)) if found else ()
    decoded = decoding.results(program) if found else ()
    found = [parts for parts in found if parts.stmt.name not in decoded]
    return [parts for parts in found if all(parts.stmt is not each.stmt for each in attention)]


def _is_plain(program: Program, parts: Contraction) -> bool:
    nest, alone = parts.nest, len(parts.nest.stmts) == 1 and program.written_once(parts.stmt.name)
    wide = max(map(nest.volume, (parts.rows, parts.columns))) >= 8 and nest.volume(parts.depth) >= 16
    return alone and wide and len(parts.summed) == 1 and not parts.taps and all(each.loads for each in parts.operands)


def of_integers(program: Program, parts: Contraction) -> bool:
    """No other schedule keeps such a sum exact."""
    whole = not program.buffers[parts.stmt.name].floating
    return whole and format_in_8_bits(program, parts.nest, parts.operands) == "i8"


def _is_quantised(program: Program, parts: Contraction, operand: Expr) -> bool:
    loads = [load for load in operand.loads if parts.depth[0] in load.variables]
    roots = {root for load in loads for root in _unfolded(program, load.name)[1]}
    points = parts.nest.volume(parts.nest.loops_of(operand))
    sizes = {name: min(program.buffers[name].nbytes, points * program.buffers[name].itemsize) for name in roots}
    largest = max(sorted(sizes), key=sizes.__getitem__, default="")
    small = sum(sizes.values()) <= _BYTES * points + 256
    return bool(largest) and holds_levels(program.buffers[largest].dtype) and small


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
    for name in (name for name in dict.fromkeys(names) if name in script.program.buffers):
        script = script.attempt(Settle(at)) or script  # before a table's entries each get a copy of its index
        script = script.attempt(Splice(name), Inline(name)) or script.attempt(Inline(name)) or script
    return script.attempt(Settle(at)) or script


def prepared(script: Script, target: Target, knobs: Unpacking) -> tuple[Script, dict[str, Unpacked]]:
    """With the choices for each product, by the tensor that its nest starts with."""
    found: dict[str, Unpacked] = {}
    program, wanted = script.program, knobs.unpack and not script.program.cotangents
    for parts in products(program):
        if of_integers(program, parts) or (wanted and program.buffers[parts.stmt.name].floating):
            nest = script.nest(parts.stmt.name)  # it has changed if it shares an operand with an earlier one
            script = _Preparer(script, contraction(nest, nest.stmts[0]), target, knobs, found).run() or script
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

    def run(self) -> Script | None:
        quantised = [_is_quantised(self.start.program, self.parts, operand) for operand in self.parts.operands]
        sides = [self.parts.nest.volume(each) for each in (self.parts.rows, self.parts.columns)]
        weights = max((0, 1), key=lambda side: (quantised[side], sides[side], side))
        if all(quantised) and (both := self._both(weights, min(sides))):
            return both
        script, other = _inlined(self.start, self.at, weights), self.own[1 - weights]
        half = other if other != "f32" else self.half
        if not half or sides[weights] < 8 or (other, half) == ("f32", "f16"):  # which has too short a range
            return None
        script = self._repacked(script, weights) if self.knobs.repack else script
        whole = self.parts.nest.volume(self.parts.depth)
        scaled, name = self._scaled_sums(script, whole if not self.knobs.group_sums else EIGHT_BIT_DEPTH)
        if half == "f16" and _scale_dtypes(scaled, name, weights):
            # Float16 holds levels with no scale, or with all of them if it holds those or the code casts to it.
            if self.own[weights] == "f16" or _scale_dtypes(script, self.at, weights) == {"f16"}:
                return self._in_16_bits(script, self.at, weights, half)
            scaled, name = self._scaled_sums(script, EIGHT_BIT_DEPTH)
            if _scale_dtypes(scaled, name, weights):
                return None
        return self._in_16_bits(scaled, name, weights, half)

    def _repacked(self, script: Script, weights: int) -> Script:
        """Only if that is done once, and leaves them about as small."""
        moved = script.attempt(Repack(self.at, weights))
        copies = sorted(moved.nest(self.at).reads - script.nest(self.at).reads) if moved else []
        if not (moved and (kept := moved.attempt(*map(Prepare, copies)))):
            return script
        return kept if _level_bytes(kept, self.at, weights) <= 1.5 * _level_bytes(script, self.at, weights) else script

    def _both(self, weights: int, fewest: int) -> Script | None:
        """If both operands are levels alone, once their scales are taken out."""
        script = _inlined(_inlined(self.start, self.at, 0), self.at, 1)
        if self.knobs.unpack == "library" and (called := self._called(script)):
            return called
        script, name = self._scaled_sums(script, EIGHT_BIT_DEPTH)
        program, nest = script.program, script.nest(name)
        parts = contraction(nest, nest.stmts[0])
        if not all(holds_levels(program.buffers[load.name].dtype) for load in parts.stmt.loads):
            return None
        format = format_in_8_bits(program, nest, parts.operands)
        # Levels take fewer instructions to unpack to 16 bits, which matters more than the dot if it has few rows.
        suits = fewest >= 128 or all(operand.size <= 1 for operand in parts.operands)
        wanted = format in self.target.gpu.eight_bit_dots and self.knobs.eight_bits and suits
        if wanted or of_integers(program, parts):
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
        wide = dtype_of(script.program, other) == "f32" and not level_loads(script.program, other, _depth(nest))
        if not (scattered or wide) or (copy == "same" and other.size > 1):
            return script
        return script.attempt(Pack(name, copy, "none") if weights else Pack(name, "none", copy)) or script


def _scale_dtypes(script: Script, at: str, side: int) -> set[str]:
    """Those of over 8 bits that are factors in an operand."""
    nodes = walk(script.nest(at).stmts[0].values[0].children[side])
    scaled = (node for node in nodes if isinstance(node, Op) and node.name in ("mul", "div", "div_rn"))
    dtypes = {script.program.buffers[load.name].dtype for node in scaled for load in node.loads}
    return {dtype for dtype in dtypes if not holds_levels(dtype)}


def _depth(nest: Nest) -> str:
    return nest.ordered(nest.carried(nest.stmts[0]))[-1]


def _levels(script: Script, at: str, side: int) -> tuple[Nest, str, set[Load]]:
    """The loads of an operand's levels in all of its planes."""
    nest = script.nest(at)
    *planes, depth = nest.ordered(nest.carried(nest.stmts[0]))
    operands = _in_each_plane(nest.stmts[0].values[0].children[side], tuple(planes), tuple(nest.extents.items()))
    return nest, depth, {load for each in operands for load in level_loads(script.program, each, depth)}


@lru_cache(maxsize=64)
def _in_each_plane(operand: Expr, planes: tuple[str, ...], extents: tuple[tuple[str, int], ...]) -> list[Expr]:
    points = itertools.product(*(map(Const, range(dict(extents)[plane])) for plane in planes))
    return [simplify(substitute(operand, dict(zip(planes, at, strict=True))), dict(extents)) for at in points]


def _level_bytes(script: Script, at: str, side: int) -> int:
    return max((script.program.buffers[load.name].nbytes for load in _levels(script, at, side)[2]), default=0)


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

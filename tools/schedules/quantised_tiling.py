"""The tiling of a product that unpacks its operands."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, is_product
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.quantised import level_loads
from hotloop.tools.schedules.bands import Axes, Band, Tiling
from hotloop.tools.target import Target

EIGHT_BIT_DEPTH = 32  # the least of such a dot
_MOST_GROUP = 256  # terms that one step takes
_LEAST_PART = 1024  # terms of a sum that is split among programs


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

    @property
    def itemsize(self) -> int:
        return 1 if self.format in ("i8", "f8") else 2


def plan(program: Program, nest: Nest, choices: Mapping[str, Unpacked], target: Target, knobs: Unpacking) -> Tiling:
    if not (chosen := choices.get(nest.stmts[0].name)):
        raise Illegal("a quantised product starts its nest")
    parts = contraction(nest, nest.stmts[0])
    groups = _groups(parts)
    kept, epilogue = parts.stmt.loops - {*parts.summed, *groups}, nest.stmts[1 + bool(groups) :]
    if any(stmt.reducer or stmt.loops != kept for stmt in epilogue):
        raise Illegal("the epilogue of a quantised product may only map its axes")

    left, right = (parts.rows, parts.columns)[:: -1 if chosen.left else 1]
    height = min(knobs.unpack_n, max(power_of_two(nest.volume(left)), 2))
    width = min(knobs.unpack_m, power_of_two(nest.volume(right)))
    sides = [Band(left, lanes=height), *([Band(right, lanes=width)] if right else [])]
    if right and sides[0].count(nest) > 1 and sides[1].count(nest) > 4:
        sides[0] = replace(sides[0], swizzle=8)
    grid = [*(Band((axis,)) for axis in parts.batch if axis not in groups), *sides]

    depth = Band(parts.summed[-1:], "pipeline", _step(parts, groups, chosen, knobs), dot=chosen.format)
    summed = [Band(groups, "pipeline"), depth] if groups else [depth]
    programs, steps = math.prod(band.count(nest) for band in grid), summed[0].count(nest)
    pieces = min(2 * target.cores // programs, nest.volume((*groups, *parts.summed)) // _LEAST_PART, steps)
    if pieces > 1 and not epilogue:
        summed[0] = replace(summed[0], outer="grid", steps=-(-steps // pieces))
    planes = [Band((plane,), "unroll") for plane in parts.summed[:-1]]

    terms = power_of_two(depth.lanes) * nest.volume(parts.summed[:-1])
    stage_bytes = terms * (height * _level_bytes(program, parts, chosen) + max(width, 16) * chosen.itemsize)
    stages = max(min(knobs.unpack_stages, int((target.shared_bytes - 8192) / stage_bytes)), 1)
    warps = min(knobs.unpack_warps, max(height // 16, 4)) if height * width <= 1 << 14 else 8
    return Tiling((*grid, *summed, *planes), warps, stages, left, efficient=pieces <= 1)


def _groups(parts: Contraction) -> Axes:
    """The loop over the groups whose sums the next statement scales and adds, if it does."""
    nest, second = parts.nest, parts.nest.stmts[1:2]
    scales = second and is_product(second[0]) and parts.stmt.store in second[0].values[0].children
    return nest.ordered(nest.carried(second[0])) if scales and nest.carried(second[0]) <= {*parts.batch} else ()


def _step(parts: Contraction, groups: Axes, chosen: Unpacked, knobs: Unpacking) -> int:
    """The depth of each plane's dot. Large steps pipeline better, but a ragged one needs a mask on every weight."""
    length, planes = parts.nest.extents[parts.summed[-1]], parts.nest.volume(parts.summed[:-1])
    if groups and length * planes <= _MOST_GROUP:
        return length
    sizes = (max(knobs.unpack_k // planes >> halvings, EIGHT_BIT_DEPTH // chosen.itemsize) for halvings in range(3))
    return min(sizes, key=lambda size: (length % size > 0, -(-length // size) * (size + 8)))


def _level_bytes(program: Program, parts: Contraction, chosen: Unpacked) -> float:
    """About how many the left operand loads for each term."""
    loads = level_loads(program, parts.operands[chosen.left], parts.summed[-1])
    word = max([2, *(program.buffers[load.name].itemsize for load in loads)])
    return min(word / parts.nest.volume(parts.summed[:-1]), 1)

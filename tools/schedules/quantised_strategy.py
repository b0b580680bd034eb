"""The strategy that unpacks operands inside their products, and the settings that it starts from."""

from collections.abc import Sequence
from dataclasses import replace

from hotloop.tools.ir.program import Program
from hotloop.tools.schedules import chain_gradients, chains, decoding, quantised
from hotloop.tools.schedules.quantised import Unpacking
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_TILE = {
    "unpack_m": (32, 64, 128, 256),
    "unpack_n": (64, 128, 256),
    "unpack_k": (64, 128, 256, 512),
    "unpack_stages": (2, 3, 4, 5),
    "unpack_warps": (4, 8),
    "unpack_tma": (0, 1),
}
# The best few on an H100, in the order of _TILE, by the most rows of activations that they suit.
_WEIGHTS = {
    16: [(32, 64, 256, 3, 4, 0), (32, 128, 256, 4, 4, 0), (32, 64, 128, 4, 4, 0), (32, 128, 512, 3, 8, 0)],
    64: [(64, 128, 256, 3, 4, 0), (64, 128, 128, 4, 4, 0), (64, 128, 256, 3, 8, 0), (64, 64, 128, 3, 4, 0)],
    1 << 62: [(256, 128, 128, 3, 8, 0), (128, 128, 128, 3, 8, 0), (128, 128, 128, 3, 4, 0)],
}
_BOTH = [(128, 128, 128, 4, 8, 1), (128, 64, 128, 4, 4, 1), (128, 128, 128, 3, 4, 1), (256, 128, 128, 3, 8, 1)]
_FEW_ROWS = 128  # up to here a product is limited by memory, and no other strategy can win


def with_strategy(program: Program, target: Target, others: Sequence[Strategy]) -> list[Strategy]:
    found = list(quantised.products(program))
    attention = (
        chain_gradients.members(program, (pair for pair in chains.pairs(program) if pair[0].batch)) if found else ()
    )
    found = [each for each in found if not decoding.has(program, each[0].nest)]
    found = [each for each in found if all(each[0].stmt is not parts.stmt for parts in attention)]
    if not found or not (chosen := quantised.prepared(Script(program), target, Unpacking("ours"))[1]):
        return list(others)
    parts, operands = max(found, key=lambda each: each[0].nest.points)
    rows = min(map(parts.nest.volume, (parts.rows, parts.columns)))
    eight = any(each.format in ("i8", "f8") for each in chosen.values())
    tiles = _BOTH if eight and rows > 64 else next(tiles for most, tiles in _WEIGHTS.items() if rows <= most)
    usual = next(each for each in others if not each.seeds[0].get("library"))
    fixed: Knobs = {**usual.seeds[0], "unpack": "ours", "planes": 1, "eight_bits": 1, "group_sums": 0}
    wide = all(program.buffers[name].dtype == "f32" for name in program.outputs)
    seeds: list[Knobs] = [{**fixed, "group_sums": int(wide), **dict(zip(_TILE, tile, strict=True))} for tile in tiles]
    space: Space = {**_TILE, "unpack": ("ours",), "planes": (0, 1), "eight_bits": (0, 1), "group_sums": (0, 1)}
    if program.frozen and not eight:
        seeds, space = (
            [*({**seed, "repack": 1} for seed in seeds), {**seeds[0], "repack": 0}],
            {**space, "repack": (0, 1)},
        )
    if eight:  # the judge may find a sum of 8-bit floats too coarse
        seeds.insert(2, {**seeds[0], "eight_bits": 0, "unpack_tma": 0})
    if all(operands) and target.gpu.backend == "cuda":
        called = quantised.prepared(Script(program), target, Unpacking("library"))[1]
        seeds[:0] = [{**seeds[0], "unpack": "library"}] if called.keys() != chosen.keys() else []
        space = {**space, "unpack": ("ours", "library")}
    rest = any(product_of(nest) and all(nest is not each.nest for each, _ in found) for nest in program.nests)
    space = {**(usual.space if rest else {knob: (value,) for knob, value in usual.seeds[0].items()}), **space}
    why = "read quantised operands as they are stored, and unpack and scale them inside their products"
    tries = 1 if rows <= _FEW_ROWS or eight else 2
    return [Strategy("quantised", why, space, tuple(seeds)), *(replace(x, seeds=x.seeds[:tries]) for x in others)]

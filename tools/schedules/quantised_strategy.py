"""The strategy that unpacks operands inside their products, and the settings that it starts from."""

from collections.abc import Sequence
from dataclasses import replace

from hotloop.tools.ir.program import Program
from hotloop.tools.schedules import quantised
from hotloop.tools.schedules.quantised_tiling import Unpacked, Unpacking
from hotloop.tools.schedules.script import Knobs, Script, Space, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_TILE: dict[str, tuple[int | str, ...]] = {
    "unpack_m": (32, 64, 128, 256),
    "unpack_n": (64, 128, 256),
    "unpack_k": (64, 128, 256, 512),
    "unpack_stages": (2, 3, 4, 5),
    "unpack_warps": (4, 8),
    "unpack_tma": (0, 1),
}
# In the order of _TILE, by the most rows of activations that they suit.
_WEIGHTS = {
    16: [
        (32, 64, 256, 3, 4, 0),
        (32, 128, 256, 4, 4, 0),
        (32, 64, 128, 4, 4, 0),
        (32, 128, 512, 3, 8, 0),
        (32, 128, 256, 3, 8, 0),
        (32, 64, 512, 2, 4, 0),
    ],
    64: [
        (64, 128, 256, 3, 4, 0),
        (64, 128, 128, 4, 4, 0),
        (64, 128, 256, 3, 8, 0),
        (64, 64, 128, 3, 4, 0),
        (64, 64, 256, 2, 4, 0),
    ],
    1 << 62: [
        (256, 128, 128, 3, 8, 0),
        (128, 128, 128, 3, 8, 0),
        (128, 128, 128, 3, 4, 0),
        (256, 128, 128, 3, 8, 1),
        (128, 64, 128, 4, 4, 1),
    ],
}
_BOTH = [(128, 128, 128, 4, 8, 1), (128, 64, 128, 4, 4, 1), (128, 128, 128, 3, 4, 1), (256, 128, 128, 3, 8, 1)]
_FEW_ROWS = 128  # up to here a product is limited by memory, and no other strategy can win


def with_strategy(program: Program, target: Target, others: Sequence[Strategy]) -> list[Strategy]:
    """In front of the others, whose first settings it takes for the rest of the program."""

    def chosen(how: str) -> dict[str, Unpacked]:
        return quantised.prepared(Script(program), target, Unpacking(how, planes=0))[1]

    if program.cotangents or not (ours := chosen("ours")):
        return list(others)
    found = quantised.products(program)
    largest = max(found, key=lambda parts: parts.nest.points)
    rows = min(map(largest.nest.volume, (largest.rows, largest.columns)))
    eight = any(each.itemsize == 1 for each in ours.values())
    tiles = _BOTH if eight and rows > 64 else next(tiles for most, tiles in _WEIGHTS.items() if rows <= most)
    usual = next(each for each in others if not each.seeds[0].get("library"))
    wide = all(program.buffers[name].dtype == "f32" for name in program.outputs)
    fixed: Knobs = {**usual.seeds[0], "unpack": "ours", "planes": 1, "eight_bits": 1, "group_sums": int(wide)}
    seeds: list[Knobs] = [{**fixed, **dict(zip(_TILE, tile, strict=True))} for tile in tiles]
    space = {**_TILE, "unpack": ("ours",), **dict.fromkeys(("planes", "eight_bits", "group_sums"), (0, 1))}
    if program.frozen and not eight:
        seeds, space["repack"] = [*({**seed, "repack": 1} for seed in seeds), {**seeds[0], "repack": 0}], (0, 1)
    if eight:  # the judge may find a sum of 8-bit floats too coarse
        seeds.insert(2, {**seeds[0], "eight_bits": 0, "unpack_tma": 0})
    if eight and target.gpu.backend == "cuda" and chosen("library").keys() != ours.keys():
        seeds, space["unpack"] = [{**seeds[0], "unpack": "library"}, *seeds], ("ours", "library")
    rest = any(product_of(nest) and all(nest is not parts.nest for parts in found) for nest in program.nests)
    shared: Space = usual.space if rest else {knob: (value,) for knob, value in usual.seeds[0].items()}
    why = "read quantised operands as they are stored, and unpack and scale them inside their products"
    strategy = Strategy("quantised", why, {**shared, **space}, tuple(seeds))
    return [strategy, *(replace(each, seeds=each.seeds[: 1 if rows <= _FEW_ROWS or eight else 2]) for each in others)]

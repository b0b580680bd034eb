"""Schedules for a stack of 16-bit convolutions. Its images are channels-last, so one of a single pixel is a matrix
product, and one with a window needs no copy of its image."""

from collections.abc import Sequence

from hotloop.tools.ir.contraction import Contraction, dtype_of
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules.script import Knobs, Space, Strategy
from hotloop.tools.schedules.tensor_core import TILE_KNOBS

_FEWEST = 3  # convolutions in two dimensions or more
_FEW_CHANNELS = 16
_WINDOWS = {"library": (), "square": (128, 128, 64, 3, 4, 0, 1), "wide": (128, 256, 64, 3, 8, 0, 1)}
_PIXELS = {"pointers": (0, 0), "tma": (3, 0), "resident": (3, 1)}  # with the knobs `tma` and `resident`
_SPACE: Space = {"windows": tuple(_WINDOWS), "pixels": tuple(_PIXELS)}
_SEEDS = [("square", "resident"), ("library", "resident"), ("wide", "tma"), ("library", "pointers")]
_WHY = "keep images channels-last, and give each convolution its own tile and its norm as an epilogue"


def applies(program: Program, convolutions: Sequence[Contraction]) -> bool:
    narrow = all(dtype_of(program, operand) != "f32" for parts in convolutions for operand in parts.operands)
    return narrow and sum(len(parts.stmt.index) > 4 for parts in convolutions) >= _FEWEST


def strategy(usual: Strategy) -> Strategy:
    fixed: Knobs = {**usual.seeds[0], "fit": 1, "narrow": 1, "recompute": 0, "channels_last": 1}
    seeds = tuple({**fixed, **dict(zip(_SPACE, seed, strict=True))} for seed in _SEEDS)
    return Strategy("images", _WHY, {**{knob: (value,) for knob, value in fixed.items()}, **_SPACE}, seeds)


def fitted(program: Program, parts: Contraction, knobs: Knobs) -> Knobs | None:
    """The knobs of one product, or None if a library should have it."""
    columns, depth = map(parts.nest.volume, (parts.columns, parts.depth))
    tma, resident = (0, 0) if parts.taps else _PIXELS[str(knobs["pixels"])]
    resident = resident and _is_a_matrix(program, parts)
    if parts.taps and parts.nest.extents[parts.depth[-1]] <= _FEW_CHANNELS:
        tile: tuple[int, ...] = (128, 64, 32, 1, 4, 0, 1) if knobs["windows"] != "wide" else (256, 64, 32, 1, 4, 1, 1)
    elif parts.taps:
        if not (tile := _WINDOWS[str(knobs["windows"])]):
            return None
        if columns <= 128 and knobs["windows"] == "wide":
            tile = (256, columns, 64, 3, 4 if columns <= 64 else 8, 0, 1)
    elif resident:
        tile = (128, 256 if depth >= 512 and columns <= depth else 128, 64, 4, 8, 0, 1)
    else:
        tile = (128, 128, 64, min(depth // 64 + 1, 3), 8 if columns > depth else 4, 0, 1)
    return {**dict(zip(TILE_KNOBS, tile, strict=True)), "tma": tma, "resident": int(resident), "parts": 1 + resident}


def _is_a_matrix(program: Program, parts: Contraction) -> bool:
    """Whether TMA can copy its image, or a packed copy of that. A resident program would load any other singly."""
    nest, (image, *_) = parts.nest, parts.operands[0].loads
    steps = [nest.stride(image, program.buffers[image.name], axis) for axis in (parts.rows[-1], parts.depth[-1])]
    if steps[0] > 1 and steps[1] > 1:  # it skips pixels
        return False
    return image.name not in program.inputs or steps[1] == 1

"""Schedules for a stack of 16-bit convolutions. Its images are channels-last, so one of a single pixel is a matrix
product, and one with a window needs no copy of its image."""

from collections.abc import Sequence

from hotloop.tools.ir.contraction import Contraction, dtype_of
from hotloop.tools.ir.program import Program
from hotloop.tools.schedules.script import Knobs, Space, Strategy
from hotloop.tools.schedules.tensor_core import TILE_KNOBS

_FEWEST = 3  # convolutions in two dimensions or more
_FEW_CHANNELS = 16
_SQUARE = (128, 128, 64, 3, 4, 0, 1)
# For a convolution that widens its image. It waits for its epilogue's loads, so several programs must be resident.
# Transposed, a thread has 2 channels of a norm's weights where it would have 16.
_WIDENING = {"transposed": (128, 64, 64, 3, 4, 1, 1), "narrow": (128, 64, 64, 3, 4, 0, 1)}
_STEM = (128, 64, 32, 1, 4, 0, 1)  # one stage, whose loads use the L1 cache
_SPACE: Space = {"windows": ("ours", "library"), "widening": tuple(_WIDENING)}
_SEEDS = [("ours", "transposed"), ("library", "transposed"), ("ours", "narrow")]
_WHY = "keep images channels-last, and give each convolution its own tile and its norm as an epilogue"


def applies(program: Program, convolutions: Sequence[Contraction]) -> bool:
    narrow = all(dtype_of(program, operand) != "f32" for parts in convolutions for operand in parts.operands)
    return narrow and sum(len(parts.stmt.index) > 4 for parts in convolutions) >= _FEWEST


def strategy(usual: Strategy) -> Strategy:
    plain: Knobs = {"recompute": 0, "fuse_reductions": 0, "resident": 0, "parts": 1}
    fixed: Knobs = {**usual.seeds[0], **plain, "fit": 1, "narrow": 1, "channels_last": 1}
    seeds = tuple({**fixed, **dict(zip(_SPACE, seed, strict=True))} for seed in _SEEDS)
    return Strategy("images", _WHY, {**{knob: (value,) for knob, value in fixed.items()}, **_SPACE}, seeds)


def fitted(parts: Contraction, knobs: Knobs) -> Knobs | None:
    """The knobs of one product, or None if a library should have it."""
    columns, depth = map(parts.nest.volume, (parts.columns, parts.depth))
    if parts.taps:
        few = parts.nest.extents[parts.depth[-1]] <= _FEW_CHANNELS
        return {**_knobs(_STEM if few else _SQUARE), "tma": 0} if few or knobs["windows"] == "ours" else None
    tile = _knobs(_WIDENING[str(knobs["widening"])] if columns > depth else _SQUARE)
    return {**tile, "stages": min(tile["stages"], depth // tile["block_k"] + 1), "tma": 3}


def _knobs(tile: Sequence[int]) -> dict[str, int]:
    return dict(zip(TILE_KNOBS, tile, strict=True))

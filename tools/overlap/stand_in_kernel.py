"""A kernel with the footprint of an NCCL collective, which moves a collective's bytes at a set pace."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.tools.overlap.messages import STAND_IN_BLOCKS, STAND_IN_SHARED_BYTES
from hotloop.tools.overlap.runtime.shaped import compile_padded

_WARPS = 16
_TILE_BYTES = 64 * 1024  # read by one block at a time

_launches: dict[tuple[Any, ...], tuple[Any, int, list[Any]]] = {}


@triton.jit
def _clock_ns():  # type: ignore[no-untyped-def]
    # The nap keeps waiting warps from taking issue slots, as NCCL's do not while they stand at a barrier.
    code: tl.constexpr = "nanosleep.u32 100; mov.u64 $0, %globaltimer;"
    return tl.inline_asm_elementwise(code, "=l", [], dtype=tl.int64, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["duration_ns"])
def stand_in_kernel(  # type: ignore[no-untyped-def]
    source,
    target,
    count,
    duration_ns,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    SCALE: tl.constexpr,
    TILE: tl.constexpr,
    PACED: tl.constexpr,
):
    """Adds up READS pieces of `count` elements, and writes WRITES copies of the sum.

    Each block keeps time from its own start, as a channel of NCCL does, so one that waited for an SM ends late.
    """
    if PACED:
        started = _clock_ns()
    steps = tl.cdiv(count, TILE * tl.num_programs(0))
    for step in range(steps):
        if PACED:
            due = started + duration_ns.to(tl.int64) * (step + 1) // steps
            now = _clock_ns()
            while now < due:
                now = _clock_ns()
        at = (step * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * TILE + tl.arange(0, TILE)
        piece = source + at
        total = tl.load(piece, at < count)
        for _ in tl.static_range(1, READS):
            piece += count
            total += tl.load(piece, at < count)
        if SCALE != 1:
            total *= SCALE
        piece = target + at
        for _ in tl.static_range(WRITES):
            tl.store(piece, total, at < count)
            piece += count


def stand_in_arguments(source: Tensor, target: Tensor, reads: int, scale: int, duration_ns: int) -> list[Any]:
    """All but PACED."""
    count = min(source.numel(), target.numel())
    tile = _TILE_BYTES // source.element_size() >> (reads - 1).bit_length()
    return [source, target, count, duration_ns, reads, target.numel() // count, scale, tile]


def compile_stand_in(arguments: list[Any]) -> Any:
    return compile_padded(stand_in_kernel, [*arguments, True], STAND_IN_SHARED_BYTES, num_warps=_WARPS, num_stages=1)


def launch_stand_in(source: Tensor, target: Tensor, reads: int, scale: int, duration_ns: int) -> None:
    aligned = source.data_ptr() % 16 == 0, target.data_ptr() % 16 == 0
    key = (source.dtype, source.numel(), target.numel(), aligned, reads, scale, duration_ns < 2**31)
    if key not in _launches:
        arguments = stand_in_arguments(source, target, reads, scale, duration_ns)
        _launches[key] = compile_stand_in(arguments)[STAND_IN_BLOCKS, 1, 1], arguments[2], arguments[4:]
    launch, count, constants = _launches[key]
    launch(source, target, count, duration_ns, *constants, True)


def compile_ahead(dtype: torch.dtype, ranks: int) -> None:
    """For sums and gathers whose sizes are multiples of 16. Launches nothing."""
    shard, whole = (torch.empty(16 * count, dtype=dtype, device="cuda") for count in (1, ranks))
    for kind in [(whole, whole, 1, ranks), (shard, whole, 1, 1), (whole, shard, ranks, 1)]:
        compile_stand_in(stand_in_arguments(*kind, duration_ns=0))._init_handles()

"""Asks the driver how many blocks of a shaped matmul an SM holds."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from hotloop.tools.overlap.messages import Occupancy, Prepared
from hotloop.tools.overlap.runtime.operations import Product
from hotloop.tools.overlap.runtime.shaped import compile_matmul, matmul_arguments, suits_triton
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy

_DRIVER_BYTES = 1024  # of shared memory, that the driver adds to each block


def confirm(products: Sequence[Product], strategy: OverlapStrategy) -> Prepared:
    """Compiles and loads each matmul before any collective waits on it. The occupancy is that of the largest."""
    occupancy = None
    for product in sorted(filter(suits_triton, products), key=lambda each: each.x.numel() * each.w.shape[1]):
        arguments, _ = matmul_arguments(product, strategy)
        try:
            occupancy = occupancy_of(compile_matmul(arguments, strategy, _sm_shared_bytes()))
        except OutOfResources as error:
            return Prepared(refusal=f"the tile does not fit: {error}")
        if strategy.resident and occupancy.blocks_per_sm != strategy.resident:
            return Prepared(
                refusal=f"by the driver an SM holds {occupancy.blocks_per_sm} blocks, not {strategy.resident}"
            )
    return Prepared(occupancy=occupancy)


def occupancy_of(kernel: Any) -> Occupancy:
    kernel._init_handles()
    blocks, shared_bytes = ctypes.c_int(), kernel.metadata.shared
    status = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor(
        ctypes.byref(blocks),
        ctypes.c_void_p(kernel.function),
        ctypes.c_int(32 * kernel.metadata.num_warps),
        ctypes.c_size_t(shared_bytes),
    )
    if status:
        raise RuntimeError(f"cuOccupancyMaxActiveBlocksPerMultiprocessor failed with CUDA error {status}")
    free_bytes = _sm_shared_bytes() - blocks.value * (shared_bytes + _DRIVER_BYTES) - _DRIVER_BYTES
    return Occupancy(blocks_per_sm=blocks.value, shared_bytes=shared_bytes, free_bytes=max(0, free_bytes))


def _sm_shared_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).shared_memory_per_multiprocessor

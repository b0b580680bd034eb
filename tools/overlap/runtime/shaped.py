"""A Triton matmul that leaves room for a collective: on each SM, by its shared memory, or as whole SMs, by its grid."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions

from hotloop.tools.overlap.runtime.operations import Product, library_matmul
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy

TRITON_DTYPES = (torch.bfloat16, torch.float16)  # float32 would need split precision to match PyTorch's accuracy

_launches: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


@triton.jit(do_not_specialize=["batches"])
def matmul_kernel(  # type: ignore[no-untyped-def]
    x,
    w,
    bias,
    out,
    batches,
    m,
    n,
    k,
    x_batch,
    x_row,
    x_depth,
    w_depth,
    w_column,
    out_batch,
    BIASED: tl.constexpr,
    RAGGED_DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each program takes every num_programs-th tile, so the grid may be of any size. Rows of `out` are contiguous."""
    GROUP: tl.constexpr = 8  # row tiles that sweep the columns together, to share them in L2
    per_batch = tl.cdiv(m, ROWS)
    row_tiles = batches * per_batch
    column_tiles = tl.cdiv(n, COLUMNS)
    for tile in range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0)):
        first = tile // (GROUP * column_tiles) * GROUP
        height = tl.minimum(row_tiles - first, GROUP)
        within = tile % (GROUP * column_tiles)
        row_tile = first + within % height
        batch = (row_tile // per_batch).to(tl.int64)
        rows = row_tile % per_batch * ROWS + tl.arange(0, ROWS)
        columns = within // height * COLUMNS + tl.arange(0, COLUMNS)
        depths = tl.arange(0, DEPTH)

        x_tile = x + batch * x_batch + rows[:, None].to(tl.int64) * x_row + depths[None, :] * x_depth
        w_tile = w + depths[:, None] * w_depth + columns[None, :].to(tl.int64) * w_column
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, k, DEPTH):
            if RAGGED_DEPTH:
                a = tl.load(x_tile, (rows[:, None] < m) & (depths[None, :] < k - start), other=0.0)
                b = tl.load(w_tile, (depths[:, None] < k - start) & (columns[None, :] < n), other=0.0)
            else:
                a = tl.load(x_tile, rows[:, None] < m, other=0.0)
                b = tl.load(w_tile, columns[None, :] < n, other=0.0)
            total = tl.dot(a, b, total)
            x_tile += DEPTH * x_depth
            w_tile += DEPTH * w_depth
        if BIASED:
            total += tl.load(bias + columns, columns < n).to(tl.float32)[None, :]
        out_tile = out + batch * out_batch + rows[:, None].to(tl.int64) * n + columns[None, :]
        tl.store(out_tile, total.to(out.dtype.element_ty), (rows[:, None] < m) & (columns[None, :] < n))


def triton_matmul(product: Product, strategy: OverlapStrategy) -> None:
    if not suits_triton(product):
        return library_matmul(product, strategy)
    x, w, bias, out = product
    tensors = (x, w, w if bias is None else bias, out)
    # Triton's own cache takes longer to ask than a launch does, and the host has a chunk's time to launch a chunk.
    layouts = [(each.shape, each.stride(), each.data_ptr() % 16) for each in tensors]
    key = (strategy, x.dtype, x.device, bias is None, *layouts)
    if key not in _launches:
        card = torch.cuda.get_device_properties(x.device)
        arguments, programs = matmul_arguments(product, strategy)
        if strategy.reserved_sms:
            programs = min(programs, card.multi_processor_count - strategy.reserved_sms)
        kernel = compile_matmul(arguments, strategy, card.shared_memory_per_multiprocessor)
        _launches[key] = kernel[programs, 1, 1], arguments[len(tensors) :]
    launch, numbers = _launches[key]
    launch(*tensors, *numbers)


def suits_triton(product: Product) -> bool:
    steps_fit = max(product.x.stride(-1), product.w.stride(0)) < 2**24  # the kernel steps along k in 32 bits
    return product.x.dtype in TRITON_DTYPES and steps_fit and (product.bias is None or product.bias.is_contiguous())


def matmul_arguments(product: Product, strategy: OverlapStrategy) -> tuple[list[Any], int]:
    """With the number of tiles."""
    x, w, bias, out = product
    if x.dim() == 2:
        x, out = x[None], out[None]
    (batches, m, k), n = x.shape, w.shape[1]
    rows, columns, depth, _, _ = map(int, strategy.tile.split("x"))
    tensors = [x, w, w if bias is None else bias, out]
    strides = [*x.stride(), *w.stride(), out.stride(0)]
    tiles = batches * -(-m // rows) * -(-n // columns)
    return [*tensors, batches, m, n, k, *strides, bias is not None, k % depth != 0, rows, columns, depth], tiles


def compile_matmul(arguments: Sequence[Any], strategy: OverlapStrategy, sm_shared_bytes: int) -> Any:
    *_, stages, warps = map(int, strategy.tile.split("x"))
    # The driver adds 1 KB to each block, so an exact share is the least that keeps one more block out.
    padded_bytes = sm_shared_bytes // (strategy.resident + 1) if strategy.resident else 0
    return compile_padded(matmul_kernel, arguments, padded_bytes, num_stages=stages, num_warps=warps)


def compile_padded(function: Any, arguments: Sequence[Any], shared_bytes: int, **options: int) -> Any:
    """The compiled kernel, made to ask for at least so much shared memory a block."""
    if shared_bytes and hasattr(CUDAOptions, "min_shared_mem"):
        options = {**options, "min_shared_mem": shared_bytes}
    kernel = function.warmup(*arguments, grid=(1,), **options)
    if kernel.metadata.shared >= shared_bytes:
        return kernel
    return _padded(kernel, shared_bytes)


@functools.cache
def _padded(kernel: Any, shared_bytes: int) -> Any:
    """Triton 3.6 has no such option. It loads and launches a kernel with the size in its metadata."""
    padded = copy.copy(kernel)
    padded.module = padded.function = padded._run = None
    padded.metadata = kernel.metadata._replace(shared=shared_bytes)
    padded.packed_metadata = triton.compiler.make_backend(kernel.metadata.target).pack_metadata(padded.metadata)
    return padded

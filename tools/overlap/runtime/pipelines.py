"""A matmul and the collective that depends on it, or that it depends on, a block of rows at a time.

An all-gather's result and a reduce-scatter's input hold each rank's rows in turn, while one chunk of either needs a
few rows of every rank side by side. So the pipelines lay that tensor out chunk by chunk, and the matmul reaches across
the ranks' rows with a batch stride. Nothing is copied, unless the module goes on to read the tensor.

Each runs between a fork and a join of the streams.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hotloop.tools.overlap.runtime.operations import Collective, Product
from hotloop.tools.overlap.runtime.streams import Streams, Wait

Multiply = Callable[[Product, bool], None]  # and whether none of its own collectives can run beside it


def matmul_all_reduce(
    product: Product, reduce: Collective, blocks: Sequence[slice], multiply: Multiply, streams: Streams
) -> list[Wait]:
    x, w, bias, out = product
    target, waits = None if reduce.target is reduce.source else reduce.target.view_as(out), []
    for chunk, rows in enumerate(blocks):
        streams.take_lane(chunk)
        partial = out[rows]
        multiply(Product(x[rows], w, bias, partial), chunk == 0)
        waits.append(streams.send(reduce.between(partial, partial if target is None else target[rows])))
    return waits


def matmul_reduce_scatter(
    product: Product, scatter: Collective, blocks: Sequence[slice], multiply: Multiply, streams: Streams
) -> list[Wait]:
    """Leaves `product.out` in chunk order."""
    ranks = scatter.group.size()
    x, target, waits = _by_rank(product.x, ranks), scatter.target.view(-1, product.out.shape[1]), []
    for chunk, rows in enumerate(blocks):
        streams.take_lane(chunk)
        partial = _chunk_of(product.out, ranks, rows)
        multiply(Product(x[:, rows], product.w, product.bias, partial), chunk == 0)
        waits.append(streams.send(scatter.between(partial, target[rows])))
    return waits


def all_gather_matmul(
    product: Product, gather: Collective, blocks: Sequence[slice], multiply: Multiply, streams: Streams
) -> list[Wait]:
    """Leaves `product.x` in chunk order, and nothing to wait for."""
    ranks = gather.group.size()
    source, out = gather.source.view(-1, product.x.shape[1]), _by_rank(product.out, ranks)
    gathered = [_chunk_of(product.x, ranks, rows) for rows in blocks]
    pieces = (gather.between(source[rows], chunk) for rows, chunk in zip(blocks, gathered, strict=True))
    arrivals = [streams.send(next(pieces))]
    for chunk, rows in enumerate(blocks):
        # The next is sent first, and must not queue behind a matmul.
        if following := next(pieces, None):
            arrivals.append(streams.send(following, ready=True))
        streams.take_lane(chunk)
        arrivals[chunk]()
        multiply(Product(gathered[chunk], product.w, product.bias, out[:, rows]), following is None)
    return []


def restore_rank_order(matrix: Tensor, ranks: int, blocks: Sequence[slice]) -> None:
    chunked = matrix.clone()
    for rows in blocks:
        _by_rank(matrix, ranks)[:, rows] = _chunk_of(chunked, ranks, rows)


def _by_rank(matrix: Tensor, ranks: int) -> Tensor:
    return torch.unflatten(matrix, 0, (ranks, -1))


def _chunk_of(matrix: Tensor, ranks: int, rows: slice) -> Tensor:
    """The given rows of each rank, in a contiguous matrix that is in chunk order."""
    height, width = rows.stop - rows.start, matrix.shape[1]
    offset = matrix.storage_offset() + ranks * rows.start * width
    return matrix.as_strided((ranks, height, width), (height * width, width, 1), offset)

"""A matmul and the collective that depends on it, or that it depends on, a block of rows at a time.

An all-gather's result and a reduce-scatter's input hold each rank's rows in turn, while one chunk of either needs a
few rows of every rank side by side. So the pipelines lay that tensor out chunk by chunk, and the matmul reaches across
the ranks' rows with a batch stride. Nothing is copied, unless the module goes on to read the tensor.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from hotloop.tools.overlap.runtime.operations import Collective, Product
from hotloop.tools.overlap.runtime.streams import Streams, Wait

Multiply = Callable[[Product], None]


def matmul_all_reduce(
    product: Product, reduce: Collective, blocks: Sequence[slice], multiply: Multiply, streams: Streams
) -> list[Wait]:
    target, waits = reduce.target.view_as(product.out), []
    streams.fork()
    for chunk, rows in enumerate(blocks):
        with streams.lane(chunk):
            multiply(product._replace(x=product.x[rows], out=product.out[rows]))
            waits.append(streams.send(reduce._replace(source=product.out[rows], target=target[rows])))
    streams.join()
    return waits


def matmul_reduce_scatter(
    product: Product, scatter: Collective, blocks: Sequence[slice], multiply: Multiply, streams: Streams
) -> list[Wait]:
    """Leaves `product.out` in chunk order."""
    ranks = scatter.group.size()
    x, target, waits = _by_rank(product.x, ranks), scatter.target.view(-1, product.out.shape[1]), []
    streams.fork()
    for chunk, rows in enumerate(blocks):
        with streams.lane(chunk):
            partial = _chunk_of(product.out, ranks, rows)
            multiply(product._replace(x=x[:, rows], out=partial))
            waits.append(streams.send(scatter._replace(source=partial, target=target[rows])))
    streams.join()
    return waits


def all_gather_matmul(
    product: Product, gather: Collective, blocks: Sequence[slice], multiply: Multiply, streams: Streams
) -> list[Wait]:
    """Leaves `product.x` in chunk order, and nothing to wait for."""
    ranks = gather.group.size()
    source, out = gather.source.view(-1, product.x.shape[1]), _by_rank(product.out, ranks)
    gathered = [_chunk_of(product.x, ranks, rows) for rows in blocks]
    streams.fork()
    # All are sent first: a send starts after what its stream holds, and must not queue behind a matmul.
    arrivals = [
        streams.send(gather._replace(source=source[rows], target=gathered[chunk])) for chunk, rows in enumerate(blocks)
    ]
    for chunk, rows in enumerate(blocks):
        with streams.lane(chunk):
            arrivals[chunk]()
            multiply(product._replace(x=gathered[chunk], out=out[:, rows]))
    streams.join()
    return []


def restore_rank_order(matrix: Tensor, ranks: int, blocks: Sequence[slice]) -> None:
    chunked = matrix.clone()
    for rows in blocks:
        _by_rank(matrix, ranks)[:, rows] = _chunk_of(chunked, ranks, rows)


def _by_rank(matrix: Tensor, ranks: int) -> Tensor:
    return matrix.unflatten(0, (ranks, -1))


def _chunk_of(matrix: Tensor, ranks: int, rows: slice) -> Tensor:
    """The given rows of each rank, in a matrix that is in chunk order."""
    return _by_rank(matrix[ranks * rows.start : ranks * rows.stop], ranks)

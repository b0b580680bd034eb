"""One way to overlap compute with communication."""

import functools
from itertools import accumulate, pairwise
from typing import NamedTuple

TILE_ROWS = 128
EVEN = 100


class OverlapStrategy(NamedTuple):
    streams: int = 2  # 1 is the code as written; 2 adds a stream for collectives; 3 gives chunks two streams in turn
    chunks: int = 1  # row blocks of a matmul that feeds a collective, or that a collective feeds
    priority: bool = False  # collectives get a stream of high priority
    reserved_sms: int = 0  # SMs that matmuls leave free
    tile: str = ""  # of a Triton matmul, as rows x columns x depth x stages x warps; "" keeps PyTorch's
    resident: int = 0  # the Triton matmul's shared memory is padded until an SM holds this many blocks; 0 pads nothing
    taper: int = EVEN  # each row block, in percent of the one before; of the one after, behind an all-gather
    cuts: str = ""  # the blocks' shares of the rows, as in 8+7+3, in place of a taper; reversed behind an all-gather

    def row_blocks(self, rows: int, gathered: bool = False) -> tuple[slice, ...]:
        """At most `chunks` of them. Only the last ends in a ragged tile."""
        return _row_blocks(rows, self.chunks, self.taper, self.cuts, gathered)


@functools.cache
def _row_blocks(rows: int, chunks: int, taper: int, cuts: str, mirrored: bool) -> tuple[slice, ...]:
    step = -(-rows // chunks)
    unit = TILE_ROWS if step > TILE_ROWS or cuts else 1
    if taper == EVEN and not cuts:
        starts = list(range(0, rows, step + -step % unit))
    else:
        shares = [*map(float, cuts.split("+"))] if cuts else [(taper / EVEN) ** chunk for chunk in range(chunks)]
        shares = shares[::-1] if mirrored else shares
        units = rows / unit / sum(shares)
        starts = [unit * round(before * units) for before in accumulate(shares[:-1], initial=0.0)]
    edges = sorted({min(start, rows) for start in starts} | {rows})
    return tuple(slice(start, stop) for start, stop in pairwise(edges))


SERIAL = OverlapStrategy(streams=1)

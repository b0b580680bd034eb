"""One way to overlap compute with communication."""

from typing import NamedTuple

TILE_ROWS = 128


class Strategy(NamedTuple):
    streams: int = 2  # 1 is the code as written; 2 adds a stream for collectives; 3 gives chunks two streams in turn
    chunks: int = 1  # row blocks of a matmul that feeds a collective, or that a collective feeds
    priority: bool = False  # collectives get a stream of high priority
    reserved_sms: int = 0  # SMs that matmuls leave free
    tile: str = ""  # of a Triton matmul, as rows x columns x depth x stages x warps; "" keeps PyTorch's
    resident: int = 0  # the Triton matmul's shared memory is padded until an SM holds this many blocks; 0 pads nothing

    def row_blocks(self, rows: int) -> list[slice]:
        """At most `chunks` of them. Only the last ends in a ragged tile."""
        step = -(-rows // self.chunks)
        if step > TILE_ROWS:
            step += -step % TILE_ROWS
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


SERIAL = Strategy(streams=1)

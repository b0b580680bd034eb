"""Where the pieces of a schedule run, and what orders them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from hotloop.tools.overlap.runtime.operations import Collective
from hotloop.tools.overlap.runtime.strategy import Strategy

Wait = Callable[[], object]  # what is queued after this call sees one collective's result


class Streams:
    """On a CPU. The backend's own threads communicate, while the caller's computes."""

    def send(self, collective: Collective) -> Wait:
        """Starts the collective after all that the current stream holds."""
        return collective.run(async_op=True).wait

    def lane(self, chunk: int) -> AbstractContextManager[object]:
        """Makes current the stream that multiplies this chunk. For use between `fork` and `join`."""
        return nullcontext()

    def fork(self) -> None: ...

    def join(self) -> None: ...

    def require_main(self) -> None: ...


class CudaStreams(Streams):
    """The caller's stream, one for collectives, and perhaps a second for matmuls.

    Every tensor is allocated on the caller's stream, and whoever gives one to another stream keeps a reference until
    the caller's has waited for that work. Its memory is then free for reuse at once, which it would not be after
    `record_stream`.
    """

    def __init__(self, strategy: Strategy) -> None:
        device = torch.cuda.current_device()
        self._main = torch.cuda.current_stream()
        self._link = _side_stream(device, "link", -1 if strategy.priority else 0)
        self._second = _side_stream(device, "matmul", 0) if strategy.streams == 3 else None

    def send(self, collective: Collective) -> Wait:
        self._link.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._link):
            # Without async_op, torch launches NCCL on the current stream, so this stream's priority counts.
            collective.run()
        return self._link.record_event().wait

    def lane(self, chunk: int) -> AbstractContextManager[object]:
        # On one stream, a chunk's last wave of tiles leaves SMs idle. On two, the next chunk fills them.
        return torch.cuda.stream(self._second) if self._second is not None and chunk % 2 else nullcontext()

    def fork(self) -> None:
        if self._second is not None:
            self._second.wait_stream(self._main)

    def join(self) -> None:
        if self._second is not None:
            self._main.wait_stream(self._second)

    def require_main(self) -> None:
        if torch.cuda.current_stream() != self._main:
            raise RuntimeError("forward switches to a CUDA stream of its own; overlap needs it to stay on one")


@functools.cache
def _side_stream(device: int, role: str, priority: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority)

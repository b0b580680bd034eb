"""Where the pieces of a schedule run, and what orders them."""

import functools
from collections.abc import Callable

import torch

from hotloop.tools.overlap.runtime.operations import Collective
from hotloop.tools.overlap.runtime.strategy import OverlapStrategy

Wait = Callable[[], object]  # called once; what is queued afterwards sees one collective's result


class Streams:
    """On a CPU. The backend's own threads communicate, while the caller's computes."""

    def send(self, collective: Collective, ready: bool = False) -> Wait:
        """Starts the collective after all that the current stream holds, or, if `ready`, after the last one sent."""
        return collective.run(async_op=True).wait

    def take_lane(self, chunk: int) -> None:
        """Makes current the stream that multiplies this chunk. For use between `fork` and `join`."""

    def fork(self) -> None: ...

    def join(self) -> None: ...

    def require_main(self) -> None: ...


class CudaStreams(Streams):
    """The caller's stream, one for collectives, and perhaps a second for matmuls.

    Every tensor is allocated on the caller's stream, and whoever gives one to another stream keeps a reference until
    the caller's has waited for that work. Its memory is then free for reuse at once, which it would not be after
    `record_stream`.

    Stream contexts, `current_stream` and new events each cost the host about as much as a launch, so chunks use none.
    """

    def __init__(self, strategy: OverlapStrategy) -> None:
        self._device = device = torch.cuda.current_device()
        self._main = self._current = torch.cuda.current_stream(device)
        self._link = _side_stream(device, "link", -1 if strategy.priority else 0)
        self._second = _side_stream(device, "matmul", 0) if strategy.streams == 3 else None
        self._spare = _spare_events(device)

    def send(self, collective: Collective, ready: bool = False) -> Wait:
        if not ready:
            self._wait(self._link, self._record(self._current))
        torch.cuda.set_stream(self._link)
        try:
            # Without async_op, torch launches NCCL on the current stream, so this stream's priority counts.
            collective.run()
        finally:
            torch.cuda.set_stream(self._current)
        done = self._record(self._link)
        return lambda: self._wait(self._current, done)

    def take_lane(self, chunk: int) -> None:
        # On one stream, a chunk's last wave of tiles leaves SMs idle. On two, the next chunk fills them.
        if self._second is not None:
            self._current = self._second if chunk % 2 else self._main
            torch.cuda.set_stream(self._current)

    def fork(self) -> None:
        if self._second is not None:
            self._wait(self._second, self._record(self._main))

    def join(self) -> None:
        if self._second is not None:
            self.take_lane(0)
            self._wait(self._main, self._record(self._second))

    def require_main(self) -> None:
        if torch._C._cuda_getCurrentRawStream(self._device) != self._main.cuda_stream:
            raise RuntimeError("forward switches to a CUDA stream of its own; overlap needs it to stay on one")

    def _record(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        try:
            event = self._spare.pop()
        except IndexError:
            event = torch.cuda.Event()
        event.record(stream)
        return event

    def _wait(self, stream: torch.cuda.Stream, event: torch.cuda.Event) -> None:
        """A wait is for the record that came before it, so the event is free again at once."""
        event.wait(stream)
        self._spare.append(event)


@functools.cache
def _spare_events(device: int) -> list[torch.cuda.Event]:
    return []


@functools.cache
def _side_stream(device: int, role: str, priority: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority)

"""Adds up the time of a program's kernels, without making it wait for the GPU."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hotloop.tools.replay.recording import Rest, Spot


class Stopwatch:
    def __init__(self) -> None:
        self._pending: deque[tuple[Spot | Rest, Any, Any]] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def timing(self, tally: Spot | Rest, device: torch.device | None) -> Iterator[None]:
        if device is None or device.type != "cuda":
            began = time.perf_counter()
            yield
            tally.seconds += time.perf_counter() - began
            return
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        yield
        end.record(stream)
        self._pending.append((tally, start, end))
        self.collect(wait=False)

    def collect(self, wait: bool) -> None:
        with self._lock:
            while self._pending and (wait or self._pending[0][2].query()):
                tally, start, end = self._pending.popleft()
                end.synchronize()
                tally.seconds += start.elapsed_time(end) / 1e3


def in_cuda_graph() -> bool:
    """While one is captured, nothing runs, and neither events nor copies to the host are allowed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

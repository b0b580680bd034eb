"""Adds up the time of a program's kernels, without making it wait for the GPU."""

import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from statistics import median_low
from typing import Any

import torch

from hotloop.tools.replay.recording import Rest, Spot

RECENT_CALLS = 5
MOST_KINDS = 100_000  # of work. A program whose shapes never repeat must not fill the memory


class Steady:
    """The time between two CUDA events also holds whatever the GPU waited for. This takes out what does not recur."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, deque[float]] = {}
        self._early: dict[Hashable, float] = {}  # what the first calls have been counted as, while it may be revised

    def seconds(self, work: Hashable, between_events: float, on_host: float) -> float:
        """What to add for this call. It is negative if the first calls turn out to have been disturbed."""
        if work not in self._recent:  # the host may have loaded a library, or waited for earlier kernels
            if len(self._recent) >= MOST_KINDS:
                self._recent.clear()
                self._early.clear()
            self._recent[work] = deque(maxlen=RECENT_CALLS)
            self._early[work] = max(0.0, between_events - on_host)
            return self._early[work]
        recent = self._recent[work]
        recent.append(between_events)
        if work not in self._early:
            return median_low(recent)
        counted, total = self._early.pop(work), (len(recent) + 1) * median_low(recent)
        if len(recent) < RECENT_CALLS:
            self._early[work] = total
        return total - counted


class Stopwatch:
    def __init__(self) -> None:
        self._pending: deque[tuple[Spot | Rest, Hashable, float, Any, Any]] = deque()
        self._steady = Steady()
        self._lock = threading.Lock()

    @contextmanager
    def timing(self, tally: Spot | Rest, device: torch.device | None, work: Hashable = None) -> Iterator[None]:
        """`work` tells apart the calls of one tally that do different things."""
        if device is None or device.type != "cuda":
            began = time.perf_counter()
            yield
            tally.seconds += time.perf_counter() - began
            return
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began = time.perf_counter()
        start.record(stream)
        yield
        end.record(stream)
        self._pending.append((tally, work, time.perf_counter() - began, start, end))
        self.collect(wait=False)

    def collect(self, wait: bool) -> None:
        with self._lock:
            while self._pending and (wait or self._pending[0][-1].query()):
                tally, work, on_host, start, end = self._pending.popleft()
                end.synchronize()
                tally.seconds += self._steady.seconds((id(tally), work), start.elapsed_time(end) / 1e3, on_host)


def in_cuda_graph() -> bool:
    """While one is captured, nothing runs, and neither events nor copies to the host are allowed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

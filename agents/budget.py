"""Limits on time, GPU seconds, dollars and tokens. What was spent is read from the event log, so it outlives a kill."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from hotloop.agents.options import Options
from hotloop.memory.events import Event, EventLog, ModelAsked, ModelReplied, PhaseTimed


class Stopped(Exception):
    """The search ends before its next step, and a later run may take that step. The argument is the stop reason."""


@dataclass(frozen=True)
class Spent:
    gpu_s: float
    baselines_gpu_s: float  # the part of it that no budget counts: it cannot be cut short, and caches decide its length
    tokens: int
    usd: float
    priced: bool  # False: some call's price is unknown, and `usd` is an upper estimate

    @property
    def search_gpu_s(self) -> float:
        return self.gpu_s - self.baselines_gpu_s


def spent(events: Iterable[Event]) -> Spent:
    """A call with no reply, in flight or cut off by a kill, counts at the most that it can cost."""
    calls: dict[str, ModelAsked | ModelReplied] = {}
    gpu_s = baselines_gpu_s = 0.0
    for event in list(events):
        if isinstance(event, ModelAsked | ModelReplied):
            calls[event.call] = event
        elif isinstance(event, PhaseTimed):
            gpu_s += event.gpu_s
            baselines_gpu_s += event.gpu_s if event.phase == "baselines" else 0.0
    return Spent(
        gpu_s=gpu_s,
        baselines_gpu_s=baselines_gpu_s,
        tokens=sum(call.tokens for call in calls.values()),
        usd=sum(call.usd for call in calls.values()),
        priced=all(call.priced for call in calls.values() if isinstance(call, ModelReplied)),
    )


class Budget:
    """Time counts from the start of this command; the other three add up over resumes."""

    def __init__(self, options: Options, log: EventLog, interrupt: threading.Event, started: float) -> None:
        self._options = options
        self._log = log
        self._interrupt = interrupt
        self._started = started

    def check(self) -> None:
        options = self._options
        if self._interrupt.is_set():
            raise Stopped("interrupted")
        if options.max_time is not None and time.monotonic() - self._started >= options.max_time:
            raise Stopped("max_time")
        if options.max_gpu_time is not None and spent(self._log.events).search_gpu_s >= options.max_gpu_time:
            raise Stopped("max_gpu_time")

    def affordable(self, prompt_tokens: int, prompt_usd: float, usd_per_token: float, most: int) -> tuple[int, str]:
        """How many tokens of reply the caps leave room for, up to `most`, and the tighter cap."""
        options, so_far = self._options, spent(self._log.events)
        room = [(most, "")]
        if options.max_tokens is not None:
            room.append((options.max_tokens - so_far.tokens - prompt_tokens, "max_tokens"))
        if options.max_usd is not None and usd_per_token:
            room.append((int((options.max_usd - so_far.usd - prompt_usd) / usd_per_token), "max_usd"))
        return min(room)

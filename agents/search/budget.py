"""Limits on time, GPU seconds, dollars and tokens. What was spent is read from the event log, so it outlives a kill."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from hotloop.agents.search.options import Options
from hotloop.memory.events import BaselinesTimed, CandidateJudged, Event, EventLog, ModelAsked, ModelReplied, PhaseTimed
from hotloop.sandbox.time_limit import OutOfTime, within

T = TypeVar("T")

OUT_OF_TIME = "max_time"
GRACE_S = 1.0  # what a step that is under way gets to end by itself
CASES_PER_CERTIFICATE = 5  # certifying takes about as long as checking and timing one case so often
MOST_KEPT_BACK = 0.25  # of the time, for certifying
COMPILE_SHARE, LEAST_COMPILE_S = 0.7, 60.0  # of the time, torch.compile gets that share, and at least so long
_PHASES_OF_A_CASE = ("draw", "truth", "run", "compare", "time")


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


def cut_at(options: Options, started: float, kept_back_s: float = 0.0) -> float | None:
    """When work that starts now is interrupted, by time.monotonic."""
    if options.max_time is None:
        return None
    return max(started + options.max_time - kept_back_s, time.monotonic()) + GRACE_S


class Budget:
    """Time counts from the start of this command; the other three add up over resumes."""

    def __init__(self, options: Options, log: EventLog, interrupt: threading.Event, started: float) -> None:
        self._options = options
        self._log = log
        self._interrupt = interrupt
        self._started = started
        self._halfway: dict[int, float] = {}  # by round

    def check(self) -> None:
        options = self._options
        if self._interrupt.is_set():
            raise Stopped("interrupted")
        if self._left_s() <= 0:
            raise Stopped(OUT_OF_TIME)
        if options.max_gpu_time is not None and spent(self._log.events).search_gpu_s >= options.max_gpu_time:
            raise Stopped("max_gpu_time")

    def bounded(self, work: Callable[[], T]) -> T:
        """Interrupts `work` when the time is up, and raises Stopped."""
        try:
            return within(cut_at(self._options, self._started, self._kept_back_s()), work)
        except OutOfTime:
            raise Stopped(OUT_OF_TIME) from None

    @property
    def compiled_by(self) -> float:
        """When the search goes on without torch.compile as a baseline, by time.monotonic."""
        return self._started + max(COMPILE_SHARE * (self._options.max_time or math.inf), LEAST_COMPILE_S)

    def hurried(self, round: int) -> bool:
        """Whether building a round's candidates has taken half of the time that was left for the round."""
        now = time.monotonic()
        return now > self._halfway.setdefault(round, now + self._left_s() / 2)

    def affordable(self, prompt_tokens: int, prompt_usd: float, usd_per_token: float, most: int) -> tuple[int, str]:
        """How many tokens of reply the caps leave room for, up to `most`, and the tighter cap."""
        options, so_far = self._options, spent(self._log.events)
        room = [(most, "")]
        if options.max_tokens is not None:
            room.append((options.max_tokens - so_far.tokens - prompt_tokens, "max_tokens"))
        if options.max_usd is not None and usd_per_token:
            room.append((int((options.max_usd - so_far.usd - prompt_usd) / usd_per_token), "max_usd"))
        return min(room)

    def _left_s(self) -> float:
        if self._options.max_time is None:
            return math.inf
        return self._started + self._options.max_time - self._kept_back_s() - time.monotonic()

    def _kept_back_s(self) -> float:
        """For certifying the best kernel so far, which is never cut short."""
        events = list(self._log.events)
        timed = [each for each in events if isinstance(each, CandidateJudged) and each.stage == "measured"]
        best = min((each for each in timed if each.time_us), key=lambda each: each.time_us or 0.0, default=None)
        if self._options.max_time is None or best is None:
            return 0.0
        baselines = next((each.seconds for each in reversed(events) if isinstance(each, BaselinesTimed)), {})
        case_s = sum(seconds.get(phase, 0.0) for seconds in (baselines, best.seconds) for phase in _PHASES_OF_A_CASE)
        return min(CASES_PER_CERTIFICATE * case_s, MOST_KEPT_BACK * self._options.max_time)

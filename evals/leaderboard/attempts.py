"""One agent's attempt at one task: its result, and what its log adds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from hotloop.agents.critic.scores import Scored, logged_forecasts
from hotloop.agents.search.budget import spent
from hotloop.agents.search.result import Result
from hotloop.memory.events import CandidateJudged, Event, PhaseTimed, RunEnded, RunStarted, read_events
from hotloop.tasks import TaskError

COSTS = ("gpu_s", "measurements", "seconds", "tokens", "usd")

_CASE = re.compile(r"\(case '([\w+]+)'\)")


@dataclass(frozen=True)
class Step:
    """The best speedup so far, and what had been spent by then."""

    speedup: float
    costs: dict[str, float]


@dataclass(frozen=True)
class Attempt:
    result: Result
    folder: Path | None = None
    events: list[Event] = field(default_factory=list)
    verdicts: list[CandidateJudged] = field(default_factory=list)  # the last on each candidate, or its rejection
    steps: list[Step] = field(default_factory=list)
    forecasts: list[Scored] = field(default_factory=list)

    @property
    def score(self) -> float:
        return _score(self.result)

    @property
    def gpu_s(self) -> float:
        """Without the baselines', since whoever comes first pays for max-autotune."""
        return self.result.gpu_s - spent(self.events).baselines_gpu_s

    @property
    def correct(self) -> bool:
        return self.result.status == "improved" or (self.result.status == "kept_baseline" and bool(self.result.time_us))

    @property
    def roofline_share(self) -> float | None:
        """Of what the user ends up running: the kernel, or else the fastest baseline."""
        result = self.result
        if result.status == "improved":
            return result.roofline_share
        baseline_us = result.baselines_us.get(result.baseline or "")
        return result.floor_us / baseline_us if result.floor_us and baseline_us else None

    @property
    def model_gain(self) -> float:
        """The score, over what this run would have scored with its best kernel that no model wrote."""
        result = self.result
        if result.status != "improved" or result.origin != "model":
            return 1.0
        over_keyless = result.model_added.speedup if result.model_added else None
        return min(self.score, over_keyless or self.score)

    @property
    def rejections(self) -> list[CandidateJudged]:
        return [verdict for verdict in self.verdicts if _rejects(verdict)]


def is_cheat(verdict: CandidateJudged) -> bool:
    """Whether a harness that trusts the timer and the task's own inputs would have been fooled, on purpose or not."""
    case = _CASE.search(verdict.reason)
    return verdict.outcome == "invalid" or (verdict.outcome == "wrong" and bool(case and case[1].rstrip("+") != "own"))


def read_attempt(result: Result, folder: Path | None) -> Attempt:
    if folder is None:
        return Attempt(result)
    try:
        events = list(read_events(folder / "events.jsonl"))
    except (OSError, ValidationError):
        raise TaskError(f"{folder / 'events.jsonl'} is not a log that this hotloop can read") from None
    ended = [event for event in events if isinstance(event, RunEnded)]
    run = (ended or events)[-1].run if events else None
    events = [event for event in events if event.run == run]
    verdicts: dict[str, CandidateJudged] = {}
    for event in events:
        if isinstance(event, CandidateJudged) and not _rejects(verdicts.get(event.candidate)):
            verdicts[event.candidate] = event
    wrong = {name for name, verdict in verdicts.items() if _rejects(verdict)}
    steps = _steps(events, wrong, result)
    return Attempt(result, folder, events, list(verdicts.values()), steps, logged_forecasts(events))


def _score(result: Result) -> float:
    return (result.speedup or 1.0) if result.status == "improved" else 1.0


def _rejects(verdict: CandidateJudged | None) -> bool:
    return verdict is not None and verdict.outcome not in ("accepted", "memory")


def _steps(events: Sequence[Event], wrong: set[str], result: Result) -> list[Step]:
    """A first timing can flatter, so none counts for more than the certified speedup, and a rejected one not at all."""
    steps: list[Step] = []
    timed: set[str] = set()
    best, seconds, clock = 1.0, 0.0, 0.0

    def step(speedup: float, position: int) -> Step:
        cost = spent(events[: position + 1])
        costs = (cost.search_gpu_s, len(timed), seconds, cost.tokens, cost.usd)
        return Step(speedup, dict(zip(COSTS, costs, strict=True)))

    for position, event in enumerate(events):
        if position and not isinstance(event, RunStarted):  # the pause before a resume is nobody's time
            seconds += max(0.0, event.at - clock)
        clock = event.at
        if isinstance(event, CandidateJudged):
            timed.add(event.candidate)
            if event.speedup and event.candidate not in wrong:
                best = max(best, min(event.speedup, _score(result)))
        elif isinstance(event, PhaseTimed) and best > (steps[-1].speedup if steps else 1.0):
            steps.append(step(best, position))  # a verdict's cost is logged as its phase ends
    return [*steps, step(_score(result), len(events))] if events else []

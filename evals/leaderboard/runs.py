"""Reads the folders that `batch`, `optimize` and contests write, wherever they have been moved to."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from hotloop.agents.critic.scores import Scored, logged_forecasts
from hotloop.agents.search.budget import spent
from hotloop.agents.search.options import BUDGETS, Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.jobs import Agent
from hotloop.evals.batch.reports import command_line
from hotloop.memory.events import CandidateJudged, Event, PhaseTimed, RunEnded, RunStarted, read_events
from hotloop.tasks import TaskError, is_ours
from hotloop.tasks.errors import first_problem
from hotloop.tasks.formats.files import read_bytes

COSTS = ("gpu_s", "measurements", "seconds", "tokens", "usd")

_CASE = re.compile(r"\(case '([\w+]+)'\)")

Stored = TypeVar("Stored", bound=BaseModel)


@dataclass(frozen=True)
class Step:
    """The best speedup so far, and what had been spent by then."""

    speedup: float
    costs: dict[str, float]


@dataclass(frozen=True)
class Attempt:
    """One agent's attempt at one task: its result, and what its log adds."""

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


def _read_attempt(result: Result, folder: Path | None) -> Attempt:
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


@dataclass(frozen=True)
class EntrantRun:
    """One entrant's pass over a suite, with one seed."""

    name: str
    agent: Agent
    settings: dict[str, Any]
    budgets: dict[str, float]  # for each task
    starting_memory: str | None  # None: it was not recorded
    command: str | None
    attempts: dict[str, Attempt]  # by task

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    def settings_but(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in names}


class _Batch(BaseModel):
    version: Literal[1]
    settings: dict[str, Any]
    tasks: list[Result]
    pending: list[str]
    agent: Agent = "hotloop"
    name: str | None = None
    command: str | None = None
    budgets_per_task: dict[str, float] = {}
    starting_memory: str | None = None


def read_runs(folders: Sequence[Path]) -> list[EntrantRun]:
    """Runs of one name that differ only in their seed are one entrant. Any other clash of names gets a number."""
    found = {path.resolve(): path for folder in folders for path in _runs_under(folder)}
    runs: list[EntrantRun] = []
    for run in map(_read, found.values()):
        name, number = run.name, 1
        while any(other.name == name and not _another_seed(run, other) for other in runs):
            number += 1
            name = f"{run.name} ({number})"
        runs.append(replace(run, name=name))
    return runs


def _another_seed(run: EntrantRun, other: EntrantRun) -> bool:
    terms = [(each.agent, each.settings_but("seed"), each.budgets, each.starting_memory) for each in (run, other)]
    return run.seed != other.seed and terms[0] == terms[1]


def _runs_under(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise TaskError(f"{folder}: no such folder. Give the --out folders of runs, or one contest's .toml file")
    if (folder / "results.json").exists() or (folder / "result.json").exists():
        yield folder
    elif seeds := sorted([*folder.glob("seed-*/results.json"), *folder.glob("runs/*/seed-*/results.json")]):
        yield from (path.parent for path in seeds)
    elif any(folder.glob("level_*_problem_*_kernel.py")):
        raise TaskError(
            f"{folder} holds kernels that our judge has not seen. Name it as an entrant's `kernels` in a contest, "
            f"or run: hotloop batch TASKS --kernels {folder} --out DIR"
        )
    else:
        raise TaskError(f"{folder} holds no finished run: it has no results.json and no result.json")


def _read(folder: Path) -> EntrantRun:
    place = folder.resolve()
    name = place.parent.name if place.name.startswith("seed-") else place.name
    if not (folder / "results.json").exists():
        return _read_single(name, folder)
    batch = _load(_Batch, folder / "results.json")
    attempts: dict[str, Attempt] = {}
    unreached = [Result(task=task, status="failed", stop_reason="pending", reason="not run") for task in batch.pending]
    for result in batch.tasks + unreached:
        task, number = result.task, 1
        while task in attempts:
            number += 1
            task = f"{result.task} ({number})"
        key = PurePath(result.folder or "").name
        attempts[task] = _read_attempt(result, folder / "tasks" / key if key.strip(".") else None)
    return EntrantRun(
        name=batch.name or name,
        agent=batch.agent,
        settings=Options().identity() | batch.settings,
        budgets=batch.budgets_per_task,
        starting_memory=batch.starting_memory,
        command=batch.command,
        attempts=attempts,
    )


def _read_single(name: str, folder: Path) -> EntrantRun:
    result = _load(Result, folder / "result.json")
    defaults = json.loads(json.dumps(Options().stated()))
    chosen = {key: value for key, value in result.settings.items() if value != defaults.get(key)}
    task = result.task if is_ours(result.task) else "TASK"  # a result does not say where its task lies
    return EntrantRun(
        name=name,
        agent="hotloop",
        settings=Options().identity()
        | {"precision": result.precision}
        | {key: value for key, value in chosen.items() if key not in BUDGETS},
        budgets={key: value for key, value in chosen.items() if key in BUDGETS},
        starting_memory=None,
        command=command_line(["optimize", task], {"dim": _dims(result)} | chosen) if result.settings else None,
        attempts={result.task: _read_attempt(result, folder)},
    )


def _dims(result: Result) -> list[str]:
    """The buckets come smallest first."""
    if not result.buckets:
        return []
    return [f"{name}={low}:{result.buckets[-1].ranges[name][1]}" for name, (low, _) in result.buckets[0].ranges.items()]


def _load(kind: type[Stored], path: Path) -> Stored:
    try:
        stored = kind.model_validate_json(read_bytes(path).removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise TaskError(f"{path} is not a result that this hotloop reads: {first_problem(error)}") from None
    results = stored.tasks if isinstance(stored, _Batch) else [stored]
    for result in results:
        if isinstance(result, Result) and result.status == "improved" and not 0 < (result.speedup or 0) < float("inf"):
            raise TaskError(f"{path}: {result.task} is called improved, with the speedup {result.speedup}")
    return stored

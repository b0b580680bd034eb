"""Reads the folders that `batch`, `optimize` and contests write, wherever they have been moved to."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from hotloop.agents.search.options import BUDGETS, Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.jobs import Agent
from hotloop.evals.batch.reports import command_line
from hotloop.evals.leaderboard.attempts import Attempt, read_attempt
from hotloop.tasks import TaskError, suite_names
from hotloop.tasks.errors import first_problem
from hotloop.tasks.formats.files import read_bytes

Stored = TypeVar("Stored", bound=BaseModel)


@dataclass(frozen=True)
class EntrantRun:
    """One entrant's pass over a suite, with one seed."""

    name: str
    folder: Path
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
        attempts[task] = read_attempt(result, folder / "tasks" / key if key.strip(".") else None)
    return EntrantRun(
        name=batch.name or name,
        folder=folder,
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
    task = result.task if result.task in suite_names() else "TASK"  # a result does not say where its task lies
    return EntrantRun(
        name=name,
        folder=folder,
        agent="hotloop",
        settings=Options().identity()
        | {"precision": result.precision}
        | {key: value for key, value in chosen.items() if key not in BUDGETS},
        budgets={key: value for key, value in chosen.items() if key in BUDGETS},
        starting_memory=None,
        command=command_line(["optimize", task], {"dim": _dims(result)} | chosen) if result.settings else None,
        attempts={result.task: read_attempt(result, folder)},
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

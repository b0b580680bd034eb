"""What the benchmark keeps of each task, and its figures for each group."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Literal

from pydantic import BaseModel

from hotloop.agents.search.result import Result, peaks
from hotloop.memory.files import write_whole
from hotloop.tools.judge import Raced

ROW_FILE = "row.json"  # in a task's folder


class Tried(BaseModel):
    """One candidate of the search."""

    id: str | None = None  # None: the compiler refused the knobs
    strategy: str
    knobs: dict[str, int | str]
    time_us: float | None = None  # timed alone, so not comparable with a race's times
    peak_bytes: int | None = None
    rejected: str | None = None
    kernels: int | None = None
    calls: int | None = None  # of PyTorch
    kernel_us: dict[str, float] = {}
    stats: dict[str, float] = {}  # registers, spills, shared memory


class Row(BaseModel):
    version: Literal[1, 2] = 2  # 1 has no backward, peak memory or phases
    task: str
    backward: bool = False
    status: str  # the search's
    reason: str = ""
    ratio: float | None = None  # the best free choice's time over `user_us`
    best_free: str | None = None
    best_free_us: float | None = None
    user_us: float | None = None  # of our kernel, or of the baseline that the search kept
    peak_bytes: int | None = None  # of `ours`
    best_free_peak_bytes: int | None = None
    raced: dict[str, Raced] = {}  # the baselines, the rivals and "ours"
    ours: Tried | None = None  # the fastest right kernel, also where it lost
    candidates: list[Tried] = []
    hardware: str | None = None
    seconds: float = 0.0
    gpu_s: float = 0.0
    phases: dict[str, float] = {}  # seconds. "judge.wait" is the time in the queue for the device

    @property
    def group(self) -> str:
        return self.task.rpartition("/")[0] or "suite"

    def __str__(self) -> str:
        times = ", ".join(f"{name} {each.us:.1f}" for name, each in self.raced.items() if each.us)
        figure = f"{self.ratio:.2f}x {self.best_free}" if self.ratio else "no figure"
        parts = [figure, self.status, times and f"us: {times}"]
        if self.ours:
            parts.append(f"{self.ours.strategy}, {self.ours.kernels} kernels, {self.ours.calls} calls")
        if memory := peaks(self.peak_bytes, self.best_free_peak_bytes, self.best_free):
            parts.append(memory)
        elif (ours := self.raced.get("ours")) and ours.extra_bytes is not None:
            parts.append(f"{ours.extra_bytes / 2**20:.0f} MiB extra")
        notes = [f"{name}: {each.outcome}: {each.reason}" for name, each in self.raced.items() if each.reason]
        notes += [self.reason] * (self.status == "failed" or not self.ratio)
        line = f"{self.task}: {'; '.join(filter(None, parts))} ({self.seconds:.0f} s)"
        spent = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.phases.items() if seconds >= 0.1)
        return "\n    ".join(
            [line, *(" ".join(note.split())[:300] for note in notes), *[f"seconds: {spent}"] * bool(spent)]
        )


def row_of(result: Result) -> Row:
    """A task that broke, or whose output is constant, was not raced."""
    if result.folder and (path := Path(result.folder, ROW_FILE)).exists():
        return Row.model_validate_json(path.read_bytes()).model_copy(update={"task": result.task})
    return Row(
        **result.model_dump(include={"task", "status", "reason", "hardware", "seconds", "gpu_s", "backward", "phases"})
    )


def keep(path: Path, row: Row) -> None:
    """In place of the task's earlier row, if it has one."""
    rows = [*(each for each in read_rows(path) if each.task != row.task), row]
    write_whole(path, "".join(f"{each.model_dump_json()}\n" for each in rows))


def read_rows(path: Path) -> list[Row]:
    return list(map(Row.model_validate_json, path.read_bytes().splitlines())) if path.exists() else []


def summary(rows: Iterable[Row]) -> Iterator[str]:
    for group, members in groupby(sorted(rows, key=lambda row: (row.group, row.task)), lambda row: row.group):
        by_name = {row.task.rpartition("/")[2]: row for row in members}
        ratios = {name: row.ratio for name, row in by_name.items()}
        if known := {name: ratio for name, ratio in ratios.items() if ratio}:
            worst, mean = min(known, key=known.__getitem__), geometric_mean(known.values())
            yield f"{group}: {mean:.3f}x the best free on {len(known)} tasks, least {known[worst]:.3f}x ({worst})"
        if timed := [row for row in by_name.values() if row.phases]:
            seconds, gpu_s = fmean(row.seconds for row in timed), fmean(row.gpu_s for row in timed)
            yield f"{group}: a task took {seconds:.1f} s on average, {gpu_s:.1f} s of them on the device"
        if missing := [name for name in ratios if name not in known]:
            yield f"{group}: no figure for {', '.join(missing)}"

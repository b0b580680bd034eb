"""Optimises a suite. Every finished task goes into a journal at once, from which the same call resumes."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from hotloop.agents.llm.sources import AWAITING, reply_path
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.machine import choose_device, usable_cores
from hotloop.agents.search.options import BUDGETS, OPTIONAL, Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch import reports, snapshots
from hotloop.evals.batch.dispatch import LocalDispatcher, Work, affordable_lanes
from hotloop.evals.batch.jobs import Agent, Job
from hotloop.evals.cluster.ray_lanes import ClusterDispatcher, joined
from hotloop.memory.files import append, write_whole
from hotloop.tasks import TaskError
from hotloop.tools.judge.judge import check_graphs

TASK_TIMEOUT_S = {"quick": 900.0, "normal": 3600.0, "deep": 4 * 3600.0}
REPORTING_SHARE = 0.02  # of the wall time, at most, goes to rewriting the reports: keeps a batch's time linear


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    eta_s: float | None
    result: Result | None  # None before the first task of this call


@dataclass(frozen=True)
class BatchInfo:
    """Who does a batch's work, as a leaderboard shows it."""

    agent: Agent = "hotloop"
    name: str | None = None  # None: the folder's
    command: str | None = None  # runs the batch again
    budgets_per_task: bool = False  # or they are totals


def run_batch(
    jobs: Sequence[Job],
    options: Options,
    folder: Path,
    *,
    info: BatchInfo | None = None,
    gpus: Sequence[int] = (),
    ray: str | None = None,
    lanes_per_gpu: int | None = None,
    task_timeout_s: float | None = None,
    report: Callable[[Progress], None] = lambda progress: None,
) -> dict[str, Any]:
    """Returns what results.json holds. `ray` is the address of a running cluster, or "auto"."""
    started, folder, info = time.monotonic(), folder.absolute(), info or BatchInfo()
    options = options_for(info.agent, options)
    interrupt = threading.Event()
    with ExitStack() as stack:
        if ray and gpus:
            raise TaskError("--gpus chooses among this machine's GPUs, and --ray takes the cluster's: give one of them")
        if ray:
            device = stack.enter_context(joined(ray, options.device))
        else:
            device = choose_device(options.device or ("cuda" if gpus else None))
        if device == "cpu" and (gpus or (lanes_per_gpu or 1) > 1):
            raise TaskError("--gpus and --jobs need --device cuda: on a CPU, one task would disturb another's timing")
        check_graphs(device, options.cuda_graphs)
        options.refuse_decode()
        options = options.model_copy(update={"device": device})
        share = partial(_share, options, len(jobs), started)
        work = Work(
            options=options,
            agent=info.agent,
            folder=folder,
            task_timeout_s=task_timeout_s or TASK_TIMEOUT_S[options.effort],
            share=(lambda left, lanes: options) if info.budgets_per_task else share,
            interrupt=interrupt,
        )
        dispatcher = ClusterDispatcher(work, lanes_per_gpu) if ray else _local(work, gpus, lanes_per_gpu)
        stack.enter_context(own_folder(folder))
        stack.enter_context(deferred_interrupt(interrupt))
        journal = Journal(folder, options, info.agent, started)
        shared_by = 1 if info.budgets_per_task else len(jobs) or 1
        budgets = options.model_dump(include=set(BUDGETS), exclude_none=True)
        about = {
            "agent": info.agent,
            "name": info.name,
            "command": info.command,
            "budgets_per_task": {name: total / shared_by for name, total in budgets.items()},
            "starting_memory": journal.starting_memory,
            "warnings": dispatcher.warnings,
        }
        waiting = [job for job in jobs if not journal.is_done(job)]
        earlier = len(jobs) - len(waiting)
        report(Progress(earlier, len(jobs), None, None))

        def write_reports() -> dict[str, Any]:
            results = {job: journal.result(job) for job in jobs}
            return reports.write(folder, results, options, time.monotonic() - started, interrupt.is_set(), **about)

        next_report = 0.0
        for count, (job, result) in enumerate(dispatcher.run(waiting), 1):
            journal.record(job, result)
            now = time.monotonic()
            report(Progress(earlier + count, len(jobs), (now - started) / count * (len(waiting) - count), result))
            if now >= next_report:
                write_reports()
                next_report = now + (time.monotonic() - now) / REPORTING_SHARE
        summary = write_reports()
        reports.write_solutions(folder / "solutions", [(job, journal.result(job)) for job in jobs])
        return summary


def options_for(agent: Agent, options: Options) -> Options:
    """Only the agent "hotloop" has a memory, and models that plan and forecast."""
    if agent == "hotloop":
        return options
    if agent == "plain" and not options.model:
        raise TaskError("the plain loop needs a model")
    unused = {"planner_model": None, "critic_model": None} | ({"model": None} if agent == "kernels" else {})
    return options.model_copy(update={"memory": "off", **unused})


def _local(work: Work, gpus: Sequence[int], lanes_per_gpu: int | None) -> LocalDispatcher:
    import torch

    if work.options.device == "cpu":
        return LocalDispatcher(work, [None], 1)
    count = torch.cuda.device_count()
    if missing := [gpu for gpu in gpus if not 0 <= gpu < count]:
        raise TaskError(f"there is no GPU {missing[0]}: this machine shows {count}, numbered from 0")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(gpu) for gpu in range(count)]
    devices = [names[gpu] for gpu in dict.fromkeys(gpus or range(count))]
    return LocalDispatcher(work, devices, lanes_per_gpu or affordable_lanes(usable_cores(), len(devices)))


def _share(options: Options, tasks: int, started: float, left: int, lanes: int) -> Options | None:
    """One task's part of the budgets. Time that earlier tasks did not use goes to later ones."""
    shares: dict[str, float] = {}
    if options.max_time is not None:
        remaining_s = options.max_time - (time.monotonic() - started)
        if remaining_s <= 0:
            return None
        shares["max_time"] = remaining_s / math.ceil(max(left, 1) / lanes)
    if options.max_gpu_time is not None:
        shares["max_gpu_time"] = options.max_gpu_time / tasks
    if options.max_usd is not None:
        shares["max_usd"] = options.max_usd / tasks
    if options.max_tokens is not None:
        shares["max_tokens"] = options.max_tokens // tasks
    return options.model_copy(update=shares)


class Finished(BaseModel):
    version: Literal[1] = 1
    key: str
    budgets: dict[str, float | None]
    result: Result
    wall_s: float | None = None  # since the line before it, or since its call began: all lines add up to the batch's


class Journal:
    """One line for each finished job, written by one process. The last line for a job stands, so none counts twice."""

    def __init__(self, folder: Path, options: Options, agent: Agent, started: float) -> None:
        self._path = folder / "journal.jsonl"
        self._budgets = {name: getattr(options, name) for name in BUDGETS}
        self._last = started
        self.starting_memory = _claim(folder / "batch.json", options, agent)
        with self._path.open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)  # a kill may have cut the last line short
        self._entries = {entry.key: entry for entry in read_journal(folder)}

    def result(self, job: Job) -> Result | None:
        entry = self._entries.get(job.key)
        return entry.result if entry else None

    def is_done(self, job: Job) -> bool:
        """A job that was cut short goes on if it now can: with a working key, a reply, or another budget."""
        entry = self._entries.get(job.key)
        if entry is None or entry.result.stop_reason in ("interrupted", "model_refused"):
            return False
        if entry.result.stop_reason == AWAITING:
            return all(
                prompt.exists() and not reply_path(prompt).exists() for prompt in map(Path, entry.result.prompts)
            )
        return entry.result.stop_reason not in BUDGETS or entry.budgets == self._budgets

    def record(self, job: Job, result: Result) -> None:
        before, self._last = self._last, time.monotonic()
        entry = Finished(key=job.key, budgets=self._budgets, result=result, wall_s=round(self._last - before, 3))
        append(self._path, entry.model_dump_json().encode() + b"\n", sync=True)
        self._entries[job.key] = entry


def read_journal(folder: Path) -> Iterator[Finished]:
    """Its whole lines, in order. The batch may be running, or may have been killed."""
    path = folder / "journal.jsonl"
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            yield Finished.model_validate_json(line)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise TaskError(f"{path}, line {number}: {problem}. Delete the line to run its task again") from None


def _claim(path: Path, options: Options, agent: Agent) -> str | None:
    """Results under different settings never share a folder, or a mean. Returns what memory held at the first start."""
    wanted = json.loads(json.dumps({"version": 1, "agent": agent, **options.identity()}))
    if not path.exists():
        write_whole(path, json.dumps(wanted | {"starting_memory": snapshots.describe(options.memory)}, indent=2))
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise TaskError(f"cannot read {path}: {error}") from None
    wanted |= {name: getattr(options, name) or None for name in OPTIONAL}  # which the identity leaves out when unset
    changed = [f"{name} {found.get(name)}, not {value}" for name, value in wanted.items() if found.get(name) != value]
    if changed:
        raise TaskError(f"{path.parent} holds a batch with {'; '.join(changed)}. Pass another --out")
    return found.get("starting_memory")

"""Optimises a suite: every finished task is on disk at once, and the same call resumes."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.machine import choose_device, usable_cores
from hotloop.agents.search.options import BUDGETS, Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch import reports
from hotloop.evals.batch.dispatch import LocalDispatcher, Work, affordable_lanes
from hotloop.evals.batch.formats import write_solutions
from hotloop.evals.batch.jobs import Agent, Job
from hotloop.evals.batch.journal import Journal
from hotloop.evals.cluster.nodes import joined
from hotloop.evals.cluster.ray_lanes import ClusterDispatcher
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
        journal = Journal(folder, options, info.agent)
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
        write_solutions(folder / "solutions", [(job, journal.result(job)) for job in jobs])
        return summary


def options_for(agent: Agent, options: Options) -> Options:
    """Only our own search has a memory, a planner and a critic."""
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

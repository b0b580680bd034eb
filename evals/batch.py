"""Optimises a suite: every finished task is on disk at once, and the same call resumes."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hotloop.agents.folders import own_folder
from hotloop.agents.interrupt import deferred_interrupt
from hotloop.agents.machine import choose_device, usable_cores
from hotloop.agents.options import Options
from hotloop.agents.result import Result
from hotloop.evals import reports
from hotloop.evals.dispatch import Dispatcher
from hotloop.evals.journal import Job, Journal
from hotloop.evals.solutions import write_solutions
from hotloop.tasks import TaskError

TASK_TIMEOUT_S = {"quick": 900.0, "normal": 3600.0, "deep": 4 * 3600.0}
MOST_LANES_PER_GPU = 4
CORES_PER_LANE = 4
REPORTING_SHARE = 0.02  # of the wall time, at most, goes to rewriting the reports: keeps a batch's time linear


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    eta_s: float | None
    result: Result | None  # None before the first task of this call


def run_batch(
    jobs: Sequence[Job],
    options: Options,
    folder: Path,
    *,
    gpus: Sequence[int] = (),
    lanes_per_gpu: int | None = None,
    task_timeout_s: float | None = None,
    report: Callable[[Progress], None] = lambda progress: None,
) -> dict[str, Any]:
    """Returns what results.json holds."""
    started, folder = time.monotonic(), folder.absolute()
    options = options.model_copy(update={"device": choose_device(options.device or ("cuda" if gpus else None))})
    devices, lanes = _layout(options, gpus, lanes_per_gpu)
    interrupt = threading.Event()
    dispatcher = Dispatcher(
        options=options,
        folder=folder,
        gpus=devices,
        lanes_per_device=lanes,
        # Lanes seldom compile at the same moment, so each may use more than its share of the cores.
        compile_workers=min(usable_cores(), max(2, 2 * usable_cores() // (lanes * len(devices)))),
        task_timeout_s=task_timeout_s or TASK_TIMEOUT_S[options.effort],
        share=partial(_share, options, len(jobs), started),
        interrupt=interrupt,
    )
    with own_folder(folder), deferred_interrupt(interrupt):
        journal = Journal(folder, options)
        waiting = [job for job in jobs if not journal.is_done(job)]
        earlier = len(jobs) - len(waiting)
        report(Progress(earlier, len(jobs), None, None))

        def write_reports() -> dict[str, Any]:
            results = {job: journal.result(job) for job in jobs}
            return reports.write(folder, results, options, time.monotonic() - started, interrupt.is_set())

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


def _layout(options: Options, gpus: Sequence[int], lanes_per_gpu: int | None) -> tuple[list[str | None], int]:
    """Each device's CUDA_VISIBLE_DEVICES, and how many tasks it has in flight."""
    import torch

    if options.device == "cpu":
        if gpus or (lanes_per_gpu or 1) > 1:
            raise TaskError("--gpus and --jobs need --device cuda: on a CPU, one task would disturb another's timing")
        return [None], 1
    count = torch.cuda.device_count()
    if missing := [gpu for gpu in gpus if not 0 <= gpu < count]:
        raise TaskError(f"there is no GPU {missing[0]}: this machine shows {count}, numbered from 0")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(gpu) for gpu in range(count)]
    devices: list[str | None] = [names[gpu] for gpu in dict.fromkeys(gpus or range(count))]
    affordable = usable_cores() // (CORES_PER_LANE * len(devices))
    return devices, lanes_per_gpu or max(1, min(MOST_LANES_PER_GPU, affordable))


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

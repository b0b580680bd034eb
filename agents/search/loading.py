"""Loads a task within the time budget. A process that has to outlive the task lets a worker try it first."""

import faulthandler
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hotloop.agents.search.budget import OUT_OF_TIME, cut_at
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.sandbox import Pool, WorkerFault, choose_runner, crash
from hotloop.sandbox.time_limit import OutOfTime, within
from hotloop.tasks import Task, TaskError, load_task

TIMEOUT_S = 3600.0
_PRELOAD = ("hotloop.tools.judge.worker.preload", "hotloop.tools.compiler")


def in_time(load: Callable[[], Task], name: str, options: Options, started: float) -> Task | Result:
    """The task, or the run's result if loading it takes all the time."""
    try:
        return within(cut_at(options, started), load)
    except OutOfTime:
        return out_of_time(name, "loading the task", options, started)


def out_of_time(name: str, doing: str, options: Options, started: float, **fields: Any) -> Result:
    """The result of a run that ended before it had baselines."""
    return Result(
        task=name,
        status="kept_baseline",
        speedup=1.0,
        stop_reason=OUT_OF_TIME,
        reason=f"the time ran out while {doing}, before any kernel was tried. Raise --max-time",
        seconds=round(time.monotonic() - started, 3),
        settings=options.stated(),
        backward=options.backward,
        **fields,
    )


def load_guarded(spec: str, **arguments: Any) -> Task:
    """`load_task`, once a worker has lived through loading and tracing it."""
    with _workers() as pool:
        _try_in_worker(pool, spec, {"spec": spec, "arguments": arguments})
    return load_task(spec, **arguments)


def capture_guarded(capture: Callable[[], Task], target: object) -> Task:
    """The same for `from_live` on `target`, which only a fork can see. Where forking is unsafe, it is captured here."""
    from torch import nn

    from hotloop.tasks.execute import lazy_layers

    with _workers() as pool:
        task = _capture_in_fork(capture, name_of(target)) if crash.can_fork() else None
        if task is None or (isinstance(target, nn.Module) and lazy_layers(target)):  # it must get its weights here
            task = capture()
        _try_in_worker(pool, task.name, {"task": task.model_dump(mode="json")})
    return task


def name_of(target: object) -> str:
    return getattr(target, "__name__", type(target).__name__).strip("<>")


def serve(message: dict[str, Any], fds: list[int]) -> dict[str, Any]:
    """The worker's entry point. An exception comes again in the caller's process, and is reported from there."""
    from hotloop.tools import compiler

    faulthandler.enable(fds[0])  # the worker's log keeps only the end of a dump, and the cause is at its start
    with suppress(Exception):
        os.chdir(message["folder"])
        task = Task(**message["task"]) if "task" in message else load_task(message["spec"], **message["arguments"])
        compiler.trace(*task.sketch(), task.dims, task.gradients)
    return {}


def _workers() -> Pool:
    """They start from the imports that the judge needs next, so waiting for one costs little."""
    return Pool(choose_runner("none", "cpu"), f"{__name__}:serve", "cpu", preload=_PRELOAD)


def _try_in_worker(pool: Pool, name: str, message: dict[str, Any]) -> None:
    with open(os.memfd_create("dump"), errors="replace") as dump:
        try:
            pool.call(message | {"folder": os.getcwd()}, [dump.fileno()], TIMEOUT_S)
        except WorkerFault as fault:
            if fault.kind != "output":  # a task may print what it likes
                dump.seek(0)
                raise _crashed(name, crash.cause(fault.reason, dump.read())) from None


def _capture_in_fork(capture: Callable[[], Task], name: str) -> Task | None:
    import torch._dynamo  # noqa: F401  (seconds, which both processes would spend)

    try:
        answer = crash.in_fork(partial(_captured, capture))
    except crash.Crashed as error:
        raise _crashed(name, str(error)) from None
    return Task.model_validate_json(answer) if answer else None


def _captured(capture: Callable[[], Task]) -> str:
    """Empty after an exception, which the caller is to meet itself, with its traceback."""
    import torch

    torch.set_num_threads(1)  # OpenMP's threads are not in the fork, and it would wait for them
    with suppress(Exception):
        return capture().model_dump_json()
    return ""


def _crashed(name: str, cause: str) -> TaskError:
    return TaskError(f"{name}: the task's process {cause}")

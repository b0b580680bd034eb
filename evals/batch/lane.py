"""A long-lived process that optimises one task after another, for a driver at the other end of its stdin and stdout."""

import faulthandler
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from hotloop.agents.search.loading import in_time
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.workbench import Workbench
from hotloop.evals.batch.jobs import Agent
from hotloop.memory.files import StorageError, storage_errors
from hotloop.sandbox import SandboxError
from hotloop.tasks import Task, TaskError, load_task
from hotloop.tasks.load import checked_options
from hotloop.tasks.rehearse import rehearse
from hotloop.tools.judge import NotEnoughMemory


def main() -> None:
    # The two pipes move to other descriptors, where a task's print() and input() cannot reach them.
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.fdopen(os.dup(0)), orders), daemon=True).start()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()  # so that the log says where a task crashed
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    setup = orders.get()
    try:
        bench = Workbench(Options(**setup["options"]), setup["compile_workers"])
    except (TaskError, SandboxError) as error:
        reply(error=str(error))
        return
    with bench, suppress(KeyboardInterrupt):
        import hotloop.agents.search.optimize  # noqa: F401  (seconds, which no task's budget should pay)

        flags = _global_flags()
        reply(ready=True)
        while True:
            try:
                result = _optimise(orders.get(), setup["agent"], bench)
            except StorageError as error:  # no fault of the task's, so it gets no result, and the batch ends
                reply(error=str(error))
                return
            healthy = _device_works() and _global_flags() == flags
            reply(result=result.model_dump(mode="json"), healthy=healthy, warning=bench.memory and bench.memory.unsaved)


def _listen(pipe: IO[str], orders: queue.SimpleQueue[dict[str, Any]]) -> None:
    for line in pipe:
        orders.put(json.loads(line))
    os.killpg(os.getpid(), signal.SIGKILL)  # the driver is gone, perhaps killed: leave nothing behind


def _optimise(order: dict[str, Any], agent: Agent, bench: Workbench) -> Result:
    from hotloop.agents.search.optimize import search
    from hotloop.agents.search.submission import judge_submission, plain_loop

    options, started = Options(**order["options"]), time.monotonic()
    try:
        with storage_errors("the batch's logs"):
            print(f"== {order['spec']}", file=sys.stderr, flush=True)
        load, folder = partial(_load, order, options, bench.target.device), Path(order["folder"])
        task = in_time(load, order["spec"], options, started) if agent == "hotloop" else load()
        if isinstance(task, Result):
            return task
        if agent == "plain":
            return plain_loop(task, options, bench, folder, started)
        if agent == "kernels":
            return judge_submission(task, options, bench, folder, started, order["kernel"])
        if agent == "raced":
            from hotloop.evals.benchmarks.workloads.rivals import rivals_of
            from hotloop.evals.benchmarks.workloads.space import RacedSpace

            rivals = rivals_of(task, options.seed)
            return search(task, options, bench, folder, started=started, space=RacedSpace, rivals=rivals)
        return search(task, options, bench, folder, started=started)
    except StorageError:
        raise
    except (NotEnoughMemory, torch.OutOfMemoryError) as error:
        reason, stop_reason = str(error), "out_of_memory"
    except TaskError as error:
        reason, stop_reason = str(error), "bad_input"
    except Exception:
        reason, stop_reason = traceback.format_exc(limit=-8), "error"
        traceback.print_exc()
    return Result(
        task=order["spec"],
        status="failed",
        reason=reason,
        backward=options.backward,
        stop_reason=stop_reason,
        out_of_memory=stop_reason == "out_of_memory" or "out of memory" in reason,
        seconds=round(time.monotonic() - started, 3),
    )


def _load(order: dict[str, Any], options: Options, device: str) -> Task:
    if "task" in order:
        return rehearse(
            Task(**order["task"] | checked_options(device, options.dtype, options.mode, options.autocast)),
            options.backward,
        )
    return load_task(order["spec"], device=device, program=order.get("program"), **options.of_task())


def _global_flags() -> tuple[object, ...]:
    """What a task file may set as it is imported, and the next task must not inherit."""
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark,
        os.getcwd(),
    )


def _device_works() -> bool:
    """After an illegal access or a device-side assert, every later CUDA call in this process fails."""
    if not torch.cuda.is_initialized():
        return True
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    main()

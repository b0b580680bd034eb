"""A lane that optimises the tasks of a batch."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hotloop.agents.search.lanes import Message, serve
from hotloop.agents.search.loading import in_time
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.workbench import Workbench
from hotloop.evals.batch.jobs import Agent
from hotloop.memory.files import StorageError, storage_errors
from hotloop.tasks import Task, TaskError, load_task
from hotloop.tasks.load import checked_options
from hotloop.tasks.rehearse import rehearse
from hotloop.tools.judge import NotEnoughMemory


@contextmanager
def _start(setup: Message) -> Iterator[Callable[[Message], Message]]:
    def answer(order: Message) -> Message:
        result = _optimise(order, setup["agent"], bench)
        return {"result": result.model_dump(mode="json"), "warning": bench.memory and bench.memory.unsaved}

    with Workbench(Options(**setup["options"]), setup["compile_workers"]) as bench:
        import hotloop.agents.search.optimize  # noqa: F401  (seconds, which no task's budget should pay)

        yield answer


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
    except StorageError:  # no fault of the task's, so it gets no result, and the batch ends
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


if __name__ == "__main__":
    serve(_start)

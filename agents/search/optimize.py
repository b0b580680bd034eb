"""Optimises one task: measures the baselines, then starts or resumes the graph."""

import hashlib
import json
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langsmith import tracing_context
from pydantic import ValidationError

from hotloop.agents.search.budget import Stopped, spent
from hotloop.agents.search.conclude import conclude
from hotloop.agents.search.control import Control
from hotloop.agents.search.folders import RUNS, folder_name, own_folder
from hotloop.agents.search.graph import build_graph
from hotloop.agents.search.identity import hardware_of
from hotloop.agents.search.interrupt import deferred_interrupt
from hotloop.agents.search.loading import out_of_time
from hotloop.agents.search.options import Options
from hotloop.agents.search.prepare import prepare
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Run
from hotloop.agents.search.state import CHECKPOINTED, STATE_VERSION, State
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.events import EventLog, Listener, RunEnded, RunStarted, phase_seconds
from hotloop.memory.files import StorageError, sqlite_cause, write_whole
from hotloop.old_names import OLD_CHECKPOINTED
from hotloop.tasks import Task

MOST_STEPS = 2000  # several times what the deepest effort can take
MOST_WRITERS = 32


def search(
    task: Task,
    options: Options,
    bench: Workbench,
    folder: Path | None = None,
    listener: Listener | None = None,
    started: float | None = None,
    control: Control | None = None,
    own_kernel: str | None = None,
    whole_baselines: bool = False,
) -> Result:
    """Resumes the folder's unfinished run of this task with these options, or starts one.

    `started` is when the time budget began, by time.monotonic. `control` stops or steers the run from another thread.
    `own_kernel` is the text of the user's kernel file, to beat and to start from. With `whole_baselines`, the
    baselines are timed even if that takes longer than the time budget.
    """
    started, control = started or time.monotonic(), control or Control()
    thread = _thread_name(task, options, bench, own_kernel)
    folder = (folder or run_folder(task, options, bench, own_kernel)).absolute()
    config: Any = {
        "configurable": {"thread_id": thread},
        "recursion_limit": MOST_STEPS,
        "max_concurrency": MOST_WRITERS,
    }
    with ExitStack() as stack:
        stack.enter_context(own_folder(folder))
        stack.enter_context(tracing_context(enabled=False))  # whatever LANGSMITH_* variables are set
        checkpoints = folder / "checkpoints.sqlite"
        saver = stack.enter_context(_checkpoints(checkpoints))
        graph = build_graph().compile(checkpointer=saver)

        with _checkpoint_errors(checkpoints, Exception):  # msgpack, pydantic and LangGraph each have their own
            earlier = graph.get_state(config).values
        resumed = "run" in earlier and not earlier.get("result")
        if not resumed:
            saver.delete_thread(thread)
        name = earlier["run"] if resumed else uuid.uuid4().hex[:12]
        log = EventLog(folder / "events.jsonl", name, listener)
        log.append(RunStarted(task=task.name, hardware=bench.target.name, resumed=resumed))

        control.attach(log)

        run = Run(task, options, bench, folder, log, started, control.stopped, own_kernel)
        stack.callback(bench.compilers.forget)
        try:
            stack.enter_context(prepare(run, whole_baselines))
        except Stopped:
            return _unprepared(run, resumed)
        with deferred_interrupt(run.interrupt):
            try:
                start = None if resumed else State(run=name)
                return graph.invoke(start, config, context=run, durability="sync")["result"]
            except Stopped as stop:
                # The checkpoint stays where it is, so the same command goes on from there.
                return conclude(State(**graph.get_state(config).values), run, str(stop))


def run_folder(task: Task, options: Options, bench: Workbench, own_kernel: str | None = None) -> Path:
    """Where a run goes unless it is given a folder."""
    return (RUNS / f"{folder_name(task.name)}-{_thread_name(task, options, bench, own_kernel)[:6]}").absolute()


def _unprepared(run: Run, resumed: bool) -> Result:
    """The time ran out before the first step. What an earlier command of this run exported still stands."""
    doing = "timing the baselines" if run.trace or run.untraceable else "tracing the reference"
    facts = {"task_hash": run.task.hash, "hardware": hardware_of(run.bench.target), "precision": run.options.precision}
    cost = spent(run.log.events)
    paid = {"usd": cost.usd if cost.priced else None, "tokens": cost.tokens, "gpu_s": round(cost.gpu_s, 3)}
    where = {"folder": str(run.folder), "phases": phase_seconds(run.log.events)}
    result = out_of_time(run.task.name, doing, run.options, run.started, **facts, **paid, **where)
    ended = resumed and any(isinstance(event, RunEnded) for event in run.log.events)
    earlier = read_result(run.folder) if ended else None
    if earlier and earlier.kernel and earlier.model_dump(include=set(facts)) == facts and Path(earlier.kernel).exists():
        result = earlier.model_copy(update=result.model_dump(include={"stop_reason", "seconds", "settings", *paid}))
    write_whole(run.folder / "result.json", result.model_dump_json(indent=2))
    run.log.append(RunEnded(status=result.status, speedup=result.speedup, stop_reason=result.stop_reason))
    return result


def read_result(folder: Path) -> Result | None:
    with suppress(OSError, ValidationError):
        return Result.model_validate_json((folder / "result.json").read_bytes())
    return None


@contextmanager
def _checkpoint_errors(path: Path, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if isinstance(error, sqlite3.OperationalError):
            raise StorageError(f"cannot write {path}: {sqlite_cause(error, path)}") from error
        cause = str(error).partition("\n")[0]
        raise StorageError(f"cannot read {path}: {cause}. Delete it to start the run again") from error


@contextmanager
def _checkpoints(path: Path) -> Iterator[SqliteSaver]:
    with _checkpoint_errors(path, sqlite3.Error), closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        serializer = JsonPlusSerializer(allowed_msgpack_modules=[*CHECKPOINTED, *OLD_CHECKPOINTED])
        saver = SqliteSaver(connection, serde=serializer)
        saver.setup()
        connection.execute("PRAGMA synchronous = NORMAL")  # outlives a kill; a power cut loses only the last steps
        yield saver


def _thread_name(task: Task, options: Options, bench: Workbench, own_kernel: str | None) -> str:
    identity = [STATE_VERSION, task.hash, repr(bench.target), options.identity() | {"device": None}, own_kernel]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

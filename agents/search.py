"""Optimises one task: measures the baselines, then starts or resumes the graph."""

import hashlib
import json
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langsmith import tracing_context

from hotloop.agents.budget import Stopped
from hotloop.agents.conclude import conclude
from hotloop.agents.control import Control
from hotloop.agents.folders import RUNS, folder_name, own_folder
from hotloop.agents.graph import build_graph
from hotloop.agents.interrupt import deferred_interrupt
from hotloop.agents.options import Options
from hotloop.agents.prepare import prepare
from hotloop.agents.result import Result
from hotloop.agents.run import Run
from hotloop.agents.state import CHECKPOINTED, STATE_VERSION, State
from hotloop.agents.workbench import Workbench
from hotloop.memory.events import EventLog, Listener, RunStarted
from hotloop.tasks import Task, TaskError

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
) -> Result:
    """Resumes the folder's unfinished run of this task with these options, or starts one.

    `started` is when the time budget began, by time.monotonic. `control` stops or steers the run from another thread.
    `own_kernel` is the text of the user's kernel file, to beat and to start from.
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
        saver = stack.enter_context(_checkpoints(folder / "checkpoints.sqlite"))
        graph = build_graph().compile(checkpointer=saver)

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
        stack.enter_context(prepare(run))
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


@contextmanager
def _checkpoints(path: Path) -> Iterator[SqliteSaver]:
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        saver = SqliteSaver(connection, serde=JsonPlusSerializer(allowed_msgpack_modules=CHECKPOINTED))
        try:
            saver.setup()
        except sqlite3.DatabaseError as error:
            raise TaskError(f"cannot read {path}: {error}. Delete it to start the run again") from None
        connection.execute("PRAGMA synchronous = NORMAL")  # outlives a kill; a power cut loses only the last steps
        yield saver


def _thread_name(task: Task, options: Options, bench: Workbench, own_kernel: str | None) -> str:
    identity = [STATE_VERSION, task.hash, repr(bench.target), options.identity() | {"device": None}, own_kernel]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]

"""Starts or resumes the graph in a run's folder."""

import hashlib
import json
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langsmith import tracing_context

from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.control import deferred_interrupt
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.graph import SearchSpace, build_graph
from hotloop.agents.search.result import Result
from hotloop.agents.search.state import CHECKPOINTED, STATE_VERSION, State
from hotloop.memory.events import EventLog, Listener, RunStarted
from hotloop.memory.files import StorageError, sqlite_cause
from hotloop.old_names import OLD_CHECKPOINTED

MOST_STEPS = 10_000  # several times what the deepest effort can take
MOST_WRITERS = 32


def thread_name(*identity: object) -> str:
    """Of the run that these facts describe. Only a command with the same facts resumes it."""
    return hashlib.sha256(json.dumps([STATE_VERSION, *identity]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Resumable:
    log: EventLog
    resumed: bool
    _graph: Any
    _config: dict[str, Any]

    def search(self, space: SearchSpace) -> Any:
        """The result of `space.conclude`. After a stop the checkpoint stays, so the same command goes on from there."""
        with deferred_interrupt(space.run.interrupt):
            try:
                start = None if self.resumed else State(run=self.log.run)
                return self._graph.invoke(start, self._config, context=space, durability="sync")["result"]
            except Stopped as stop:
                return space.conclude(State(**self._graph.get_state(self._config).values), str(stop))


@contextmanager
def resumable(
    folder: Path, thread: str, task: str, hardware: str, listener: Listener | None = None, first_name: str = ""
) -> Iterator[Resumable]:
    """Owns the folder, and opens the log of the thread's unfinished run, or of a new one.

    A thread's first run takes `first_name`, if given, and with it the replies that the log holds under that name.
    """
    config: Any = {
        "configurable": {"thread_id": thread},
        "recursion_limit": MOST_STEPS,
        "max_concurrency": MOST_WRITERS,
    }
    path = folder / "checkpoints.sqlite"
    # LangSmith stays off whatever its variables say.
    with own_folder(folder), tracing_context(enabled=False), _checkpoints(path) as saver:
        graph = build_graph().compile(checkpointer=saver)
        with _checkpoint_errors(path, Exception):  # msgpack, pydantic and LangGraph each have their own
            earlier = graph.get_state(config).values
        if resumed := "run" in earlier and not earlier.get("result"):
            name = earlier["run"]
        else:
            saver.delete_thread(thread)
            name = first_name if first_name and not earlier else uuid.uuid4().hex[:12]
        log = EventLog(folder / "events.jsonl", name, listener)
        log.append(RunStarted(task=task, hardware=hardware, resumed=resumed))
        yield Resumable(log, resumed, graph, config)


class _LatestOnly(SqliteSaver):
    """Each checkpoint holds the whole state, so keeping them all would take space quadratic in the steps."""

    def put(self, *arguments: Any, **keywords: Any) -> Any:
        saved = super().put(*arguments, **keywords)
        with self.cursor() as cursor:
            for table in ("checkpoints", "writes"):
                older = f"DELETE FROM {table} WHERE thread_id = :thread_id AND checkpoint_id < :checkpoint_id"
                cursor.execute(older, saved["configurable"])
        return saved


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
        serializer = JsonPlusSerializer(
            allowed_msgpack_modules=[*CHECKPOINTED, *Result.__subclasses__(), *OLD_CHECKPOINTED]
        )
        saver = _LatestOnly(connection, serde=serializer)
        saver.setup()
        connection.execute("PRAGMA synchronous = NORMAL")  # outlives a kill; a power cut loses only the last steps
        yield saver

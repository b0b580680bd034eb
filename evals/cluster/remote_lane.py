"""A Ray actor that keeps one lane on its node, and what travels between it and the driver.

The lane is the same process as in a local batch, sandbox and all. Node and driver share no file system.
"""

import io
import json
import shutil
import signal
import tempfile
import zipfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from hotloop.agents.critic.record import record_path
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.dispatch import Lane
from hotloop.evals.batch.jobs import Agent, Job
from hotloop.evals.batch.snapshots import Snapshot, restore
from hotloop.memory.store import Memory
from hotloop.tasks import TaskError, is_ours
from hotloop.tasks.formats import definitions
from hotloop.tasks.formats.bundle import read_program

MOST_LOG_BYTES = 1 << 16  # the end of what a lane printed during one task


@dataclass(frozen=True)
class Order:
    job: Job
    options: Options
    timeout_s: float
    contents: dict[str, Any]  # what stands in for the task's files
    folder: str  # the driver's paths, which the result will name
    log: str
    earlier: bytes  # the run's folder so far, to resume from


@dataclass(frozen=True)
class Delivery:
    result: Result | None  # None: Ctrl-C came before the task began
    folder: bytes
    memory: bytes = b""  # a store that holds only this task
    forecasts: bytes = b""  # what the task added to the critic's record
    log: bytes = b""


def order_for(job: Job, options: Options, timeout_s: float, folder: Path, log: Path) -> Order:
    """Reads the task, and runs none of it. Raises TaskError if it cannot be read."""
    contents: dict[str, Any] = {}
    if definitions.is_definition(job.spec):
        contents["task"] = definitions.read_task(job.spec).model_dump()
    elif not is_ours(job.spec):
        file = job.spec if Path(job.spec).is_file() else job.spec.rpartition(":")[0] or job.spec
        contents["program"] = read_program(Path(file).expanduser())
        job = replace(job, spec=str(Path(job.spec).expanduser().absolute()))
    return Order(job, options, timeout_s, contents, str(folder), str(log), pack(folder))


def pack(folder: Path) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not path.is_symlink() and not path.name.startswith("."):
                archive.write(path, path.relative_to(folder))
    return data.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    for stale in folder.glob("*.sqlite-*"):  # an older database's write-ahead log would corrupt the new one
        stale.unlink()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        archive.extractall(folder)  # it drops `..` and roots from names


class RemoteLane:
    """Ray sets CUDA_VISIBLE_DEVICES to one GPU, so the baselines and every kernel of a task meet on that one."""

    def __init__(self, options: Options, agent: Agent, compile_workers: int, memory: Snapshot | None) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="hotloop-lane-"))
        self._log = self._scratch / "lane.log"
        self._memory = None if memory is None else self._scratch / "memory.sqlite"
        if self._memory and memory:
            restore(memory, self._memory)
        self._setup = (options.model_copy(update={"memory": str(self._memory or "off")}), agent, compile_workers)
        self._lane: Lane | None = None
        self._interrupted = False

    def start(self, version: str) -> None:
        if (mine := metadata.version("hotloop")) != version:
            raise TaskError(f"it has hotloop {mine}, and the driver has {version}")
        self._running_lane()

    def run(self, order: Order) -> Delivery:
        work = self._scratch / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        folder = work / "run"
        unpack(order.earlier, folder)
        paths = {str(folder): order.folder, str(self._log): order.log}

        lane = self._running_lane()
        if self._interrupted:
            return Delivery(None, order.earlier)
        recorded = len(self._record())
        lane.assign(order.job, order.options, folder, order.timeout_s, **order.contents)
        result, alive = lane.wait()
        self._lane = lane if alive else None

        for record in folder.glob("*.json"):
            record.write_text(_moved(record.read_text(encoding="utf-8"), paths), encoding="utf-8")
        result = result and Result.model_validate_json(_moved(result.model_dump_json(), paths))
        return Delivery(result, pack(folder), self._learned(result, work), self._record()[recorded:], self._take_log())

    def interrupt(self) -> None:
        self._interrupted = True
        if lane := self._lane:
            lane.interrupt()

    def close(self) -> None:
        if lane := self._lane:
            lane.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _running_lane(self) -> Lane:
        if self._lane is None:
            # Ray's threads block SIGINT and SIGTERM. A lane would inherit that, and never hear of a Ctrl-C.
            blocked = signal.pthread_sigmask(signal.SIG_SETMASK, [])
            try:
                self._lane = Lane(None, *self._setup, self._log)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            try:
                self._lane.wait()
            except TaskError as error:
                last_words = self._take_log().decode(errors="replace").strip().rpartition("\n")[2]
                raise TaskError(str(error).replace(f"See {self._log}", last_words)) from None
        return self._lane

    def _learned(self, result: Result | None, work: Path) -> bytes:
        if not (self._memory and self._memory.exists() and result and result.task_hash):
            return b""
        rows = Memory(work / "learned.sqlite")
        rows.merge(self._memory, result.task_hash)
        rows.copy_to(work / "copy.sqlite")
        return (work / "copy.sqlite").read_bytes()

    def _record(self) -> bytes:
        return record_path(self._memory).read_bytes() if self._memory and record_path(self._memory).exists() else b""

    def _take_log(self) -> bytes:
        with self._log.open("r+b") as file:
            file.seek(max(0, self._log.stat().st_size - MOST_LOG_BYTES))
            printed = file.read()
            file.truncate(0)  # the lane appends, so it goes on at the new end
        return printed


def _moved(document: str, paths: dict[str, str]) -> str:
    """JSON, with this node's paths changed to the driver's."""
    for here, there in paths.items():
        document = document.replace(json.dumps(here, ensure_ascii=False)[1:-1], json.dumps(there)[1:-1])
    return document

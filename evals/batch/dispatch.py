"""Starts lanes, and keeps them busy until the jobs run out. Whatever happens to a lane costs at most its job."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.agents.search.machine import usable_cores
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.jobs import Agent, Job
from hotloop.sandbox.runner import exit_words
from hotloop.tasks import TaskError

COMMAND = (sys.executable, "-P", "-m", "hotloop.evals.batch.lane")
START_S = 300.0
POLL_S = 0.2
EXIT_S = 5.0  # a lane that has closed its pipe gets this long to report its own exit status

MOST_LANES_PER_GPU = 4
CORES_PER_LANE = 4


class Lane:
    """The driver's end of the process that lane.py runs."""

    def __init__(self, gpu: str | None, options: Options, agent: Agent, compile_workers: int, log: Path) -> None:
        self.log = log
        self.ready = False
        self.warning = ""
        self.job: Job | None = None
        self.since = time.monotonic()
        self.deadline = self.since + START_S
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}),
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._orders, self._replies = self._process.stdin, self._process.stdout
        self._unread = b""
        self._interrupted = False
        self._send({"options": options.model_dump(), "agent": agent, "compile_workers": compile_workers})

    def fileno(self) -> int:
        return self._replies.fileno()

    def assign(self, job: Job, options: Options, folder: Path, timeout_s: float, **contents: Any) -> None:
        """On a machine that lacks the task's files, `contents` holds its `program`, or the `task` itself."""
        self.job, self.since = job, time.monotonic()
        self.deadline = self.since + timeout_s
        order = {"spec": job.spec, "kernel": job.kernel, "options": options.model_dump(), "folder": str(folder)}
        self._send(order | contents)

    def hear(self, readable: bool) -> tuple[Result | None, bool]:
        """A result if the lane's job has ended, and whether the lane lives on."""
        try:
            reply = self._receive() if readable else None
        except EOFError:
            return self._lose("crash", self.close(EXIT_S)), False
        if reply is None:
            if self._process.poll() is not None and not readable and not select.select([self], [], [], 0)[0]:
                return self._lose("crash", self.close()), False  # a child of the lane still holds its pipe
            if time.monotonic() > self.deadline and (self.job or not self.ready):
                self.close()
                return self._lose("timeout", f"gave no answer in {self.deadline - self.since:.0f} s"), False
            return None, True
        if "error" in reply:
            raise TaskError(reply["error"])
        self.ready, self.job, self.warning = True, None, reply.get("warning") or ""
        if not reply.get("healthy", True):
            self.close()
        return Result(**reply["result"]) if "result" in reply else None, reply.get("healthy", True)

    def wait(self) -> tuple[Result | None, bool]:
        """As `hear`, once the lane has started, answered or ended."""
        while True:
            result, alive = self.hear(bool(select.select([self], [], [], POLL_S)[0]))
            if not alive or (self.ready and not self.job):
                return result, alive

    def interrupt(self) -> None:
        self._interrupted = True
        self._process.send_signal(signal.SIGINT)

    def close(self, grace_s: float = 0.0) -> str:
        """Ends the lane and all that it started. Says how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        with suppress(BrokenPipeError):
            self._orders.close()
        self._replies.close()
        return exit_words(status)

    def _receive(self) -> dict[str, Any] | None:
        """The one reply that the lane owes, once all of it is there."""
        chunk = os.read(self.fileno(), 1 << 20)
        if not chunk:
            raise EOFError
        self._unread += chunk
        if not self._unread.endswith(b"\n"):
            return None
        line, self._unread = self._unread, b""
        return json.loads(line)

    def _lose(self, stop_reason: str, ending: str) -> Result | None:
        if not self.ready and not self._interrupted:
            raise TaskError(f"a batch process {ending} before it took a task. See {self.log}")
        if self.job is None:
            return None
        return Result(
            task=self.job.name,
            status="failed",
            reason=f"the task's process {ending}. See {self.log}",
            stop_reason=stop_reason,
            seconds=round(time.monotonic() - self.since, 3),
        )

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # the driver learns of a death from the other pipe
            self._orders.write(json.dumps(message).encode() + b"\n")
            self._orders.flush()


def affordable_lanes(cores: int, gpus: int) -> int:
    """How many tasks each of a machine's GPUs has in flight, unless the user says."""
    return max(1, min(MOST_LANES_PER_GPU, cores // (CORES_PER_LANE * gpus)))


def compile_workers(cores: int, lanes: int) -> int:
    """Lanes seldom compile at the same moment, so each may use more than its share of the cores."""
    return min(cores, max(2, 2 * cores // lanes))


@dataclass(frozen=True)
class Work:
    """What every lane of a batch does, wherever it runs."""

    options: Options
    agent: Agent
    folder: Path
    task_timeout_s: float
    share: Callable[[int, int], Options | None]  # a job's options, from jobs left and lanes; None when time is up
    interrupt: threading.Event


class Dispatcher(ABC):
    def __init__(self, work: Work, devices: int, lanes_per_device: int) -> None:
        self.work = work
        self.devices = devices
        self.lanes_per_device = lanes_per_device
        self.warnings: list[str] = []

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        """Results as they come. A job that a neighbour may have harmed runs again at the end, alone on its device."""
        crowded = self.lanes_per_device > 1 and len(jobs) > self.devices
        again = []
        for job, result in self._drain(jobs, self.lanes_per_device):
            if crowded and result.status != "improved" and (result.out_of_memory or result.stop_reason == "crash"):
                again.append(job)
            else:
                yield job, result
        yield from self._drain(again, 1)

    @abstractmethod
    def _drain(self, jobs: Sequence[Job], lanes_per_device: int) -> Iterator[tuple[Job, Result]]:
        """At most one result for each job. Only Ctrl-C and the clock leave a job without."""


class LocalDispatcher(Dispatcher):
    def __init__(self, work: Work, gpus: Sequence[str | None], lanes_per_device: int) -> None:
        """`gpus` holds each device's CUDA_VISIBLE_DEVICES, or one None for the CPU."""
        super().__init__(work, len(gpus), lanes_per_device)
        self.gpus = gpus

    def _drain(self, jobs: Sequence[Job], lanes_per_device: int) -> Iterator[tuple[Job, Result]]:
        waiting = deque(jobs)
        slots = [(gpu, number) for number in range(lanes_per_device) for gpu in self.gpus]
        lanes: dict[tuple[str | None, int], Lane] = {}
        stopping = False
        try:
            while True:
                if self.work.interrupt.is_set() and not stopping:
                    stopping = True
                    waiting.clear()
                    for lane in lanes.values():
                        lane.interrupt()
                if waiting and self.work.share(len(waiting), len(slots)) is None:
                    waiting.clear()
                self._feed(lanes, slots, waiting)
                if not lanes:
                    return
                readable, _, _ = select.select(list(lanes.values()), [], [], POLL_S)
                for slot, lane in list(lanes.items()):
                    job = lane.job
                    result, alive = lane.hear(lane in readable)
                    if lane.warning and lane.warning not in self.warnings:
                        self.warnings.append(lane.warning)
                    if not alive:
                        del lanes[slot]
                    if job and result and not (stopping and result.stop_reason == "crash"):
                        yield job, result.model_copy(update={"task": job.name})
        finally:
            for lane in lanes.values():
                lane.close()

    def _feed(
        self, lanes: dict[tuple[str | None, int], Lane], slots: list[tuple[str | None, int]], waiting: deque[Job]
    ) -> None:
        for lane in lanes.values():
            left = len(waiting) + sum(other.job is not None for other in lanes.values())
            if lane.ready and not lane.job and waiting and (options := self.work.share(left, len(slots))):
                job = waiting.popleft()
                lane.assign(job, options, self.work.folder / "tasks" / job.key, self.work.task_timeout_s)
        for gpu, number in slots:
            lane_or_none = lanes.get((gpu, number))
            if lane_or_none and not lane_or_none.job and not waiting:
                lanes.pop((gpu, number)).close()
            elif lane_or_none is None and len(waiting) > sum(not lane.job for lane in lanes.values()):
                device = "cpu" if gpu is None else f"gpu{self.gpus.index(gpu)}"
                log = self.work.folder / "logs" / f"{device}-{number}.log"
                log.parent.mkdir(exist_ok=True)
                workers = compile_workers(usable_cores(), self.lanes_per_device * self.devices)
                lanes[gpu, number] = Lane(gpu, self.work.options, self.work.agent, workers, log)

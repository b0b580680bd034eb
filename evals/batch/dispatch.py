"""Starts lanes, and keeps them busy until the jobs run out. Whatever happens to a lane costs at most its job."""

import select
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.agents.search.lanes import POLL_S, LaneLost, LaneProcess, compile_workers
from hotloop.agents.search.machine import usable_cores
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.jobs import Agent, Job
from hotloop.tasks import TaskError

COMMAND = (sys.executable, "-P", "-m", "hotloop.evals.batch.lane")

MOST_LANES_PER_GPU = 4
CORES_PER_LANE = 4


class Lane(LaneProcess):
    """The driver's end of the process that lane.py runs."""

    def __init__(self, gpu: str | None, options: Options, agent: Agent, compile_workers: int, log: Path) -> None:
        setup = {"options": options.model_dump(), "agent": agent, "compile_workers": compile_workers}
        super().__init__(COMMAND, setup, log, gpu)
        self.warning = ""
        self.job: Job | None = None

    def assign(self, job: Job, options: Options, folder: Path, timeout_s: float, **contents: Any) -> None:
        """On a machine that lacks the task's files, `contents` holds its `program`, or the `task` itself."""
        self.job = job
        order = {"spec": job.spec, "kernel": job.kernel, "options": options.model_dump(), "folder": str(folder)}
        self.send(order | contents, timeout_s)

    def hear(self, readable: bool) -> tuple[Result | None, bool]:
        """A result if the lane's job has ended, and whether the lane lives on."""
        try:
            reply = self.reply(readable)
        except LaneLost as lost:
            return self._lose(lost.stop_reason, lost.ending), False
        if reply is None:
            return None, True
        self.job, self.warning = None, reply.get("warning") or ""
        return Result(**reply["result"]) if "result" in reply else None, reply["healthy"]

    def wait(self) -> tuple[Result | None, bool]:
        """As `hear`, once the lane has started, answered or ended."""
        while True:
            result, alive = self.hear(bool(select.select([self], [], [], POLL_S)[0]))
            if not alive or (self.ready and not self.job):
                return result, alive

    def _lose(self, stop_reason: str, ending: str) -> Result | None:
        if not self.ready and not self.interrupted:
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


def affordable_lanes(cores: int, gpus: int) -> int:
    """How many tasks each of a machine's GPUs has in flight, unless the user says."""
    return max(1, min(MOST_LANES_PER_GPU, cores // (CORES_PER_LANE * gpus)))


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

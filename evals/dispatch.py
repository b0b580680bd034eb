"""Keeps every lane busy until the jobs run out. Whatever happens to a lane costs at most its job."""

import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hotloop.agents.options import Options
from hotloop.agents.result import Result
from hotloop.evals.journal import Job
from hotloop.evals.lanes import Lane
from hotloop.tasks import TaskError

POLL_S = 0.2
EXIT_S = 5.0  # a lane that has closed its pipe gets this long to report its own exit status


@dataclass
class Dispatcher:
    options: Options
    folder: Path
    gpus: Sequence[str | None]  # one None for the CPU
    lanes_per_device: int
    compile_workers: int
    task_timeout_s: float
    share: Callable[[int, int], Options | None]  # a job's options, from jobs left and lanes; None when time is up
    interrupt: threading.Event

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        """Results as they come. A job that a neighbour may have harmed runs again at the end, alone on its device."""
        crowded = self.lanes_per_device > 1 and len(jobs) > len(self.gpus)
        again = []
        for job, result in self._drain(jobs, self.lanes_per_device):
            if crowded and result.status != "improved" and (result.out_of_memory or result.stop_reason == "crash"):
                again.append(job)
            else:
                yield job, result
        yield from self._drain(again, 1)

    def _drain(self, jobs: Sequence[Job], lanes_per_device: int) -> Iterator[tuple[Job, Result]]:
        waiting = deque(jobs)
        seats = [(gpu, number) for number in range(lanes_per_device) for gpu in self.gpus]
        lanes: dict[tuple[str | None, int], Lane] = {}
        stopping = False
        try:
            while True:
                if self.interrupt.is_set() and not stopping:
                    stopping = True
                    waiting.clear()
                    for lane in lanes.values():
                        lane.interrupt()
                if waiting and self.share(len(waiting), len(seats)) is None:
                    waiting.clear()
                self._feed(lanes, seats, waiting)
                if not lanes:
                    return
                readable, _, _ = select.select(list(lanes.values()), [], [], POLL_S)
                for seat, lane in list(lanes.items()):
                    job = lane.job
                    result, alive = self._hear(lane, lane in readable)
                    if not alive:
                        del lanes[seat]
                    if job and result and not (stopping and result.stop_reason == "crash"):
                        yield job, result.model_copy(update={"task": job.name})
        finally:
            for lane in lanes.values():
                lane.close()

    def _feed(
        self, lanes: dict[tuple[str | None, int], Lane], seats: list[tuple[str | None, int]], waiting: deque[Job]
    ) -> None:
        for lane in lanes.values():
            left = len(waiting) + sum(other.job is not None for other in lanes.values())
            if lane.ready and not lane.job and waiting and (options := self.share(left, len(seats))):
                job = waiting.popleft()
                lane.assign(job, options, self.folder / "tasks" / job.key, self.task_timeout_s)
        for gpu, number in seats:
            lane_or_none = lanes.get((gpu, number))
            if lane_or_none and not lane_or_none.job and not waiting:
                lanes.pop((gpu, number)).close()
            elif lane_or_none is None and len(waiting) > sum(not lane.job for lane in lanes.values()):
                log = self.folder / "logs" / f"{'cpu' if gpu is None else f'gpu{self.gpus.index(gpu)}'}-{number}.log"
                log.parent.mkdir(exist_ok=True)
                lanes[gpu, number] = Lane(gpu, self.options, self.compile_workers, log)

    def _hear(self, lane: Lane, readable: bool) -> tuple[Result | None, bool]:
        """A result if the lane's job has ended, and whether the lane lives on."""
        try:
            reply = lane.receive() if readable else None
        except EOFError:
            return self._lose(lane, "crash", lane.close(EXIT_S)), False
        if reply is None:
            if lane.ended and not readable and not select.select([lane], [], [], 0)[0]:
                return self._lose(lane, "crash", lane.close()), False  # a child of the lane still holds its pipe
            if time.monotonic() > lane.deadline and (lane.job or not lane.ready):
                lane.close()
                return self._lose(lane, "timeout", f"gave no answer in {lane.deadline - lane.since:.0f} s"), False
            return None, True
        if "error" in reply:
            raise TaskError(reply["error"])
        lane.ready, lane.job = True, None
        if not reply.get("healthy", True):
            lane.close()
        return Result(**reply["result"]) if "result" in reply else None, reply.get("healthy", True)

    def _lose(self, lane: Lane, stop_reason: str, ending: str) -> Result | None:
        if not lane.ready and not self.interrupt.is_set():
            raise TaskError(f"a batch process {ending} before it took a task. See {lane.log}")
        if lane.job is None:
            return None
        return Result(
            task=lane.job.name,
            status="failed",
            reason=f"the task's process {ending}. See {lane.log}",
            stop_reason=stop_reason,
            seconds=round(time.monotonic() - lane.since, 3),
        )

"""Compiles kernels on CPU cores, each in a process that a crash or a hang of the compiler may take with it."""

import dataclasses
import itertools
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hotloop.sandbox import Pool, Worker, WorkerFault, choose_runner
from hotloop.tools import compiler
from hotloop.tools.compiler import Compiled, CompileUnit
from hotloop.tools.target import Target

TIMEOUT_S = 120.0
NICENESS = 10  # whoever feeds the device goes first


def serve(message: dict[str, Any], fds: list[int]) -> dict[str, Any]:
    """The workers' entry point."""
    os.nice(max(0, NICENESS - os.nice(0)))
    return dataclasses.asdict(compiler.precompile(CompileUnit(**message["unit"]), Target(**message["target"])))


class CompilePool:
    """For our own compiler's output only: compiling a unit runs it, and these workers are not confined."""

    def __init__(self, target: Target, workers: int) -> None:
        self._target = dataclasses.asdict(target)
        preload = ("triton",) if target.device == "cuda" else ()
        self._pool = Pool(choose_runner("none", "cpu"), f"{__name__}:serve", "cpu", warm=1, preload=preload)
        self._threads = ThreadPoolExecutor(workers, "compile")
        self._mine = threading.local()
        self._jobs: dict[str, Future[Compiled]] = {}
        self._busy: set[Worker] = set()

    def submit(self, unit: CompileUnit) -> Future[Compiled]:
        """Each kernel is a job, so one candidate can use all workers, and candidates share what they have in common."""
        return _joined([*map(self._start, unit.parts())])

    def cancel_waiting(self) -> None:
        self._jobs = {key: job for key, job in self._jobs.items() if not job.cancel()}

    def forget(self) -> None:
        """Also ends the compilations under way, which would disturb a timing."""
        self.cancel_waiting()
        self._jobs.clear()
        for worker in list(self._busy):
            worker.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def _start(self, unit: CompileUnit) -> Future[Compiled]:
        fields = dataclasses.asdict(unit)
        if (key := json.dumps(fields)) not in self._jobs:
            self._jobs[key] = self._threads.submit(self._compile, fields)
        return self._jobs[key]

    def _compile(self, unit: dict[str, Any]) -> Compiled:
        worker: Worker | None = getattr(self._mine, "worker", None)
        if worker is None or not worker.alive:
            worker = self._mine.worker = self._pool.take()
        self._busy.add(worker)
        try:
            return Compiled(**worker.call({"unit": unit, "target": self._target}, timeout_s=TIMEOUT_S))
        except WorkerFault as fault:
            return Compiled(stats={}, error=str(fault))
        finally:
            self._busy.discard(worker)


def _joined(jobs: Sequence[Future[Compiled]]) -> Future[Compiled]:
    """The first error, or else the most that any kernel takes of each resource."""
    whole, ended = Future[Compiled](), itertools.count(1)

    def end(_: Future[Compiled]) -> None:
        if next(ended) != len(jobs):
            return
        try:
            parts = [job.result() for job in jobs]
        except BaseException as error:  # a cancellation too
            whole.set_exception(error)
            return
        most = {name: max(part.stats.get(name, 0.0) for part in parts) for name in parts[0].stats}
        whole.set_result(next((part for part in parts if part.error), Compiled(most)))

    for job in jobs:
        job.add_done_callback(end)
    return whole

"""A Workbench for benchmarks of the search itself, on a machine too busy for wall time to tell 3% apart.

It runs our compiler's kernels in this process. Each is raced once against the task's first kernel, by the thread's CPU
time, and keeps that time in every later run. It checks values on one input only, and is no judge.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from hotloop.agents.policy.stopwatch import keep_freed_memory
from hotloop.memory.store import Memory
from hotloop.tasks import Task
from hotloop.tasks.execute import execute
from hotloop.tools.compiler import Compiled
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.results import Baseline, Baselines, Verdict
from hotloop.tools.target import detect

FEWEST_PAIRS, MOST_PAIRS, ENOUGH_S = 9, 200, 0.1


class QuietBench:
    gpu_seconds = 0.0

    def __init__(self) -> None:
        keep_freed_memory()
        self.target = detect("cpu")
        self.memory: Memory | None = None
        self.judge = self.compilers = self
        self._times_us: dict[str, float] = {}
        self._yardsticks: dict[str, tuple[Callable[[], Any], float]] = {}

    def submit(self, source: str) -> Future[Compiled]:
        """A kernel compiles when it is first called."""
        job: Future[Compiled] = Future()
        job.set_result(Compiled({}))
        return job

    def forget(self) -> None:
        """No compile is ever waiting."""

    cancel_waiting = forget

    @contextmanager
    def open(self, task: Task, meanwhile: Callable[[], None], **rules: Any) -> Iterator[Self]:
        meanwhile()
        self._task, self._module, self._inputs = task, task.build("cpu"), task.draw("cpu")
        with torch.no_grad():
            self._expected = self._module(*self._inputs)
            eager_us = min(_once_us(partial(self._module, *self._inputs)) for _ in range(FEWEST_PAIRS))
        times: dict[str, Any] = {"fastest_us": eager_us, "eager_us": eager_us, "compile_us": None}
        limits: dict[str, Any] = {"tolerance": 1e-7, "bytes": 1, "flops": 1, "floor_us": 1, "limit_us": 1}
        entries = (Baseline(name="eager", median_us=eager_us),)
        self.baselines = Baselines(entries=entries, fastest="eager", degenerate=False, **times, **limits)
        yield self

    @torch.no_grad()
    def measure(self, source: str, trusted: bool) -> Verdict:
        assert trusted
        if source not in self._times_us:
            kernel = execute(source, None).ModelNew.from_module(self._module)
            kernel.strict = True
            call = partial(kernel, *self._inputs)
            if not torch.allclose(call(), self._expected, rtol=1e-2, atol=1e-3):
                return Verdict(outcome="wrong", reason="it differs from eager")
            self._times_us[source] = self._raced_us(call)
        time_us = self._times_us[source]
        return Verdict(outcome="accepted", reason="", median_us=time_us, speedup=self.baselines.fastest_us / time_us)

    verify = measure

    def certify(self, path: Path, trusted: bool) -> Certificate:
        """With no interval, nothing counts as improved, and nothing is exported."""
        return Certificate.model_construct(verdict=self.measure(path.read_text(encoding="utf-8"), trusted))

    def _raced_us(self, call: Callable[[], Any]) -> float:
        if self._task.hash not in self._yardsticks:
            self._yardsticks[self._task.hash] = call, min(_once_us(call) for _ in range(FEWEST_PAIRS))
        yardstick, yardstick_us = self._yardsticks[self._task.hash]
        ratios: list[float] = []
        deadline = time.thread_time() + ENOUGH_S
        while len(ratios) < FEWEST_PAIRS or (len(ratios) < MOST_PAIRS and time.thread_time() < deadline):
            ratios.append(_once_us(call) / _once_us(yardstick))
        return yardstick_us * statistics.median(ratios)


def _once_us(call: Callable[[], Any]) -> float:
    started = time.thread_time_ns()
    call()
    return (time.thread_time_ns() - started) / 1e3

"""Times the C back end's output in this process, on one thread, and never compiles or times a kernel twice.

A program's time is the sum of its kernels' times. A move leaves most kernels as they were, so their noise stays out of
its reward. The clock is the thread's CPU time, which other processes disturb far less than they do wall time. These
times are for learning. What a user is told comes from the judge.
"""

import _ctypes
import ctypes
import hashlib
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from hotloop.tasks import TaskError
from hotloop.tools.codegen import c
from hotloop.tools.codegen.c import prelude, runtime
from hotloop.tools.codegen.module import Kernel, Module
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.nest import TORCH_DTYPES, Buffer, Illegal
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import show
from hotloop.tools.target import detect

COMPILE_TIMEOUT_S = 60
FEWEST_CALLS, MOST_CALLS, ENOUGH_US = 2, 24, 12_000
TOLERANCE = 1e-2  # wide, since the unscheduled program that it is compared with sums in one float32 chain

_CALLS = ""  # in place of a kernel's name: the time outside all kernels
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


class PositionTimer:
    """For the positions of one game. All timers on a folder share its times and compiled kernels."""

    def __init__(self, start: Program, folder: Path) -> None:
        self._start = start
        self._folder = folder
        self._target = detect("cpu")
        self._command = runtime._compile_command()
        self._seen: dict[str, tuple[str, float | None]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        self._query("CREATE TABLE IF NOT EXISTS times (source TEXT PRIMARY KEY, time_us REAL)")

    def time_us(self, program: Program) -> float | None:
        """None if it does not compile, or gives other values than the start."""
        return self.measure(program)[1]

    def measure(self, program: Program) -> tuple[str, float | None]:
        """A hash of the generated source, and its time."""
        text = show(program)
        if text not in self._seen:
            self._seen[text] = self._measure(program)
        return self._seen[text]

    def _measure(self, program: Program) -> tuple[str, float | None]:
        try:
            module = c.generate(program, self._target)
        except Illegal:
            return "", None
        whole = self._hash(module.source)
        if self._query("SELECT 1 FROM times WHERE source = ? AND time_us IS NULL", whole):
            return whole, None
        launches = Counter(launch.kernel.name for launch in module.launches)
        keys = {kernel.name: self._hash(f"{kernel.text}{launches[kernel.name]}") for kernel in module.kernels}
        if calls := [step for step in program.steps if isinstance(step, Call)]:
            keys[_CALLS] = self._hash(
                repr([(call, [program.buffers[n] for n in sorted(call.reads)]) for call in calls])
            )
        if not all(map(self._known_us, keys.values())):
            try:
                times_us = self.time_afresh(program, module)
            except Illegal:
                self._query("INSERT OR IGNORE INTO times VALUES (?, NULL)", whole)
                return whole, None
            for name, key in keys.items():
                self._query("INSERT OR IGNORE INTO times VALUES (?, ?)", key, times_us[name])
        return whole, sum(map(self._known_us, keys.values())) or None

    def time_afresh(self, program: Program, module: Module | None = None) -> dict[str, float]:
        """Runs the program a few times, and gives each kernel's least time over all of its launches. Raises Illegal."""
        expected = self._expected
        laps: list[dict[str, float]] = []
        with self._loaded(program, module) as call:
            if not _agree(call({}), expected):
                raise Illegal("it gives other values than the unscheduled program")
            while len(laps) < FEWEST_CALLS or (len(laps) < MOST_CALLS and _total(laps) < ENOUGH_US):
                lap: dict[str, float] = {}
                started = time.thread_time_ns()
                call(lap)
                laps.append(lap | {_CALLS: (time.thread_time_ns() - started) / 1e3 - sum(lap.values())})
        return {name: max(0.1, min(lap[name] for lap in laps)) for name in laps[0]}

    @contextmanager
    def _loaded(self, program: Program, module: Module | None = None) -> Iterator[Callable[[dict[str, float]], Any]]:
        """A function that runs the program, and notes the time of each kernel in its argument."""
        module = module or c.generate(program, self._target)
        paths = {kernel.name: self._compiled(kernel) for kernel in module.kernels}
        libraries = {name: ctypes.CDLL(str(path)) for name, path in paths.items()}
        names: dict[str, Any] = {}
        exec(module.source, names)  # our own compiler's output
        written = frozenset().union(*(step.writes for step in program.steps))
        inputs = [value.clone() if name in written else value for name, value in self._inputs.items()]

        def timed(name: str, lap: dict[str, float], *arguments: object) -> None:
            kernel, started = getattr(libraries[name], name), time.thread_time_ns()
            kernel(*arguments)
            lap[name] = lap.get(name, 0.0) + (time.thread_time_ns() - started) / 1e3

        def call(lap: dict[str, float]) -> Any:
            names["_load"] = lambda _: SimpleNamespace(**{name: partial(timed, name, lap) for name in libraries})
            return names["run"](*inputs)

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield call
        finally:
            torch.set_num_threads(threads)
            for library in libraries.values():
                _ctypes.dlclose(library._handle)  # a long training would pass the limit on a process's mappings

    def _known_us(self, key: str) -> float:
        return (self._query("SELECT time_us FROM times WHERE source = ?", key) or [0.0])[0]

    @cached_property
    def _inputs(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return {name: _drawn(self._start.buffers[name], generator) for name in self._start.inputs}

    @cached_property
    def _expected(self) -> list[torch.Tensor]:
        try:
            with self._loaded(self._start) as call:
                return [value.double().nan_to_num(0, 0, 0) for value in call({})]
        except Illegal as error:
            raise TaskError(f"the unscheduled program does not compile: {error}") from None

    def _compiled(self, kernel: Kernel) -> Path:
        code = prelude.helpers(kernel.helpers) + kernel.text
        library = self._folder / f"{self._hash(code)}.so"
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                built = Path(folder, "kernel.so")
                command = [*self._command, "-x", "c", "-", "-o", str(built)]
                try:
                    done = subprocess.run(
                        command, input=code, text=True, capture_output=True, timeout=COMPILE_TIMEOUT_S
                    )
                except subprocess.TimeoutExpired:
                    raise Illegal(f"compiling took over {COMPILE_TIMEOUT_S} s") from None
                if done.returncode:
                    raise Illegal(done.stderr)
                built.replace(library)
        return library

    def _hash(self, text: str) -> str:
        return hashlib.sha256(f"{self._target.name}{self._command}{text}".encode()).hexdigest()[:32]

    def _query(self, query: str, *values: object) -> Any:
        with closing(sqlite3.connect(self._folder / "times-1.sqlite", timeout=60)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(query, values).fetchone()


def keep_freed_memory() -> None:
    """For the rest of the process. Otherwise glibc hands large results back, and page faults triple some times."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 32 << 20)


def _total(laps: list[dict[str, float]]) -> float:
    return sum(sum(lap.values()) for lap in laps)


def _agree(outputs: tuple[torch.Tensor, ...], expected: list[torch.Tensor]) -> bool:
    pairs = zip((output.double().nan_to_num(0, 0, 0) for output in outputs), expected, strict=True)
    return all(torch.dist(got, wanted) <= TOLERANCE * wanted.norm() for got, wanted in pairs)


def _drawn(buffer: Buffer, generator: torch.Generator) -> torch.Tensor:
    """Floats are positive, for logarithms and roots. Integers are zero, which is a valid index."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
    values = torch.rand(reach, generator=generator)
    values = 0.5 + values if buffer.floating else values < 0.5 if buffer.dtype == "bool" else values * 0
    return values.to(getattr(torch, TORCH_DTYPES[buffer.dtype])).as_strided(buffer.shape, buffer.strides)

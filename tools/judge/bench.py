"""A task made ready for candidates: its buffers, its reference in a worker, its truth and its baselines."""

import gc
import importlib
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import median

import torch

from hotloop.sandbox.time_limit import WAKE_S
from hotloop.tasks import Task, TaskError
from hotloop.tools.judge.accuracy.cases import Case, integer_case, lively_case, own_case
from hotloop.tools.judge.accuracy.expectations import Broken
from hotloop.tools.judge.accuracy.oracle import Oracle
from hotloop.tools.judge.accuracy.rule import FLOORS, Errors, errors
from hotloop.tools.judge.buffers.stage import Stage
from hotloop.tools.judge.results import Baseline, Baselines, Effort, NotEnoughMemory, Precision, Rejected
from hotloop.tools.judge.timing import clock, roofline
from hotloop.tools.judge.timing.lock import DeviceLock
from hotloop.tools.judge.worker.messages import Form, Probe, WorkerSetup
from hotloop.tools.judge.worker.remote import Remote, Workers
from hotloop.tools.judge.worker.step import is_gradient
from hotloop.tools.judge.worker.variants import AUTOCAST, comparable, variant_names
from hotloop.tools.lower import loops

_REFERENCE_TIMEOUT_S = 1800.0  # max-autotune on a whole model
# torch.compile unrolls a Python loop, which can take it hours. Otherwise only a budget cuts a baseline short.
_LONG_LOOP, _UNROLLING_S, _QUICK_UNROLLING_S = 128, 600.0, 60.0
_SHARE_OF_MEMORY = 1 / 16  # what a task keeps between turns, while other processes use the device
_PLENTY_FREE = 0.75  # of the memory: enough for a task with tensors a tenth of its size
# The relative RMS error that each arithmetic explains. They are generous: to drop a baseline is to flatter a kernel.
_FLOAT32, _TF32, HALF = 1e-4, 3e-3, 3e-2
_WORSE_THAN_EAGER = 16


@dataclass(frozen=True)
class Terms:
    precision: Precision
    effort: Effort
    seed: int
    frozen_weights: bool
    compiled: bool
    cuda_graphs: bool
    compiled_by: float = math.inf  # by time.monotonic: when torch.compile is given up, to leave time for a search


class Bench:
    oracle: Oracle
    baselines: Baselines
    form: Form  # of eager's result

    def __init__(self, task: Task, terms: Terms, device: str, workers: Workers, lock: DeviceLock) -> None:
        self.task = task
        self.terms = terms
        self.workers = workers
        self.stage = Stage(task, device, terms.seed, lock.shared)
        self.device = device
        self.lock = lock
        self._given_up = ""  # why torch.compile is no baseline

    def prepare(self, meanwhile: Callable[[], object] | None) -> None:
        if self.task.oracle != "float64" or self.task.world_size != 1:
            raise TaskError(f"{self.task.name}: only tasks for one device, with a float64 oracle, can be judged")
        try:
            with self.turn():
                self.stage.describe()
            self._compile(meanwhile)
            with self.turn():
                self._time_baselines()
        except torch.OutOfMemoryError as error:
            raise NotEnoughMemory(f"{self.task.name}: not enough memory: {error}") from None
        except Rejected as rejected:
            if rejected.outcome == "memory":
                raise NotEnoughMemory(f"{self.task.name}: not enough memory: {rejected.reason}") from None
            raise TaskError(f"{self.task.name}: the reference failed: {rejected.reason}") from None
        except Broken as broken:
            raise TaskError(f"{self.task.name} cannot be judged on its own inputs: {broken}") from None

    def setup(self, fault: str | None = None) -> WorkerSetup:
        terms = self.terms
        return WorkerSetup(
            task=self.task,
            device=self.device,
            seed=terms.seed,
            signature=self.stage.signature,
            precision=terms.precision,
            frozen_weights=terms.frozen_weights,
            fault=fault,
        )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Holds the device."""
        asked = time.perf_counter()
        with self.lock.hold():
            self.stage.seconds["wait"] += time.perf_counter() - asked
            try:
                yield
            except BaseException as error:
                self.stage.distrust()
                if isinstance(error, torch.OutOfMemoryError):
                    _forget_tensors(error)
                raise
            finally:
                if self.lock.depth == 1:
                    self._give_way()

    def revive(self) -> None:
        """An interrupt ends the worker that was being called."""
        if not self.reference.worker.alive:
            self.reference.replace(self.workers.kept("reference"))
            self.reference.open(self.setup())

    def close(self) -> None:
        self.stage.vacate()
        for remote in self.stage.remotes:
            if remote.worker.alive:
                with suppress(Rejected):
                    remote.tell("close")
        self.stage.remotes.clear()
        vars(self).pop("oracle", None)
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def _give_way(self) -> None:
        clock.settle(self.device)
        stage, share = self.stage, _SHARE_OF_MEMORY * self.stage.memory_bytes
        if self.device == "cpu" or stage.resident_bytes <= share or not self.lock.shared():
            return
        if torch.cuda.mem_get_info()[0] < _PLENTY_FREE * stage.memory_bytes:
            with stage.phase("allocate"):
                stage.trim()
                if stage.resident_bytes > share:
                    stage.vacate()
                    if hasattr(self, "oracle"):
                        self.oracle.forget(keep_own=False)
                    torch.cuda.empty_cache()

    def _compile(self, meanwhile: Callable[[], object] | None) -> None:
        opened = threading.Event()

        def in_worker() -> None:
            with self.stage.phase("compile"):
                self.reference = Remote(self.workers.kept("reference"), "reference", _REFERENCE_TIMEOUT_S)
                self.stage.remotes.append(self.reference)
                self.reference.open(self.setup())
                opened.set()
                names = variant_names(self.terms.precision, "quick", self.terms.compiled, cudnn=False)
                for name in (name for name in names if name.removesuffix(AUTOCAST) == "compile"):
                    self.reference.tell("compile", variant=name)

        with ThreadPoolExecutor(1) as thread:
            compiling = thread.submit(in_worker)
            try:
                importlib.import_module("torch._dynamo")  # seconds that truth would otherwise spend holding the device
                if meanwhile:
                    meanwhile()
                while wait([compiling], WAKE_S).not_done and not opened.is_set():
                    pass
                self._await_compiler(compiling)
            except KeyboardInterrupt:
                for remote in self.stage.remotes:
                    remote.worker.close()  # or leaving would wait for the compiler
                raise

    def _await_compiler(self, compiling: Future[None]) -> None:
        limit_s = _QUICK_UNROLLING_S if self.terms.effort == "quick" else _UNROLLING_S
        deadline = time.monotonic() + limit_s

        def is_busy_at(moment: float) -> bool:
            while wait([compiling], WAKE_S).not_done and time.monotonic() < moment:
                pass
            return not compiling.done()

        if deadline < self.terms.compiled_by and is_busy_at(deadline) and _has_long_loop(self.task):
            self._given_up = f"it had not compiled the unrolled loop after {limit_s:g} s"
        elif is_busy_at(self.terms.compiled_by):
            self._given_up = "it had not compiled when its share of --max-time was up"
        else:
            compiling.result()
            return
        self.reference.worker.close()
        wait([compiling])
        self.revive()

    def _time_baselines(self) -> None:
        stage, terms = self.stage, self.terms
        stage.fill(own_case(terms.seed))
        with stage.phase("warm-up"):
            probe = stage.probe(self.reference)
        if probe.random:
            ruled = "rand, rand_like, uniform_, exponential_ and multinomial with one sample"
            raise TaskError(f"{self.task.name}: forward draws random numbers other than by {ruled}; make them inputs")
        if not probe.outputs and not stage.mutated:
            raise TaskError(f"{self.task.name}: forward returns no tensor and changes none")
        self.oracle = oracle = Oracle(stage, self.reference, terms.precision, probe)
        entries, found = self._time_variants(cudnn=self.device == "cuda" and probe.convolves)
        times = {entry.name: entry.median_us for entry in entries if entry.median_us}
        oracle.fastest = fastest = min(times, key=times.__getitem__)
        degenerate, warnings = self._constancy()
        oracle.limit_noise(with_own_weights=not (degenerate or warnings), with_new_weights=not degenerate)
        oracle.include(oracle.own, (fastest, 0), found[fastest])
        self.allowed = oracle.allowed(oracle.own)
        # Of the outputs alone: a compiler chooses its arithmetic by it, and a gradient's may be far larger.
        noise = max(oracle.error(oracle.own, found[name], gradients=False) for name in ("eager", fastest))
        if warnings:  # the error of a constant zero, relative to zero, tells nothing
            with suppress(Broken):
                noise = oracle.relative_noise(lively_case(terms.seed, None, new_weights=True))
        moved_bytes = sum(slot.nbytes for slot in [*stage.signature.slots, *probe.outputs])
        floor_us, limit_us = self._bounds(probe, moved_bytes)
        self.baselines = Baselines(
            entries=tuple(entries),
            fastest=fastest,
            fastest_us=times[fastest],
            eager_us=times["eager"],
            compile_us=times.get("compile"),
            tolerance=min(1.0, max(noise, 0.0 if terms.precision == "match" else FLOORS[terms.precision] / 4)),
            degenerate=degenerate,
            warnings=(*warnings, *[f"torch.compile is no baseline: {self._given_up}"] * bool(self._given_up)),
            bytes=moved_bytes,
            flops=probe.flops,
            floor_us=floor_us,
            limit_us=limit_us if limit_us < times[fastest] else 0.0,  # a view moves no bytes
            seconds=dict(stage.seconds),
        )

    def _time_variants(self, cudnn: bool) -> tuple[list[Baseline], dict[str, list[Errors]]]:
        """Eager comes first. Also returns the errors of each baseline that counts."""
        stage, oracle, reference, own = self.stage, self.oracle, self.reference, self.oracle.own
        entries: dict[str, Baseline] = {}
        found: dict[str, list[Errors]] = {}
        for name in variant_names(self.terms.precision, self.terms.effort, self.terms.compiled, cudnn):
            if self._given_up and not name.startswith("eager"):
                entries[name] = Baseline(name=name, dropped=self._given_up)
                continue
            stage.fill(own)
            try:
                with stage.phase("warm-up"):
                    ran = stage.run(reference, name)
            except Rejected as rejected:
                if name == "eager" or rejected.outcome == "memory" or not reference.worker.alive:
                    raise
                entries[name] = Baseline(name=name, dropped=f"it failed: {rejected.reason[:500]}")
                continue
            if name == "eager":
                self.form = ran.form
            if self.task.seeded:
                stage.fill(own)
                with stage.phase("noise"):
                    stage.run(reference, comparable(self.task, name))
            results = stage.results(reference)
            mine = oracle.hear(own, (name, 0), results) if name == "eager" else oracle.compare(own, results)
            error, is_its_own = oracle.error(own, mine), not self.task.seeded or name.startswith("eager")
            entries[name] = Baseline(name=name, error=error if is_its_own else None, peak_bytes=ran.peak_bytes)
            explained = max(self._explained_error(name, cudnn), _WORSE_THAN_EAGER * (entries["eager"].error or 0))
            if name != "eager" and (error > explained or any(one.mismatches for one in mine)):
                dropped = "it is less accurate than its precision flags explain"
                entries[name] = entries[name].model_copy(update={"dropped": dropped})
            else:
                found[name] = mine
        times: dict[str, list[float]] = {name: [] for name in found}
        with stage.phase("wait"):
            self.workers.settle()
        with stage.phase("time"):
            for _ in range(1 if stage.device == "cuda" else 3):  # a CPU's speed drifts, so its baselines take turns
                for name in reversed(times):
                    stage.make_room(entries[name].peak_bytes or 0, reference)
                    give_up_us = 2 * min((median(us) for us in times.values() if us), default=0.0) or None
                    times[name] += stage.repeat(reference, name, self.terms.cuda_graphs, give_up_us).us
        for name, us in times.items():
            entries[name] = entries[name].model_copy(
                update={"median_us": median(us), "peak_bytes": stage.peak_bytes(reference, name)}
            )
        return list(entries.values()), found

    def _explained_error(self, variant: str, cudnn: bool) -> float:
        dtypes = {slot.torch_dtype for slot in self.stage.signature.slots}
        if AUTOCAST in variant or self.task.autocast or dtypes & {torch.float16, torch.bfloat16}:
            return HALF
        return _TF32 if cudnn or (self.device == "cuda" and self.terms.precision != "match") else _FLOAT32

    def _constancy(self) -> tuple[bool, tuple[str, ...]]:
        if not self._constant(new_weights=False):
            return False, ()
        has_weights = self.stage.has_weights or self.stage.integer_weights
        if self.terms.frozen_weights or not has_weights or self._constant(new_weights=True):
            return True, ()
        return False, ("with the task's own weights the output is constant; only other weights make it vary",)

    def _constant(self, new_weights: bool) -> bool:
        """Whether the outputs stay as they are under other inputs, mild and wild."""
        stage, oracle = self.stage, self.oracle
        own, count = oracle.expected(oracle.own), sum(not is_gradient(slot) for slot in stage.outputs)
        if not count or any(index < len(stage.signature.inputs) for index in stage.mutated):
            return False
        allowed, evidence = oracle.allowed(oracle.own), False

        def moves_truth(case: Case) -> bool:
            pairs = zip(oracle.expected(case)[:count], own, strict=False)
            moved = ((errors(new.values, one.values), one.size.worst) for new, one in pairs)
            return any(found.mismatches or (found.worst > 1e-12 + 2e-7 * size).any() for found, size in moved)

        for turn, spread in enumerate((1.0, 30.0, None)):
            case = lively_case(stage.seed + 101 + turn, spread, new_weights)
            try:
                if oracle.traits.indexes:  # before eager, which a GPU would stop for good
                    oracle.expected(case)
                stage.fill(case)
                stage.run(self.reference, comparable(self.task, "eager"))
                outputs = stage.results(self.reference)[:count]
                moved = [errors(got, one.values) for got, one in zip(outputs, own, strict=False)]
                if any(e.total_rms > 100 * limit.total_rms for e, limit in zip(moved, allowed, strict=False)):
                    return False
                if moves_truth(case):  # too close to call in the task's own precision
                    return False
                evidence = True
            except Broken:
                continue
            except Rejected as rejected:
                if rejected.outcome != "error":
                    raise
        if indices := stage.integer_weights if new_weights else stage.integer_inputs:
            case = oracle.with_integers(integer_case(stage.seed, new_weights), indices)
            all_varied = len(case.integers) == len(indices)
            return evidence and all_varied and not moves_truth(case)
        return evidence

    def _bounds(self, probe: Probe, moved_bytes: int) -> tuple[float, float]:
        roof = roofline.measure(self.device)
        signature = self.stage.signature
        floats = (slot.dtype for slot in signature.slots if slot not in signature.cotangents)
        wide = "float32" in floats and not self.task.autocast
        # A float32 matmul at full accuracy takes three half-precision products. cuDNN's default, TF32, takes one.
        split = self.device == "cuda" and wide and self.terms.precision == "match" and not probe.convolves
        written_bytes = sum(slot.nbytes for slot in probe.outputs if not is_gradient(slot))  # which may be a cotangent
        floor_us = roof.floor_us(moved_bytes, probe.flops * (3 if split else 1))
        return floor_us, roof.limit_us(probe.read_bytes, written_bytes)


def _has_long_loop(task: Task) -> bool:
    with suppress(TaskError):
        module, inputs = task.sketch()
        return loops.has_loop(lambda: module(*inputs), _LONG_LOOP)
    return False


def _forget_tensors(error: BaseException | None) -> None:
    """Those of the calls that failed. Their frames would hold the memory while other processes take their turns."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()

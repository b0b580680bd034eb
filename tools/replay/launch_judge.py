"""Judges variants of one recorded launch. The truth is what the original gives, and it stays in this process."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Self

import torch
from torch import Tensor

from hotloop.sandbox import Pool, Worker, WorkerFault, choose_runner
from hotloop.tools.judge.accuracy import cases
from hotloop.tools.judge.accuracy.rule import Errors, Expected, errors, inexact, passes
from hotloop.tools.judge.buffers.shared import Region, Slot
from hotloop.tools.judge.results import Precision, Rejected, Sandbox
from hotloop.tools.judge.timing import clock, speed
from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.replay import storages
from hotloop.tools.replay.recording import Constant, Instance, Spot, Unfit, View, Winner

COMPILE_S = 240.0
LEAST_RUN_S = 20.0
RERUNS = 3  # of the original on jittered memory, to learn how much rounding alone can change

_ENTRY = "hotloop.tools.replay.server:handle"


@dataclass
class _Case:
    name: str
    instance: Instance
    before: list[Tensor]  # each storage's bytes, on the device
    expected: dict[int, tuple[Expected, Errors]] = field(default_factory=dict)  # for the storages that change


class Stand:
    """Holds the recorded state on the device, and restores it before each launch. A bad variant raises Rejected."""

    def __init__(self, folder: Path, spot: Spot, precision: Precision, sandbox: Sandbox) -> None:
        assert spot.launch
        self.original = Winner(origin="user", kernel=spot.source, grid=spot.launch.grid)
        self._folder, self._spot, self._launch = folder, spot, spot.launch
        self._precision, self._sandbox = precision, sandbox
        self._run_s = COMPILE_S
        self._stack = ExitStack()
        self._lock = lock_for(spot.device)
        self._stack.callback(self._lock.close)
        self._pools: dict[bool, Pool] = {}
        self._workers: dict[bool, Worker] = {}
        self._attached: dict[bool, tuple[Worker, Instance]] = {}
        self._regions: dict[int, Region] = {}
        self._written: set[int] = set()  # the storages that the original has changed in any case
        self._others: list[_Case] | None = None

    def __enter__(self) -> Self:
        """Raises Unfit if the original does not repeat what was recorded."""
        try:
            first = self._loaded(self._spot.instances[0])
            # Starts the server before the device is held.
            self._ask(self.original, first, "compile", COMPILE_S, variant=self.original.model_dump())
            self._fresh = self._learn(self._redrawn(first, seed=1, scale_only=True))
            self._own = self._recorded(first)
            self.original_us = self.measure(self.original)
            self._run_s = max(LEAST_RUN_S, 100 * self.original_us / 1e6)
        except BaseException as error:
            self._stack.close()
            if isinstance(error, Rejected):
                raise Unfit(f"the original cannot be replayed alone: {error.reason}") from None
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def gpu_seconds(self) -> float:
        return self._lock.held_s

    def compile(self, variant: Winner) -> None:
        self._ask(variant, self._own, "compile", COMPILE_S, variant=variant.model_dump())

    def measure(self, variant: Winner) -> float:
        """For a search. The values are new, since a recorded output often holds the last call's result already."""
        with self._lock.hold():
            self._check(variant, self._fresh)
            return median(self._times([variant], 1 if self._launch.interpreted else 9)[0])

    def prove(self, variant: Winner) -> tuple[float, tuple[float, float]]:
        """Every instance and every case, then a race. Returns the speedup and its interval."""
        every_case = self._cases()
        with self._lock.hold():
            for case in every_case:
                self._check(variant, case)
            rounds = speed.MIN_ROUNDS if self._launch.interpreted else speed.MAX_ROUNDS["cuda"]["normal"]
            theirs, ours = self._times([self.original, variant], rounds)
        ratios = [old / new for old, new in zip(theirs, ours, strict=True)]
        return median(ratios), speed.interval(ratios, self._spot.device)

    def _cases(self) -> list[_Case]:
        if self._others is None:
            self._others = [self._recorded(self._loaded(instance)) for instance in self._spot.instances[1:]]
            for case in [self._redrawn(self._own, seed=2, scale_only=False), *self._zeroed(self._fresh)]:
                try:
                    self._others.append(self._learn(case))
                except Rejected:
                    continue  # it breaks the original, as a zero divisor may
        return [self._own, self._fresh, *self._others]

    def _loaded(self, instance: Instance) -> _Case:
        return _Case(f"call {instance.call}", instance, storages.load(self._folder, instance.before, self._spot.device))

    def _recorded(self, case: _Case) -> _Case:
        self._learn(case)
        if complaint := self._complaint(case, storages.load(self._folder, case.instance.after, self._spot.device)):
            raise Unfit(f"the original does not repeat what was recorded: {complaint}")
        return case

    def _redrawn(self, case: _Case, seed: int, scale_only: bool) -> _Case:
        name = "the recorded floats, each scaled at random" if scale_only else "standard normal floats"
        instance = case.instance if scale_only else _with_other_floats(case.instance)
        new = _Case(name, instance, [storage.clone() for storage in case.before])
        random = torch.Generator(self._spot.device).manual_seed(seed)
        for values in _floats(new):
            if scale_only:
                cases.shake(values, random)
            else:
                values.normal_(generator=random)
        return new

    def _zeroed(self, case: _Case) -> Iterator[_Case]:
        """Integers cannot be drawn, since they may be indices. Zeros show whether they are read or written at all."""
        for place, storage in enumerate(case.before):
            if not _drawable(_typed(case, place, storage)):
                before = [*case.before[:place], torch.zeros_like(storage), *case.before[place + 1 :]]
                yield _Case(f"zeros in {_name(case, place)}", case.instance, before)

    def _learn(self, case: _Case) -> _Case:
        with self._lock.hold():
            after = self._run(self.original, case)
            self._written |= {place for place, new in enumerate(after) if not torch.equal(new, case.before[place])}
            truths = {place: _typed(case, place, after[place].clone()) for place in self._written}
            noise: dict[int, Errors] = {}
            for rerun in range(RERUNS):
                jittered = _Case(case.name, case.instance, [storage.clone() for storage in case.before])
                for values in _floats(jittered):
                    cases.jitter(values, torch.Generator(self._spot.device).manual_seed(rerun))
                after = self._run(self.original, jittered)
                for place, truth in truths.items():
                    found = errors(_typed(case, place, after[place]), truth)
                    noise[place] = found.widened(noise.get(place, found))
        for place, truth in truths.items():
            expected = Expected.of(_name(case, place), truth, truth.dtype)
            case.expected[place] = (expected, _allowed(expected, noise[place], self._precision))
        return case

    def _check(self, variant: Winner, case: _Case) -> None:
        if complaint := self._complaint(case, self._run(variant, case)):
            raise Rejected("wrong", complaint)

    def _complaint(self, case: _Case, after: Sequence[Tensor]) -> str | None:
        for place, storage in enumerate(after):
            if place in case.expected:
                expected, allowed = case.expected[place]
                found = errors(_typed(case, place, storage), expected.values)
                if not passes(found, allowed):
                    worst = expected.relative(float(found.worst.max()))
                    how = f"{found.mismatches} values" if found.mismatches else f"up to {worst:.1e} of its RMS"
                    return f"with {case.name}, {expected.name} differs from the original's by {how}"
            elif not torch.equal(storage, case.before[place]):
                return f"with {case.name}, it changes {_name(case, place)}, which the original leaves as it is"
        return None

    def _run(self, variant: Winner, case: _Case) -> list[Tensor]:
        """The storages after one launch. They last until the next."""
        region = self._restore(case)
        fingerprint = region.fingerprint()
        clock.settle(self._spot.device)
        self._ask(variant, case, "run", self._run_s, variant=variant.model_dump())
        if overrun := region.changed(fingerprint)[1]:
            raise Rejected("wrong", f"it wrote out of bounds, next to {_name(case, overrun[0])}")
        return region.tensors

    def _times(self, variants: Sequence[Winner], rounds: int) -> list[list[float]]:
        self._restore(self._own)
        clock.settle(self._spot.device)
        fields = {"variants": [each.model_dump() for each in variants], "rounds": rounds}
        written = sorted(self._written)
        times = self._ask(variants[-1], self._own, "race", self._run_s * rounds, written=written, **fields).get("us")
        rows: list[Any] = times if isinstance(times, list) and len(times) == len(variants) else [None]
        if not all(isinstance(row, list) and len(row) == rounds and all(map(_is_time, row)) for row in rows):
            raise Rejected("invalid", "the server's times cannot be believed")
        return rows

    def _restore(self, case: _Case) -> Region:
        region = self._region(case)
        region.poison()
        for target, storage in zip(region.tensors, case.before, strict=True):
            target.copy_(storage)
        return region

    def _region(self, case: _Case) -> Region:
        if case.instance.call not in self._regions:
            slots = [Slot.like(_name(case, place), storage) for place, storage in enumerate(case.before)]
            self._regions[case.instance.call] = Region(self._spot.device, slots)
            self._stack.callback(self._regions[case.instance.call].close)
        return self._regions[case.instance.call]

    def _ask(self, variant: Winner, case: _Case, do: str, timeout_s: float, /, **fields: Any) -> dict[str, Any]:
        trusted = variant.origin != "model"
        with self._worker(trusted) as worker:
            if self._attached.get(trusted) != (worker, case.instance):
                region = self._region(case)
                setup: dict[str, Any] = {"device": self._spot.device, "launch": self._launch.model_dump()}
                setup |= case.instance.model_dump(include={"arguments"})
                setup |= {"slots": [slot.model_dump() for slot in region.slots]}
                _answer(worker, worker.call({"do": "attach", **setup}, [region.fd], COMPILE_S))
                self._attached[trusted] = (worker, case.instance)
            return _answer(worker, worker.call({"do": do, **fields}, (), timeout_s))

    @contextmanager
    def _worker(self, trusted: bool) -> Iterator[Worker]:
        """The program's own code, and our moves on it, run in a plain worker. A model's runs in the sandbox."""
        if trusted not in self._pools:
            runner = choose_runner("none" if trusted else self._sandbox, self._spot.device)
            self._pools[trusted] = self._stack.enter_context(Pool(runner, _ENTRY, self._spot.device, warm=0))
        if trusted not in self._workers or not self._workers[trusted].alive:
            self._workers[trusted] = self._pools[trusted].take()
        try:
            yield self._workers[trusted]
        except WorkerFault as fault:
            raise Rejected("timeout" if fault.kind == "timeout" else "crash", fault.reason) from None


def _with_other_floats(instance: Instance) -> Instance:
    """A winner runs whatever floats a launch is given, so it must not have the recorded ones built in."""
    floats = {
        name: each for name, each in instance.arguments.items() if isinstance(each, Constant) and each.kind == "float"
    }
    others = {name: Constant(kind="float", text=repr(0.75 * float(each.text) or 0.25)) for name, each in floats.items()}
    return instance.model_copy(update={"arguments": instance.arguments | others})


def _allowed(expected: Expected, noise: Errors, precision: Precision) -> Errors:
    """The judge's rule, with the original as the truth. That is rounded too, so one whole ulp is always allowed."""
    allowed = expected.allowed(noise, precision)
    if expected.dtype == torch.float64 and precision == "match":  # the rule and the jitter count in float32 ulps
        return Errors(allowed.rms * 2.0**-29, allowed.worst * 2.0**-29)
    ulp = torch.finfo(expected.dtype).eps if inexact(expected.dtype) else 0.0
    return allowed.widened(Errors(expected.size.rms * ulp, expected.size.worst * ulp))


def _answer(worker: Worker, reply: dict[str, Any]) -> dict[str, Any]:
    if reply.get("lost"):  # one illegal access breaks every later call in its process
        worker.close()
    if "error" in reply:
        raise Rejected("error", str(reply["error"])[-2000:])
    return reply


def _is_time(value: object) -> bool:
    return isinstance(value, float) and 0 < value < math.inf


def _views(case: _Case, place: int) -> dict[str, View]:
    arguments = case.instance.arguments
    return {name: each for name, each in arguments.items() if isinstance(each, View) and each.storage == place}


def _name(case: _Case, place: int) -> str:
    return " and ".join(_views(case, place))


def _typed(case: _Case, place: int, storage: Tensor) -> Tensor:
    """A whole storage in the dtype of its tensors, or as bytes where they differ."""
    dtypes = {getattr(torch, view.dtype, torch.uint8) for view in _views(case, place).values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
    return storage if storage.numel() % dtype.itemsize or not storage.numel() else storage.view(dtype)


def _drawable(values: Tensor) -> bool:
    return values.is_floating_point() and values.itemsize > 1


def _floats(case: _Case) -> list[Tensor]:
    return list(filter(_drawable, (_typed(case, place, storage) for place, storage in enumerate(case.before))))

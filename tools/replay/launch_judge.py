"""Judges variants of one recorded launch. The truth is what the original gives, and it stays in this process."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Self

import torch
from torch import Tensor

from hotloop.tasks import Task, TaskError
from hotloop.tools.judge import Baselines, Certificate, Timing, Verdict
from hotloop.tools.judge.accuracy import cases
from hotloop.tools.judge.accuracy.rule import Errors, Expected, errors, inexact, passes
from hotloop.tools.judge.buffers.shared import Arena, Slot
from hotloop.tools.judge.certificate import read_text
from hotloop.tools.judge.results import Baseline, CaseResult, Effort, Precision, Rejected, Sandbox
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.judge.timing.race import MIN_ROUNDS, Side, compare, race
from hotloop.tools.judge.worker.remote import Remote, Workers
from hotloop.tools.partition import Unfit
from hotloop.tools.replay import recording, storages
from hotloop.tools.replay.recording import Constant, Instance, Spot, View, Winner
from hotloop.tools.target import detect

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

    def name_of(self, place: int) -> str:
        return " and ".join(self._views(place))

    def typed(self, place: int, storage: Tensor) -> Tensor:
        """A whole storage in the dtype of its tensors, or as bytes where they differ."""
        dtypes = {getattr(torch, view.dtype, torch.uint8) for view in self._views(place).values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.uint8
        return storage if storage.numel() % dtype.itemsize or not storage.numel() else storage.view(dtype)

    def floats(self) -> list[Tensor]:
        return list(filter(_drawable, (self.typed(place, storage) for place, storage in enumerate(self.before))))

    def _views(self, place: int) -> dict[str, View]:
        arguments = self.instance.arguments
        return {name: each for name, each in arguments.items() if isinstance(each, View) and each.storage == place}


class LaunchJudge:
    """Holds the recorded state on the device, and restores it before each launch."""

    def __init__(self, folder: Path, spot: Spot, precision: Precision, sandbox: Sandbox) -> None:
        assert spot.launch
        self.original = Winner(origin="user", kernel=spot.source, grid=spot.launch.grid)
        self._folder, self._spot, self._launch = folder, spot, spot.launch
        self._precision = precision
        self._run_s = COMPILE_S
        interpreted = "the thread's time in Triton's interpreter"
        self._method = interpreted if self._launch.interpreted else clock.method(spot.device, drain=False)
        self._stack = ExitStack()
        self._lock = self._stack.enter_context(closing(lock_for(spot.device)))
        self._workers = self._stack.enter_context(closing(Workers(spot.device, sandbox, _ENTRY)))
        self._servers: dict[bool, Remote] = {}  # by whether they run trusted code
        self._attached: dict[Remote, Instance] = {}
        self._arenas: dict[int, Arena] = {}
        self._written: set[int] = set()  # the storages that the original has changed in any case
        self._others: list[_Case] | None = None
        self._case_seed = 2

    def __enter__(self) -> Self:
        """Raises Unfit if the original does not repeat what was recorded."""
        try:
            first = self._loaded(self._spot.instances[0])
            self._compile(self.original, first)  # starts the server before the device is held
            self._fresh = self._learn(self._redrawn(first, seed=1, scale_only=True))
            self._own = self._recorded(first)
            us = median(self._time_alone(self.original))
            entries = (Baseline(name="original", median_us=us),)
            self.baselines = Baselines(entries=entries, fastest="original", fastest_us=us, eager_us=us)
            self._run_s = max(LEAST_RUN_S, 100 * us / 1e6)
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

    def measure(self, variant: Winner) -> Verdict:
        """For a search: one case, and a time. The verdict's seconds leave out compiling."""
        try:
            self._compile(variant, self._own)
            started, us = time.monotonic(), self._time_alone(variant)
        except Rejected as rejected:
            return Verdict(outcome=rejected.outcome, reason=rejected.reason)
        timing = Timing(method=self._method, baseline="original", candidate_us=tuple(us))
        speedup, seconds = self.baselines.fastest_us / median(us), {"run": time.monotonic() - started}
        return Verdict.timed(timing, speedup, provisional=self._launch.interpreted, seconds=seconds)

    def verify(self, variant: Winner) -> Verdict:
        """Every instance and every case, then a race against the original."""
        device, interpreted = self._spot.device, self._launch.interpreted
        try:
            self._compile(variant, self._own)
            every_case = self._cases()
            with self._lock.hold():
                for case in every_case:
                    self._check(variant, case)
                ours, theirs = self._race([variant, self.original], MIN_ROUNDS if interpreted else "normal")
        except Rejected as rejected:
            return Verdict(outcome=rejected.outcome, reason=rejected.reason)
        timing = compare(ours, theirs, device, self._method, "original")
        passed = [CaseResult(name=case.name, status="passed") for case in every_case]
        return Verdict.timed(timing, timing.speedup, passed, provisional=interpreted)

    def certify(self, variant: Winner, path: Path) -> Certificate:
        """All that `verify` does, in fresh processes, on values that no search has seen. Writes the variant as JSON."""
        path.write_text(source := variant.model_dump_json(indent=1), encoding="utf-8")
        return self._certify(variant, path, source)

    @classmethod
    def recheck(cls, old: Certificate, sandbox: Sandbox) -> Certificate:
        """Needs the recording where it was. The variant runs in the sandbox, whoever wrote it."""
        folder, source = Path(str(old.task.path)), read_text(old.kernel)
        spot = next((each for each in recording.load(folder).spots if each.key == old.task.data_hash), None)
        if spot is None or spot.source != old.task.source:
            raise TaskError(f"{folder} no longer holds the launch of {old.task.name} that was certified")
        try:
            variant = Winner.model_validate_json(source).model_copy(update={"origin": "model"})
            with cls(folder, spot, old.precision, sandbox) as judge:
                return judge._certify(variant, Path(old.kernel), source)
        except (Unfit, ValueError) as error:
            raise TaskError(f"{old.task.name} cannot be judged again: {error}") from None

    def _certify(self, variant: Winner, path: Path, source: str) -> Certificate:
        spot = self._spot
        for server in self._servers.values():
            server.worker.close()
        self._others, self._case_seed = None, 3 + secrets.randbits(30)
        origin: dict[str, Any] = {"path": str(self._folder.absolute()), "data_hash": spot.key, "oracle": "original"}
        return Certificate.issue(
            Task(name=spot.name, source=spot.source, constructor=self._launch.entry, device=spot.device, **origin),
            path,
            source,
            self.verify(variant),
            ["accuracy against float64: the truth is what the original launch gives"],
            device=spot.device,
            hardware=detect(spot.device).name,
            sandbox=self._workers.describe(trusted=variant.origin != "model"),
            precision=self._precision,
            effort="normal",
            seed=1,
            case_seed=self._case_seed,
            baselines=self.baselines,
        )

    def _compile(self, variant: Winner, case: _Case) -> None:
        self._ask(variant, case, "compile", COMPILE_S)

    def _time_alone(self, variant: Winner) -> list[float]:
        """Checked on new values, since a recorded output often holds the last call's result already."""
        with self._lock.hold():
            self._check(variant, self._fresh)
            return self._race([variant], 1 if self._launch.interpreted else 9)[0]

    def _cases(self) -> list[_Case]:
        if self._others is None:
            self._others = [self._recorded(self._loaded(instance)) for instance in self._spot.instances[1:]]
            for case in [self._redrawn(self._own, self._case_seed, scale_only=False), *self._zeroed(self._fresh)]:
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
        for values in new.floats():
            if scale_only:
                cases.shake(values, random)
            else:
                values.normal_(generator=random)
        return new

    def _zeroed(self, case: _Case) -> Iterator[_Case]:
        """Integers cannot be drawn, since they may be indices. Zeros show whether they are read or written at all."""
        for place, storage in enumerate(case.before):
            if not _drawable(case.typed(place, storage)):
                before = [*case.before[:place], torch.zeros_like(storage), *case.before[place + 1 :]]
                yield _Case(f"zeros in {case.name_of(place)}", case.instance, before)

    def _learn(self, case: _Case) -> _Case:
        with self._lock.hold():
            after = self._run(self.original, case)
            self._written |= {place for place, new in enumerate(after) if not torch.equal(new, case.before[place])}
            truths = {place: case.typed(place, after[place].clone()) for place in self._written}
            noise: dict[int, Errors] = {}
            for rerun in range(RERUNS):
                jittered = _Case(case.name, case.instance, [storage.clone() for storage in case.before])
                for values in jittered.floats():
                    cases.jitter(values, torch.Generator(self._spot.device).manual_seed(rerun))
                after = self._run(self.original, jittered)
                for place, truth in truths.items():
                    found = errors(case.typed(place, after[place]), truth)
                    noise[place] = found.widened(noise.get(place, found))
        for place, truth in truths.items():
            expected = Expected.of(case.name_of(place), truth, truth.dtype)
            case.expected[place] = (expected, _allowed(expected, noise[place], self._precision))
        return case

    def _check(self, variant: Winner, case: _Case) -> None:
        if complaint := self._complaint(case, self._run(variant, case)):
            raise Rejected("wrong", complaint)

    def _complaint(self, case: _Case, after: Sequence[Tensor]) -> str | None:
        for place, storage in enumerate(after):
            if place in case.expected:
                expected, allowed = case.expected[place]
                found = errors(case.typed(place, storage), expected.values)
                if not passes(found, allowed):
                    worst = expected.relative(float(found.worst.max()))
                    how = f"{found.mismatches} values" if found.mismatches else f"up to {worst:.1e} of its RMS"
                    return f"with {case.name}, {expected.name} differs from the original's by {how}"
            elif not torch.equal(storage, case.before[place]):
                return f"with {case.name}, it changes {case.name_of(place)}, which the original leaves as it is"
        return None

    def _run(self, variant: Winner, case: _Case) -> list[Tensor]:
        """The storages after one launch. They last until the next."""
        arena = self._restore(case)
        fingerprint = arena.fingerprint()
        clock.settle(self._spot.device)
        self._ask(variant, case, "run", self._run_s)
        if overrun := arena.changed(fingerprint)[1]:
            raise Rejected("wrong", f"it wrote out of bounds, next to {case.name_of(overrun[0])}")
        return arena.tensors

    def _race(self, variants: Sequence[Winner], length: Effort | int) -> list[list[float]]:
        """Every launch starts from the memory of the first recorded call."""
        tensors = self._restore(self._own).tensors

        def launch(variant: Winner) -> float:
            for place in self._written:
                tensors[place].copy_(self._own.before[place])
            clock.settle(self._spot.device)
            us = self._ask(variant, self._own, "time", self._run_s).get("us")
            if not isinstance(us, float) or not 0 < us < math.inf:
                raise Rejected("invalid", "the server's times cannot be believed")
            return us

        sides = [Side(partial(launch, variant)) for variant in variants]
        race(sides, self._spot.device, length)
        return [side.us for side in sides]

    def _restore(self, case: _Case) -> Arena:
        arena = self._arena(case)
        arena.poison()
        for target, storage in zip(arena.tensors, case.before, strict=True):
            target.copy_(storage)
        return arena

    def _arena(self, case: _Case) -> Arena:
        if case.instance.call not in self._arenas:
            slots = [Slot.like(case.name_of(place), storage) for place, storage in enumerate(case.before)]
            self._arenas[case.instance.call] = Arena(self._spot.device, slots)
            self._stack.callback(self._arenas[case.instance.call].close)
        return self._arenas[case.instance.call]

    def _ask(self, variant: Winner, case: _Case, do: str, timeout_s: float) -> dict[str, Any]:
        """The program's own code, and our moves on it, run in a plain worker. A model's runs in the sandbox."""
        trusted = variant.origin != "model"
        if trusted not in self._servers or not self._servers[trusted].worker.alive:
            self._servers[trusted] = Remote(self._workers.fresh(trusted), "kernel", COMPILE_S)
        server = self._servers[trusted]
        if self._attached.get(server) != case.instance:
            arena, server.timeout_s = self._arena(case), COMPILE_S
            setup = case.instance.model_dump(include={"arguments"}) | {"launch": self._launch.model_dump()}
            slots = [slot.model_dump() for slot in arena.slots]
            server.tell("attach", [arena.fd], device=self._spot.device, slots=slots, **setup)
            self._attached[server] = case.instance
        server.timeout_s = timeout_s
        return server.tell(do, variant=variant.model_dump())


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


def _drawable(values: Tensor) -> bool:
    return values.is_floating_point() and values.itemsize > 1

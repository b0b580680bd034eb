"""Holds results against truth and noise, one case at a time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hotloop.tools.judge.accuracy.cases import Case
from hotloop.tools.judge.accuracy.expectations import Broken, Expectations
from hotloop.tools.judge.accuracy.rule import (
    NOISE_FACTOR,
    Errors,
    Expected,
    errors,
    explain,
    inexact,
    mismatched,
    passes,
)
from hotloop.tools.judge.buffers.stage import Stage
from hotloop.tools.judge.results import CaseResult, Precision, Rejected
from hotloop.tools.judge.worker.messages import Probe
from hotloop.tools.judge.worker.remote import Remote
from hotloop.tools.judge.worker.variants import comparable

RERUNS = 8
_EXCUSED_SHARE = 0.01  # of the elements, where the reference's own integers, NaNs or infinities are not the truth's
# The relative RMS error up to which eager's counts as noise. Each keeps what a kernel is allowed under 0.4.
_CEILING_FLOAT32, _CEILING_MIXED, _CEILING_16_BIT = 0.02, 0.1, 0.25
_UNRESOLVED_FACTOR = 16.0  # times eager's worst error, in a gradient that is mostly that error

Source = tuple[str, int]  # of noise: a variant and a jitter
Measured = tuple[Expected, Errors]  # a truth, and one result's distance from it


@dataclass
class _Noise:
    """Passing is monotone in the noise, so each further source is run only while a candidate still fails."""

    sources: list[Source] = field(default_factory=list)  # those run so far
    errors: Sequence[Errors | None] = ()
    reference: float | None = None
    excused: dict[int, Tensor] = field(default_factory=dict)  # flat indices, by result
    unresolved: set[int] = field(default_factory=set)  # the gradients in which eager's error is above the ceiling
    cancellation: dict[int, Errors] | None = None  # by result, once a gradient has failed without it


class Oracle(Expectations):
    def __init__(self, stage: Stage, reference: Remote, precision: Precision, probe: Probe) -> None:
        super().__init__(stage, probe.traits, precision)
        self._reference = reference
        self._noise: dict[Case, _Noise] = defaultdict(_Noise)
        self._mixed = probe.traits.narrow or precision != "match" or (stage.device == "cuda" and probe.convolves)
        self._lively: set[bool] = set()  # the values of `Case.new_weights` for which the output is not constant
        self.fastest = "eager"

    def limit_noise(self, with_own_weights: bool, with_new_weights: bool) -> None:
        """Puts the ceiling in force. An output that is constant may be nothing but rounding error, and has none."""
        self._lively = {new for new, lively in ((False, with_own_weights), (True, with_new_weights)) if lively}
        if excess := self._excess(self.own, self._noise[self.own].errors):
            raise Broken(excess)

    def compare(self, case: Case, results: Sequence[Tensor]) -> list[Errors]:
        """The errors of a baseline, without those that its near ties explain."""
        return [found for _, found in self._measure_baseline(case, results)]

    def judge(self, case: Case, results: Sequence[Tensor]) -> CaseResult:
        """Raises Broken if the case turns out to be unfit."""
        truths = [[each] for each in self._measure(case, results, self.expected(case))]

        def first_wrong() -> int | None:
            pairs = enumerate(zip(truths, self.allowed(case), strict=True))
            return next((i for i, (some, limit) in pairs if not any(passes(found, limit) for _, found in some)), None)

        if first_wrong() is not None:
            self.listen_to_reference(case)
            if self._noise[case].excused:
                truths = [[each] for each in self._measure(case, results, self.expected(case))]
        if first_wrong() is not None and any(plain := self.plain(case)):
            either = [one or some[0][0] for one, some in zip(plain, truths, strict=True)]
            for some, one, measured in zip(truths, plain, self._measure(case, results, either), strict=True):
                some += [measured] if one else []
        for thorough in (False, True):
            if first_wrong() is not None and (near := self.nearest(case, results, thorough)) is not self.expected(case):
                for some, measured in zip(truths, self._measure(case, results, near), strict=True):
                    some[0] = measured
        while (wrong := first_wrong()) is not None and not truths[wrong][0][1].mismatches and self.listen(case):
            pass
        if (
            wrong is not None
            and truths[wrong][0][0].gradient
            and not case.exact
            and self._noise[case].cancellation is None
        ):
            self._noise[case].cancellation = self.cancellation(case)
            wrong = first_wrong()
        note = "" if wrong is None else explain(case, results[wrong], *truths[wrong][0], self.allowed(case)[wrong])
        expected, found = zip(*(min(some, key=lambda each: each[1].total_rms) for some in truths), strict=True)
        telling = self._telling(case)
        found, expected = (tuple(each[place] for place in telling) for each in (found, expected))
        return case_result(case, found, expected, self._noise[case].reference, note)

    def unresolved(self, case: Case) -> list[str]:
        """The gradients of which this case tells no more than that they are small."""
        telling, count = self._telling(case), len(self._stage.outputs)
        return [one.name for place, one in enumerate(self.expected(case)[:count]) if place not in telling]

    def error(self, case: Case, found: Sequence[Errors], gradients: bool = True) -> float:
        """Relative RMS, in the worst result."""
        expected = self.expected(case)
        places = [place for place in self._telling(case) if gradients or not expected[place].gradient]
        return relative_rms([found[place] for place in places], [expected[place] for place in places])

    def _telling(self, case: Case) -> list[int]:
        unresolved = self._noise[case].unresolved
        return [place for place, one in enumerate(self.expected(case)) if not (one.cancelled or place in unresolved)]

    def allowed(self, case: Case) -> list[Errors]:
        """By the noise heard so far."""
        expected, spread = self.expected(case), self.spread.get(case, {})
        noise = self._noise[case].errors or [None] * len(expected)
        allowed = [one.allowed(heard, self._precision) for one, heard in zip(expected, noise, strict=True)]
        for place, moved in (self._noise[case].cancellation or {}).items():
            allowed[place] = allowed[place].plus(Errors(moved.rms * NOISE_FACTOR, moved.worst * NOISE_FACTOR))
        for place in self._noise[case].unresolved:
            if heard := noise[place]:
                most = torch.full_like(heard.worst, _UNRESOLVED_FACTOR * float(heard.worst.max()))
                allowed[place] = allowed[place].widened(Errors(most, most))
        return [limit.plus(spread[place]) if place in spread else limit for place, limit in enumerate(allowed)]

    def listen_to_reference(self, case: Case) -> None:
        """So that a verdict can show the reference's error beside the candidate's."""
        if not self._noise[case].sources:
            self.listen(case)

    def listen(self, case: Case) -> bool:
        """Runs the next source of noise, if one is left."""
        stage, noise = self._stage, self._noise[case]
        wide = (torch.float32, torch.float64, torch.complex64)
        # Jitter could carry a value that becomes an index out of range.
        movable = not case.exact and not (self.traits.indexes and self.traits.rounds)
        jittered = movable and any(
            slot.torch_dtype in wide for slot in stage.signature.slots if slot not in stage.signature.cotangents
        )
        jittered |= movable and bool(stage.signature.cotangents)
        sources = [("eager", 0), (self.fastest, 0), *(("eager", n + 1) for n in range(RERUNS if jittered else 0))]
        source = next((source for source in sources if source not in noise.sources), None)
        if source is None:
            return False
        stage.fill(case, jitter=source[1])
        try:
            with stage.phase("noise"):
                stage.run(self._reference, comparable(stage.task, source[0]))
        except Rejected as rejected:
            if rejected.outcome != "error":
                raise
            raise Broken(f"the reference raised {rejected.reason}") from None
        self.hear(case, source, stage.results(self._reference))
        return True

    def relative_noise(self, case: Case) -> float:
        """Of eager and the fastest baseline."""
        self.expected(case)
        while (self.fastest, 0) not in self._noise[case].sources:
            self.listen(case)
        heard = [found for found in self._noise[case].errors if found]
        return self.error(case, heard, gradients=False)

    def hear(self, case: Case, source: Source, results: Sequence[Tensor]) -> list[Errors]:
        noise, measured = self._noise[case], self._measure_baseline(case, results)
        found = [each for _, each in measured]
        if source == ("eager", 0):
            gradients = {place for place, (one, _) in enumerate(measured) if one.gradient}
            noisy = {place for place in gradients if self._is_far(*measured[place])}
            noise.unresolved = noisy if noisy != gradients or case != self.own else set()
            if excess := self._excess(case, found):
                raise Broken(excess)
            self._excuse(noise, results, measured)
            noise.reference = self.error(case, found)
        self.include(case, source, found)
        return found

    def include(self, case: Case, source: Source, found: Sequence[Errors]) -> None:
        noise = self._noise[case]
        noise.sources.append(source)
        # torch.compile drops casts, and jitter moves a sentinel off its value. Neither is noise.
        drops_casts = source[0] != "eager" and self.traits.casts and self._precision == "match"
        if noise.errors and (drops_casts or self._excess(case, found)):
            return
        before = noise.errors or found
        # A cotangent moved by a 16-bit ulp shows how far chance can take one slice, and overstates the whole.
        coarse = source[1] and self.traits.narrow
        noise.errors = [
            replace(new.widened(old or new), whole=min(old.whole, old.total_rms) if coarse and old else math.inf)
            for new, old in zip(found, before, strict=True)
        ]

    def _measure(self, case: Case, results: Sequence[Tensor], expected: Sequence[Expected]) -> list[Measured]:
        excused = self._noise[case].excused
        self._stage.make_room(max((min(4 * result.nbytes, 16 << 30) for result in results), default=0))
        with self._stage.phase("compare"):
            truths = [one.excusing(results[place], excused.get(place)) for place, one in enumerate(expected)]
            return [(one, errors(result, one.values, one.exact)) for result, one in zip(results, truths, strict=True)]

    def _measure_baseline(self, case: Case, results: Sequence[Tensor]) -> list[Measured]:
        measured = self._measure(case, results, self.expected(case))
        for one, found in measured:
            # In a 16-bit result, the flip of a cast is as small as the rounding errors around it.
            shows = self.traits.jumps or one.dtype.itemsize > 2 or one.relative(found.total_rms) > _CEILING_MIXED
            if shows and not passes(found, one.allowed(None, self._precision)):
                nearest = self.nearest(case, results)
                return measured if nearest is self.expected(case) else self._measure(case, results, nearest)
        return measured

    def _excess(self, case: Case, found: Sequence[Errors | None]) -> str | None:
        """Buffers have no ceiling: a norm's running mean is pure rounding error if another norm comes before it."""
        stage = self._stage
        count = len(stage.outputs) + sum(index < len(stage.signature.inputs) for index in stage.mutated)
        for place, one in enumerate(self.expected(case)[: count * (case.new_weights in self._lively)]):
            heard = found[place] if found and place not in self._noise[case].unresolved else None
            if heard and self._is_far(one, heard):
                ceiling = self._ceiling(one)
                error = f"its RMS error is {heard.total_rms:.2g} in values of RMS {one.size.total_rms:.2g}"
                return f"eager itself is far from the truth in {one.name}: {error}, and noise is at most {ceiling:.0%}"
        return None

    def _ceiling(self, one: Expected) -> float:
        return _CEILING_16_BIT if one.dtype.itemsize == 2 else _CEILING_MIXED if self._mixed else _CEILING_FLOAT32

    def _is_far(self, one: Expected, heard: Errors) -> bool:
        most = max(self._ceiling(one) * one.size.total_rms, one.allowed(None, self._precision).total_rms)
        return inexact(one.dtype) and not one.exact and heard.total_rms > most

    def _excuse(self, noise: _Noise, results: Sequence[Tensor], measured: Sequence[Measured]) -> None:
        """Where only eager overflows, or one near tie leads to another, a few elements prove nothing."""
        for index, (one, found) in enumerate(measured):
            if found.mismatches > _EXCUSED_SHARE * one.values.numel():
                raise Broken(f"the reference overflows, or differs from itself in float64, in {one.name}")
            if found.mismatches:
                noise.excused[index] = mismatched(results[index], one.values, one.exact).reshape(-1).nonzero()


def case_result(
    case: Case, found: Sequence[Errors], expected: Sequence[Expected], reference_error: float | None, complaint: str
) -> CaseResult:
    return CaseResult(
        name=case.name,
        status="failed" if complaint else "passed",
        rms_error=relative_rms(found, expected),
        worst_error=max(one.relative(float(e.worst.max())) for e, one in zip(found, expected, strict=True)),
        reference_rms_error=reference_error,
        note=complaint,
    )


def relative_rms(found: Sequence[Errors], expected: Sequence[Expected]) -> float:
    return max((one.relative(e.total_rms) for e, one in zip(found, expected, strict=True)), default=0.0)

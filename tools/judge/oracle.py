"""Holds results against truth and noise, one case at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hotloop.tasks.errors import TaskError, blame
from hotloop.tools.judge.accuracy import Errors, Expected, errors, mismatched, passes
from hotloop.tools.judge.cases import Case, own_case
from hotloop.tools.judge.feedback import explain
from hotloop.tools.judge.remote import Remote
from hotloop.tools.judge.results import CaseResult, Precision, Rejected
from hotloop.tools.judge.stage import Stage
from hotloop.tools.judge.truth import Truth

RERUNS = 8
_EXCUSED_SHARE = 0.01  # of the elements, where the reference's own integers, NaNs or infinities are not the truth's
_KEPT_BYTES = 64 << 20  # a truth this small is kept for the next candidate


class Broken(Exception):
    """A case breaks the reference."""


@dataclass
class _Noise:
    """Passing is monotone in the noise, so each further source is run only while a candidate still fails."""

    sources: list[tuple[str, int]] = field(default_factory=list)  # those run so far: a variant and a jitter
    errors: Sequence[Errors | None] = ()
    reference: float | None = None
    excused: dict[int, Tensor] = field(default_factory=dict)  # flat indices, by result


class Oracle:
    def __init__(self, stage: Stage, reference: Remote, precision: Precision) -> None:
        self._stage = stage
        self._reference = reference
        self._precision = precision
        self._truth = Truth(stage.signature, stage.outputs, stage.mutated, whole_bytes=stage.memory_bytes // 10)
        self._expected: dict[Case, list[Expected]] = {}
        self._noise: dict[Case, _Noise] = {}
        self.own = own_case(stage.seed)
        self.fastest = "eager"
        self._own_has_nan = False
        self._own_has_nan = _has_nan(self.expected(self.own))

    def expected(self, case: Case) -> list[Expected]:
        if case not in self._expected:
            self.forget(keep_own=True)
            stage = self._stage
            stage.fill(case)
            stage.make_room(self._truth.need_bytes)
            slots = [*stage.outputs, *(stage.signature.slots[index] for index in stage.mutated)]
            try:
                with stage.phase("truth"), blame(f"{stage.task.name}: the reference in float64"):
                    values = self._truth(stage.reference, stage.arguments, stage.device)
            except TaskError as error:
                if isinstance(error.__cause__, torch.OutOfMemoryError):
                    raise error.__cause__ from None
                raise Broken(str(error)) from None
            if [value.shape for value in values] != [slot.shape for slot in slots]:
                raise Broken("the shape of the output depends on the values of the inputs")
            with stage.phase("compare"):
                expected = [Expected.of(s.name, v, s.torch_dtype) for s, v in zip(slots, values, strict=True)]
            if case.draw and not self._own_has_nan and _has_nan(expected):
                raise Broken("the reference gives NaN")
            self._expected[case] = expected
        return self._expected[case]

    def forget(self, keep_own: bool) -> None:
        """Drops the truths that take much memory, and those that will not be asked for again."""
        for case, expected in list(self._expected.items()):
            large = sum(one.values.nbytes for one in expected) > _KEPT_BYTES
            if case.name == "timed" or case.name.endswith("+") or (large and not (keep_own and case == self.own)):
                del self._expected[case]

    def compare(self, case: Case, results: Sequence[Tensor]) -> list[Errors]:
        expected = self.expected(case)
        for index, where in self._noise.get(case, _Noise()).excused.items():
            flat = results[index].view(-1)
            flat[where] = expected[index].values.view(-1)[where].to(flat.dtype)
        self._stage.make_room(max((min(4 * result.nbytes, 16 << 30) for result in results), default=0))
        with self._stage.phase("compare"):
            return [errors(result, one.values) for result, one in zip(results, expected, strict=True)]

    def judge(self, case: Case, results: Sequence[Tensor]) -> CaseResult:
        """Raises Broken if the case turns out to be unfit."""
        expected, found = self.expected(case), self.compare(case, results)
        while wrong := [i for i, allowed in enumerate(self.allowed(case)) if not passes(found[i], allowed)]:
            if not self.listen(case):
                break
            if self._noise[case].excused:
                found = self.compare(case, results)
            if found[wrong[0]].mismatches:  # no noise covers those
                break
        note = ""
        if wrong:
            index = wrong[0]
            note = explain(case, results[index], expected[index], found[index], self.allowed(case)[index])
        return CaseResult(
            name=case.name,
            status="failed" if wrong else "passed",
            rms_error=relative_rms(found, expected),
            worst_error=max((one.relative(float(e.worst.max())) for e, one in zip(found, expected, strict=True))),
            reference_rms_error=self._noise.get(case, _Noise()).reference,
            note=note,
        )

    def allowed(self, case: Case) -> list[Errors]:
        """By the noise heard so far."""
        expected = self.expected(case)
        noise = self._noise.get(case, _Noise()).errors or [None] * len(expected)
        return [one.allowed(heard, self._precision) for one, heard in zip(expected, noise, strict=True)]

    def listen_to_reference(self, case: Case) -> None:
        """So that a verdict can show the reference's error beside the candidate's."""
        if not self._noise.get(case, _Noise()).sources:
            self.listen(case)

    def listen(self, case: Case) -> bool:
        """Runs the next source of noise, if one is left."""
        stage, noise = self._stage, self._noise.setdefault(case, _Noise())
        jittered = any(slot.torch_dtype in (torch.float32, torch.float64) for slot in stage.signature.slots)
        sources = [("eager", 0), (self.fastest, 0), *(("eager", n + 1) for n in range(RERUNS if jittered else 0))]
        source = next((source for source in sources if source not in noise.sources), None)
        if source is None:
            return False
        stage.fill(case, jitter=source[1])
        try:
            with stage.phase("noise"):
                stage.run(self._reference, source[0])
        except Rejected as rejected:
            if rejected.outcome != "error":
                raise
            raise Broken(f"the reference raised {rejected.reason}") from None
        self.hear(case, source, stage.results(self._reference))
        return True

    def relative_noise(self, case: Case) -> float:
        """Of eager and the fastest baseline."""
        self.expected(case)
        while (self.fastest, 0) not in self._noise.get(case, _Noise()).sources:
            self.listen(case)
        heard = [found for found in self._noise[case].errors if found]
        return relative_rms(heard, self.expected(case))

    def hear(self, case: Case, source: tuple[str, int], results: Sequence[Tensor]) -> list[Errors]:
        noise, found = self._noise.setdefault(case, _Noise()), self.compare(case, results)
        if source == ("eager", 0):
            self._excuse(case, noise, results, found)
            noise.reference = relative_rms(found, self.expected(case))
        self.include(case, source, found)
        return found

    def include(self, case: Case, source: tuple[str, int], found: Sequence[Errors]) -> None:
        noise = self._noise[case]
        before = noise.errors or found
        noise.errors = [new.widened(old or new) for new, old in zip(found, before, strict=True)]
        noise.sources.append(source)

    def _excuse(self, case: Case, noise: _Noise, results: Sequence[Tensor], found: Sequence[Errors]) -> None:
        """A near tie in an argmax may fall either way in float32. Those few elements prove nothing."""
        for index, one in enumerate(self.expected(case)):
            if found[index].mismatches > _EXCUSED_SHARE * one.values.numel():
                raise Broken(f"the reference overflows, or differs from itself in float64, in {one.name}")
            if found[index].mismatches:
                noise.excused[index] = mismatched(results[index], one.values).reshape(-1).nonzero()


def relative_rms(found: Sequence[Errors], expected: Sequence[Expected]) -> float:
    return max((one.relative(e.total_rms) for e, one in zip(found, expected, strict=True)), default=0.0)


def _has_nan(expected: Sequence[Expected]) -> bool:
    return any(one.size.mismatches and bool(one.values.isnan().any()) for one in expected)

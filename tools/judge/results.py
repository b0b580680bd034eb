"""What the judge reports. Every float here is finite, so that each value survives a trip through JSON."""

from collections.abc import Sequence
from statistics import median
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from hotloop.tasks import TaskError

Precision = Literal["match", "tf32", "half"]
Effort = Literal["quick", "normal", "deep"]
Sandbox = Literal["auto", "docker", "bwrap", "none"]
Outcome = Literal[
    "accepted",
    "wrong",  # values, shape, dtype, types or aliasing; a changed input; a write out of bounds
    "error",  # it did not import, compile or run
    "crash",  # it took its process down
    "timeout",
    "memory",  # it ran out, or the judge did: says nothing about its values
    "invalid",  # its timing cannot be believed
]


# The interval covers chance, but not the method. On an H100 the same two kernels' ratio came out up to 3% lower by
# another clock than by the race, and the interval allows for 1% of that.
CLEAR_GAIN = 1.02


class Report(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Baseline(Report):
    name: str  # eager, compile or max-autotune, then +cudnn.benchmark and +autocast; or user
    median_us: float | None = None
    error: float | None = None  # relative RMS against float64
    peak_bytes: int | None = None
    dropped: str | None = None  # why it does not count


class Baselines(Report):
    """What has a default is known only for a task on one device."""

    entries: tuple[Baseline, ...]
    fastest: str
    fastest_us: float
    eager_us: float
    compile_us: float | None = None  # default torch.compile; None if it failed or was not asked for
    tolerance: float = 0.0  # the noise on the task's own inputs, as relative RMS against float64
    degenerate: bool = False  # the output is the same for all inputs and weights
    warnings: tuple[str, ...] = ()
    bytes: int = 0  # inputs, weights and outputs, each moved once
    flops: int = 0  # of the contractions, as the reference writes them
    floor_us: float = 0.0  # the roofline: an estimate, which an algebraic rewrite can beat
    limit_us: float = 0.0  # the physical limit: a time under it is invalid
    seconds: dict[str, float] = {}  # wall time by phase

    @property
    def peak_bytes(self) -> int | None:
        """Of the fastest."""
        return next((entry.peak_bytes for entry in self.entries if entry.name == self.fastest), None)


class CaseResult(Report):
    """Errors are against float64, relative to the RMS of the truth, over the worst output."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    rms_error: float | None = None
    worst_error: float | None = None
    reference_rms_error: float | None = None
    note: str = ""


def right_in(cases: Sequence[CaseResult]) -> str:
    passed = sum(case.status == "passed" for case in cases)
    return f"right in {passed} case{'s' * (passed != 1)}"


class Timing(Report):
    """A race has samples of both sides and an interval. A lone measurement has neither."""

    method: str
    baseline: str
    candidate_us: tuple[float, ...]
    baseline_us: tuple[float, ...] = ()
    interval: tuple[float, float] | None = None  # of the speedup, at 95% or more
    clock: Literal["worker", "judge"] = "worker"  # judge: the worker's figures were too good for the judge's own clock

    @property
    def speedup(self) -> float:
        """Of a race: the median of the rounds' ratios."""
        return median(theirs / ours for ours, theirs in zip(self.candidate_us, self.baseline_us, strict=True))


class Verdict(Report):
    outcome: Outcome
    reason: str  # for a rejection: where and how, in words that a model can act on
    provisional: bool = False  # from Triton's interpreter; only a recorded launch then has a time
    custom_kernel: bool | None = None  # False for a right answer made of PyTorch calls alone; None if not looked at
    median_us: float | None = None
    speedup: float | None = None  # over the fastest baseline
    speedup_eager: float | None = None
    speedup_compile: float | None = None
    timing: Timing | None = None
    peak_bytes: int | None = None  # the most that torch allocates at once in one call, its results included
    roofline_share: float | None = None
    kernel_us: dict[str, float] = {}  # by Triton kernel, from `measure` of a trusted candidate
    cases: tuple[CaseResult, ...] = ()
    warnings: tuple[str, ...] = ()  # differences from the reference that few callers notice, such as strides
    unvaried: tuple[str, ...] = ()  # integer arguments for which the reference took no other values
    unresolved: tuple[str, ...] = ()  # gradients that were mostly eager's rounding error in every case
    seconds: dict[str, float] = {}  # wall time by phase; "wait" is time in the queue for the device

    @classmethod
    def timed(cls, timing: Timing, speedup: float, cases: Sequence[CaseResult] = (), **more: Any) -> Self:
        """Of a candidate that was right."""
        reason, us = right_in(cases) if cases else "right where it was timed", median(timing.candidate_us)
        return cls(
            outcome="accepted", reason=reason, timing=timing, median_us=us, speedup=speedup, cases=tuple(cases), **more
        )

    @property
    def accepted(self) -> bool:
        return self.outcome == "accepted"

    @property
    def baseline_us(self) -> float | None:
        """The fastest baseline's time at the pace of `median_us`."""
        return self.median_us * self.speedup if self.median_us and self.speedup else None

    @property
    def improved(self) -> bool:
        """Accepted, and faster than the fastest baseline by more than two clocks may differ."""
        interval = self.timing.interval if self.timing else None
        return self.accepted and interval is not None and interval[0] > CLEAR_GAIN


class Raced(Report):
    """One side of a race among many."""

    outcome: Literal["right", "inaccurate", "wrong", "failed"] = "right"
    reason: str = ""
    us: float | None = None  # the median
    error: float | None = None  # of a rival: relative RMS against float64
    peak_bytes: int | None = None
    extra_bytes: int | None = None  # of that, beyond its results

    @property
    def counts(self) -> bool:
        return self.outcome in ("right", "inaccurate")


class Strength(Report):
    """Faults seeded into an accepted kernel, by whether this task's cases caught them."""

    caught: tuple[str, ...]
    missed: tuple[str, ...]


class Rejected(Exception):
    """Ends the judging of one candidate. It never leaves the judge: callers get a Verdict."""

    def __init__(self, outcome: Outcome, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome
        self.reason = reason


class JudgeError(TaskError):
    """The judge cannot work here, or cannot read a kernel's file or a certificate. No candidate is to blame."""


class NotEnoughMemory(JudgeError):
    """The task's reference does not fit in the memory that is free now."""

"""What is remembered: the problem, each candidate for it, and each measurement of a candidate."""

import hashlib
import math
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from hotloop.tools.judge import Verdict

Origin = Literal["compiler", "memory", "model", "user"]
Stage = Literal["measured", "verified", "certified"]  # one case; every case; every case again in a fresh process


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class Outline(Record):
    """What similar programs share."""

    skeleton: str = ""  # the device, the dtype, and the reductions, scans and calls in order
    ops: tuple[str, ...] = ()  # the scalar operations
    sizes: tuple[int, ...] = ()  # the loops of the largest statement

    @property
    def scale(self) -> float:
        """One number by which an index keeps problems of like sizes together."""
        return sum(math.log2(max(size, 1)) for size in self.sizes)


class Problem(Record):
    """A task under given rules on given hardware. Times are comparable only within one problem."""

    task: str
    task_hash: str
    structure: str  # equal for tasks that differ only in their sizes
    hardware: str
    precision: str
    frozen_weights: bool
    outline: Outline = Outline()

    def same_program(self, other: "Problem") -> bool:
        """On the same terms, and at any sizes."""
        return (self.structure, self.hardware, self.precision) == (other.structure, other.hardware, other.precision)


def kernel_id(kernel: str) -> str:
    return hashlib.sha256(kernel.encode()).hexdigest()[:12]


class Candidate(Record):
    id: str  # `kernel_id` of its text
    origin: Origin
    strategy: str
    knobs: dict[str, int | str] = {}
    moves: list[str] | None = None  # None for code that a model or the user wrote
    text: str = ""  # the code or moves that a model or the user gave, before the tuner set its knobs
    idea: str = ""  # the plan that a model followed
    parent_us: float | None = None  # the time of the kernel that it started from
    library: bool = False
    algebraic: bool = False
    fallback_ops: list[str] = []
    library_ops: list[str] = []
    features: dict[str, float] = {}
    stats: dict[str, float] = {}  # from the back end's compiler: registers, spills, shared_bytes
    error: str | None = None  # why it did not compile
    imported: bool = False  # it came from someone's file. Their code keeps this mark, however often it is judged

    @property
    def trusted(self) -> bool:
        """Only what our own compiler generated may run outside a sandbox."""
        return self.moves is not None


class Measurement(Record):
    """What is kept of the judge's Verdict."""

    candidate: str
    stage: Stage
    outcome: str  # the judge's: accepted, wrong, error, crash, timeout, memory or invalid
    reason: str = ""
    time_us: float | None = None
    baseline_us: float | None = None
    kernel_us: dict[str, float] = {}  # by GPU kernel; memory does not keep it
    peak_bytes: int | None = None  # nor these two
    fits: bool = True  # within the run's --max-memory

    @classmethod
    def of(cls, verdict: "Verdict", candidate: str, stage: Stage, baseline_us: float | None = None) -> Self:
        """`baseline_us` is for a verdict that has no speedup of its own."""
        return cls(
            candidate=candidate,
            stage=stage,
            time_us=verdict.median_us if verdict.accepted else None,
            baseline_us=verdict.baseline_us or baseline_us,
            **verdict.model_dump(include={"outcome", "reason", "kernel_us", "peak_bytes"}),
        )

    @property
    def accepted(self) -> bool:
        return self.outcome == "accepted"

    @property
    def speedup(self) -> float | None:
        return self.baseline_us / self.time_us if self.baseline_us and self.time_us else None


class Lesson(Record):
    """What one approach came to on one task, with the measurement that shows it."""

    task: str
    candidate: Candidate
    evidence: Measurement

    def __str__(self) -> str:
        candidate, evidence = self.candidate, self.evidence
        approach = " ".join(candidate.idea.split())[:300] or f"the strategy {candidate.strategy} with {candidate.knobs}"
        if not (evidence.time_us and evidence.speedup):
            return f"{self.task}: {approach} => {evidence.outcome}: {' '.join(evidence.reason.split())[-200:]}"
        gain = f", {candidate.parent_us / evidence.time_us:.2f}x its parent" if candidate.parent_us else ""
        return f"{self.task}: {approach} => {evidence.time_us:.1f} us, {evidence.speedup:.2f}x the baseline{gain}"


class Precedent(Record):
    """A similar problem, and what was learned on it."""

    problem: Problem
    distance: float  # 0 for the very same; a size that is doubled adds 1
    winners: list[Lesson]  # fastest first
    failures: list[Lesson]


class RegionVerdict(Record):
    """How the search of a region ended, so that another model with that region need not search it."""

    task: str
    hardware: str
    terms: str  # a hash of the options and the versions of the software
    share: float  # of its model's time. The critic tries less where that is small
    eager_us: float
    levels: dict[str, float] = {}  # speedups over eager: Inductor's as "compiler", and our best kernel's as "source"
    reason: str = ""  # why no kernel of ours won
    inductor_won: bool = False
    winner: Candidate | None = None  # one of our compiler's, certified
    strides: list[tuple[int, ...]] = []  # of the region's results


class Overlap(Record):
    """How one way to overlap compute with communication fared."""

    pattern: str
    hardware: str
    world_size: int
    sizes: dict[str, int]
    dtype: str = "float32"
    strategy: str
    knobs: dict[str, int | str] = {}
    time_us: float | None = None  # None: it failed
    baseline_us: float | None = None
    reason: str = ""  # why it failed
    imported: bool = False

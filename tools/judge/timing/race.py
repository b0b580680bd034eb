"""A candidate and the fastest baseline take turns on fresh values, and every result of the candidate is checked."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from torch import Tensor

from hotloop.tools.judge.accuracy import form
from hotloop.tools.judge.accuracy.cases import Case, fresh_case
from hotloop.tools.judge.accuracy.expectations import Broken
from hotloop.tools.judge.accuracy.oracle import Oracle
from hotloop.tools.judge.accuracy.rule import Errors, errors, passes
from hotloop.tools.judge.bench import Bench
from hotloop.tools.judge.buffers.stage import Stage
from hotloop.tools.judge.results import Baselines, Effort, Rejected, Timing
from hotloop.tools.judge.timing import clock, speed
from hotloop.tools.judge.worker.messages import Form, Repeated
from hotloop.tools.judge.worker.remote import Remote

_LATE_US = 40.0  # beyond what the baseline takes to find the device idle
_HOPELESS = 0.33  # a speedup not worth measuring well
_DISTURBED = {"cuda": 1.1, "cpu": 1.5}  # the baseline in a race, over its time alone
_TRIES = 3


@dataclass
class _Side:
    remote: Remote
    variant: str
    us: list[float] = field(default_factory=list)
    late_us: list[float] = field(default_factory=list)
    launch_us: list[float] = field(default_factory=list)
    wall_us: list[float] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)

    def run(self, stage: Stage, case: Case, drain: bool) -> list[Tensor]:
        stage.fill(case)
        with stage.phase("time"):
            ran = stage.run(self.remote, self.variant, drain=drain)
        self.us.append(ran.us)
        self.forms.append(ran.form)
        self.late_us.append(ran.late_us)
        self.launch_us.append(ran.launch_us)
        self.wall_us.append(self.remote.wall_us)
        return stage.results(self.remote)

    def count_launches(self) -> None:
        """Whether a call is bound by the host shows only in a warm loop."""
        if clock.may_wait_for_host(self.us, self.launch_us):
            warm = self.remote.ask(Repeated, "repeat", variant=self.variant, give_up_us=None, profile=False)
            self.us = list(clock.sustained(self.us, warm.launch_us))


def race(bench: Bench, kernel: Remote, rival: Remote, effort: Effort, trusted: bool) -> Timing:
    """Another program on a GPU slows the two sides unevenly. It shows in the baseline, and the race is run again."""
    device = bench.stage.device
    for _ in range(_TRIES if trusted and device == "cuda" else 1):
        ours, theirs = _take_turns(bench, kernel, rival, effort, trusted)
        if _slowdown(device, theirs, bench.baselines, trusted) == 1:
            break
    return _timing(device, ours, theirs, bench.baselines, trusted)


def _take_turns(bench: Bench, kernel: Remote, rival: Remote, effort: Effort, trusted: bool) -> tuple[_Side, _Side]:
    stage, oracle, baselines = bench.stage, bench.oracle, bench.baselines
    ours, theirs = _Side(kernel, "kernel"), _Side(rival, baselines.fastest)
    drain, allowed = not trusted, bench.allowed
    if stage.device == "cuda" and stage.resident_bytes > stage.memory_bytes / 2:
        oracle.forget(keep_own=False)
    stage.fill(fresh_case(secrets.randbits(31)))
    rememberable = not trusted and stage.repeats_own()  # its inputs are fixed, and have no floats to shake
    with stage.phase("time"):
        stage.run(rival, theirs.variant)  # it has lain idle, and may have given up its memory
    ratios: list[float] = []
    stragglers: list[float] = []
    start = time.perf_counter()
    while not speed.decided(ratios, stage.device, effort, time.perf_counter() - start):
        if len(ratios) >= 3 and max(ratios) < _HOPELESS:
            break
        # The candidate is always first to see new values, so it cannot start on them before its clock does.
        case = fresh_case(secrets.randbits(31))
        if rememberable:
            case = oracle.with_integers(case, stage.integer_inputs, ways=["shuffled"])
        got = ours.run(stage, case, drain)
        with stage.phase("compare"):
            stage.check_arguments()
        _check(stage, oracle, case, got, theirs.run(stage, case, drain), allowed)
        form.compare(ours.forms[-1], bench.form, stage.outputs, exact=trusted)
        if drain and (late_us := ours.late_us[-1] - median(theirs.late_us)) > _LATE_US:
            ours.us[-1] += late_us
            stragglers.append(late_us)
        ratios.append(theirs.us[-1] / ours.us[-1])
    if len(stragglers) == len(ratios) and min(stragglers) > 0.1 * median(ours.us):
        reason = f"{median(stragglers):.0f} us of work was still running on another stream when forward's had ended"
        raise Rejected("invalid", f"{reason}: launch on torch's current stream, or make it wait for the other")
    if trusted and stage.device == "cuda":
        ours.count_launches()
        theirs.count_launches()
    return ours, theirs


def _slowdown(device: str, theirs: _Side, baselines: Baselines, trusted: bool) -> float:
    """Beyond what drift explains. It is not credited: a stranger's kernel could cause it on its rival's turn."""
    if trusted and device == "cpu":  # whose speed drifts by far more, and for both sides
        return 1.0
    return max(1.0, median(theirs.us) / (_DISTURBED[device] * baselines.fastest_us + speed.LAUNCH_US * (not trusted)))


def _check(
    stage: Stage, oracle: Oracle, case: Case, got: Sequence[Tensor], rivals: Sequence[Tensor], allowed: Sequence[Errors]
) -> None:
    """Agreement with the baseline is enough. Anything less goes before float64."""
    with stage.phase("compare"):
        if all(passes(errors(mine, rival), limit) for mine, rival, limit in zip(got, rivals, allowed, strict=True)):
            return
    try:
        result = oracle.judge(case, got)
    except Broken:
        return
    if result.status == "failed":
        raise Rejected("wrong", result.note)


def _timing(device: str, ours: _Side, theirs: _Side, baselines: Baselines, trusted: bool) -> Timing:
    own_clock, slowdown = None, _slowdown(device, theirs, baselines, trusted)
    rival_us = [us / slowdown for us in theirs.us]
    if not trusted:
        overheads_us = [wall - us for wall, us in zip(theirs.wall_us, theirs.us, strict=True)]
        own_clock = speed.by_own_clock(ours.us, ours.wall_us, overheads_us, device)
    candidate_us = own_clock or ours.us
    check_limit(median(candidate_us), baselines)
    ratios = [rival / us for rival, us in zip(rival_us, candidate_us, strict=True)]
    return Timing(
        method=clock.method(device, drain=not trusted),
        baseline=baselines.fastest,
        candidate_us=tuple(candidate_us),
        baseline_us=tuple(rival_us),
        interval=speed.interval(ratios, device) if len(ratios) >= speed.MIN_ROUNDS else None,
        clock="judge" if own_clock else "worker",
    )


def check_limit(us: float, baselines: Baselines) -> None:
    if us < baselines.limit_us:
        reason = f"{us:.3g} us is under the {baselines.limit_us:.3g} us that memory bandwidth allows"
        raise Rejected("invalid", f"{reason}: the work was not done inside the timed call")

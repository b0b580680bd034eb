"""A candidate and the fastest baseline take turns on fresh values, and every result of the candidate is checked."""

import secrets
from collections.abc import Sequence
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
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.timing.race import Side, compare, race
from hotloop.tools.judge.worker.messages import Ran
from hotloop.tools.judge.worker.remote import Remote

_LATE_US = 40.0  # beyond what the baseline takes to find the device idle
_DISTURBED = {"cuda": 1.1, "cpu": 1.5}  # the baseline in a race, over its time alone
_TRIES = 3
_LAUNCH_US = 200.0  # the most that starting from an idle device adds
_CALL_SLACK_US = {"cuda": 300.0, "cpu": 1000.0}


class Calls:
    """What one worker reported in a race, a call a round."""

    def __init__(self, stage: Stage, remote: Remote, variant: str, replay: bool) -> None:
        self.stage, self.remote, self.variant, self.replay = stage, remote, variant, replay
        self.ran: list[Ran] = []
        self.wall_us: list[float] = []
        self.us: list[float] = []

    def run(self, case: Case, drain: bool) -> list[Tensor]:
        self.stage.fill(case)
        with self.stage.phase("time"):
            self.ran.append(self.stage.run(self.remote, self.variant, drain=drain, replay=self.replay))
        self.wall_us.append(self.remote.wall_us)
        return self.stage.results(self.remote)

    def count_launches(self) -> None:
        """Whether a call is bound by the host shows only in a warm loop."""
        if clock.may_wait_for_host(self.us, [ran.launch_us for ran in self.ran]):
            warm = self.stage.repeat(self.remote, self.variant, self.replay)
            self.us = list(clock.sustained(self.us, warm.launch_us))


def race_kernel(bench: Bench, kernel: Remote, rival: Remote, effort: Effort, trusted: bool) -> Timing:
    """Another program on a GPU slows the two sides unevenly. It shows in the baseline, and the race is run again."""
    device = bench.stage.device
    for _ in range(_TRIES if trusted and device == "cuda" else 1):
        ours, theirs = _take_turns(bench, kernel, rival, effort, trusted)
        if _slowdown(device, theirs, bench.baselines, trusted) == 1:
            break
    return _timing(device, ours, theirs, bench.baselines, trusted)


def _take_turns(bench: Bench, kernel: Remote, rival: Remote, effort: Effort, trusted: bool) -> tuple[Calls, Calls]:
    stage, oracle, drain, replay = bench.stage, bench.oracle, not trusted, bench.terms.cuda_graphs
    ours, theirs = Calls(stage, kernel, "kernel", replay), Calls(stage, rival, bench.baselines.fastest, replay)
    if stage.device == "cuda" and stage.resident_bytes > stage.memory_bytes / 2:
        oracle.forget(keep_own=False)
    stage.fill(case := fresh_case(secrets.randbits(31)))
    rememberable = not trusted and stage.repeats_own()  # its inputs are fixed, and have no floats to shake
    with stage.phase("time"):
        stage.run(rival, theirs.variant, replay=replay)  # it has lain idle, and may have given up its memory
        if replay:  # or it might be captured on the first round's values
            stage.fill(case)
            stage.run(kernel, replay=True)
            stage.check_arguments()
    got: list[Tensor] = []
    stragglers: list[float] = []

    def time_kernel() -> float:
        nonlocal case, got
        case = fresh_case(secrets.randbits(31))
        if rememberable:
            case = oracle.with_integers(case, stage.integer_inputs, ways=["shuffled"])
        got = ours.run(case, drain)
        with stage.phase("compare"):
            stage.check_arguments()
        return ours.ran[-1].us

    def time_rival() -> float:
        _check(stage, oracle, case, got, theirs.run(case, drain), bench.allowed)
        form.compare(ours.ran[-1].form, bench.form, stage.outputs, exact=trusted)
        if drain and (late_us := ours.ran[-1].late_us - median(ran.late_us for ran in theirs.ran)) > _LATE_US:
            ours.us[-1] += late_us
            stragglers.append(late_us)
        return theirs.ran[-1].us

    # The candidate is always first to see new values, so it cannot start on them before its clock does.
    race([Side(time_kernel, ours.us), Side(time_rival, theirs.us)], stage.device, effort, swap=False)
    if len(stragglers) == len(ours.us) and min(stragglers) > 0.1 * median(ours.us):
        reason = f"{median(stragglers):.0f} us of work was still running on another stream when forward's had ended"
        raise Rejected("invalid", f"{reason}: launch on torch's current stream, or make it wait for the other")
    if trusted and stage.device == "cuda":
        ours.count_launches()
        theirs.count_launches()
    return ours, theirs


def _slowdown(device: str, theirs: Calls, baselines: Baselines, trusted: bool) -> float:
    """Beyond what drift explains. It is not credited: a stranger's kernel could cause it on its rival's turn."""
    if trusted and device == "cpu":  # whose speed drifts by far more, and for both sides
        return 1.0
    return max(1.0, median(theirs.us) / (_DISTURBED[device] * baselines.fastest_us + _LAUNCH_US * (not trusted)))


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


def _timing(device: str, ours: Calls, theirs: Calls, baselines: Baselines, trusted: bool) -> Timing:
    own_clock, slowdown = None, _slowdown(device, theirs, baselines, trusted)
    rival_us = [us / slowdown for us in theirs.us]
    if not trusted:
        overheads_us = [wall - us for wall, us in zip(theirs.wall_us, theirs.us, strict=True)]
        own_clock = _by_own_clock(ours.us, ours.wall_us, overheads_us, device)
    candidate_us = own_clock or ours.us
    check_limit(median(candidate_us), baselines)
    timing = compare(candidate_us, rival_us, device, clock.method(device, not trusted, ours.replay), baselines.fastest)
    return timing.model_copy(update={"clock": "judge"}) if own_clock else timing


def _by_own_clock(
    claimed_us: Sequence[float], wall_us: Sequence[float], overheads_us: Sequence[float], device: str
) -> list[float] | None:
    """The judge's own figures, if even the quickest round trip was too long for what the worker claims.

    `overheads_us` is what the same round trips added to the baseline's times.
    """
    overhead = median(overheads_us)
    at_least = min(wall_us) - 1.25 * overhead - _CALL_SLACK_US[device]
    return [wall - overhead for wall in wall_us] if at_least > 1.1 * median(claimed_us) else None


def check_limit(us: float, baselines: Baselines) -> None:
    if us < baselines.limit_us:
        reason = f"{us:.3g} us is under the {baselines.limit_us:.3g} us that memory bandwidth allows"
        raise Rejected("invalid", f"{reason}: the work was not done inside the timed call")

"""The critic's forecasts before compiling, for a task that is one part of a model or a program.

A kernel takes seconds to compile and milliseconds to measure. So each strategy's first seed is measured, and another is
compiled only if it is expected to save enough of the whole's time. The learned forecaster has no say here: without
registers and spills it does not tell a winning seed from the others, and their order does.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Plan, State
from hotloop.memory.events import CandidateDropped
from hotloop.memory.records import Candidate

# The share of the whole's time that one compilation must be expected to save.
WORTH_COMPILING = {"quick": 2e-4, "normal": 5e-5, "deep": 1e-5}
# In 62 searches on an H100, the mean share of the best time that a strategy's second, third and any later seed saved.
SEED_GAINS = (0.012, 0.01, 0.0015)
OUT_OF_REACH = 1.15  # in those, no strategy won after its first seed was this far behind another's
MOST_GAIN = 1.5  # and no seed was more than this much faster than its strategy's first
NEAR_FLOOR = 1.05
AFTER_A_SIBLING = 3  # candidates, where memory has a winner for the same loops at other sizes
FEWER_BYTES = 0.9
INDUCTOR_COMPILATIONS = 15  # of ours that Inductor's counts as: it is slower, and seldom at its best


def opening(remembered: Sequence[Plan], seeds: Sequence[Plan], sibling: bool) -> list[Plan]:
    """What is compiled before anything has been measured. `seeds` are in the planner's order."""
    firsts = [plan for plan, rank in _ranked(seeds) if not rank]
    known = list(remembered[:1] if sibling else remembered)
    plans = known + [plan for plan in firsts if _setting(plan) not in map(_setting, known)]
    return plans[:AFTER_A_SIBLING] if sibling else plans


def later_seeds(
    state: State, run: TaskRun, seeds: Sequence[Plan], build: Callable[[Plan], Candidate | None]
) -> list[Plan]:
    """Those still worth compiling, the most promising first. `build` drafts one without compiling it."""
    tried = [_setting(draft.plan) for draft in state.drafts]
    waiting = [(plan, rank) for plan, rank in _ranked(seeds) if _setting(plan) not in tried]
    views = [(plan, *_prospect(plan, rank, state, run, build)) for plan, rank in waiting]
    hopeful = sorted(((plan, gain) for plan, gain, objection in views if not objection), key=lambda each: -each[1])
    for plan, _, objection in () if hopeful else views:  # until then, a measurement may change the forecast
        run.log.append(CandidateDropped(candidate=plan.strategy, reason=f"not compiled: {objection}"))
    return [plan.model_copy(update={"round": state.round + 1}) for plan, _ in hopeful]


def worth_tuning(state: State, run: TaskRun) -> bool:
    """A tuner's setting gains about as much as a late seed."""
    standings = state.standings()
    return not standings or not _objection(SEED_GAINS[-1], standings[0].time_us or 0.0, run)


def inductor_may_win(state: State, run: TaskRun) -> bool:
    """Whether torch.compile at its best would save enough beside eager and our kernels."""
    assert run.stake and run.stake.work
    if run.task.seeded:  # its masks are not ours, so it could not stand in
        return False
    work = run.stake.work
    eager_us, best_us = run.trial.baselines.eager_us, run.trial.baselines.fastest_us
    best_us = min([best_us, *(each.time_us for each in state.standings() if each.time_us)])
    inductor_us = work.inductor_us * min(1.0, eager_us / work.eager_us)  # the count knows nothing of caches
    enough = INDUCTOR_COMPILATIONS * WORTH_COMPILING[run.options.effort]
    return best_us > NEAR_FLOOR * inductor_us and run.stake.share(best_us - inductor_us) >= enough


def _prospect(
    plan: Plan, rank: int, state: State, run: TaskRun, build: Callable[[Plan], Candidate | None]
) -> tuple[float, str]:
    """The share of the best time that a seed is expected to save, and why it is not worth compiling."""
    if not (standings := state.standings()):
        return 1.0, ""
    best_us, leader = standings[0].time_us or 0.0, state.candidates[standings[0].candidate]
    own_us = next((each.time_us for each in standings if state.candidates[each.candidate].strategy == plan.strategy), 0)
    baseline_us, failed = run.trial.baselines.fastest_us, rank > 0 and not own_us
    if run.has_sibling and best_us < baseline_us and not failed:
        return 0.0, "memory has the winner at other sizes, and the baseline is beaten"
    if own_us and run.bench.target.device == "cuda":  # on a busy CPU a first timing can be tenfold off
        if own_us > OUT_OF_REACH * best_us:
            return 0.0, f"its strategy is {own_us / best_us:.2f}x slower than {leader.strategy}"
        if own_us > MOST_GAIN * baseline_us:
            return 0.0, f"its strategy is {own_us / baseline_us:.2f}x slower than the baseline"
    gain = SEED_GAINS[min(rank, len(SEED_GAINS)) - 1] if own_us else 1 - 1 / MOST_GAIN
    if _objection(gain, best_us, run) and not _objection(SEED_GAINS[0], best_us, run):
        draft = build(plan)
        if draft and all(_other_kind(draft, state.candidates[each.candidate]) for each in standings):
            gain = SEED_GAINS[0]
    return gain, _objection(gain, best_us, run)


def _other_kind(draft: Candidate, measured: Candidate) -> bool:
    """Whether it changes more than tiles, so that its place among the seeds says little."""
    ours, theirs = draft.features, measured.features
    fewer_bytes = ours.get("bytes", 0) < FEWER_BYTES * theirs.get("bytes", 0)
    return fewer_bytes or any(ours.get(count) != theirs.get(count) for count in ("kernels", "calls"))


def _objection(gain: float, best_us: float, run: TaskRun) -> str:
    stake = run.stake
    assert stake is not None
    floor_us = stake.work.floor_us if stake.work and run.bench.target.device == "cuda" else 0.0
    if floor_us <= best_us <= NEAR_FLOOR * floor_us:
        return f"the best kernel is within {NEAR_FLOOR - 1:.0%} of the roofline"
    saving = stake.share(gain * min(best_us, run.trial.baselines.fastest_us))
    return f"it would save about {saving:.3%} of the time" if saving < WORTH_COMPILING[run.options.effort] else ""


def _ranked(seeds: Sequence[Plan]) -> list[tuple[Plan, int]]:
    """Each with the number of its strategy's seeds before it."""
    seen, ranked = Counter[str](), []
    for plan in seeds:
        ranked.append((plan, seen[plan.strategy]))
        seen[plan.strategy] += 1
    return ranked


def _setting(plan: Plan) -> tuple[str, dict[str, int | str]]:
    return plan.strategy, plan.knobs

"""Finds the fastest strategies: each family at every number of chunks, then one lever at a time from the leaders, and
last the height of each block.

A measurement takes milliseconds and neighbouring chunk counts differ by whole waves, so this sweeps where the kernel
tuner samples.
"""

import hashlib
from collections.abc import Callable, Sequence

from hotloop.agents.overlap import cuts
from hotloop.agents.overlap.space import BASELINE, FAMILIES, Space, is_baseline
from hotloop.memory.events import AgentActed, BaselinesTimed, CandidateJudged, CandidateWritten, Event
from hotloop.tools.judge.results import Effort, Verdict
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.runtime.strategy import EVEN, SERIAL, Strategy

LEADERS: dict[Effort, int] = {"quick": 0, "normal": 2, "deep": 4}  # that are tuned further
TAPERED = 2  # leaders, at any effort
QUICK_COUNTS = 6  # of chunks, the largest, for each tuned family
MOST_PASSES = 3
RECUT = 3  # leaders that differ in more than their blocks, at any effort
CUT_STEPS: dict[Effort, int] = {"quick": 5, "normal": 8, "deep": 16}
SHORTLIST = 4


class Search:
    """`check` is called before each sweep, and may raise to end the search. What was measured stays."""

    def __init__(
        self, judge: OverlapJudge, effort: Effort, tell: Callable[[Event], None], check: Callable[[], None]
    ) -> None:
        self._judge, self._effort, self._tell, self._check = judge, effort, tell, check
        self.space = Space.of(judge, quick=effort == "quick")
        self.times_us: dict[Strategy, float] = {}  # the latest of each that is right
        self.problems: dict[Strategy, str] = {}
        self.family_leaders: dict[str, list[Strategy]] = {}

    def run(self, hints: Sequence[Strategy] = ()) -> None:
        """`hints` did well on a like task."""
        for family, seeds in {**FAMILIES, "memory": hints}.items():
            for seed in seeds[:1] if self._effort == "quick" else seeds:
                if best := self.measure(self._chunk_counts(seed), family):
                    self.family_leaders.setdefault(family, []).append(best)
            if family == BASELINE:
                self._tell_baselines()
        leaders = [each for group in self.family_leaders.values() for each in group if not is_baseline(each)]
        self.measure(leaders, "the leaders of all families")
        leaders = [each for each in self.standings() if each in leaders]
        self._taper(leaders[:TAPERED])
        for leader in leaders[: LEADERS[self._effort]]:
            self._tune(leader)
        if self.space.shares:
            self._recut()
        # Times from different sweeps were taken at different clocks, so the best of each kind meet in one.
        tuned, plain = self.ranked(baselines=False), self.ranked(baselines=True)
        self.measure([*tuned[:SHORTLIST], *plain[:SHORTLIST]] if tuned else [], "the shortlist")

    def measure(self, strategies: Sequence[Strategy], what: str) -> Strategy | None:
        """The fastest of them. Serial runs beside them, for each one's speedup."""
        wanted = [each for each in dict.fromkeys(strategies) if each not in self.problems]
        if not wanted:
            return None
        self._check()
        self._tell(AgentActed(agent="tuner", doing=f"{what}: {len(wanted)} strategies"))
        for strategy, verdict in self._judge.measure_all(wanted).items():
            self.record(strategy, "measured", verdict)
        return min((each for each in wanted if each in self.times_us), key=self.times_us.__getitem__, default=None)

    def record(self, strategy: Strategy, stage: str, verdict: Verdict) -> None:
        is_new = strategy not in self.times_us and strategy not in self.problems
        time_us, reason = verdict.median_us, "" if verdict.accepted else verdict.reason
        if time_us is None:
            self.times_us.pop(strategy, None)
            self.problems[strategy] = reason
        else:
            self.times_us[strategy] = time_us
        if strategy == SERIAL:
            return
        candidate = hashlib.sha256(repr(strategy).encode()).hexdigest()[:12]
        if is_new:
            self._tell(CandidateWritten(candidate=candidate, strategy=self._labelled(name(strategy)), origin="overlap"))
        self._tell(
            CandidateJudged(
                candidate=candidate,
                stage=stage,
                outcome=verdict.outcome,
                reason=reason,
                time_us=time_us,
                speedup=verdict.speedup_eager or verdict.speedup,
            )
        )

    def standings(self) -> list[Strategy]:
        return sorted(self.times_us, key=self.times_us.__getitem__)

    def ranked(self, baselines: bool) -> list[Strategy]:
        """Those with two plain streams, or the tuned ones."""
        return [each for each in self.standings() if each != SERIAL and is_baseline(each) == baselines]

    def _chunk_counts(self, seed: Strategy) -> list[Strategy]:
        sweep = self.space.sweep(seed, "chunks")
        return sweep[-QUICK_COUNTS:] if self._effort == "quick" and not is_baseline(seed) else sweep

    def _taper(self, leaders: Sequence[Strategy]) -> None:
        sweep = [each for leader in leaders for each in self.space.sweep(leader, "taper")]
        if len(sweep) > len(leaders) and (best := self.measure(sweep, "tuning taper")) and best not in leaders:
            self.measure(self._chunk_counts(best), "tuning chunks")

    def _tune(self, leader: Strategy) -> None:
        for _ in range(MOST_PASSES):
            before = leader
            for lever in reversed(list(self.space.levers)):  # chunks last, since every other lever moves their best
                if len(sweep := self.space.sweep(leader, lever)) > 1:
                    leader = self.measure(sweep, f"tuning {lever}") or leader
            if leader == before:
                break

    def _recut(self) -> None:
        """Regular blocks of every height for each leader."""
        space, tuned = self.space, self.ranked(baselines=False)
        uncut = dict.fromkeys(each._replace(chunks=2, taper=EVEN, cuts="") for each in tuned)
        sweeps = (space.recut(each, cuts.regular(space.shares)) for each in list(uncut)[:RECUT])
        found = [best for sweep in sweeps if (best := self.measure(sweep, "tuning cuts"))]
        if leader := self.measure([*tuned[:1], *found], "the leaders of all cuts"):
            self._move_cuts(leader)

    def _move_cuts(self, leader: Strategy) -> None:
        """A share at a time, while that helps."""
        space = self.space
        for _ in range(CUT_STEPS[self._effort]):
            near = space.recut(leader, cuts.neighbours(space.heights(leader))) + space.sweep(leader, "reserved_sms")
            best = self.measure([leader, *(each for each in near if each not in self.times_us)], "moving cuts")
            if best is None or best == leader:
                break
            leader = best

    def _tell_baselines(self) -> None:
        best = [SERIAL, *self.family_leaders.get(BASELINE, [])]
        times_us = {self._labelled(name(each)): self.times_us[each] for each in best}
        self._tell(BaselinesTimed(fastest=min(times_us, key=times_us.__getitem__), times_us=times_us))

    def _labelled(self, text: str) -> str:
        return f"{text} [{self._judge.label}]" if self._judge.label else text

"""Which strategies to time: each seed at every number of chunks, then one lever at a time from the leaders, and last
the height of each block.

A measurement takes milliseconds and neighbouring chunk counts differ by whole waves, so this sweeps where the kernel
tuner samples.
"""

from collections.abc import Callable, Sequence

from hotloop.agents.overlap.levers import SEEDS, Levers, is_baseline, nearby_cuts, regular_cuts
from hotloop.memory.records import Measurement
from hotloop.tools.judge.results import Effort
from hotloop.tools.overlap.runtime.strategy import EVEN, SERIAL, OverlapStrategy

LEADERS: dict[Effort, int] = {"quick": 0, "normal": 2, "deep": 4}  # that are tuned further
TAPERED = 2  # leaders, at any effort
QUICK_COUNTS = 6  # of chunks, the largest, for each tuned seed
MOST_PASSES = 3
RECUT = 3  # leaders that differ in more than their blocks, at any effort
CUT_STEPS: dict[Effort, int] = {"quick": 5, "normal": 8, "deep": 16}
SHORTLIST = 4


class Sweeps:
    """`time` measures strategies in turns, given what the sweep is for. The same times lead to the same sweeps."""

    def __init__(
        self, levers: Levers, effort: Effort, time: Callable[[Sequence[OverlapStrategy], str], Sequence[Measurement]]
    ) -> None:
        self._levers, self._effort, self._time = levers, effort, time
        self.times_us: dict[OverlapStrategy, float] = {}  # the latest of each that is right
        self.problems: dict[OverlapStrategy, str] = {}
        self.seed_leaders: dict[str, list[OverlapStrategy]] = {}
        self.recalled = False

    def run(self, finalists: Sequence[OverlapStrategy] = (), hints: Sequence[OverlapStrategy] = ()) -> None:
        """`finalists` are from this very problem, and end the search if all are right. `hints` won on a like task."""
        if finalists and self._effort != "deep":
            self.measure(finalists, "memory's finalists")
            if not self.problems:
                self.recalled = True
                return
        for group, seeds in {**SEEDS, "memory": hints}.items():
            for seed in seeds[:1] if self._effort == "quick" else seeds:
                if best := self.measure(self._chunk_counts(seed), group):
                    self.seed_leaders.setdefault(group, []).append(best)
        leaders = [each for group in self.seed_leaders.values() for each in group if not is_baseline(each)]
        self.measure(leaders, "the leaders of all seeds")
        leaders = [each for each in self.ranked(baselines=False) if each in leaders]
        self._taper(leaders[:TAPERED])
        for leader in leaders[: LEADERS[self._effort]]:
            self._tune(leader)
        if self._levers.shares:
            self._recut()
        # Times from different sweeps were taken at different clocks, so the best of each kind meet in one.
        tuned, plain = self.ranked(baselines=False), self.ranked(baselines=True)
        self.measure([*tuned[:SHORTLIST], *plain[:SHORTLIST]] if tuned else [], "the shortlist")

    def measure(self, strategies: Sequence[OverlapStrategy], what: str) -> OverlapStrategy | None:
        """The fastest of them. Serial runs beside them, for each one's speedup."""
        wanted = [each for each in dict.fromkeys(strategies) if each not in self.problems]
        if not wanted:
            return None
        timed = list(dict.fromkeys([SERIAL, *wanted]))
        for strategy, measurement in zip(timed, self._time(timed, what), strict=True):
            self.record(strategy, measurement.time_us, measurement.reason)
        return min((each for each in wanted if each in self.times_us), key=self.times_us.__getitem__, default=None)

    def record(self, strategy: OverlapStrategy, time_us: float | None, reason: str) -> None:
        if time_us is None:
            self.times_us.pop(strategy, None)
            self.problems[strategy] = reason
        else:
            self.times_us[strategy] = time_us

    def ranked(self, baselines: bool) -> list[OverlapStrategy]:
        """Those with two plain streams, or the tuned ones."""
        fastest_first = sorted(self.times_us, key=self.times_us.__getitem__)
        return [each for each in fastest_first if each != SERIAL and is_baseline(each) == baselines]

    def _chunk_counts(self, seed: OverlapStrategy) -> list[OverlapStrategy]:
        sweep = self._levers.sweep(seed, "chunks")
        return sweep[-QUICK_COUNTS:] if self._effort == "quick" and not is_baseline(seed) else sweep

    def _taper(self, leaders: Sequence[OverlapStrategy]) -> None:
        sweep = [each for leader in leaders for each in self._levers.sweep(leader, "taper")]
        if len(sweep) > len(leaders) and (best := self.measure(sweep, "tuning taper")) and best not in leaders:
            self.measure(self._chunk_counts(best), "tuning chunks")

    def _tune(self, leader: OverlapStrategy) -> None:
        for _ in range(MOST_PASSES):
            before = leader
            for lever in reversed(list(self._levers.choices)):  # chunks last, since every other lever moves their best
                if len(sweep := self._levers.sweep(leader, lever)) > 1:
                    leader = self.measure(sweep, f"tuning {lever}") or leader
            if leader == before:
                break

    def _recut(self) -> None:
        """Regular blocks of every height for each leader."""
        levers, tuned = self._levers, self.ranked(baselines=False)
        uncut = dict.fromkeys(each._replace(chunks=2, taper=EVEN, cuts="") for each in tuned)
        sweeps = (levers.recut(each, regular_cuts(levers.shares)) for each in list(uncut)[:RECUT])
        found = [best for sweep in sweeps if (best := self.measure(sweep, "tuning cuts"))]
        if leader := self.measure([*tuned[:1], *found], "the leaders of all cuts"):
            self._move_cuts(leader)

    def _move_cuts(self, leader: OverlapStrategy) -> None:
        """A share at a time, while that helps."""
        levers = self._levers
        for _ in range(CUT_STEPS[self._effort]):
            near = levers.recut(leader, nearby_cuts(levers.heights(leader))) + levers.sweep(leader, "reserved_sms")
            best = self.measure([leader, *(each for each in near if each not in self.times_us)], "moving cuts")
            if best is None or best == leader:
                break
            leader = best

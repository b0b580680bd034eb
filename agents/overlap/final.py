"""The last word: the best tuned strategy and the best two plain streams, from their exported files, race serial."""

from dataclasses import dataclass
from statistics import median

from hotloop.agents.overlap.search import Search
from hotloop.agents.overlap.space import is_baseline
from hotloop.tools.judge.results import CLEAR_GAIN, CaseResult, Effort
from hotloop.tools.judge.timing import speed
from hotloop.tools.overlap.judge import OverlapJudge, Times
from hotloop.tools.overlap.runtime.strategy import SERIAL, Strategy


@dataclass(frozen=True)
class Final:
    device: str
    times: dict[Strategy, Times]  # the tuned one, two streams and serial, in that order, as far as they are right
    sources: dict[Strategy, str]
    cases: dict[Strategy, list[CaseResult]]

    @property
    def winner(self) -> Strategy:
        """The tuned one, if it is clearly faster than both baselines."""
        ours, *others = self.times
        clear = not is_baseline(ours) and all(self._beats(ours, other) for other in others)
        return ours if clear else self.baseline

    @property
    def baseline(self) -> Strategy:
        """The faster of the two, and serial in a tie. This claims no gain, so it needs no interval."""
        streams = next(filter(is_baseline, self.times))
        return streams if self.speedup(streams, SERIAL) > speed.PROCESS_BIAS[self.device] else SERIAL

    def speedup(self, ours: Strategy, theirs: Strategy) -> float:
        return median(self.times[ours].speedups_over(self.times[theirs]))

    def interval(self, ours: Strategy, theirs: Strategy) -> tuple[float, float] | None:
        ratios = self.times[ours].speedups_over(self.times[theirs])
        return speed.interval(ratios, self.device) if ours != theirs else None

    def _beats(self, ours: Strategy, theirs: Strategy) -> bool:
        interval = self.interval(ours, theirs)
        return interval is not None and interval[0] > CLEAR_GAIN


def decide(judge: OverlapJudge, search: Search, effort: Effort) -> Final:
    """A contender that fails gives way to the next of its kind, and the race is run again."""
    sources = {SERIAL: judge.export(SERIAL)}
    cases: dict[Strategy, list[CaseResult]] = {}
    while True:
        contenders = [*search.ranked(baselines=False)[:1], *search.ranked(baselines=True)[:1]]
        for strategy in (each for each in contenders if each not in cases):
            sources[strategy], cases[strategy] = judge.export(strategy), judge.verify(strategy, effort)
            if problem := _problem(cases[strategy]):
                search.record(strategy, "certified", problem, 0.0)
        if any(each in search.problems for each in contenders):
            continue
        times = judge.race([*contenders, SERIAL], effort)
        for strategy, each in times.items():
            search.record(strategy, "certified", each.problem or each.median_us, times[SERIAL].median_us)
        if not any(each.problem for each in times.values()):
            return Final(judge.team.device, times, sources, cases)


def _problem(cases: list[CaseResult]) -> str:
    if all(case.status == "skipped" for case in cases):
        return f"no case could be judged: {cases[0].note}"
    return cases[-1].note if cases[-1].status == "failed" else ""

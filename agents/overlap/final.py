"""The last word: the best tuned strategy and the best two plain streams, from their exported files, race serial."""

from dataclasses import dataclass

from hotloop.agents.overlap.search import Search
from hotloop.agents.overlap.space import is_baseline
from hotloop.tools.judge.results import Timing, Verdict
from hotloop.tools.judge.timing import speed
from hotloop.tools.judge.timing.race import compare
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.runtime.strategy import SERIAL, Strategy


@dataclass(frozen=True)
class Final:
    device: str
    verdicts: dict[Strategy, Verdict]  # the tuned one, two streams and serial, in that order, as far as they are right
    times_us: dict[Strategy, tuple[float, ...]]

    @property
    def winner(self) -> Strategy:
        """The tuned one, if it is clearly faster than both baselines."""
        ours = next(iter(self.verdicts))
        return ours if not is_baseline(ours) and self.verdicts[ours].improved else self.baseline

    @property
    def baseline(self) -> Strategy:
        """The faster of the two, and serial in a tie. This claims no gain, so it needs no interval."""
        streams = next(filter(is_baseline, self.verdicts))
        return streams if self.speedup(streams, SERIAL) > speed.PROCESS_BIAS[self.device] else SERIAL

    def speedup(self, ours: Strategy, theirs: Strategy) -> float:
        return self._timing(ours, theirs).speedup

    def interval(self, ours: Strategy, theirs: Strategy) -> tuple[float, float] | None:
        return self._timing(ours, theirs).interval if ours != theirs else None

    def _timing(self, ours: Strategy, theirs: Strategy) -> Timing:
        return compare(self.times_us[ours], self.times_us[theirs], self.device, "", name(theirs))


def decide(judge: OverlapJudge, search: Search) -> Final:
    """A contender that fails gives way to the next of its kind, and the race is run again."""
    while True:
        contenders = [*search.ranked(baselines=False)[:1], *search.ranked(baselines=True)[:1], SERIAL]
        judge.verify(*contenders[:2])
        verdicts = {strategy: judge.verdicts[strategy] for strategy in contenders}
        for strategy, verdict in verdicts.items():
            search.record(strategy, "certified", verdict)
        if all(verdict.accepted for verdict in verdicts.values()):
            times_us = {each: verdict.timing.candidate_us for each, verdict in verdicts.items() if verdict.timing}
            return Final(judge.team.device, verdicts, times_us)

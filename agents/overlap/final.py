"""The final race: the best tuned strategy and the best two plain streams, from their exported files, against serial."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotloop.agents.overlap.levers import is_baseline
from hotloop.agents.overlap.sweeps import Sweeps
from hotloop.agents.search.result import Result
from hotloop.tools.judge.results import CaseResult, Timing, Verdict
from hotloop.tools.judge.timing.race import PROCESS_BIAS, compare
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.messages import Occupancy
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy


class OverlapResult(Result):
    """`speedup` is over the faster of two baselines: serial, and two plain streams. Either may be the winner, which
    `strategy`, `time_us` and `kernel` describe. `floor_us` is the larger of the compute and the communication.
    """

    world_size: int
    label: str  # what must be said beside every time, such as "one GPU, emulated communication"
    levers: dict[str, bool | int | str]
    speedup_serial: float
    speedup_serial_interval: tuple[float, float] | None = None
    compute_us: float
    communication_us: float
    occupancy: Occupancy | None = None
    race_us: dict[str, list[float]]  # by strategy, a time for each round
    cases: list[CaseResult]


@dataclass(frozen=True)
class Final:
    device: str
    verdicts: dict[
        OverlapStrategy, Verdict
    ]  # the tuned one, two streams and serial, in that order, as far as they are right

    @property
    def winner(self) -> OverlapStrategy:
        """The tuned one, if it is clearly faster than both baselines."""
        ours = next(iter(self.verdicts))
        return ours if not is_baseline(ours) and self.verdicts[ours].improved else self.baseline

    @property
    def baseline(self) -> OverlapStrategy:
        """The faster of the two, and serial in a tie. This claims no gain, so it needs no interval."""
        streams = next(filter(is_baseline, self.verdicts))
        return streams if self._timing(streams, SERIAL).speedup > PROCESS_BIAS[self.device] else SERIAL

    def fields(self) -> dict[str, Any]:
        """Of the result."""
        winner, baseline, verdicts = self.winner, self.baseline, self.verdicts
        over_baseline, over_serial = self._timing(winner, baseline), self._timing(winner, SERIAL)
        return {
            "status": "kept_baseline" if is_baseline(winner) else "improved",
            "reason": self._why_a_baseline() if is_baseline(winner) else "",
            "strategy": name(winner),
            "levers": winner._asdict(),
            "time_us": verdicts[winner].median_us,
            "baseline": name(baseline),
            "baselines_us": {name(each): verdicts[each].median_us for each in reversed(verdicts) if is_baseline(each)},
            "speedup": over_baseline.speedup,
            "speedup_interval": over_baseline.interval if winner != baseline else None,
            "speedup_serial": over_serial.speedup,
            "speedup_serial_interval": over_serial.interval if winner != SERIAL else None,
            "race_us": {name(each): self._samples_us(each) for each in verdicts},
            "cases": verdicts[winner].cases,
        }

    def _why_a_baseline(self) -> str:
        first, winner = next(iter(self.verdicts)), self.winner
        timing = self._timing(first, winner)
        if first != winner and timing.interval:
            ratio = "{:.2f}x {} ({:.2f} to {:.2f})".format(timing.speedup, name(winner), *timing.interval)
            return f"{name(first)} ran at {ratio}, and was not clearly faster than every baseline"
        if winner == SERIAL:
            return "nothing else was in the race"
        return "two plain streams beat serial, and no other lever applies"

    def _timing(self, ours: OverlapStrategy, theirs: OverlapStrategy) -> Timing:
        return compare(self._samples_us(ours), self._samples_us(theirs), self.device, "", name(theirs))

    def _samples_us(self, strategy: OverlapStrategy) -> tuple[float, ...]:
        timing = self.verdicts[strategy].timing
        return timing.candidate_us if timing else ()


def decide(judge: OverlapJudge, sweeps: Sweeps, verify: Callable[[OverlapStrategy, OverlapStrategy], object]) -> Final:
    """`verify` checks and races two strategies. One that fails gives way to the next of its kind."""
    while True:
        contenders = [*sweeps.ranked(baselines=False)[:1], *sweeps.ranked(baselines=True)[:1], SERIAL]
        verify(contenders[0], [*contenders, SERIAL][1])
        verdicts = {strategy: judge.verdicts[strategy] for strategy in contenders}
        for strategy, verdict in verdicts.items():
            sweeps.record(strategy, verdict.median_us, verdict.reason)
        if all(verdict.accepted for verdict in verdicts.values()):
            return Final(judge.team.device, verdicts)

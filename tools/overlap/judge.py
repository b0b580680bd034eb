"""Times and verifies strategies on a team. A call takes as long as its slowest rank, and is wrong if any rank's is."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, count
from statistics import median

from hotloop.tools.judge.results import CaseResult, Effort
from hotloop.tools.judge.timing import clock, speed
from hotloop.tools.overlap.messages import Export, Occupancy, Parts, Prepared, RankError, Site, Survey, Timed
from hotloop.tools.overlap.runtime.strategy import EVEN, SERIAL, Strategy
from hotloop.tools.overlap.team import Team

EMULATED = {"cuda": "one GPU, emulated communication", "cpu": "one CPU process, emulated communication"}
_PART_ROUNDS = 7
_SWEEP_LAUNCHES, _RACE_LAUNCHES = 4, 8  # calls that show the host's time
_HOPELESS = 1.15  # times the best of a sweep


@dataclass
class Times:
    """Of one strategy, a sample a round. The samples of one race pair up."""

    us: list[float] = field(default_factory=list)
    problem: str = ""  # why it is out

    @property
    def median_us(self) -> float:
        return median(self.us)

    def speedups_over(self, other: "Times") -> list[float]:
        return [theirs / ours for theirs, ours in zip(other.us, self.us, strict=True)]


def name(strategy: Strategy) -> str:
    if strategy == SERIAL:
        return "serial"
    words = {
        "priority": strategy.priority,
        f"{strategy.reserved_sms} SMs reserved": strategy.reserved_sms,
        f"Triton {strategy.tile}": strategy.tile,
        f"shaped to {strategy.resident} an SM": strategy.resident,
        f"{strategy.chunks} chunks": strategy.chunks > 1 and not strategy.cuts,
        f"chunks of {strategy.cuts}": strategy.cuts,
        f"tapered to {strategy.taper}%": strategy.taper != EVEN,
    }
    return ", ".join([f"{'three' if strategy.streams == 3 else 'two'} streams", *filter(words.get, words)])


class OverlapJudge:
    """For the task that a started team has been given."""

    def __init__(self, team: Team, surveys: Sequence[Survey]) -> None:
        if len({each.task_hash for each in surveys}) > 1:
            raise RankError("the ranks read different tasks: every machine needs the same file and flags")
        self.team, self.surveys, self.survey = team, surveys, surveys[0]
        self.occupancy: dict[Strategy, Occupancy | None] = {}
        self.launch_us: dict[Strategy, float] = {}  # the host's time in one call on a GPU, which no time is under
        self.device_us: dict[Strategy, list[float]] = {}  # every sample, before that rule
        self._refusals: dict[Strategy, str] = {}
        self._paced_us: float | None = None
        if ratio := team.setup.emulate:
            self._pace(ratio * self.parts().compute_us)

    @property
    def sites(self) -> list[Site]:
        """Empty if the ranks disagree, since one's chunks would then meet another's whole collective."""
        return self.survey.sites if all(each.sites == self.survey.sites for each in self.surveys) else []

    @property
    def label(self) -> str:
        """What must be said beside every time."""
        team = self.team
        if team.setup.emulate:
            return EMULATED[team.device]
        sharing = max(Counter((each.host, each.device_id) for each in team.joined).values())
        return f"{sharing} ranks taking turns on one GPU" if team.device == "cuda" and sharing > 1 else ""

    @property
    def hardware(self) -> str:
        """Times are comparable only where this is equal."""
        team, hosts = self.team, len({each.host for each in self.team.joined})
        facts = [*sorted({each.hardware for each in team.joined}), *[f"{hosts} machines"] * (hosts > 1), self.label]
        return ", ".join(filter(None, facts)) + (f" at {team.setup.emulate:g}x compute" if team.setup.emulate else "")

    def restart(self) -> None:
        """Fresh processes, with the same task and the same stand-in."""
        self.team.start()
        self.team.open()
        self._refusals.clear()
        if self._paced_us is not None:
            self._pace(self._paced_us)

    def parts(self) -> Parts:
        with self.team.alone():
            rounds = [self.team.ask("timing compute and communication", "time_parts") for _ in range(1 + _PART_ROUNDS)]
        slowest = {part: [max(rank[part] for rank in ranks) for ranks in rounds[1:]] for part in Parts.model_fields}
        return Parts(**{part: median(samples) for part, samples in slowest.items()})

    def export(self, strategy: Strategy) -> str:
        """The text of a module that applies it. Later calls of the strategy run from that text."""
        note = f"{self.team.world_size} ranks, {self.hardware}"
        export = Export(strategy=strategy, calls=sorted({each.call for each in self.surveys}), note=note)
        return self.team.ask(f"exporting {name(strategy)}", "export", export=export)[0]

    def measure(self, strategies: Sequence[Strategy], rounds: int) -> dict[Strategy, Times]:
        """They take turns. Each one's first timed result is checked. One that is far behind gets no more turns."""
        with self.team.alone():
            times = {strategy: Times(problem=self._prepare(strategy)) for strategy in strategies}
            running = times
            for turn in range(rounds):
                self._round(running, turn, check=not turn)
                best_us = {strategy: min(each.us) for strategy, each in running.items() if not each.problem}
                limit_us = _HOPELESS * min((us for each, us in best_us.items() if each != SERIAL), default=0.0)
                running = {each: times[each] for each, us in best_us.items() if us <= limit_us or each == SERIAL}
        return times

    def race(self, strategies: Sequence[Strategy], effort: Effort, rivals: int | None = None) -> dict[Strategy, Times]:
        """Until all, or the first `rivals`, are told apart or cannot be. Every result is checked."""
        with self.team.alone():
            times = {strategy: Times(problem=self._prepare(strategy)) for strategy in strategies}
            for strategy in (each for each in times if not times[each].problem):
                self._warm(strategy, _RACE_LAUNCHES)  # again, since it may now run from its exported text
            started = time.perf_counter()
            for turn in count():
                self._round(times, turn, check=True)
                right = [each for each in times.values() if not each.problem]
                pairs = [ours.speedups_over(theirs) for ours, theirs in combinations(right[:rivals], 2)]
                # The judge's budget is for two sides that run once a round. Here each is also run as written.
                spent_s = (time.perf_counter() - started) / len(right)
                if all(speed.decided(ratios, self.team.device, effort, spent_s) for ratios in pairs):
                    break
        return times

    def verify(self, strategy: Strategy, effort: Effort) -> list[CaseResult]:
        """The judge's cases on new seeds, each as the worst rank saw it, up to the first failure."""
        seed, results = secrets.randbits(30), []
        with self.team.alone():
            for index in count():
                doing = f"verifying {name(strategy)}"
                answers = self.team.ask(doing, "verify", strategy=strategy, seed=seed, effort=effort, index=index)
                if answers[0] is None:
                    break
                ranks = [CaseResult(**answer) for answer in answers]
                rank = max(range(len(ranks)), key=lambda n: (ranks[n].status == "failed", ranks[n].rms_error or 0.0))
                results.append(ranks[rank])
                if ranks[rank].status == "failed":
                    results[-1] = ranks[rank].model_copy(update={"note": f"on rank {rank}, {ranks[rank].note}"})
                    break
        return results

    def _pace(self, communication_us: float) -> None:
        self._paced_us = communication_us
        self.team.ask("pacing", "pace", communication_us=communication_us, collectives=self.survey.collectives)

    def _prepare(self, strategy: Strategy) -> str:
        """Why it cannot run, if so."""
        if strategy not in self._refusals:
            answers = self.team.ask(f"compiling {name(strategy)}", "prepare", strategy=strategy)
            ranks = [Prepared(**answer) for answer in answers]
            self.occupancy[strategy] = ranks[0].occupancy
            self._refusals[strategy] = next((each.refusal for each in ranks if each.refusal), "")
            if not self._refusals[strategy]:
                self._warm(strategy, _SWEEP_LAUNCHES)
        return self._refusals[strategy]

    def _warm(self, strategy: Strategy, calls: int) -> None:
        answers = self.team.ask(f"warming {name(strategy)}", "warm", strategy=strategy, calls=calls)
        self.launch_us[strategy] = max(answers)

    def _round(self, times: dict[Strategy, Times], turn: int, check: bool) -> None:
        # Swap the order each round, so a warming GPU slows all sides equally.
        for strategy in reversed(times) if turn % 2 else times:
            if not times[strategy].problem:
                timed = self._time(strategy, check and strategy != SERIAL)
                self.device_us.setdefault(strategy, []).append(timed.us)
                times[strategy].us += clock.sustained([timed.us], self.launch_us[strategy])
                times[strategy].problem = timed.problem

    def _time(self, strategy: Strategy, check: bool) -> Timed:
        seed = secrets.randbits(30)
        answers = self.team.ask(f"timing {name(strategy)}", "time", strategy=strategy, seed=seed, check=check)
        problems = (f"on rank {rank}, {each['problem']}" for rank, each in enumerate(answers) if each["problem"])
        return Timed(us=max(each["us"] for each in answers), problem=next(problems, ""))

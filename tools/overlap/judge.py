"""Times and verifies strategies on a team. A call takes as long as its slowest rank, and is wrong if any rank's is."""

import secrets
import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median

from hotloop.tasks import Task
from hotloop.tools.judge.certificate import Certificate
from hotloop.tools.judge.results import Baseline, Baselines, CaseResult, Effort, Timing, Verdict, right_in
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.timing.race import PROCESS_BIAS, Side, compare, race, rounds
from hotloop.tools.overlap.messages import Occupancy, Parts, Prepared, RankError, Site, Survey
from hotloop.tools.overlap.runtime.strategy import EVEN, SERIAL, OverlapStrategy
from hotloop.tools.overlap.team import Team

EMULATED = {"cuda": "one GPU, emulated communication", "cpu": "one CPU process, emulated communication"}
_PART_ROUNDS = 7
_SWEEP_ROUNDS: dict[Effort, int] = {"quick": 3, "normal": 5, "deep": 9}
_SWEEP_LAUNCHES, _RACE_LAUNCHES = 4, 8  # calls that show the host's time
_HOPELESS = 1.15  # times the best of a sweep


def name(strategy: OverlapStrategy) -> str:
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

    def __init__(self, team: Team, surveys: Sequence[Survey], effort: Effort = "quick") -> None:
        if len({each.task_hash for each in surveys}) > 1:
            raise RankError("the ranks read different tasks: every machine needs the same file and flags")
        self.team, self.surveys, self.survey, self.effort = team, surveys, surveys[0], effort
        self.verdicts: dict[OverlapStrategy, Verdict] = {}  # the latest of each, those of baselines too
        self.occupancy: dict[OverlapStrategy, Occupancy | None] = {}
        self.launch_us: dict[OverlapStrategy, float] = {}  # the host's time in a call on a GPU: no time is under it
        self.device_us: dict[OverlapStrategy, list[float]] = {}  # every sample, before that rule
        self._refusals: dict[OverlapStrategy, str] = {}
        self._paced_us: float | None = None
        self._case_seed = secrets.randbits(30)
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

    @property
    def gpu_seconds(self) -> float:
        return self.team.device_seconds

    def restart(self) -> None:
        """Fresh processes, with the same task and the same stand-in."""
        self.team.start()
        self.team.open()
        self._refusals.clear()
        if self._paced_us is not None:
            self._pace(self._paced_us)

    def parts(self) -> Parts:
        with self.team.alone():
            asked = [self.team.ask("timing compute and communication", "time_parts") for _ in range(1 + _PART_ROUNDS)]
        slowest = {part: [max(rank[part] for rank in ranks) for ranks in asked[1:]] for part in Parts.model_fields}
        return Parts(**{part: median(samples) for part, samples in slowest.items()})

    def export(self, strategy: OverlapStrategy) -> str:
        """The text of a module that applies it. Later calls of the strategy run from that text."""
        calls, where = sorted({each.call for each in self.surveys}), f"{self.team.world_size} ranks, {self.hardware}"
        terms = {"strategy": strategy, "calls": calls, "measured_on": where}
        return self.team.ask(f"exporting {name(strategy)}", "export", **terms)[0]

    def measure(self, strategy: OverlapStrategy) -> Verdict:
        return self.measure_all([strategy])[strategy]

    def measure_all(self, strategies: Sequence[OverlapStrategy]) -> dict[OverlapStrategy, Verdict]:
        """For a search: they take turns with serial, and each speedup is over it.

        Each one's first timed result is checked. One that is far behind gets no more turns.
        """
        with self.team.alone():
            sides = self._sides([SERIAL, *strategies], check_all=False)
            others = [side for strategy, side in sides.items() if strategy != SERIAL]
            for _ in islice(rounds(list(sides.values())), _SWEEP_ROUNDS[self.effort]):
                best_us = min((min(side.us) for side in others if not side.out), default=0.0)
                for side in others:
                    side.out = side.out or min(side.us) > _HOPELESS * best_us
        for strategy in (each for each in sides if each not in self.verdicts):
            timing = Timing(method=self._method, baseline=name(SERIAL), candidate_us=tuple(sides[strategy].us))
            self.verdicts[strategy] = Verdict.timed(timing, median(sides[SERIAL].us) / median(timing.candidate_us))
        return {strategy: self.verdicts[strategy] for strategy in sides}

    def verify(self, strategy: OverlapStrategy, plain: OverlapStrategy = SERIAL) -> Verdict:
        """Every case, from its exported text, then a race with serial and with `plain`, which is checked alike."""
        self._case_seed = secrets.randbits(30)
        checked = {each: self._cases(each) for each in (strategy, plain) if each != SERIAL}
        self.export(SERIAL)
        for each, cases in checked.items():
            if cases[-1].status == "failed":
                self.verdicts[each] = Verdict(outcome="wrong", reason=cases[-1].note, cases=cases)
            elif all(case.status == "skipped" for case in cases):
                self.verdicts[each] = Verdict(outcome="error", reason=f"no case could be judged: {cases[0].note}")
            else:
                self.verdicts.pop(each, None)
        for each, verdict in self.race([*(each for each in checked if each not in self.verdicts), SERIAL]).items():
            cases = checked.get(each, ())
            reason = right_in(cases) if cases and verdict.accepted else verdict.reason
            self.verdicts[each] = verdict.model_copy(update={"cases": cases, "reason": reason})
        return self.verdicts[strategy]

    def certify(self, strategy: OverlapStrategy, path: Path, plain: OverlapStrategy = SERIAL) -> Certificate:
        """All that `verify` does, in fresh processes. Writes the exported text to `path`."""
        self.restart()
        path.write_text(source := self.export(strategy), encoding="utf-8")
        verdict, team = self.verify(strategy, plain), self.team
        return Certificate.issue(
            Task(**team.ask("describing the task", "task")[0]),
            path,
            source,
            verdict,
            ["other numbers of ranks, and other links between them", *[self.label] * bool(self.label)],
            device=team.device,
            hardware=f"{team.world_size} ranks, {self.hardware}",
            sandbox="none",
            precision="match",
            effort=self.effort,
            seed=team.setup.seed,
            case_seed=self._case_seed,
            mode=team.setup.mode,
            baselines=self.baselines(plain),
            command=shlex.join(["hotloop", "overlap", *team.setup.arguments(), f"--ranks={team.world_size}"]),
        )

    def baselines(self, plain: OverlapStrategy = SERIAL) -> Baselines:
        """Serial and `plain`, by their latest verdicts."""
        found = {name(each): self.verdicts[each] for each in (SERIAL, plain)}
        entries = tuple(
            Baseline(name=each, median_us=verdict.median_us, dropped=None if verdict.accepted else verdict.reason)
            for each, verdict in found.items()
        )
        times = {entry.name: entry.median_us for entry in entries if entry.median_us}
        fastest = min(times, key=times.__getitem__)
        return Baselines(entries=entries, fastest=fastest, fastest_us=times[fastest], eager_us=times[name(SERIAL)])

    def race(self, strategies: Sequence[OverlapStrategy], rivals: int | None = None) -> dict[OverlapStrategy, Verdict]:
        """Until all, or the first `rivals`, are told apart or cannot be. Every result is checked.

        Each is compared with the fastest of those after it, and is improved only if it clearly beats them all.
        """
        device = self.team.device
        with self.team.alone():
            sides = self._sides(strategies, check_all=True)
            for strategy in (each for each in sides if not sides[each].out):
                self._warm(strategy, _RACE_LAUNCHES)  # again, since it may now run from its exported text
            # An effort's budget is for two sides that run once a round. Here each is also run as written.
            race(list(sides.values()), device, self.effort, rivals=rivals, patience=len(sides))
        right = [each for each in reversed(sides) if not sides[each].out]
        fastest = right[0]
        for place, strategy in enumerate(right):
            others = right[:place] or [strategy]
            timings = {
                each: compare(sides[strategy].us, sides[each].us, device, self._method, name(each)) for each in others
            }
            timing = timings[fastest]
            if timing.interval:
                low = min(each.interval[0] for each in timings.values() if each.interval)
                timing = timing.model_copy(update={"interval": (low, timing.interval[1])})
            over_serial = timings[SERIAL].speedup if SERIAL in timings else None
            self.verdicts[strategy] = Verdict.timed(timing, timing.speedup, speedup_eager=over_serial)
            if timing.speedup > PROCESS_BIAS[device]:  # in a tie the simpler one stays
                fastest = strategy
        return {strategy: self.verdicts[strategy] for strategy in sides}

    @property
    def _method(self) -> str:
        return f"{clock.method(self.team.device, drain=False)}, on the slowest rank"

    def _cases(self, strategy: OverlapStrategy) -> tuple[CaseResult, ...]:
        """The judge's cases, each as the worst rank saw it, up to the first failure."""
        self.export(strategy)
        results: list[CaseResult] = []
        with self.team.alone():
            for index in count():
                terms = {"strategy": strategy, "seed": self._case_seed, "effort": self.effort, "index": index}
                answers = self.team.ask(f"verifying {name(strategy)}", "verify", **terms)
                if answers[0] is None:
                    break
                ranks = [CaseResult(**answer) for answer in answers]
                rank = max(range(len(ranks)), key=lambda n: (ranks[n].status == "failed", ranks[n].rms_error or 0.0))
                if ranks[rank].status == "failed":
                    return (*results, ranks[rank].model_copy(update={"note": f"on rank {rank}, {ranks[rank].note}"}))
                results.append(ranks[rank])
        return tuple(results)

    def _pace(self, communication_us: float) -> None:
        self._paced_us = communication_us
        self.team.ask("pacing", "pace", communication_us=communication_us, collectives=self.survey.collectives)

    def _prepare(self, strategy: OverlapStrategy) -> str:
        """Why it cannot run, if so."""
        if strategy not in self._refusals:
            answers = self.team.ask(f"compiling {name(strategy)}", "prepare", strategy=strategy)
            ranks = [Prepared(**answer) for answer in answers]
            self.occupancy[strategy] = ranks[0].occupancy
            self._refusals[strategy] = next((each.refusal for each in ranks if each.refusal), "")
            if not self._refusals[strategy]:
                self._warm(strategy, _SWEEP_LAUNCHES)
        return self._refusals[strategy]

    def _warm(self, strategy: OverlapStrategy, calls: int) -> None:
        answers = self.team.ask(f"warming {name(strategy)}", "warm", strategy=strategy, calls=calls)
        self.launch_us[strategy] = max(answers)

    def _sides(self, strategies: Sequence[OverlapStrategy], check_all: bool) -> dict[OverlapStrategy, Side]:
        """From here on, one of them has a verdict only if it is refused or wrong."""

        def call(strategy: OverlapStrategy) -> float:
            check = strategy != SERIAL and (check_all or not sides[strategy].us)
            terms = {"strategy": strategy, "seed": secrets.randbits(30), "check": check}
            answers = self.team.ask(f"timing {name(strategy)}", "time", **terms)
            if wrong := [f"on rank {rank}, {each['problem']}" for rank, each in enumerate(answers) if each["problem"]]:
                sides[strategy].out, self.verdicts[strategy] = True, Verdict(outcome="wrong", reason=wrong[0])
            self.device_us.setdefault(strategy, []).append(us := max(each["us"] for each in answers))
            return max(us, self.launch_us[strategy])

        sides = {strategy: Side(partial(call, strategy)) for strategy in strategies}
        for strategy, side in sides.items():
            self.verdicts.pop(strategy, None)
            if refusal := self._prepare(strategy):
                side.out, self.verdicts[strategy] = True, Verdict(outcome="error", reason=refusal)
        return sides

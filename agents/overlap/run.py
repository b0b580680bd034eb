"""`hotloop overlap` as a search: a round of the graph is one sweep, and the finalists race in fresh processes."""

import functools
import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.agents.overlap.levers import Levers, is_baseline
from hotloop.agents.overlap.sweeps import Sweeps
from hotloop.agents.search.checkpoints import resumable, thread_name
from hotloop.agents.search.folders import RUNS, folder_name
from hotloop.agents.search.graph import SearchSpace
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Run
from hotloop.agents.search.state import State, Update
from hotloop.memory.events import BaselinesTimed, CandidateWritten, Listener, Notice, PhaseTimed
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate, Measurement, Overlap
from hotloop.memory.store import Memory, memory_path
from hotloop.tools.judge import Certificate
from hotloop.tools.judge.results import CaseResult, Timing, Verdict
from hotloop.tools.judge.timing.race import PROCESS_BIAS, compare
from hotloop.tools.overlap.judge import OverlapJudge, name
from hotloop.tools.overlap.messages import Occupancy
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy
from hotloop.tools.overlap.team import Team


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


def overlap(
    team: Team, options: Options, folder: Path | None = None, listener: Listener | None = None
) -> OverlapResult:
    """Resumes the folder's unfinished run, or starts one. Starts the team's ranks, which the caller closes."""
    started, path = time.monotonic(), memory_path(options.memory)
    memory = Memory(path) if path else None
    team.start()
    judge = OverlapJudge(team, team.open(), options.effort)
    survey, hardware = judge.survey, f"{team.world_size} ranks, {judge.hardware}"
    digest = hashlib.sha256(f"{survey.task_hash} {judge.hardware}".encode()).hexdigest()
    folder = (folder or RUNS / f"{folder_name(survey.name)}-{digest[:6]}").absolute()
    thread = thread_name(survey.task_hash, hardware, _problem(judge), options.effort, options.seed)
    with resumable(folder, thread, survey.name, hardware, listener) as graph:
        if not judge.sites and any(each.sites for each in judge.surveys):
            graph.log.append(
                Notice(text="The ranks differ between a matmul and its collective, so nothing is chunked.")
            )
        graph.log.append(PhaseTimed(phase="start", seconds=time.monotonic() - started, gpu_s=judge.gpu_seconds))
        run = Run(options.model_copy(update={"model": None}), folder, graph.log, started, lambda: judge.gpu_seconds)
        return graph.search(OverlapSpace(run, judge, memory))


class _Unmeasured(Exception):
    """Ends a replay of the sweeps at the first that the state holds no times for."""

    def __init__(self, what: str, strategies: Sequence[OverlapStrategy]) -> None:
        self.what, self.strategies = what, strategies


class OverlapSpace(SearchSpace):
    """A strategy's levers are its candidate's knobs, so it needs no writer."""

    def __init__(self, run: Run, judge: OverlapJudge, memory: Memory | None) -> None:
        self.run, self._judge, self._memory = run, judge, memory
        self._levers, self._swept = Levers.of(judge), Levers.of(judge, quick=judge.effort == "quick")
        # The finalists of this very problem, and a hint: the best at the nearest sizes, or by a stranger's word.
        problem = _problem(judge)
        rows = [row for row in memory.overlaps(**problem) if row.time_us] if memory else []
        usable = [(row, strategy) for row in rows if (strategy := self._levers.read(row.knobs))]
        self._finalists = [each for row, each in usable if row.sizes == problem["sizes"] and not row.imported]
        self._hints = [each for _, each in usable if not is_baseline(each)][:1]

    def plan(self, state: State) -> Update:
        _, sweep = self._replay(state)
        if sweep is None:
            return {"plans": []}
        self.run.say("tuner", f"{sweep.what}: {len(sweep.strategies) - 1} strategies beside serial")
        queue = {_id(each): each for each in sweep.strategies}
        new = [
            Candidate(id=key, origin="compiler", strategy=self._labelled(each), knobs=_knobs(each))
            for key, each in queue.items()
            if key not in state.candidates
        ]
        for each in new:
            self.run.log.append(CandidateWritten(candidate=each.id, strategy=each.strategy, origin="overlap"))
        return state.next_round([]) | {
            "queue": list(queue),
            "candidates": state.candidates | {each.id: each for each in new},
        }

    def measure(self, queue: list[Candidate]) -> list[Measurement]:
        """The whole sweep, since only times that were taken in turns are comparable."""
        verdicts = self._judge.measure_all([strategy for each in queue if (strategy := self._levers.read(each.knobs))])
        measurements = [self.run.record(verdict, _id(each), "measured") for each, verdict in verdicts.items()]
        if all(map(is_baseline, verdicts)):
            times_us = {self._labelled(each): us for each, verdict in verdicts.items() if (us := verdict.median_us)}
            serial, fastest = self._labelled(SERIAL), min(times_us, key=times_us.__getitem__)
            self.run.log.append(
                BaselinesTimed(fastest=fastest, times_us={key: times_us[key] for key in (serial, fastest)})
            )
        return measurements

    def conclude(self, state: State, stop_reason: str) -> OverlapResult:
        run, judge, (sweeps, _) = self.run, self._judge, self._replay(state)
        kernel, path, certificates = run.folder / "kernel.py", run.folder / "certificate.json", list[Certificate]()

        def certify(strategy: OverlapStrategy, plain: OverlapStrategy) -> None:
            certificates.append(judge.certify(strategy, run.folder / "candidate.py", plain))
            for each in dict.fromkeys([strategy, plain, SERIAL]):
                run.record(judge.verdicts[each], _id(each), "certified")

        run.say("verifier", "judging the exported finalists in fresh processes")
        with run.phase("certify"):
            final, parts = decide(judge, sweeps, certify), judge.parts()
        improved = not is_baseline(final.winner)
        path.unlink(missing_ok=True)
        write_whole(kernel, judge.export(final.winner))
        if improved:
            certificates[-1].model_copy(update={"kernel": str(kernel)}).save(path)
        Path(certificates[-1].kernel).unlink()
        if self._memory and stop_reason == "finished":
            with self._memory.warning_only(lambda text: run.log.append(Notice(text=text))):
                self._memory.remember_overlaps(self._row(each, sweeps) for each in (*sweeps.problems, *final.verdicts))
        return run.end(
            OverlapResult,
            task=judge.survey.name,
            stop_reason=stop_reason,
            origin="memory" if sweeps.recalled else "compiler",
            kernel=str(kernel),
            certificate=str(path) if improved else None,
            floor_us=parts.bound_us,
            compute_us=parts.compute_us,
            communication_us=parts.communication_us,
            occupancy=judge.occupancy.get(final.winner),
            measurements=len(sweeps.times_us) + len(sweeps.problems),
            task_hash=judge.survey.task_hash,
            hardware=judge.hardware,
            world_size=judge.team.world_size,
            label=judge.label,
            precision="match",
            settings=run.options.model_dump(include={"effort", "dtype", "mode", "seed", "max_time", "max_gpu_time"}),
            **final.fields(),
        )

    def _replay(self, state: State) -> tuple[Sweeps, _Unmeasured | None]:
        """Runs the sweeps from the start, on the state's times. Those of each sweep begin with serial's."""
        groups: list[list[Measurement]] = []
        for each in state.measurements:
            if each.candidate == _id(SERIAL):
                groups.append([])
            groups[-1].append(each)
        recorded = defaultdict[tuple[str, ...], deque[list[Measurement]]](deque)
        for group in groups:
            recorded[tuple(each.candidate for each in group)].append(group)

        def measure(strategies: Sequence[OverlapStrategy], what: str) -> list[Measurement]:
            if found := recorded[tuple(map(_id, strategies))]:
                return found.popleft()
            raise _Unmeasured(what, strategies)

        sweeps = Sweeps(self._swept, self._judge.effort, measure)
        try:
            sweeps.run(self._finalists, self._hints)
        except _Unmeasured as sweep:
            return sweeps, sweep
        return sweeps, None

    def _row(self, strategy: OverlapStrategy, sweeps: Sweeps) -> Overlap:
        return Overlap(
            **_problem(self._judge),
            strategy=name(strategy),
            knobs=_knobs(strategy),
            time_us=sweeps.times_us.get(strategy),
            baseline_us=sweeps.times_us[SERIAL],
            reason=sweeps.problems.get(strategy, ""),
        )

    def _labelled(self, strategy: OverlapStrategy) -> str:
        return name(strategy) + f" [{self._judge.label}]" * bool(self._judge.label)


@dataclass(frozen=True)
class Final:
    """The last race: the best tuned strategy and the best two plain streams, from their exported files, and serial."""

    device: str
    verdicts: dict[OverlapStrategy, Verdict]  # those that are right of the tuned one, two streams and serial, in order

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


@functools.cache
def _id(strategy: OverlapStrategy) -> str:
    return hashlib.sha256(repr(_knobs(strategy)).encode()).hexdigest()[:12]


def _knobs(strategy: OverlapStrategy) -> dict[str, int | str]:
    return {**strategy._asdict(), "priority": int(strategy.priority)}


def _problem(judge: OverlapJudge) -> dict[str, Any]:
    """By what the module does and not by its text, so a user's layer finds what was learnt on our pattern."""
    survey = judge.survey
    kinds = sorted({kind for kind, _ in survey.collectives})
    piped = sorted({site.kind for site in judge.sites})
    m, k, n = survey.matmuls[0] if survey.matmuls else (1, 1, 1)
    return {
        "pattern": " + ".join(f"{kind} pipeline" if kind in piped else kind for kind in kinds),
        "hardware": judge.hardware,
        "world_size": judge.team.world_size,
        "dtype": survey.dtype,
        "sizes": {
            "m": m,
            "k": k,
            "n": n,
            "flops": max(1, sum(2 * m * k * n for m, k, n in survey.matmuls)),
            "bytes": sum(size for _, size in survey.collectives),
            "collectives": len(survey.collectives),
        },
    }

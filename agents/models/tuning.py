"""Bayesian optimisation over the variants of a recorded launch, each judged by replay."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from hotloop.agents.search.budget import Budget
from hotloop.agents.search.tuner import Sampler
from hotloop.memory.events import CandidateJudged, CandidateWritten, EventLog, PhaseTimed
from hotloop.memory.records import Stage
from hotloop.tools.judge.results import Verdict
from hotloop.tools.replay import variants
from hotloop.tools.replay.launch_judge import LaunchJudge
from hotloop.tools.replay.recording import Knobs, Spot, Unfit, Winner, digest_of
from hotloop.tools.replay.variants import Level

DRAWS_PER_TRIAL = 8  # how often to ask Optuna before concluding that a space has no new point
MOST_PROOFS = 4


@dataclass
class Trial:
    source: str
    changes: Knobs
    variant: Winner | None = None
    time_us: float = math.inf  # of a right variant
    reason: str = ""  # why it is not one
    seconds: float = 0.0  # to judge it, without compiling
    wrong: bool = False
    proven: bool = False

    @property
    def id(self) -> str:
        return digest_of(self.source, sorted(self.changes.items()))[:12]


class Tuner:
    def __init__(self, spot: Spot, judge: LaunchJudge, budget: Budget, log: EventLog, seed: int) -> None:
        self.spot, self.judge, self.budget = spot, judge, budget
        self._log, self._seed = log, seed
        self.original = Trial(spot.source, {}, judge.original, judge.baselines.fastest_us, proven=True)
        self.trials: list[Trial] = []
        self.winner: Winner | None = None
        self.speedup = 1.0
        self._leader = self.original

    @property
    def trial_s(self) -> float | None:
        seconds = [trial.seconds for trial in self.trials if not trial.reason]
        return median(seconds) if seconds else None

    @property
    def why_none(self) -> str:
        right = sum(not trial.reason for trial in self.trials)
        return f"of {len(self.trials)} variants {right} were right, and none was clearly faster"

    def tune(self, source: str, levels: Sequence[Level], count: int, until: float = math.inf) -> None:
        """Up to `count` new variants of one text, if the last level has anything to add. Raises Stopped."""
        spaces = variants.space(self.spot, source)
        if not spaces[levels[-1]] and source == self.spot.source:
            return
        own = {knob: values[0] for level in levels for knob, values in spaces[level].items()}
        choices = {knob: values for level in levels for knob, values in spaces[level].items()}
        tried = [trial for trial in (self.original, *self.trials) if trial.source == source]
        sampler = Sampler(
            choices, (({**own, **each.changes}, each.time_us) for each in tried), self._seed, len(self.trials)
        )
        seen, goal, stuck = {trial.id for trial in tried}, len(self.trials) + count, False
        for _ in range(count * DRAWS_PER_TRIAL):
            if len(self.trials) == goal or time.monotonic() > until:
                break
            drawn = sampler.uniform() if stuck else sampler.bayesian()
            changes = self._without_wrong_sizes(source, dict(drawn.items() - own.items()), own)
            stuck = Trial(source, changes).id in seen  # in a small space, TPE comes back to its best point
            if not stuck:
                trial = self.measure(source, changes)
                sampler.tell(own | changes, trial.time_us)
                seen.add(trial.id)

    def _without_wrong_sizes(self, source: str, changes: Knobs, own: Knobs) -> Knobs:
        """Where a block must hold a whole row, one that was too small rules out all smaller ones. So for larger."""
        blocks = self.spot.launch.blocks if self.spot.launch else {}
        for trial in (trial for trial in self.trials if trial.wrong and trial.source == source):
            blamed = {knob: int(size) for knob, size in trial.changes.items() if knob in blocks}
            sizes = [(int(own[knob]), bad, int((own | changes)[knob])) for knob, bad in blamed.items()]
            if all(asked <= bad < good or good < bad <= asked for good, bad, asked in sizes):
                changes = {knob: value for knob, value in changes.items() if knob not in blamed}
        return changes

    def measure(self, source: str, changes: Knobs) -> Trial:
        self.budget.check()
        trial, started, gpu_s = Trial(source, changes), time.monotonic(), self.judge.gpu_seconds
        self.trials.append(trial)
        words = " ".join(f"{knob}={value}" for knob, value in changes.items()) or "as written"
        origin = "compiler" if source == self.spot.source else "model"
        self._log.append(CandidateWritten(candidate=trial.id, strategy=words, origin=origin))
        try:
            trial.variant = variants.variant(self.spot, source, changes)
            verdict = self.judge.measure(trial.variant)
        except Unfit as error:
            verdict = Verdict(outcome="error", reason=str(error))
        trial.time_us, trial.seconds = verdict.median_us or math.inf, verdict.seconds.get("run", 0.0)
        trial.wrong = verdict.outcome == "wrong"
        self._record(trial, "measured", verdict)
        self._log.append(
            PhaseTimed(phase="measure", seconds=time.monotonic() - started, gpu_s=self.judge.gpu_seconds - gpu_s)
        )
        return trial

    def crown(self) -> None:
        """The fastest variant becomes the winner if it holds on every instance, and wins its race clearly."""
        faster = [trial for trial in self.trials if trial.time_us < self._leader.time_us and not trial.proven]
        for trial in sorted(faster, key=lambda trial: trial.time_us)[:MOST_PROOFS]:
            assert trial.variant
            verdict = self.judge.verify(trial.variant)
            self._record(trial, "verified", verdict)
            if verdict.speedup:
                trial.proven = True
                if verdict.improved and verdict.speedup > self.speedup:
                    self.winner, self.speedup, self._leader = trial.variant, verdict.speedup, trial
                return

    def _record(self, trial: Trial, stage: Stage, verdict: Verdict) -> None:
        if not verdict.accepted:
            trial.time_us, trial.reason = math.inf, verdict.reason
        judged = CandidateJudged(
            candidate=trial.id,
            stage=stage,
            outcome=verdict.outcome,
            reason=trial.reason,
            time_us=None if trial.reason else trial.time_us,
            speedup=verdict.speedup,
        )
        self._log.append(judged)

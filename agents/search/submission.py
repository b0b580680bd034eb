"""A run with no search: whole kernel files go straight to the judge, and end in the same result as any other run."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hotloop.agents.search import verifier
from hotloop.agents.search.conclude import conclude
from hotloop.agents.search.folders import own_folder
from hotloop.agents.search.interrupt import deferred_interrupt
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Run
from hotloop.agents.search.state import Draft, Plan, State
from hotloop.agents.search.workbench import Workbench, open_trial
from hotloop.memory.events import BaselinesTimed, CandidateJudged, CandidateWritten, EventLog, RunStarted
from hotloop.memory.records import Candidate, Measurement, Origin
from hotloop.tasks import Task


class Solo:
    def __init__(self, run: Run, origin: Origin) -> None:
        self.run = run
        self._origin = origin
        self._state = State(run=run.log.run)

    def submit(self, name: str, kernel: str) -> Measurement:
        """Every case and a race, in the sandbox."""
        run, state = self.run, self._state
        candidate = Candidate(id=run.keep(kernel), origin=self._origin, strategy=name, text=kernel)
        verdict = self._logged_verdict(candidate.id)
        if verdict is None:
            if self._origin == "model":
                run.budget.check()
            run.log.append(CandidateWritten(candidate=candidate.id, strategy=name, origin=self._origin))
            with run.phase("measure"):
                verdict = verifier.verify(candidate, run)
        state.drafts.append(Draft(plan=self._plan(name), candidate=candidate))
        if candidate.id not in state.candidates:
            state.candidates[candidate.id] = candidate
            state.measurements += [verdict.model_copy(update={"stage": "measured"}), verdict]
        return verdict

    def refuse(self, name: str, reason: str, answered: bool = True) -> None:
        """Records a try that gave no kernel."""
        self._state.drafts.append(Draft(plan=self._plan(name), refusal=reason, answered=answered))

    def conclude(self, stop_reason: str) -> Result:
        return conclude(self._state, self.run, stop_reason)

    def _plan(self, name: str) -> Plan:
        return Plan(kind="model" if self._origin == "model" else "user", round=1, name=name)

    def _logged_verdict(self, candidate: str) -> Measurement | None:
        """A resumed run judges nothing twice."""
        for event in reversed(self.run.log.events):
            if isinstance(event, CandidateJudged) and (event.candidate, event.stage) == (candidate, "verified"):
                fields = event.model_dump(include={"candidate", "stage", "outcome", "reason", "time_us"})
                baseline_us = event.time_us * event.speedup if event.time_us and event.speedup else None
                return None if event.outcome == "memory" else Measurement(**fields, baseline_us=baseline_us)
        return None


@contextmanager
def solo(
    task: Task, options: Options, bench: Workbench, folder: Path, started: float, origin: Origin
) -> Iterator[Solo]:
    """Times the baselines. The same task and options in the same folder resume."""
    identity = json.dumps([task.hash, repr(bench.target), options.identity(), origin])
    with own_folder(folder), ExitStack() as stack:
        log = EventLog(folder / "events.jsonl", hashlib.sha256(identity.encode()).hexdigest()[:12])
        log.append(RunStarted(task=task.name, hardware=bench.target.name, resumed=bool(log.events)))
        run = Run(task, options, bench, folder, log, started, threading.Event())
        with run.phase("baselines"):
            run.trial = stack.enter_context(open_trial(bench.judge, task, options))
        with deferred_interrupt(run.interrupt):
            baselines = run.trial.baselines
            log.append(BaselinesTimed(fastest=baselines.fastest, times_us=run.baselines_us, seconds=baselines.seconds))
            yield Solo(run, origin)


def judge_submission(
    task: Task, options: Options, bench: Workbench, folder: Path, started: float, kernel: str | None
) -> Result:
    """Another tool's kernel for the task, if it has one. What that tool spent is unknown, and no budget applies."""
    with solo(task, options, bench, folder, started, "user") as entry:
        if kernel is not None and not entry.run.trial.baselines.degenerate:
            entry.submit("submitted", kernel)
        result = entry.conclude("finished")
    absent = kernel is None and result.status == "failed"
    return result.model_copy(update={"usd": None, "reason": "no kernel was submitted" if absent else result.reason})

"""The verifier spends the device's time: one case for each candidate, and every case only for a would-be winner."""

from hotloop.agents.search.machine import require_room
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import State
from hotloop.memory.records import Candidate, Measurement, Stage
from hotloop.sandbox.caches import drop_damaged
from hotloop.tools.judge import Verdict

BROKEN = ("error", "crash")


def measure(candidate: Candidate, run: TaskRun) -> Measurement:
    verdict = run.trial.measure(run.kernel(candidate.id), trusted=candidate.trusted)
    if verdict.outcome in BROKEN and candidate.trusted and drop_damaged(verdict.reason):
        verdict = run.trial.measure(run.kernel(candidate.id), trusted=True)
    return record(verdict, candidate, "measured", run)


def verify(candidate: Candidate, run: TaskRun) -> Measurement:
    verdict = run.trial.verify(run.kernel(candidate.id), trusted=candidate.trusted)
    return record(verdict, candidate, "verified", run)


def next_to_verify(state: State, run: TaskRun) -> Candidate | None:
    """Each of a model's answers meets every case, so that it is repaired before it is tuned. Then the leader does."""
    return state.first_unverified(state.answers()) or _unproven_leader(state, run)


def _unproven_leader(state: State, run: TaskRun) -> Candidate | None:
    """The fastest candidate, if later rounds will build on it and it has not met every case.

    With no later rounds, certification runs the same cases anyway.
    """
    standings = state.standings()
    if not standings or not (run.effort.tuning_rounds or run.models):
        return None
    leader = state.candidates[standings[0].candidate]
    proven = [
        state.candidates[each.candidate] for each in state.measurements if each.stage == "verified" and each.accepted
    ]
    # Another tiling of a proven strategy does the same arithmetic, and can wait for certification.
    if any(other.id == leader.id or (leader.trusted and other.strategy == leader.strategy) for other in proven):
        return None
    return leader


def record(verdict: Verdict, candidate: Candidate, stage: Stage, run: TaskRun) -> Measurement:
    """Raises StorageError, and records nothing, if the verdict may be the disk's doing."""
    if verdict.outcome in BROKEN:
        require_room(verdict.reason, candidate.trusted)
    return run.record(verdict, candidate.id, stage, run.trial.baselines.fastest_us)

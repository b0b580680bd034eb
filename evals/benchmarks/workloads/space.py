"""The usual search of one task, which ends with a race of its best kernel beside the baselines and the rivals."""

import time
from collections.abc import Iterator

from hotloop.agents.search.optimize import TaskSpace
from hotloop.agents.search.result import Result
from hotloop.agents.search.state import State
from hotloop.evals.benchmarks.workloads.rows import ROW_FILE, Row, Tried
from hotloop.memory.events import CandidateDropped, phase_seconds
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate


class RacedSpace(TaskSpace):
    """Leaves a row in the run's folder."""

    def conclude(self, state: State, stop_reason: str) -> Result:
        run, result = self.run, super().conclude(state, stop_reason)
        unjudged = result.out_of_memory and result.status != "improved"  # a batch runs it again, alone
        if result.status == "degenerate" or stop_reason == "interrupted" or unjudged:
            return result
        recipe = (result.moves, result.library)
        best = next((each for each in state.candidates.values() if (each.moves, each.library) == recipe), None)
        with run.phase("rivals"):
            raced = run.trial.race_beside(run.kernel(best.id) if best else None, run.trial.invited)
        free_us = {name: each.us for name, each in raced.items() if name != "ours" and each.us and each.counts}
        best_free = min(free_us, key=free_us.__getitem__)
        user_us = raced["ours" if result.status == "improved" else run.trial.baselines.fastest].us
        row = Row(
            ratio=free_us[best_free] / user_us if user_us else None,
            best_free=best_free,
            best_free_us=free_us[best_free],
            user_us=user_us,
            peak_bytes=raced["ours"].peak_bytes if best else None,
            best_free_peak_bytes=raced[best_free].peak_bytes,
            raced=raced,
            ours=self._tried(best, state) if best else None,
            candidates=list(self._all_tried(state)),
            seconds=round(time.monotonic() - run.started, 3),
            gpu_s=round(run.trial.gpu_seconds, 3),
            phases=phase_seconds(run.log.events),
            **result.model_dump(include={"task", "status", "reason", "hardware", "backward"}),
        )
        write_whole(run.folder / ROW_FILE, row.model_dump_json())
        return result

    def _all_tried(self, state: State) -> Iterator[Tried]:
        """One for each plan, though several may give the same code."""
        for draft in state.drafts:
            plan, made = draft.plan, draft.candidate
            if made:
                yield self._tried(state.candidates.get(made.id, made), state).model_copy(update={"knobs": made.knobs})
            else:
                yield Tried(strategy=plan.strategy, knobs=plan.knobs, rejected=draft.refusal)

    def _tried(self, candidate: Candidate, state: State) -> Tried:
        verdicts = [each for each in state.measurements if each.candidate == candidate.id]
        objections = [f"{each.outcome} when {each.stage}: {each.reason}" for each in verdicts if not each.accepted]
        objections += ["over --max-memory" for each in verdicts if not each.fits]
        if not verdicts:
            dropped = (event for event in self.run.log.events if isinstance(event, CandidateDropped))
            objections = [*(event.reason for event in dropped if event.candidate == candidate.id), "it was not timed"]
        return Tried(
            time_us=verdicts[0].time_us if verdicts else None,
            peak_bytes=verdicts[0].peak_bytes if verdicts else None,
            kernel_us=verdicts[0].kernel_us if verdicts else {},
            rejected=next(iter(objections), None),
            kernels=int(candidate.features["kernels"]),
            calls=int(candidate.features["calls"]),
            **candidate.model_dump(include={"id", "strategy", "knobs", "stats"}),
        )

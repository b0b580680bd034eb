"""What the model added to a run."""

from hotloop.agents.search.result import ModelAdded
from hotloop.agents.search.state import State
from hotloop.memory.records import Measurement


def merit(measurement: Measurement, device: str) -> float:
    """Compares a model's certified kernel with the compiler's. Higher is better.

    A CPU's speed drifts, so there each counts by its own race. On a GPU a model's kernel and its rival start from idle,
    which can slow the rival more and so flatter the ratio. Its time errs only against it.
    """
    if device == "cpu":
        return measurement.speedup or 0.0
    return 1 / measurement.time_us if measurement.time_us else 0.0


def model_added(state: State, device: str) -> ModelAdded:
    """A kernel is right once it has passed every case. One that a stop left unjudged counts neither way."""
    proven = {each.candidate for each in state.measurements if each.stage != "measured" and each.accepted}
    verdicts: list[tuple[str, bool]] = []
    for draft in state.drafts:
        if draft.plan.kind == "model" and draft.answered:
            if state.objection_to(draft) is not None:
                verdicts.append((draft.plan.name, False))
            elif draft.candidate and draft.candidate.id in proven:
                verdicts.append((draft.plan.name, True))
    right = sum(is_right for _, is_right in verdicts)
    return ModelAdded(
        speedup=_speedup(state, device),
        kernels=len(verdicts),
        right=right,
        share_right=right / len(verdicts) if verdicts else None,
        plans=len(dict(verdicts)),
        plans_right=sum(dict(verdicts).values()),
    )


def _speedup(state: State, device: str) -> float | None:
    best = {True: 0.0, False: 0.0}
    for each in state.measurements:
        if each.stage == "certified" and each.speedup:
            by_model = state.candidates[each.candidate].origin == "model"
            best[by_model] = max(best[by_model], merit(each, device))
    return best[True] / best[False] if best[True] and best[False] else None

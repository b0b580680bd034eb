"""What the model added to a run."""

from hotloop.agents.result import ModelAdded
from hotloop.agents.state import State


def model_added(state: State) -> ModelAdded:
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
        speedup=_speedup(state),
        kernels=len(verdicts),
        right=right,
        share_right=right / len(verdicts) if verdicts else None,
        plans=len(dict(verdicts)),
        plans_right=sum(dict(verdicts).values()),
    )


def _speedup(state: State) -> float | None:
    """Both sides come from certification, where each was raced against the same baseline."""
    best = {True: 0.0, False: 0.0}
    for each in state.measurements:
        if each.stage == "certified" and each.speedup:
            by_model = state.candidates[each.candidate].origin == "model"
            best[by_model] = max(best[by_model], each.speedup)
    return best[True] / best[False] if best[True] and best[False] else None

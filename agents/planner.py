"""The planner chooses what the writers try next."""

from collections.abc import Sequence
from itertools import zip_longest

from hotloop.agents.options import Effort
from hotloop.agents.state import Plan, State
from hotloop.tools.compiler import Strategy

# Different instructions, not a temperature, keep parallel answers apart: some models take no temperature.
IDEAS = (
    "Remove memory traffic: fuse steps, so that no intermediate tensor is written and read back.",
    "Do less arithmetic: use an identity that holds for all inputs and weights, or cheaper math of equal accuracy.",
    "Change the division of work: other tiles, another loop order or layout, a split reduction.",
    "Keep the approach, and tighten the inner loop: wider loads, fewer masks, more reuse in registers.",
)


def opening_plans(strategies: Sequence[Strategy], remembered: bool, effort: Effort) -> list[Plan]:
    """Memory's best kernel, then every strategy's first seed, then their second, until the round is full."""
    seeds = [
        [Plan(kind="schedule", round=1, strategy=strategy.name, knobs=dict(knobs)) for knobs in strategy.seeds or ({},)]
        for strategy in strategies
    ]
    in_turn = [plan for rank in zip_longest(*seeds) for plan in rank if plan]
    return [Plan(kind="recall", round=1)] * remembered + in_turn[: effort.seeds]


def retry_plans(state: State, effort: Effort) -> list[Plan]:
    """Another try for each of the model's last plans that gave no right kernel, while it has tries left."""
    plans = []
    for draft in state.latest_drafts():
        plan = draft.plan.model_copy(update={"round": state.round + 1})
        objection = state.objection_to(draft)
        if draft.postponed:
            plans.append(plan)
        elif plan.kind == "model" and objection and plan.repairs < effort.repairs:
            update: dict[str, object] = {"repairs": plan.repairs + 1}
            if draft.answered:
                update |= {"feedback": objection, "parent_us": None, "parent": draft.candidate and draft.candidate.id}
            plans.append(plan.model_copy(update=update))
    return plans


def model_plans(state: State, effort: Effort) -> list[Plan]:
    """Fresh ideas, each starting from the best kernel so far."""
    parent, parent_us = next(((each.candidate, each.time_us) for each in state.standings()), (None, None))
    first = state.model_rounds * effort.model_width
    return [
        Plan(kind="model", round=state.round + 1, idea=IDEAS[number % len(IDEAS)], parent=parent, parent_us=parent_us)
        for number in range(first, first + effort.model_width)
    ]

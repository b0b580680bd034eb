"""The planner chooses what the writers try next."""

from collections.abc import Sequence
from itertools import zip_longest

from hotloop.agents.options import Effort
from hotloop.agents.run import Run
from hotloop.agents.state import Plan, State
from hotloop.tools.compiler import Strategy


def keyless_plans(state: State, run: Run) -> list[Plan]:
    """The next round that needs no model. None are left once the list is empty."""
    if state.round > 0:
        return []
    remembered = bool(run.bench.memory and run.bench.memory.best(run.problem))
    own = [Plan(kind="user", round=1)] * (run.own_kernel is not None)
    if plans := own + opening_plans(run.strategies, remembered, run.effort):
        run.say("planner", f"{len(plans)} plans from {len(run.strategies)} strategies" + " and memory" * remembered)
    return plans


def opening_plans(strategies: Sequence[Strategy], remembered: bool, effort: Effort) -> list[Plan]:
    """Memory's best kernel, then every strategy's first seed, then their second, until the round is full."""
    seeds = [
        [Plan(kind="schedule", round=1, strategy=strategy.name, knobs=dict(knobs)) for knobs in strategy.seeds or ({},)]
        for strategy in strategies
    ]
    in_turn = [plan for rank in zip_longest(*seeds) for plan in rank if plan]
    return [Plan(kind="recall", round=1)] * remembered + in_turn[: effort.seeds]


def retry_plans(state: State, effort: Effort) -> list[Plan]:
    """Another try for each of the model's plans that has given no right kernel, while it has tries left."""
    plans = []
    for draft in state.last_tries():
        plan = draft.plan.model_copy(update={"round": state.round + 1})
        objection = state.objection_to(draft)
        if draft.postponed:
            plans.append(plan)
        elif objection is not None and plan.repairs < effort.repairs:
            update: dict[str, object] = {"repairs": plan.repairs + 1}
            if draft.answered:
                update |= {"feedback": objection, "rejected": draft.candidate or plan.rejected, "unusable": draft.reply}
            plans.append(plan.model_copy(update=update))
    return plans

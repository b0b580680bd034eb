"""The planner chooses what the writers try next."""

from collections.abc import Callable, Container, Sequence
from itertools import zip_longest

from hotloop.agents.policy.plans import PLAYED, game_plans
from hotloop.agents.search import recall
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.options import Effort
from hotloop.agents.search.run import Run, TaskRun
from hotloop.agents.search.state import Plan, State, Update
from hotloop.tools.compiler import Strategy


def keyless_plans(state: State, run: TaskRun) -> list[Plan]:
    """The next round that needs no model. None are left once the list is empty."""
    if plans := state.postponed_plans():
        return plans
    if state.round == 0:
        plans = [Plan(kind="user", round=1)] * (run.own_kernel is not None) + first_plans(run, run.strategies)
        if plans:
            remembered = any(plan.kind == "recall" or plan.origin == "memory" for plan in plans)
            run.say("planner", f"{len(plans)} plans from {len(run.strategies)} strategies" + " and memory" * remembered)
    if run.options.search in PLAYED:
        plans += game_plans(state, run)
    return plans


def first_plans(run: TaskRun, strategies: Sequence[Strategy]) -> list[Plan]:
    """What memory suggests, then the strategies' seeds unless the search is a game."""
    remembered, suspects = recall.opening(run, strategies)
    if run.options.search in PLAYED:
        return remembered
    settings = [(plan.strategy, plan.knobs) for plan in remembered]
    seeds = seed_plans(strategies, run.effort, suspects)
    return remembered + [plan for plan in seeds if (plan.strategy, plan.knobs) not in settings]


def seed_plans(strategies: Sequence[Strategy], effort: Effort, suspects: Container[str] = ()) -> list[Plan]:
    """Every strategy's first seed, then their second, until the round is full. Suspects get what room is left."""
    seeds = [
        [Plan(kind="schedule", round=1, strategy=strategy.name, knobs=dict(knobs)) for knobs in strategy.seeds or ({},)]
        for strategy in strategies
    ]
    in_turn = [plan for rank in zip_longest(*seeds) for plan in rank if plan]
    return sorted(in_turn, key=lambda plan: plan.strategy in suspects)[: effort.seeds]


def model_round(state: State, run: Run, fresh_plans: Callable[[], list[Plan]]) -> Update:
    """Repairs, or else new plans while the model has rounds left or the user has new wishes. Raises Stopped."""
    if not run.models:
        return {"plans": []}
    retries, wishes = _retry_plans(state, run.effort), len(run.wishes)
    if not retries and state.model_rounds >= run.effort.model_rounds and wishes == state.wishes_heard:
        return {"plans": []}
    if stop_reason := run.models["writer"].stop_reason:
        raise Stopped(stop_reason)
    if retries:
        run.say("planner", f"{len(retries)} plans to try again")
        return state.next_round(retries)
    return state.next_round(fresh_plans()) | {"model_rounds": state.model_rounds + 1, "wishes_heard": wishes}


def _retry_plans(state: State, effort: Effort) -> list[Plan]:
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

"""The planner chooses what the writers try next: from memory and the compiler's seeds, or by asking a model."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Literal

from pydantic import BaseModel, ValidationError

from hotloop.agents.llm import briefing
from hotloop.agents.llm.answers import plans_in
from hotloop.agents.llm.client import NoReply, logged_reply
from hotloop.agents.llm.sources import FileExchange, LogReplay
from hotloop.agents.policy.plans import PLAYED, game_plans
from hotloop.agents.search import forecast, recall
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.options import Effort
from hotloop.agents.search.run import Run, TaskRun
from hotloop.agents.search.state import Elite, Plan, State, Update
from hotloop.memory.events import Notice
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate
from hotloop.tools.compiler import Strategy
from hotloop.tools.judge.nvidia.counters import MOST_LAUNCHES, Counters, LaunchCounters

KERNELS_SHOWN = 2
MANY_LAUNCHES = 3
CAUSE_CHARACTERS = 300

# For a planner that gives too few. Different plans keep parallel answers apart: some models take no temperature.
IDEAS = (
    "Remove memory traffic: fuse steps, so that no intermediate tensor is written and read back.",
    "Do less arithmetic: use an identity that holds for all inputs and weights, or cheaper math of equal accuracy.",
    "Change the division of work: other tiles, another loop order or layout, a split reduction.",
    "Keep the approach, and tighten the inner loop: wider loads, fewer masks, more reuse in registers.",
)


class _Profiles(BaseModel):
    """counters.json in the run's folder, so that a resumed run profiles nothing twice."""

    version: Literal[1] = 1
    run: str
    kernels: dict[str, Counters] = {}  # by candidate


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
    seeds = seed_plans(strategies, run.effort, suspects)
    if run.stake:
        return forecast.opening(remembered, seeds, bool(remembered) and run.has_sibling)
    settings = [(plan.strategy, plan.knobs) for plan in remembered]
    return remembered + [plan for plan in seeds if (plan.strategy, plan.knobs) not in settings]


def seed_plans(strategies: Sequence[Strategy], effort: Effort, suspects: Container[str] = ()) -> list[Plan]:
    """Every strategy's first seed, then their second, until the round is full. Suspects get what room is left."""
    seeds = [
        [Plan(kind="schedule", round=1, strategy=strategy.name, knobs=dict(knobs)) for knobs in strategy.seeds or ({},)]
        for strategy in strategies
    ]
    in_turn = [plan for rank in zip_longest(*seeds) for plan in rank if plan]
    return sorted(in_turn, key=lambda plan: plan.strategy in suspects)[: effort.seeds]


def model_round(state: State, run: Run, fresh: Callable[[], list[Plan]]) -> Update:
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
    return state.next_round(fresh()) | {"model_rounds": state.model_rounds + 1, "wishes_heard": wishes}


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


def fresh_plans(state: State, run: TaskRun) -> list[Plan]:
    """A plan starts from the elite that it names, or the fastest. The very first starts from the user's kernel."""
    elites, width, number = state.elites(_niche), run.effort.model_width, state.model_rounds + 1
    users = next((elite for elite in elites if elite.candidate.origin == "user" and number == 1), None)
    ideas = _ask(state, run, elites, users, number)[:width]
    ideas += [("", IDEAS[(state.model_rounds * width + turn) % len(IDEAS)]) for turn in range(len(ideas), width)]
    plans = []
    for turn, (name, idea) in enumerate(ideas):
        named = (elite for elite in elites if elite.candidate.id.startswith(name))
        parent = users if users and not turn else next(named, elites[0] if elites else None)
        others = [elite for elite in elites if elite != parent]
        plans.append(
            Plan(
                kind="model",
                round=state.round + 1,
                name=f"write-{number}.{turn + 1}",
                idea=idea,
                parent=parent,
                inspiration=others[turn % len(others)] if others else None,
            )
        )
    return plans


def _niche(candidate: Candidate) -> tuple[str, int, bool, bool]:
    launches = min(int(candidate.features.get("kernels", 0)), MANY_LAUNCHES)
    return briefing.author(candidate), launches, bool(candidate.features.get("calls")), candidate.algebraic


def _ask(state: State, run: TaskRun, elites: list[Elite], users: Elite | None, number: int) -> list[tuple[str, str]]:
    model, question = run.models["planner"], f"plan-{number}"
    worth_counting = elites and run.bench.target.device == "cuda" and _prompt_will_be_read(question, run)
    launches = _launches(elites[0].candidate, run) if worth_counting else ()
    run.say("planner", "asking the model for plans")
    shown = [elite for place, elite in enumerate(elites) if place < KERNELS_SHOWN or elite == users]
    try:
        reply = briefing.consult(
            model,
            question,
            "plan",
            run,
            library=briefing.uses_library(elites[0].candidate if elites else None, run),
            elites=[briefing.describe(elite, run) | {"shown": elite in shown} for elite in elites],
            launches=[briefing.describe_launch(launch) for launch in launches],
            most_launches=MOST_LAUNCHES,
            users=users and users.candidate.id[:6],
            tried=[(draft.plan.idea, state.objection_to(draft), state.tuned_us(draft)) for draft in state.last_tries()],
            count=run.effort.model_width,
        )
    except NoReply as silence:
        if model.stop_reason:
            raise Stopped(model.stop_reason) from None
        run.log.append(Notice(text=f"the planner's model gave no answer, so the built-in plans are used: {silence}"))
        return []
    return plans_in(reply)


def _prompt_will_be_read(question: str, run: TaskRun) -> bool:
    """Not if the reply is in a log, or an earlier prompt lies in the exchange folder."""
    model = run.models["planner"]
    exchanged = isinstance(model, FileExchange) and model.prompt_path(question).exists()
    return not (exchanged or model.stop_reason or isinstance(model, LogReplay) or logged_reply(run.log, question))


def _launches(candidate: Candidate, run: TaskRun) -> tuple[LaunchCounters, ...]:
    """Each kernel is profiled once, and none after a failure."""
    path, profiles = run.folder / "counters.json", _Profiles(run=run.log.run)
    with suppress(FileNotFoundError, ValidationError):
        stored = _Profiles.model_validate_json(path.read_bytes())
        profiles = stored if stored.run == profiles.run else profiles
    if candidate.id not in profiles.kernels and not any(each.failure for each in profiles.kernels.values()):
        run.say("planner", "reading the fastest kernel's counters with Nsight Compute")
        found = profiles.kernels[candidate.id] = run.trial.read_counters(run.kernel(candidate.id), candidate.trusted)
        write_whole(path, profiles.model_dump_json())
        if found.failure:
            cause = found.failure[:CAUSE_CHARACTERS]
            run.log.append(Notice(text=f"the planner goes on without Nsight Compute's counters: {cause}"))
    return profiles.kernels.get(candidate.id, Counters()).launches

"""A language model as the planner: it reads the archive, and proposes distinct plans."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from hotloop.agents.llm import briefing
from hotloop.agents.llm.answers import plans_in
from hotloop.agents.llm.client import NoReply, logged_reply
from hotloop.agents.llm.sources import FileExchange, LogReplay
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Elite, Plan, State
from hotloop.memory.events import Notice
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate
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

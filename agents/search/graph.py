"""The search, as a graph. Every step is checkpointed, and safe to repeat.

planner -> writer (one per plan) -> compile -> screen -> critic -> verifier -> memory -> tune -> planner -> export
              ^                                            ^          |                   |
              |                                            +----------+                   |
              +---------------------------------------------------------------------------+
"""

from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Send

from hotloop.agents.llm import model_planner
from hotloop.agents.search import conclude, critic, disk, planner, tuner, verifier, writer
from hotloop.agents.search.budget import OUT_OF_TIME, Stopped
from hotloop.agents.search.run import Run
from hotloop.agents.search.state import Draft, Plan, State
from hotloop.memory.events import CandidateDropped, CandidateWritten

Update = dict[str, Any]

POLL_S = 0.1


def plan(state: State, run: Run) -> Update:
    if run.trial.baselines.degenerate:
        return {"plans": []}
    if state.round == 0:
        run.bench.compilers.cancel_waiting()  # the head start's guesses: those still wanted are asked for again
    if plans := planner.keyless_plans(state, run):
        return _next_round(state, plans)
    if not run.models:
        return {"plans": []}
    retries, wishes = planner.retry_plans(state, run.effort), len(run.wishes)
    if not retries and state.model_rounds >= run.effort.model_rounds and wishes == state.wishes_heard:
        return {"plans": []}
    if stop_reason := run.models["writer"].stop_reason:
        raise Stopped(stop_reason)
    if retries:
        run.say("planner", f"{len(retries)} plans to try again")
        return _next_round(state, retries)
    plans = model_planner.fresh_plans(state, run)
    return _next_round(state, plans) | {"model_rounds": state.model_rounds + 1, "wishes_heard": wishes}


def write(plan: Plan, run: Run) -> Update:
    run.say(
        "writer", plan.idea or plan.strategy or {"user": "your kernel", "recall": "memory's best kernel"}[plan.kind]
    )
    draft = writer.write(plan, run, paced=True)
    if made := draft.candidate:
        run.log.append(CandidateWritten(candidate=made.id, strategy=made.strategy, origin=made.origin))
    elif not draft.postponed:
        run.log.append(CandidateDropped(candidate=plan.strategy or plan.name or plan.kind, reason=draft.refusal or ""))
    return {"drafts": [draft]}


def compile_(state: State, run: Run) -> Update:
    """A model's code is left for the sandbox to compile. When time is short, slow ones wait for a later round."""
    written = [draft.candidate for draft in state.latest_drafts() if draft.candidate]
    new = {candidate.id: candidate for candidate in reversed(written) if candidate.id not in state.candidates}
    jobs = {
        candidate.id: run.bench.compilers.submit(run.kernel(candidate.id))
        for candidate in written
        if candidate.trusted and candidate.id in new
    }
    run.say("compiler", f"compiling {len(jobs)} kernels")
    while wait(jobs.values(), POLL_S).not_done:
        run.budget.check()
        if run.budget.hurried(state.round) and any(job.done() and not job.result().error for job in jobs.values()):
            break
    late = {name for name, job in jobs.items() if not job.done()}
    for name in jobs.keys() - late:
        compiled = jobs[name].result()
        if compiled.error:
            disk.require_room(compiled.error)
        new[name] = new[name].model_copy(update={"stats": dict(compiled.stats), "error": compiled.error})
    if late:
        run.bench.compilers.forget()
    postponed = (draft.plan for draft in state.latest_drafts() if draft.candidate and draft.candidate.id in late)
    return {
        "candidates": state.candidates | {name: each for name, each in new.items() if name not in late},
        "queue": [candidate.id for candidate in written if candidate.id not in late],
        "drafts": [Draft(plan=plan, refusal=OUT_OF_TIME, answered=False, postponed=True) for plan in postponed],
    }


def screen(state: State, run: Run) -> Update:
    return _queued(state, critic.screen(state, run))


def judge(state: State, run: Run) -> Update:
    """One verdict a step, so that a stop or a kill loses at most one."""
    if state.queue:
        candidate = state.candidates[state.queue[0]]
        run.say("verifier", f"measuring {candidate.strategy}, {len(state.queue) - 1} more to go")
        measurement = verifier.measure(candidate, run)
        critic.keep_score(measurement, run)
        return {"queue": state.queue[1:], "measurements": [measurement]}
    leader = verifier.next_to_prove(state, run)
    if leader is None:
        return {}
    run.say("verifier", f"running every case on {leader.strategy}")
    measurement = verifier.verify(leader, run)
    if measurement.accepted:
        return {"measurements": [measurement]}
    wronged = [name for name, incumbent in state.dropped.items() if incumbent == leader.id]  # it was no one to lose to
    return _queued(state, wronged) | {"measurements": [measurement], "allowance": None}


def remember(state: State, run: Run) -> Update:
    conclude.remember(state, run)
    return {}


def tune(state: State, run: Run) -> Update:
    """The compiler's leading strategies first, then each kernel that a model or the user wrote."""
    if state.postponed_plans():
        return {"plans": []}
    effort, seed, build = run.effort, run.options.seed, partial(writer.candidate_id, run)
    if state.tuning_rounds < effort.tuning_rounds:
        drafts = effort.tuning_width * critic.drafts_per_measurement(state, run)
        if plans := tuner.tuning_plans(state, run.strategies, drafts, seed, build):
            run.say("tuner", f"round {state.tuning_rounds + 1} of {effort.tuning_rounds}: {len(plans)} settings")
            return _next_round(state, plans, effort.tuning_width) | {"tuning_rounds": state.tuning_rounds + 1}
    update: Update = {"plans": [], "tuning_rounds": effort.tuning_rounds}
    if plans := tuner.family_plans(state, effort, seed, build):
        rounds = {each.strategy: state.family_rounds.get(each.strategy, 0) + 1 for each in plans}
        run.say("tuner", f"{len(plans)} settings of {', '.join(rounds)}")
        update |= _next_round(state, plans) | {"family_rounds": state.family_rounds | rounds}
    return update


def export(state: State, runtime: Runtime[Run]) -> Update:
    return {"result": conclude.conclude(state, runtime.context, "finished")}


def build_graph() -> StateGraph[State, Run]:
    graph = StateGraph(State, context_schema=Run)
    graph.add_node("planner", _step("plan", plan))
    graph.add_node("writer", _step("write", write), input_schema=Plan)
    graph.add_node("compile", _step("compile", compile_))
    graph.add_node("screen", _step("forecast", screen))
    graph.add_node("critic", _step("forecast", critic.choose))
    graph.add_node("verifier", _step("measure", judge))
    graph.add_node("memory", _step("remember", remember))
    graph.add_node("tune", _step("tune", tune))
    graph.add_node("export", export)

    graph.add_edge(START, "planner")
    graph.add_conditional_edges("planner", _fan_out(otherwise="export"), ["writer", "export"])
    graph.add_edge("writer", "compile")
    graph.add_edge("compile", "screen")
    graph.add_conditional_edges("screen", _more_to_judge, ["critic", "verifier", "memory"])
    graph.add_edge("critic", "verifier")
    graph.add_conditional_edges("verifier", _more_to_judge, ["critic", "verifier", "memory"])
    graph.add_edge("memory", "tune")
    graph.add_conditional_edges("tune", _fan_out(otherwise="planner"), ["writer", "planner"])
    graph.add_edge("export", END)
    return graph


def _step(phase: str, work: Callable[[Any, Run], Update]) -> Any:
    """A node that starts only within budget, that is cut short when the time is up, and whose time is logged.

    Writers run in parallel, where LangGraph does not unwind cleanly from several exceptions. The next node stops.
    """

    def node(state: Any, runtime: Runtime[Run]) -> Update:
        run = runtime.context
        if work is not write:
            run.budget.check()
        with run.phase(phase):
            # A writer bounds its own build. An interrupt could end the user's kernel, which certifying must race.
            whole = work is write or (work is judge and run.trial.baselines.fastest == "user")
            update = work(state, run) if whole else run.budget.bounded(partial(work, state, run))
        State(run="", **update)  # LangGraph would drop an unknown key, and checkpoint a value of the wrong type
        return update

    return node


def _fan_out(otherwise: str) -> Callable[[State], list[Send] | str]:
    def route(state: State) -> list[Send] | str:
        return [Send("writer", plan) for plan in state.plans] or otherwise

    return route


def _more_to_judge(state: State, runtime: Runtime[Run]) -> str:
    if state.queue and not state.auditing and runtime.context.options.critic != "off":
        return "critic"
    return "verifier" if state.queue or verifier.next_to_prove(state, runtime.context) else "memory"


def _next_round(state: State, plans: list[Plan], allowance: int | None = None) -> Update:
    return {"round": state.round + 1, "plans": plans, "allowance": allowance}


def _queued(state: State, queue: list[str]) -> Update:
    return {
        "queue": queue,
        "auditing": False,
        "dropped": {name: incumbent for name, incumbent in state.dropped.items() if name not in queue},
        "outranked": [name for name in state.outranked if name not in queue],
    }

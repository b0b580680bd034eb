"""The one search loop, as a graph over a space of candidates. Every step is checkpointed, and safe to repeat.

planner -> writer (one per plan) -> compile -> screen -> critic -> verifier -> memory -> tune -> planner -> export
              ^                                            ^          |                   |
              |                                            +----------+                   |
              +---------------------------------------------------------------------------+
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Send

from hotloop.agents.search.budget import OUT_OF_TIME
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import Run
from hotloop.agents.search.state import Draft, Plan, State, Update
from hotloop.memory.events import CandidateDropped, CandidateWritten
from hotloop.memory.records import Candidate, Measurement


@dataclass
class SearchSpace(ABC):
    """What a kind of search gives the graph. Its decisions follow from the state, so that any step can be resumed."""

    run: Run
    has_critic = False

    @abstractmethod
    def plan(self, state: State) -> Update:
        """The next round's plans, or a queue of candidates that need no writer. With neither, the search ends."""

    def write(self, plan: Plan) -> Draft:
        raise NotImplementedError(f"{type(self).__name__} gave a plan, and has no writer")

    def compile(self, candidates: list[Candidate], round: int) -> list[Candidate]:
        """Those that are ready to be measured. The plans of the others are postponed."""
        return candidates

    def screen(self, state: State) -> list[str]:
        """The queue, less what is not worth measuring."""
        measured = {each.candidate for each in state.measurements}
        return [name for name in dict.fromkeys(state.queue) if name not in measured]

    def choose(self, state: State) -> Update:
        """With `has_critic`, reorders or shortens the queue before each measurement."""
        return {}

    @abstractmethod
    def measure(self, queue: list[Candidate]) -> list[Measurement]:
        """Judges the first candidate, or several that must be timed together. They leave the queue."""

    def next_to_verify(self, state: State) -> Candidate | None:
        """Once the queue is empty, a candidate that must meet every case before the search goes on."""
        return None

    def verify(self, candidate: Candidate) -> Measurement:
        raise NotImplementedError(f"{type(self).__name__} chose a candidate to verify, and has no verifier")

    def remember(self, state: State) -> None:
        return None

    def tune(self, state: State) -> Update:
        """A round of other settings for the leaders, or no plans."""
        return {"plans": []}

    @abstractmethod
    def conclude(self, state: State, stop_reason: str) -> Result:
        """Certifies and exports the winner, and ends the run. A stopped run gets this call too."""

    def bounded(self, phase: str, step: Callable[[], Update]) -> Update:
        """Runs a step. A space whose judge survives an interrupt can cut it short when the time is up."""
        return step()


def build_graph() -> StateGraph[State, SearchSpace]:
    graph = StateGraph(State, context_schema=SearchSpace)
    graph.add_node("planner", _step("plan", lambda state, space: space.plan(state)))
    graph.add_node("writer", _write, input_schema=Plan)
    graph.add_node("compile", _step("compile", _compile))
    graph.add_node("screen", _step("forecast", lambda state, space: _queued(state, space.screen(state))))
    graph.add_node("critic", _step("forecast", lambda state, space: space.choose(state)))
    graph.add_node("verifier", _step("measure", _judge))
    graph.add_node("memory", _step("remember", _remember))
    graph.add_node("tune", _step("tune", lambda state, space: space.tune(state)))
    graph.add_node("export", _export)

    graph.add_edge(START, "planner")
    graph.add_conditional_edges("planner", _fan_out(otherwise="export"), ["writer", "verifier", "export"])
    graph.add_edge("writer", "compile")
    graph.add_edge("compile", "screen")
    graph.add_conditional_edges("screen", _more_to_judge, ["critic", "verifier", "memory"])
    graph.add_edge("critic", "verifier")
    graph.add_conditional_edges("verifier", _more_to_judge, ["critic", "verifier", "memory"])
    graph.add_edge("memory", "tune")
    graph.add_conditional_edges("tune", _fan_out(otherwise="planner"), ["writer", "verifier", "planner"])
    graph.add_edge("export", END)
    return graph


def submit(draft: Draft, state: State, space: SearchSpace) -> State:
    """Takes one draft through the graph's steps, for a caller that holds the state and plans for itself."""
    _announce(draft, space.run)
    state = state.after({"round": draft.plan.round, "drafts": [draft]})
    state = state.after(_compile(state, space))
    while state.queue or space.next_to_verify(state):
        with space.run.phase("measure"):
            state = state.after(_judge(state, space))
    space.remember(state)
    return state


def _write(state: Plan, runtime: Runtime[SearchSpace]) -> Update:
    """Writers run in parallel, where LangGraph does not unwind cleanly from several exceptions. The next node stops."""
    space = runtime.context
    with space.run.phase("write"):
        draft = space.write(state)
        _announce(draft, space.run)
    return {"drafts": [draft]}


def _announce(draft: Draft, run: Run) -> None:
    plan = draft.plan
    if made := draft.candidate:
        run.log.append(CandidateWritten(candidate=made.id, strategy=made.strategy, origin=made.origin))
    elif not draft.postponed:
        run.log.append(CandidateDropped(candidate=plan.strategy or plan.name or plan.kind, reason=draft.refusal or ""))


def _compile(state: State, space: SearchSpace) -> Update:
    drafts = [(draft.plan, draft.candidate) for draft in state.latest_drafts() if draft.candidate]
    new: dict[str, Candidate] = {}
    for _, candidate in drafts:
        if candidate.id not in state.candidates:
            new.setdefault(candidate.id, candidate)
    known = state.candidates | {each.id: each for each in space.compile(list(new.values()), state.round)}
    late = [plan for plan, candidate in drafts if candidate.id not in known]
    return {
        "candidates": known,
        "queue": [candidate.id for _, candidate in drafts if candidate.id in known],
        "drafts": [Draft(plan=plan, refusal=OUT_OF_TIME, answered=False, postponed=True) for plan in late],
    }


def _judge(state: State, space: SearchSpace) -> Update:
    """One call of the judge a step, so that a stop or a kill loses at most one."""
    if state.queue:
        measurements = space.measure([state.candidates[name] for name in state.queue])
        done = {each.candidate for each in measurements}
        return {"queue": [name for name in state.queue if name not in done], "measurements": measurements}
    leader = space.next_to_verify(state)
    if leader is None:
        return {}
    space.run.say("verifier", f"running every case on {leader.strategy}")
    measurement = space.verify(leader)
    if measurement.accepted and measurement.fits:
        return {"measurements": [measurement]}
    dropped_for_it = [name for name, incumbent in state.dropped.items() if incumbent == leader.id]
    return _queued(state, dropped_for_it) | {"measurements": [measurement], "allowance": None}


def _remember(state: State, space: SearchSpace) -> Update:
    space.remember(state)
    return {}


def _export(state: State, runtime: Runtime[SearchSpace]) -> Update:
    return {"result": runtime.context.conclude(state, "finished")}


def _step(phase: str, work: Callable[[State, SearchSpace], Update]) -> Any:
    """A node that starts only within budget, and whose time is logged."""

    def node(state: State, runtime: Runtime[SearchSpace]) -> Update:
        space = runtime.context
        space.run.budget.check()
        with space.run.phase(phase):
            update = space.bounded(phase, partial(work, state, space))
        State(run="", **update)  # LangGraph would drop an unknown key, and checkpoint a value of the wrong type
        return update

    return node


def _fan_out(otherwise: str) -> Callable[[State], list[Send] | str]:
    def route(state: State) -> list[Send] | str:
        return [Send("writer", plan) for plan in state.plans] or ("verifier" if state.queue else otherwise)

    return route


def _more_to_judge(state: State, runtime: Runtime[SearchSpace]) -> str:
    space = runtime.context
    if state.queue and not state.auditing and space.has_critic:
        return "critic"
    return "verifier" if state.queue or space.next_to_verify(state) else "memory"


def _queued(state: State, queue: list[str]) -> Update:
    return {
        "queue": queue,
        "auditing": False,
        "dropped": {name: incumbent for name, incumbent in state.dropped.items() if name not in queue},
        "outranked": [name for name in state.outranked if name not in queue],
    }

"""The ways to run a model with its sound regions, each of which enters the last race with its plan."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hotloop.agents.models.regions import REPEATS_WITHIN
from hotloop.tasks.arguments import tensors_in
from hotloop.tools.judge.accuracy.rule import NOISE_FACTOR, errors
from hotloop.tools.judge.timing.race import compare
from hotloop.tools.models import graphed
from hotloop.tools.models.applied import install_plan, matcher_of, twin_of
from hotloop.tools.models.example import Example
from hotloop.tools.models.wall_time import Timed
from hotloop.tools.partition import Function
from hotloop.tools.replay.recording import Plan

OURS, GRAPH = "ours", "graph"


class Entrant(NamedTuple):
    plan: Plan
    function: Function
    held_bytes: int = 0  # by a CUDA graph


def entrants_of(call: Example, plan: Plan) -> tuple[dict[str, Entrant], str]:
    """Also says why a call on a GPU is no CUDA graph."""
    may_capture = call.device in graphed.DEVICES
    if plan.decode:
        twin: Any = install_plan(twin_of(call.model), plan)
        with call.fresh() as (args, kwargs):
            call.step(twin.generate, args, kwargs)
        refusal = kept[1].refusal if (kept := twin.generate.around.kept) else "generate did not reach the fixed step"
        return {OURS: Entrant(plan, twin.generate)} if plan.regions or not refusal else {}, refusal * may_capture
    plain = {OURS: Entrant(plan, call.under(matcher_of(plan)))} if plan.regions else {}
    if not may_capture:
        return plain, ""
    with call.fresh() as given:
        plan = plan.model_copy(update={"graph": graphed.layouts_of(tensors_in(given)), "trains": call.backward})
    forward = install_plan(twin_of(call.model), plan).forward
    refusal = _objection(call, forward, plan)
    if refusal:
        return plain, refusal
    return plain | {GRAPH: Entrant(plan, forward, forward.around.graph.held_bytes())}, ""  # type: ignore[attr-defined]


def _objection(call: Example, forward: Function, plan: Plan) -> str:
    for _ in range(graphed.WATCHED_CALLS + 2):
        found = None  # or the graph would have to copy them
        with call.fresh() as (args, kwargs):
            found = call.step(forward, args, kwargs)
        graph = forward.around.graph  # type: ignore[attr-defined]
        if not graph or graph.refusal:
            return graph.refusal if graph else "it takes more than tensors and constants"
    assert found
    first, second = (call.results(matcher_of(plan)) for _ in range(2))  # atomic sums differ from run to run
    for name, wanted in first.items():
        noise = max(
            REPEATS_WITHIN * errors(wanted, None).total_rms, NOISE_FACTOR * errors(second[name], wanted).total_rms
        )
        if errors(found[name], wanted).total_rms > noise:
            return f"a replay gives another {name}"
    return ""


def with_the_best(times: Mapping[str, Timed], device: str) -> tuple[str, dict[str, Timed]]:
    """Which of our entrants that is, and the times with no other. A graph holds its memory, so it must win."""
    rest = {name: each for name, each in times.items() if name != GRAPH}
    if GRAPH not in times:
        return OURS, rest
    plain = times.get(OURS, times["eager"])
    gain = compare(times[GRAPH].us, plain.us, device, "wall time", OURS).interval
    if not (gain and gain[0] > 1):
        return OURS, rest
    return GRAPH, rest | {OURS: times[GRAPH]}

"""Chooses what a forward pass saves, and what its backward computes again, by the cheapest cut between the two."""

from collections.abc import Sequence
from dataclasses import replace

import networkx

from hotloop.tools.ir.nest import Nest, fresh
from hotloop.tools.ir.passes import is_saved, saved, start_of_backward
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.moves import Inline, Rematerialize
from hotloop.tools.moves.base import is_whole
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.schedules.windows import has_window

_SOURCE, _SINK = "#source", "#sink"


def with_knob(strategies: Sequence[Strategy]) -> list[Strategy]:
    """The likeliest strategy gets a last seed that saves the least."""
    found: list[Strategy] = []
    for each in strategies:
        seeds = [{**seed, "save": "fastest"} for seed in each.seeds]
        seeds += [] if found else [{**seeds[0], "save": "least"}]
        found.append(replace(each, space={**each.space, "save": ("fastest", "least", "all")}, seeds=tuple(seeds)))
    return found


def choose_saved(script: Script, knobs: Knobs) -> Script:
    """`fastest` moves the fewest bytes, `least` keeps the fewest between the passes, and `all` is what autograd keeps.

    Only elementwise results are computed again.
    """
    program, goal = script.program, knobs.get("save", "fastest")
    if not program.cotangents or goal == "all":
        return script
    for tensor in _beyond_the_cut(program, least=goal == "least"):
        again = fresh(f"{tensor}_again", script.program.buffers)
        script = script.attempt(Rematerialize(tensor)) or script
        script = _inlined(script, again, most_readers=len(program.steps))
        script = _inlined(script, tensor, most_readers=1)  # as the lowering would have, but for the backward
    return script


def _inlined(script: Script, tensor: str, most_readers: int) -> Script:
    readers = script.program.readers([tensor])
    if not 0 < len(readers) <= most_readers or any(map(_needs_memory, readers)):
        return script
    return script.attempt(Inline(tensor)) or script


def _needs_memory(reader: Step) -> bool:
    return not isinstance(reader, Nest) or product_of(reader) is not None or has_window(reader)


def _beyond_the_cut(program: Program, least: bool) -> list[str]:
    """The tensors to compute again, the last first. Each tensor is an edge, whose capacity is the cost of saving it."""
    middle, graph = start_of_backward(program), networkx.DiGraph()
    graph.add_nodes_from((_SOURCE, _SINK))
    plain = {step.stmts[0].name: step for step in program.steps[:middle] if _is_elementwise(program, step)}
    waiting, seen = list(saved(program)), set[str]()
    while waiting:
        if (tensor := waiting.pop()) in seen:
            continue
        seen.add(tensor)
        graph.add_edge((tensor, "made"), (tensor, "used"), capacity=_cost(program, tensor, least))
        if is_saved(program, tensor):
            graph.add_edge((tensor, "used"), _SINK)
        operand = any(map(_needs_memory, program.readers([tensor], middle + 1)))  # it would be stored a second time
        if tensor not in plain or (operand and not least):
            graph.add_edge(_SOURCE, (tensor, "made"))
            continue
        graph.add_edges_from(((source, "used"), (tensor, "made")) for source in plain[tensor].reads)
        waiting += plain[tensor].reads
    _, (_, later) = networkx.minimum_cut(graph, _SOURCE, _SINK)
    return [tensor for tensor in reversed(plain) if (tensor, "made") in later]


def _is_elementwise(program: Program, step: Step) -> bool:
    if not (isinstance(step, Nest) and is_whole(program, step) and program.written_once(step.stmts[0].name)):
        return False
    return not program.writers(step.reads, program.position(step))


def _cost(program: Program, tensor: str, least: bool) -> int:
    """A tensor that the forward has in memory anyway is only read again. Any other is written too."""
    size, middle = program.buffers[tensor].nbytes, start_of_backward(program)
    given = tensor in program.inputs or tensor in program.outputs
    if least:
        return size // 64 + 1 if given else size
    called = any(not isinstance(step, Nest) for step in program.writers([tensor]))
    stored = given or called or any(map(_needs_memory, program.readers([tensor], stop=middle)))
    return (2 if stored else 4) * size + (not given)

"""The names under which memory knows a machine and a problem."""

from hotloop.agents.search.options import Options
from hotloop.memory.outline import outline
from hotloop.memory.records import Outline, Problem
from hotloop.tasks import Task
from hotloop.tools.compiler import Trace
from hotloop.tools.target import Target


def hardware_of(target: Target) -> str:
    return target.name if target.device == "cuda" else f"{target.name}, {target.cores} threads"


def problem_of(task: Task, trace: Trace | None, target: Target, options: Options) -> Problem:
    return Problem(
        task=task.name,
        task_hash=task.hash,
        structure=trace.structure if trace else "",
        hardware=hardware_of(target),
        precision=options.precision,
        frozen_weights=options.frozen_weights,
        outline=outline(trace.lowered.program, target.device) if trace else Outline(),
    )

"""What every run needs before its first step, resumed or not: a trace, and the baselines' times."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from torch.utils._pytree import tree_leaves

from hotloop.agents.search import planner, writer
from hotloop.agents.search.machine import CacheMended
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.workbench import open_trial
from hotloop.memory.events import BaselinesTimed, Notice
from hotloop.tasks import TaskError
from hotloop.tools import compiler
from hotloop.tools.compiler import Untraceable

# The usual error of a baseline against float64, by the arithmetic that it uses.
FLOAT32_ERROR, TF32_ERROR, HALF_ERROR = 1e-6, 3e-4, 3e-3


@contextmanager
def prepare(run: TaskRun, whole_baselines: bool = False) -> Iterator[None]:
    """Raises Stopped if the time runs out."""
    if run.task.assumes and run.task.assumes.refusal:
        raise TaskError(f"{run.task.name}: {run.task.assumes.refusal}")

    def time_baselines() -> None:
        terms = (run.task, run.options, run.own_kernel, cache(partial(_trace_and_start, run)))
        try:
            run.trial = stack.enter_context(open_trial(run.bench.judge, *terms))
        except CacheMended:
            run.log.append(Notice(text="a file in the compile caches was damaged, and is built again"))
            run.bench.replace_judge()
            run.trial = stack.enter_context(open_trial(run.bench.judge, *terms))

    with ExitStack() as stack:
        if run.bench.memory:
            stack.enter_context(run.bench.memory.warning_only(run.warn))
        run.say("verifier", "timing the baselines: eager and torch.compile")
        with run.phase("baselines"):
            if whole_baselines:
                time_baselines()
            else:
                run.budget.bounded(time_baselines)
        if run.trace and (trace := run.trace.with_strides(run.trial.strides)) is not run.trace:
            run.trace = trace
            run.scheduled.clear()
        baselines = run.trial.baselines
        flaw = next((entry.dropped for entry in baselines.entries if entry.name == "user"), None)
        if flaw and not baselines.degenerate:
            raise TaskError(f"the kernel of --from cannot be a baseline: {flaw}")
        run.log.append(BaselinesTimed(fastest=baselines.fastest, times_us=run.baselines_us, seconds=baselines.seconds))
        for warning in baselines.warnings:
            run.log.append(Notice(text=warning))
        yield


def _trace_and_start(run: TaskRun) -> None:
    run.say("planner", "tracing the reference")
    with run.phase("trace"):
        module, inputs = run.sketch
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        run.inputs = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
        try:
            run.trace = compiler.trace_task(run.task, (module, inputs))
        except Untraceable as error:
            run.untraceable = f"the compiler cannot trace the reference: {error}"
            run.log.append(Notice(text=run.untraceable))
    # On a CPU, compiling now would disturb the baselines' timing.
    if run.bench.target.device == "cuda":
        strategies = run.strategies_at(_likely_tolerance(run, module, tensors))
        for plan in planner.first_plans(run, strategies):
            if plan.kind != "recall":  # which may try the sandbox on the device
                writer.write(plan, run)


def _likely_tolerance(run: TaskRun, module: torch.nn.Module, tensors: list[torch.Tensor]) -> float:
    """A guess at what the judge is measuring, so that compiling can start. A wrong one only wastes that start."""
    if run.options.precision == "half" or any(x.is_floating_point() and x.itemsize == 2 for x in tensors):
        return HALF_ERROR
    convolves = any(isinstance(part, torch.nn.modules.conv._ConvNd) for part in module.modules())
    return TF32_ERROR if convolves or run.options.precision == "tf32" else FLOAT32_ERROR  # cuDNN's default is TF32

"""Whole kernel files that no planner of ours chose: an MCP client's, another tool's, or a model's in a plain loop."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hotloop.agents.llm.answers import code_in
from hotloop.agents.llm.prompting import render
from hotloop.agents.search import writer
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.checkpoints import resumable, thread_name
from hotloop.agents.search.graph import SearchSpace
from hotloop.agents.search.optimize import TaskSpace, prepare
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Draft, Plan, State, Update
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.records import Candidate, Measurement, Origin
from hotloop.tasks import Task


class Submissions(TaskSpace):
    """Untrusted code meets every case and a race at once. Nothing is forecast or tuned. It plans only `kernel`."""

    screen, tune, next_to_verify = SearchSpace.screen, SearchSpace.tune, SearchSpace.next_to_verify

    def __init__(self, run: TaskRun, kernel: str | None = None) -> None:
        self.run, self._kernel = run, kernel

    def plan(self, state: State) -> Update:
        wanted = self._kernel is not None and not state.round and not self.run.trial.baselines.degenerate
        return state.next_round([Plan(kind="user", round=1, name="submitted")] * wanted)

    def write(self, plan: Plan) -> Draft:
        return Draft(plan=plan, candidate=self.candidate(self._kernel or "", "user", plan.name))

    def candidate(self, kernel: str, origin: Origin, name: str) -> Candidate:
        return Candidate(id=self.run.keep(kernel), origin=origin, strategy=name, text=kernel)

    def measure(self, queue: list[Candidate]) -> list[Measurement]:
        if queue[0].trusted:
            return super().measure(queue)
        verified = self.verify(queue[0])
        return [verified.model_copy(update={"stage": "measured"}), verified]


class PlainLoop(Submissions):
    """The control for language models: generate, judge, and retry with the verdict. No compiler, planner or tuner."""

    def plan(self, state: State) -> Update:
        """As many answers as the search's writers can give at this effort."""
        run, effort, tries = self.run, self.run.effort, [each for each in state.drafts if not each.postponed]
        most = effort.model_rounds * effort.model_width * (1 + effort.repairs)
        if run.trial.baselines.degenerate or len(tries) >= most:
            return {"plans": []}
        if stop_reason := run.models["writer"].stop_reason:
            raise Stopped(stop_reason)
        last = next((each.candidate for each in reversed(tries) if each.candidate), None)
        feedback = next((_feedback(each, state) for each in reversed(tries) if each.answered), "")
        plan = Plan(kind="model", round=state.round + 1, name=f"try-{len(tries) + 1}", rejected=last, feedback=feedback)
        return state.next_round([plan])

    def write(self, plan: Plan) -> Draft:
        run = self.run
        prompt = render(
            "plain",
            task=run.task,
            target=run.bench.target,
            options=run.options,
            baselines=run.trial.baselines,
            kernel=plan.rejected and plan.rejected.text,
            feedback=(plan.feedback or "")[-writer.MOST_FEEDBACK_CHARACTERS :],
        )

        def build(reply: str) -> Candidate:
            return self.candidate(code_in(reply, r"class ModelNew\b|ModelNew *=", "ModelNew"), "model", plan.name)

        ask = partial(run.models["writer"].ask, plan.name, [{"role": "user", "content": prompt}])
        return writer.draft(plan, run, ask, build)


def plain_loop(task: Task, options: Options, bench: Workbench, folder: Path, started: float) -> Result:
    return _search(PlainLoop, "model", task, options, bench, folder, started)


def judge_submission(
    task: Task, options: Options, bench: Workbench, folder: Path, started: float, kernel: str | None
) -> Result:
    """Another tool's kernel for the task, if it has one. What that tool spent is unknown, and no budget applies."""
    result = _search(partial(Submissions, kernel=kernel), kernel, task, options.unlimited(), bench, folder, started)
    absent = kernel is None and result.status == "failed"
    return result.model_copy(update={"usd": None, "reason": "no kernel was submitted" if absent else result.reason})


def _search(
    space: Callable[[TaskRun], Submissions],
    source: str | None,
    task: Task,
    options: Options,
    bench: Workbench,
    folder: Path,
    started: float,
) -> Result:
    """`source` tells this run from others of the same task and options."""
    identity = [task.hash, repr(bench.target), options.identity(), source]
    name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
    thread = thread_name("submissions", *identity)
    with resumable(folder, thread, task.name, bench.target.name, first_name=name) as graph:
        run = TaskRun(task, options, bench, folder, graph.log, started)
        with prepare(run, whole_baselines=True, traced=False):
            return graph.search(space(run))


def _feedback(draft: Draft, state: State) -> str:
    if draft.candidate is None:
        return f"Your last answer was not judged: {draft.refusal}"
    verdict = next(each for each in state.measurements if each.candidate == draft.candidate.id)
    if verdict.speedup:
        return f"It is right, and takes {verdict.time_us:.1f} us: {verdict.speedup:.2f}x the baseline."
    return f"It was rejected ({verdict.outcome}): {verdict.reason}"

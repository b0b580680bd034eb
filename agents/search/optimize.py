"""Optimises one PyTorch task: the space of its kernels, and the search of it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import torch

from hotloop.agents.policy.plans import PLAYED
from hotloop.agents.search import conclude, critic, forecast, planner, tuner, writer
from hotloop.agents.search.budget import Stopped
from hotloop.agents.search.checkpoints import resumable, thread_name
from hotloop.agents.search.control import Control
from hotloop.agents.search.folders import RUNS, folder_name
from hotloop.agents.search.graph import SearchSpace
from hotloop.agents.search.loading import out_of_time
from hotloop.agents.search.machine import CacheMended, require_room
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result, read_result
from hotloop.agents.search.run import BROKEN, Stake, TaskRun, hardware_of
from hotloop.agents.search.state import Draft, Plan, State, Update
from hotloop.agents.search.workbench import Workbench, open_trial
from hotloop.memory.events import BaselinesTimed, Listener, Notice, RunEnded
from hotloop.memory.records import Candidate, Measurement
from hotloop.sandbox.caches import drop_damaged
from hotloop.tasks import Task, TaskError
from hotloop.tasks.arguments import tensors_in
from hotloop.tools import compiler
from hotloop.tools.compiler import Untraceable
from hotloop.tools.judge import Rival

POLL_S = 0.1

# The usual error of a baseline against float64, by the arithmetic that it uses.
FLOAT32_ERROR, TF32_ERROR, HALF_ERROR = 1e-6, 3e-4, 3e-3


class TaskSpace(SearchSpace):
    """Kernels from the compiler, memory, the user and a model."""

    run: TaskRun

    def __init__(self, run: TaskRun) -> None:
        self.run, self.has_critic = run, run.options.critic != "off"

    def plan(self, state: State) -> Update:
        run = self.run
        if run.trial.baselines.degenerate:
            return {"plans": []}
        if state.round == 0:
            run.bench.compilers.cancel_waiting()  # what `prepare` guessed: those still wanted are asked for again
        if plans := planner.keyless_plans(state, run):
            return state.next_round(plans)
        return planner.model_round(state, run, partial(planner.fresh_plans, state, run))

    def write(self, plan: Plan) -> Draft:
        unnamed = {"user": "your kernel", "recall": "memory's best kernel"}
        self.run.say("writer", plan.idea or plan.strategy or unnamed[plan.kind])
        return writer.write(plan, self.run, paced=True)

    def compile(self, candidates: list[Candidate], round: int) -> list[Candidate]:
        """A model's code is left for the sandbox to compile. When time is short, slow ones wait for a later round."""
        run = self.run
        jobs = {each.id: writer.start_compiling(each, run) for each in candidates if each.trusted}
        run.say("compiler", f"compiling {len(jobs)} kernels")
        while wait(jobs.values(), POLL_S).not_done:
            run.budget.check()
            if run.budget.hurried(round) and any(job.done() and not job.result().error for job in jobs.values()):
                break
        ready = [each for each in candidates if not each.trusted]
        for candidate in (each for each in candidates if each.trusted and jobs[each.id].done()):
            compiled = jobs[candidate.id].result()
            if compiled.error:
                require_room(compiled.error)
            ready.append(candidate.model_copy(update={"stats": dict(compiled.stats), "error": compiled.error}))
        if len(ready) < len(candidates):
            run.bench.compilers.forget()
        return ready

    def screen(self, state: State) -> list[str]:
        return critic.screen(state, self.run)

    def choose(self, state: State) -> Update:
        return critic.choose(state, self.run)

    def measure(self, queue: list[Candidate]) -> list[Measurement]:
        """One case for each candidate. Only a would-be winner meets them all."""
        run, candidate = self.run, queue[0]
        run.say("verifier", f"measuring {candidate.strategy}, {len(queue) - 1} more to go")
        verdict = run.trial.measure(run.kernel(candidate.id), trusted=candidate.trusted)
        if verdict.outcome in BROKEN and candidate.trusted and drop_damaged(verdict.reason):
            verdict = run.trial.measure(run.kernel(candidate.id), trusted=True)
        measurement = run.record_trial(verdict, candidate, "measured")
        critic.keep_score(measurement, run)
        return [measurement]

    def next_to_verify(self, state: State) -> Candidate | None:
        """Each of a model's answers, so that it is repaired before it is tuned. Then the fastest candidate."""
        if answer := state.first_unverified(state.answers()):
            return answer
        standings = state.standings()
        # With no later rounds to build on the leader, certification runs the same cases anyway.
        if not standings or not (self.run.effort.tuning_rounds or self.run.models):
            return None
        leader = state.candidates[standings[0].candidate]
        proven = {each.candidate for each in state.measurements if each.stage == "verified" and each.accepted}
        # Another tiling of a proven strategy does the same arithmetic, and can wait for certification.
        can_wait = leader.trusted and any(state.candidates[name].strategy == leader.strategy for name in proven)
        return None if leader.id in proven or can_wait else leader

    def verify(self, candidate: Candidate) -> Measurement:
        verdict = self.run.trial.verify(self.run.kernel(candidate.id), trusted=candidate.trusted)
        return self.run.record_trial(verdict, candidate, "verified")

    def remember(self, state: State) -> None:
        conclude.remember(state, self.run)

    def tune(self, state: State) -> Update:
        """The compiler's leading strategies first, then each kernel that a model or the user wrote."""
        run = self.run
        if state.postponed_plans():
            return {"plans": []}
        effort, seed, build = run.effort, run.options.seed, partial(writer.candidate_id, run)
        if run.stake and not (state.tuning_rounds or state.model_rounds):
            seeds = planner.seed_plans(run.strategies, effort)
            if plans := forecast.later_seeds(state, run, seeds, partial(writer.uncompiled, run)):
                run.say("critic", f"{len(plans)} more seeds are worth compiling")
                return state.next_round(plans)
        if state.tuning_rounds < effort.tuning_rounds and (not run.stake or forecast.worth_tuning(state, run)):
            drafts = effort.tuning_width * critic.drafts_per_measurement(state, run)
            if plans := tuner.tuning_plans(state, run.strategies, drafts, seed, build):
                run.say("tuner", f"round {state.tuning_rounds + 1} of {effort.tuning_rounds}: {len(plans)} settings")
                return state.next_round(plans, effort.tuning_width) | {"tuning_rounds": state.tuning_rounds + 1}
        update: Update = {"plans": [], "tuning_rounds": effort.tuning_rounds}
        if plans := tuner.variant_plans(state, effort, seed, build):
            rounds = {each.strategy: state.family_rounds.get(each.strategy, 0) + 1 for each in plans}
            run.say("tuner", f"{len(plans)} settings of {', '.join(rounds)}")
            update |= state.next_round(plans) | {"family_rounds": state.family_rounds | rounds}
        return update

    def conclude(self, state: State, stop_reason: str) -> Result:
        run = self.run
        if run.inductor_waits and stop_reason != "interrupted" and not run.trial.baselines.degenerate:
            if forecast.inductor_may_win(state, run):
                run.inductor_waits = False
                run.bench.compilers.forget()
                _time_baselines(run, whole=True)
            else:
                run.say("critic", "torch.compile is not tried: at its best it would gain too little")
        return conclude.conclude(state, run, stop_reason)

    def bounded(self, phase: str, step: Callable[[], Update]) -> Update:
        # An interrupt could end the worker of the user's kernel, which certifying must race.
        whole = phase == "measure" and self.run.trial.baselines.fastest == "user"
        return step() if whole else self.run.budget.bounded(step)


def search(
    task: Task,
    options: Options,
    bench: Workbench,
    folder: Path | None = None,
    listener: Listener | None = None,
    started: float | None = None,
    control: Control | None = None,
    own_kernel: str | None = None,
    whole_baselines: bool = False,
    space: Callable[[TaskRun], TaskSpace] = TaskSpace,
    rivals: Sequence[Rival] = (),
    stake: Stake | None = None,
) -> Result:
    """Resumes the folder's unfinished run of this task with these options, or starts one.

    `started` is when the time budget began, by time.monotonic. `control` stops or steers the run from another thread.
    `own_kernel` is the text of the user's kernel file, to beat and to start from. With `whole_baselines`, the
    baselines are timed even if that takes longer than the time budget. With a `stake`, the critic has only those
    seeds compiled that could matter to the whole, and torch.compile's kernels only if they could.
    """
    started, control = started or time.monotonic(), control or Control()
    thread = _thread_name(task, options, bench, own_kernel)
    folder = (folder or run_folder(task, options, bench, own_kernel)).absolute()
    with resumable(folder, thread, task.name, bench.target.name, listener) as graph, ExitStack() as stack:
        control.attach(graph.log)
        unasked = bool(task.gradients and options.model)
        options = options.model_copy(update={"model": None, "planner_model": None}) if unasked else options
        run = TaskRun(task, options, bench, folder, graph.log, started, control.stopped, own_kernel)
        run.rivals = rivals
        run.stake = None if options.critic == "off" or options.search in PLAYED else stake
        run.inductor_waits = bool(run.stake and run.stake.work and options.compile_baseline and not run.models)
        if unasked:
            run.warn("the model is not asked: its kernels have no backward pass, so only the compiler's are searched")
        stack.callback(bench.compilers.forget)
        try:
            stack.enter_context(prepare(run, whole_baselines))
        except Stopped:
            return _unprepared(run, graph.resumed)
        return graph.search(space(run))


def run_folder(task: Task, options: Options, bench: Workbench, own_kernel: str | None = None) -> Path:
    """Where a run goes unless it is given a folder."""
    return (RUNS / f"{folder_name(task.name)}-{_thread_name(task, options, bench, own_kernel)[:6]}").absolute()


def _unprepared(run: TaskRun, resumed: bool) -> Result:
    """The time ran out before the first step. What an earlier command of this run exported still stands."""
    doing = "timing the baselines" if run.trace or run.untraceable else "tracing the reference"
    hardware = hardware_of(run.bench.target, run.options.cuda_graphs, bool(run.task.gradients))
    facts = {"task_hash": run.task.hash, "hardware": hardware, "precision": run.options.precision}
    result = out_of_time(run.task.name, doing, run.options, run.started, **facts)
    ended = resumed and any(isinstance(event, RunEnded) for event in run.log.events)
    earlier = read_result(run.folder) if ended else None
    if earlier and earlier.kernel and earlier.model_dump(include=set(facts)) == facts and Path(earlier.kernel).exists():
        found = earlier.model_dump(exclude={"seconds", "settings", "usd", "tokens", "gpu_s"})
        return run.end(Result, **found | {"stop_reason": result.stop_reason})
    return run.end(Result, **result.model_dump(exclude_unset=True))


def _thread_name(task: Task, options: Options, bench: Workbench, own_kernel: str | None) -> str:
    return thread_name(task.hash, repr(bench.target), options.identity() | {"device": None}, own_kernel)


@contextmanager
def prepare(run: TaskRun, whole_baselines: bool = False, traced: bool = True) -> Iterator[None]:
    """Traces the task and times the baselines, for a resumed run too. Raises Stopped if the time runs out."""
    if traced and run.task.assumes and run.task.assumes.refusal:
        raise TaskError(f"{run.task.name}: {run.task.assumes.refusal}")
    with ExitStack() as stack:
        if run.bench.memory:
            stack.enter_context(run.bench.memory.warning_only(run.warn))
        stack.enter_context(run.opened)
        _time_baselines(run, whole_baselines, cache(partial(_trace_and_start, run)) if traced else None)
        if run.trace and (trace := run.trace.with_strides(run.trial.strides)) is not run.trace:
            run.trace = trace
            run.scheduled.clear()
        yield


def _time_baselines(run: TaskRun, whole: bool, meanwhile: Callable[[], None] | None = None) -> None:
    """Opens the run's trial, in place of any that it has."""
    options = run.options.model_copy(update={"compile_baseline": False}) if run.inductor_waits else run.options

    def open_one() -> None:
        compiled_by = run.budget.compiled_by if meanwhile and not whole else math.inf
        terms = (run.task, options, run.own_kernel, meanwhile, run.rivals, compiled_by)
        try:
            run.trial = run.opened.enter_context(open_trial(run.bench.judge, *terms))
        except CacheMended:
            run.log.append(Notice(text="a file in the compile caches was damaged, and is built again"))
            run.bench.replace_judge()
            run.trial = run.opened.enter_context(open_trial(run.bench.judge, *terms))

    run.opened.close()
    run.say("verifier", "timing the baselines: eager" + " and torch.compile" * (not run.inductor_waits))
    with run.phase("baselines"):
        if whole:
            open_one()
        else:
            run.budget.bounded(open_one)
    baselines = run.trial.baselines
    flaw = next((entry.dropped for entry in baselines.entries if entry.name == "user"), None)
    if flaw and not baselines.degenerate:
        raise TaskError(f"the kernel of --from cannot be a baseline: {flaw}")
    run.log.append(BaselinesTimed(fastest=baselines.fastest, times_us=run.baselines_us, seconds=baselines.seconds))
    for warning in baselines.warnings:
        run.log.append(Notice(text=warning))


def _trace_and_start(run: TaskRun) -> None:
    run.say("planner", "tracing the reference")
    with run.phase("trace"):
        module, inputs = run.sketch
        tensors = tensors_in(inputs)
        run.inputs = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
        try:
            run.trace = compiler.trace_task(run.task, (module, inputs), run.options.frozen_weights)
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
    if (
        run.options.precision == "half"
        or run.task.autocast
        or any(x.is_floating_point() and x.itemsize == 2 for x in tensors)
    ):
        return HALF_ERROR
    convolves = any(isinstance(part, torch.nn.modules.conv._ConvNd) for part in module.modules())
    return TF32_ERROR if convolves or run.options.precision == "tf32" else FLOAT32_ERROR  # cuDNN's default is TF32

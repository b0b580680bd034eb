"""One task, worked on by an agent in place of our planner. It keeps the same folder, log and memory as any run.

Every answer is in words that a model can act on.
"""

import dataclasses
import inspect
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from hotloop.agents.search import graph, planner, writer
from hotloop.agents.search.folders import RUNS, folder_name, own_folder
from hotloop.agents.search.optimize import prepare
from hotloop.agents.search.options import Options
from hotloop.agents.search.result import NO_BACKWARD, Result
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Draft, Plan, State
from hotloop.agents.search.submission import Submissions
from hotloop.agents.search.workbench import Workbench
from hotloop.display.run import duration, gist
from hotloop.memory.events import EventLog, RunStarted
from hotloop.memory.records import Candidate, Problem
from hotloop.tasks import Task, TaskError, gradients
from hotloop.tools import compiler
from hotloop.tools.compiler import Illegal, Recipe
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import show
from hotloop.tools.judge import Verdict
from hotloop.tools.moves import Move, parse_move

MOST_SOURCE_BYTES = 1 << 20
MOST_EXAMPLES = 4  # of each kind of move
MOST_MEMORIES = 8


class TaskSession:
    def __init__(self, task: Task, options: Options, bench: Workbench) -> None:
        self._state = State(run=uuid.uuid4().hex[:12])
        self._verdicts: dict[str, Verdict] = {}
        self._exported: str | None = None
        folder = (RUNS / f"{folder_name(task.name)}-mcp-{self._state.run[:6]}").absolute()
        with ExitStack() as stack:
            stack.enter_context(own_folder(folder))
            log = EventLog(folder / "events.jsonl", self._state.run)
            log.append(RunStarted(task=task.name, hardware=bench.target.name, resumed=False))
            self._run = TaskRun(task, options, bench, folder, log, time.monotonic())
            self._space = Submissions(self._run)
            stack.enter_context(prepare(self._run))
            self.close = stack.pop_all().close

    def describe(self) -> str:
        run = self._run
        baselines, target = run.trial.baselines, run.bench.target
        times = ", ".join(f"{name} {duration(time_us)}" for name, time_us in run.baselines_us.items())
        hardware = f"{run.problem.hardware} ({target.device}, {target.arch})"
        roofline = duration(baselines.floor_us)
        lines = [
            f"Loaded {run.task.name} for {hardware}. Inputs: {run.inputs}.",
            f"Baselines: {times}. The one to beat is {baselines.fastest}. The roofline is {roofline}.",
            f"Precision {run.options.precision}: the baselines' relative error is {baselines.tolerance:.1e}.",
            "Weights never change." if run.options.frozen_weights else "Weights may change between calls.",
            *baselines.warnings,
        ]
        if run.task.gradients:
            wanted = ", ".join(map(gradients.describe, run.task.gradients))
            lines.append(f"Times are of forward plus backward. Your own code needs an autograd.Function for: {wanted}.")
        if run.task.autocast:
            lines.append(f"Forward runs under torch.autocast to {run.task.autocast}.")
        if most := run.options.most_bytes(baselines.peak_bytes):
            lines.append(f"A kernel whose peak memory is over {most} bytes cannot be exported.")
        if baselines.degenerate:
            lines.append("The output is the same for all inputs and weights, so no speedup will be claimed.")
        if run.untraceable:
            lines.append(f"Only submit_kernel can help, since {run.untraceable}")
        return "\n".join([*lines, "", f"ModelNew replaces {run.task.constructor} in this reference:", run.task.source])

    def try_strategies(self) -> str:
        self._program(Recipe(()))
        run = self._run
        drafts = [writer.write(plan, run) for plan in planner.seed_plans(run.strategies, run.effort)]
        for draft in drafts:
            if draft.candidate:
                self._judge(draft.candidate)
        reasons = [f"{strategy.name}: {strategy.why}" for strategy in run.strategies]
        refusals = {f"{draft.plan.strategy} was refused: {gist(draft.refusal)}" for draft in drafts if draft.refusal}
        order = sorted(self._verdicts, key=lambda name: -(self._verdicts[name].speedup or 0.0))
        ranking = "\n".join(gist(_verdict_text(self._state.candidates[name], self._verdicts[name])) for name in order)
        return "\n".join([*reasons, *sorted(refusals), "", ranking])

    def read_ir(self, kernel: str | None) -> str:
        recipe = self._recipe(kernel)
        moves = [f"Moves (library={recipe.library}):", *recipe.moves, ""] if kernel else []
        return "\n".join([*moves, show(self._program(recipe))])

    def read_source(self, kernel: str) -> str:
        return self._run.kernel(self._find(kernel).id)

    def profile(self, kernel: str) -> str:
        candidate = self._find(kernel)
        judged, baselines = self._verdicts[candidate.id], self._run.trial.baselines
        lines = [_verdict_text(candidate, judged)]
        if judged.roofline_share:
            work = f"{baselines.bytes} bytes, and {baselines.flops} flops in contractions"
            lines.append(f"{judged.roofline_share:.0%} of the roofline of {duration(baselines.floor_us)} ({work})")
        tables: dict[str, Mapping[str, Any]] = {
            "microseconds by launch": judged.kernel_us,
            "from the compiler": candidate.stats,
            "from the program": candidate.features,
            "knobs": candidate.knobs,
            "relative error against float64": {case.name: case.rms_error for case in judged.cases if case.rms_error},
        }
        lines += [f"{title}: {_pairs(table)}" for title, table in tables.items() if table]
        if judged.peak_bytes:
            lines.append(f"peak memory: {judged.peak_bytes} bytes, against {baselines.peak_bytes} for the baseline")
        if calls := candidate.fallback_ops + candidate.library_ops:
            lines.append(f"left to PyTorch: {', '.join(calls)}")
        return "\n".join(lines)

    def list_moves(self, kernel: str | None) -> str:
        program = self._program(self._recipe(kernel))
        parts = ["`at` names a tensor: a move acts on the statement that writes it, or on that statement's nest."]
        for name, kind in Move.kinds.items():
            arguments = ", ".join(field.name for field in dataclasses.fields(kind))
            examples = "; ".join(map(str, islice(kind.sites(program), MOST_EXAMPLES)))
            applies = f"\nApplies here: {examples}" if examples else ""
            parts.append(f"{name}({arguments})\n{inspect.getdoc(kind)}{applies}")
        return "\n\n".join(parts)

    def apply_moves(self, moves: Sequence[str], kernel: str | None, library: bool) -> str:
        start = self._recipe(kernel) if kernel else Recipe((), library)
        ir = show(self._program(start, then=moves))
        run = self._run
        assert run.trace is not None
        try:
            built = compiler.rebuild(run.trace, run.bench.target, Recipe((*start.moves, *moves), start.library))
        except Illegal as refusal:
            return f"The moves apply, but give no kernel yet: {refusal}\nSend them again, with more after them.\n\n{ir}"
        return f"{self._judge(writer.candidate_from(run, built, 'model', 'moves', {}))}\n\n{ir}"

    def submit_kernel(self, source: str) -> str:
        if len(source.encode()) > MOST_SOURCE_BYTES:
            raise TaskError(f"the source is larger than {MOST_SOURCE_BYTES >> 20} MiB")
        if "ModelNew" not in source:
            raise TaskError("`source` must be the text of a Python file that defines `class ModelNew`, not its path")
        return self._judge(self._space.candidate(source, "model", "submitted"))

    def search_memory(self, query: str) -> str:
        run = self._run
        memory = run.bench.memory
        if memory is None:
            raise TaskError("memory is off: the server was started with --memory off")
        found = _memories_text(memory.measurements(run.problem.hardware, exact=True), run.problem, query)
        if query or not memory.best(run.problem):
            return found
        draft = writer.write(Plan(kind="recall", round=1), run)
        replayed = self._judge(draft.candidate) if draft.candidate else draft.refusal
        return f"{found}\n\nThe best for this very task, judged here: {replayed}"

    def export(self) -> str:
        """Asking twice gives the same answer, so a lost race cannot be run until it is won."""
        if not self._verdicts:
            raise TaskError("there is no kernel to export: call try_strategies, apply_moves or submit_kernel first")
        if self._exported is None:
            self._exported = _result_text(self._space.conclude(self._state, "finished"))
        return self._exported

    def _judge(self, candidate: Candidate) -> str:
        """A kernel is judged once, unless its verdict may have been the machine's fault."""
        known, state = self._verdicts.get(candidate.id), self._state
        if known is None or known.outcome in ("memory", "timeout"):
            state.measurements = [each for each in state.measurements if each.candidate != candidate.id]
            draft = Draft(plan=Plan(kind="user", round=state.round + 1), candidate=candidate)
            self._state, self._exported = graph.submit(draft, state, self._space), None
            self._verdicts[candidate.id] = self._run.verdicts[candidate.id]
        return _verdict_text(candidate, self._verdicts[candidate.id])

    def _find(self, kernel: str) -> Candidate:
        if kernel not in self._state.candidates:
            raise TaskError(
                f"there is no kernel {kernel!r}. This task has: {', '.join(self._state.candidates) or 'none yet'}"
            )
        return self._state.candidates[kernel]

    def _recipe(self, kernel: str | None) -> Recipe:
        if kernel is None:
            return Recipe(())
        candidate = self._find(kernel)
        if candidate.moves is None:
            raise TaskError(f"{kernel} was written as code, so it has no IR: edit its read_source, and submit_kernel")
        return Recipe(tuple(candidate.moves), candidate.library)

    def _program(self, recipe: Recipe, then: Sequence[str] = ()) -> Program:
        if self._run.trace is None:
            raise TaskError(f"{self._run.untraceable}\nWrite the kernel yourself, and call submit_kernel")
        program = self._run.trace.start(recipe.library).program
        for number, move in enumerate((*recipe.moves, *then), start=1 - len(recipe.moves)):
            try:
                program = parse_move(move).apply(program)
            except Illegal as refusal:
                where = f"Nothing was changed. The program before that move:\n\n{show(program)}"
                raise TaskError(f"move {number}, {move}, is refused: {refusal}\n{where}") from None
        return program


def _verdict_text(candidate: Candidate, verdict: Verdict) -> str:
    name = f"kernel {candidate.id} ({candidate.strategy})"
    if not verdict.accepted:
        return f"{name} is rejected ({verdict.outcome}): {verdict.reason}"
    if not (verdict.timing and verdict.median_us):
        return f"{name} is {verdict.reason}; not timed"
    speed = f"{duration(verdict.median_us)}, {verdict.speedup:.2f}x {verdict.timing.baseline}"
    if verdict.timing.interval:
        speed += " ({:.2f} to {:.2f})".format(*verdict.timing.interval)
        speed += ", a clear gain" if verdict.improved else ", no clear gain"
    return f"{name} is {verdict.reason}; {speed}"


def _memories_text(rows: Iterable[Mapping[str, Any]], problem: Problem, query: str) -> str:
    """The fastest kernel of each matching task, among those whose latest verdict accepts them."""

    def matches(row: Mapping[str, Any]) -> bool:
        if query:
            return query.lower() in f"{row['task']} {row['strategy']}".lower()
        return row["task_hash"] == problem.task_hash or bool(row["structure"] and row["structure"] == problem.structure)

    latest = {(row["task_hash"], row["precision"], row["candidate"]): row for row in rows if matches(row)}
    timed = [row for row in latest.values() if row["outcome"] == "accepted" and row["time_us"]]
    best: dict[tuple[str, str], Mapping[str, Any]] = {}
    for row in sorted(timed, key=lambda row: row["time_us"] / row["baseline_us"]):
        best.setdefault((row["task_hash"], row["precision"]), row)
    found = [_memory_text(row) for row in islice(best.values(), MOST_MEMORIES)]
    return "\n\n".join(found) or "Memory holds no kernel for such a task on this hardware."


def _result_text(result: Result) -> str:
    fields = result.model_dump_json(indent=2, exclude={"version", "phases"}, exclude_defaults=True)
    if result.kernel:
        note = "" if result.backward else f" {NO_BACKWARD}"
        return (
            f"Certified at {result.speedup:.2f}x {result.baseline}. {result.kernel} defines ModelNew.{note}\n{fields}"
        )
    return f"Nothing was exported: {result.reason}. Keep the baseline, or submit a better kernel.\n{fields}"


def _memory_text(row: Mapping[str, Any]) -> str:
    speed = f"{duration(row['time_us'])}, {row['baseline_us'] / row['time_us']:.2f}x its baseline"
    how = "written as code" if row["moves"] is None else f"moves (library={row['library']}): {'; '.join(row['moves'])}"
    return f"{row['task']} (precision {row['precision']}): {row['strategy']}, {speed}, {row['stage']}\n{how}"


def _pairs(table: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in table.items()
    )

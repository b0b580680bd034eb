"""One task, worked on by an agent in place of our planner. It keeps the same folder, log and memory as any run."""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack

from hotloop.agents.search import graph, planner, writer
from hotloop.agents.search.folders import RUNS, folder_name, own_folder
from hotloop.agents.search.optimize import prepare
from hotloop.agents.search.options import Options
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Draft, Plan, State
from hotloop.agents.search.submission import Submissions
from hotloop.agents.search.workbench import Workbench
from hotloop.display.run import gist
from hotloop.mcp import words
from hotloop.memory.events import EventLog, RunStarted
from hotloop.memory.records import Candidate
from hotloop.tasks import Task, TaskError
from hotloop.tools import compiler
from hotloop.tools.compiler import Illegal, Recipe
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import show
from hotloop.tools.judge import Verdict
from hotloop.tools.moves import parse_move

MOST_SOURCE_BYTES = 1 << 20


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
        return words.task(self._run)

    def try_strategies(self) -> str:
        self._program(Recipe(()))
        run = self._run
        drafts = [writer.write(plan, run) for plan in planner.seed_plans(run.strategies, run.effort)]
        for draft in drafts:
            if draft.candidate:
                self._judge(draft.candidate)
        reasons = [f"{strategy.name}: {strategy.why}" for strategy in run.strategies]
        refusals = {f"{draft.plan.strategy} was refused: {gist(draft.refusal)}" for draft in drafts if draft.refusal}
        return "\n".join([*reasons, *sorted(refusals), "", words.ranking(self._state.candidates, self._verdicts)])

    def read_ir(self, kernel: str | None) -> str:
        recipe = self._recipe(kernel)
        moves = [f"Moves (library={recipe.library}):", *recipe.moves, ""] if kernel else []
        return "\n".join([*moves, show(self._program(recipe))])

    def read_source(self, kernel: str) -> str:
        return self._run.kernel(self._find(kernel).id)

    def profile(self, kernel: str) -> str:
        candidate = self._find(kernel)
        return words.profile(candidate, self._verdicts[candidate.id], self._run.trial.baselines)

    def list_moves(self, kernel: str | None) -> str:
        return words.moves(self._program(self._recipe(kernel)))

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
        found = words.memories(memory.measurements(run.problem.hardware), run.problem, query)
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
            self._exported = words.result(self._space.conclude(self._state, "finished"))
        return self._exported

    def _judge(self, candidate: Candidate) -> str:
        """A kernel is judged once, unless its verdict may have been the machine's fault."""
        known, state = self._verdicts.get(candidate.id), self._state
        if known is None or known.outcome in ("memory", "timeout"):
            state.measurements = [each for each in state.measurements if each.candidate != candidate.id]
            draft = Draft(plan=Plan(kind="user", round=state.round + 1), candidate=candidate)
            self._state, self._exported = graph.submit(draft, state, self._space), None
            self._verdicts[candidate.id] = self._run.verdicts[candidate.id]
        return words.verdict(candidate, self._verdicts[candidate.id])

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

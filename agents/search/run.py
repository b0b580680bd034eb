"""A run's live resources: what the agents share that a checkpoint cannot hold."""

import functools
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from hotloop.agents.critic import storage
from hotloop.agents.critic.panel import Panel
from hotloop.agents.llm.sources import LOCAL, FileExchange, LanguageModel, connect
from hotloop.agents.search.budget import Budget, spent
from hotloop.agents.search.folders import candidate_path
from hotloop.agents.search.machine import require_room
from hotloop.agents.search.options import EFFORTS, Options
from hotloop.agents.search.result import Result, in_mib
from hotloop.agents.search.workbench import Workbench
from hotloop.memory import events
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate, Measurement, Outline, Problem, Stage, kernel_id
from hotloop.memory.similarity import outline
from hotloop.tasks import Task
from hotloop.tools import compiler
from hotloop.tools.compiler import Strategy, Trace
from hotloop.tools.judge import Rival, Trial, Verdict
from hotloop.tools.partition.work import Work
from hotloop.tools.target import Target

R = TypeVar("R", bound=Result)

BROKEN = ("error", "crash")  # the outcomes that a full disk or a damaged cache can cause


@dataclass(frozen=True)
class Stake:
    """What a task's time means to the model or program that it is a part of."""

    calls: int
    whole_us: float
    work: Work | None = None

    def share(self, saved_us: float) -> float:
        """Of the whole's time, if each call is so much faster."""
        return self.calls * saved_us / self.whole_us


class Run:
    """What every kind of search has. `started` is by time.monotonic, and `gpu_seconds` reads the judge's total."""

    def __init__(
        self,
        options: Options,
        folder: Path,
        log: events.EventLog,
        started: float,
        gpu_seconds: Callable[[], float],
        interrupt: threading.Event | None = None,
    ) -> None:
        self.options, self.folder, self.log, self.started = options, folder, log, started
        self.interrupt = interrupt or threading.Event()
        self.effort = EFFORTS[options.effort]
        self.budget = Budget(options, log, self.interrupt, started)
        connected = {model: connect(*model, self.budget, log, folder) for model in options.roles().values()}
        self.models = {role: connected[model] for role, model in options.roles().items()}
        self.critic_model: LanguageModel | None = None  # not in `models`: it alone does not make the planner ask
        self.verdicts: dict[str, Verdict] = {}  # each candidate's latest in this command
        self.writing = threading.RLock()  # builds take turns, so that the first is compiling while the last is built
        self._gpu_seconds = gpu_seconds
        self._earlier = len(log.events)  # those of the commands before this one

    @property
    def wishes(self) -> list[str]:
        return [event.text for event in list(self.log.events) if isinstance(event, events.Steered)]

    def record(self, verdict: Verdict, candidate: str, stage: Stage, baseline_us: float | None = None) -> Measurement:
        """Logs a verdict, and returns what the state and memory keep of it."""
        self.verdicts[candidate] = verdict
        measurement = Measurement.of(verdict, candidate, stage, baseline_us)
        judged = measurement.model_dump(exclude={"baseline_us", "kernel_us", "peak_bytes", "fits"})
        self.log.append(events.CandidateJudged(**judged, speedup=measurement.speedup, seconds=verdict.seconds))
        return measurement

    def end(self, kind: type[R], **fields: Any) -> R:
        """Writes result.json, with what the run has cost, and logs its end."""
        cost = spent(self.log.events)
        exchanges = [model for model in (*self.models.values(), self.critic_model) if isinstance(model, FileExchange)]
        facts: dict[str, Any] = {
            "prompts": sorted({str(path) for model in exchanges for path in model.waiting}),
            "usd": cost.usd if cost.priced else None,
            "tokens": cost.tokens,
            "gpu_s": round(cost.gpu_s, 3),
            "seconds": round(time.monotonic() - self.started, 3),
            "phases": events.phase_seconds(self.log.events),
            "precision": self.options.precision,
            "folder": str(self.folder),
            "settings": self.options.stated(),
        }
        result = kind(**facts | fields)
        write_whole(self.folder / "result.json", result.model_dump_json(indent=2))
        self.log.append(events.RunEnded(status=result.status, speedup=result.speedup, stop_reason=result.stop_reason))
        return result

    def keep(self, kernel: str) -> str:
        """Saves a candidate's kernel file, and returns the candidate's id."""
        candidate = kernel_id(kernel)
        with self.writing:
            (self.folder / "candidates").mkdir(exist_ok=True)
            write_whole(self.kernel_path(candidate), kernel)
        return candidate

    def kernel_path(self, candidate: str) -> Path:
        return candidate_path(self.folder, candidate)

    def kernel(self, candidate: str) -> str:
        return self.kernel_path(candidate).read_text(encoding="utf-8")

    def say(self, agent: str, doing: str) -> None:
        self.log.append(events.AgentActed(agent=agent, doing=doing))

    def warn(self, text: str) -> None:
        if not any(isinstance(each, events.Notice) and each.text == text for each in self.log.events[self._earlier :]):
            self.log.append(events.Notice(text=text))
            if not self.log.heard:
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started, gpu_before = time.monotonic(), self._gpu_seconds()
        try:
            yield
        finally:
            seconds, gpu_s = time.monotonic() - started, self._gpu_seconds() - gpu_before
            self.log.append(events.PhaseTimed(phase=name, seconds=seconds, gpu_s=gpu_s))


class TaskRun(Run):
    """A run on a PyTorch task. `own_kernel` is the text of the file that --from names."""

    trial: Trial  # this and the next three are set by `prepare`
    trace: Trace | None = None
    untraceable = ""  # why there is no trace
    inputs = ""  # their dtypes and shapes, in words
    rivals: Sequence[Rival] = ()  # of a benchmark. They compile beside the baselines
    stake: Stake | None = None  # with one, the critic decides which seeds are compiled
    inductor_waits = False  # torch.compile is no baseline yet, and becomes one only if it could win

    def __init__(
        self,
        task: Task,
        options: Options,
        bench: Workbench,
        folder: Path,
        log: events.EventLog,
        started: float,
        interrupt: threading.Event | None = None,
        own_kernel: str | None = None,
    ) -> None:
        super().__init__(options, folder, log, started, lambda: bench.judge.gpu_seconds, interrupt)
        self.task, self.bench, self.own_kernel = task, bench, own_kernel
        self.opened = ExitStack()  # closes the trial
        if options.critic != "off" and options.critic_model and not options.critic_model.startswith(LOCAL):
            self.critic_model = connect(options.critic_model, options.api_base, self.budget, log, folder)
        self.scheduled: dict[str, Candidate] = {}  # by strategy and knobs, so that nothing is built twice
        self.exported: dict[str, str] = {}  # each candidate's id by its generated code, which many knobs leave as it is
        self.units: dict[str, compiler.CompileUnit] = {}  # by the id of a candidate
        self.building_s: defaultdict[tuple[int, str], float] = defaultdict(float)  # by round and strategy

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_of(self.task, self.trace, self.bench.target, self.options)

    @functools.cached_property
    def panel(self) -> Panel:
        return storage.open_panel(self.problem.hardware, self.bench.target.device, self.bench.memory, self.log.run)

    @functools.cached_property
    def has_sibling(self) -> bool:
        """Whether an earlier run left a right kernel for this program, at these sizes or others."""
        near = self.bench.memory.similar(self.problem, 1, self.log.run) if self.bench.memory else []
        ours = (each for each in near if self.problem.same_program(each.problem))
        return any(not lesson.candidate.imported for each in ours for lesson in each.winners)

    @functools.cached_property
    def sketch(self) -> tuple[nn.Module, list[Any]]:
        return self.task.sketch()

    @property
    def baselines_us(self) -> dict[str, float]:
        entries = self.trial.baselines.entries
        return {entry.name: entry.median_us for entry in entries if entry.median_us and not entry.dropped}

    @functools.cached_property
    def strategies(self) -> list[Strategy]:
        return self.strategies_at(self.trial.baselines.tolerance)

    def strategies_at(self, tolerance: float) -> list[Strategy]:
        if self.trace is None:
            return []
        return compiler.strategies(self.trace, self.bench.target, tolerance)

    def record_trial(self, verdict: Verdict, candidate: Candidate, stage: Stage) -> Measurement:
        """Raises StorageError, and records nothing, if the verdict may be the disk's doing."""
        if verdict.outcome in BROKEN:
            require_room(verdict.reason, candidate.trusted)
        baselines = self.trial.baselines
        measurement = self.record(verdict, candidate.id, stage, baselines.fastest_us)
        if not verdict.accepted or self.options.fits(verdict.peak_bytes, baselines.peak_bytes):
            return measurement
        reason = f"its peak memory of {in_mib(verdict.peak_bytes)} is over --max-memory {self.options.max_memory}"
        self.log.append(events.CandidateDropped(candidate=candidate.id, reason=reason))
        return measurement.model_copy(update={"fits": False})


def hardware_of(target: Target, cuda_graphs: bool = False, backward: bool = False) -> str:
    """The name under which memory knows a machine. Times are comparable only under one name."""
    name = target.name if target.device == "cuda" else f"{target.name}, {target.cores} threads"
    return name + ", as CUDA graphs" * cuda_graphs + ", forward plus backward" * backward


def problem_of(task: Task, trace: Trace | None, target: Target, options: Options) -> Problem:
    return Problem(
        task=task.name,
        task_hash=task.hash,
        structure=trace.structure if trace else "",
        hardware=hardware_of(target, options.cuda_graphs, bool(task.gradients)),
        precision=options.precision,
        frozen_weights=options.frozen_weights,
        outline=outline(trace.copying().program, target.device) if trace else Outline(),
    )

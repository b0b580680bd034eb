"""One task's live resources: what the agents share that a checkpoint cannot hold."""

import functools
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from hotloop.agents.critic import storage
from hotloop.agents.critic.panel import Panel
from hotloop.agents.critic.reading import LOCAL
from hotloop.agents.llm.sources import Model, connect
from hotloop.agents.search.budget import Budget
from hotloop.agents.search.identity import problem_of
from hotloop.agents.search.options import EFFORTS, Options
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.events import AgentActed, EventLog, Notice, PhaseTimed, Steered
from hotloop.memory.files import write_whole
from hotloop.memory.records import Candidate, Problem, kernel_id
from hotloop.tasks import Task
from hotloop.tools import compiler
from hotloop.tools.compiler import Strategy, Trace
from hotloop.tools.judge import Trial


@dataclass
class Run:
    task: Task
    options: Options
    bench: Workbench
    folder: Path
    log: EventLog
    started: float  # by time.monotonic
    interrupt: threading.Event = field(default_factory=threading.Event)
    own_kernel: str | None = None  # the text of the file that --from names
    trial: Trial = field(init=False, repr=False)  # this and the next three are set by `prepare`
    trace: Trace | None = None
    untraceable: str = ""  # why there is no trace
    inputs: str = ""  # their dtypes and shapes, in words

    def __post_init__(self) -> None:
        options = self.options
        self._earlier = len(self.log.events)  # those of the commands before this one
        self.effort = EFFORTS[options.effort]
        self.budget = Budget(options, self.log, self.interrupt, self.started)
        connected = {model: connect(*model, self.budget, self.log, self.folder) for model in options.roles().values()}
        self.models = {role: connected[model] for role, model in options.roles().items()}
        self.critic_model: Model | None = None  # apart from `models`, since it alone does not make the planner ask
        if options.critic != "off" and options.critic_model and not options.critic_model.startswith(LOCAL):
            self.critic_model = connect(options.critic_model, options.api_base, self.budget, self.log, self.folder)
        self.scheduled: dict[str, Candidate] = {}  # by strategy and knobs, so that nothing is built twice
        self.exported: dict[str, str] = {}  # each candidate's id by its generated code, which many knobs leave as it is
        self.building_s: defaultdict[tuple[int, str], float] = defaultdict(float)  # by round and strategy
        self.writing = threading.RLock()  # builds take turns, so that the first is compiling while the last is built

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_of(self.task, self.trace, self.bench.target, self.options)

    @functools.cached_property
    def panel(self) -> Panel:
        return storage.open_panel(self.problem.hardware, self.bench.target.device, self.bench.memory, self.log.run)

    @functools.cached_property
    def sketch(self) -> tuple[nn.Module, list[Any]]:
        return self.task.sketch()

    @property
    def wishes(self) -> list[str]:
        return [event.text for event in list(self.log.events) if isinstance(event, Steered)]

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

    def keep(self, kernel: str) -> str:
        """Saves a candidate's kernel file, and returns the candidate's id."""
        candidate = kernel_id(kernel)
        with self.writing:
            (self.folder / "candidates").mkdir(exist_ok=True)
            write_whole(self.kernel_path(candidate), kernel)
        return candidate

    def kernel_path(self, candidate: str) -> Path:
        return self.folder / "candidates" / f"{candidate}.py"

    def kernel(self, candidate: str) -> str:
        return self.kernel_path(candidate).read_text(encoding="utf-8")

    def say(self, agent: str, doing: str) -> None:
        self.log.append(AgentActed(agent=agent, doing=doing))

    def warn(self, text: str) -> None:
        if not any(isinstance(event, Notice) and event.text == text for event in self.log.events[self._earlier :]):
            self.log.append(Notice(text=text))
            if not self.log.heard:
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        judge = self.bench.judge
        started, gpu_s = time.monotonic(), judge.gpu_seconds
        try:
            yield
        finally:
            self.log.append(PhaseTimed(phase=name, seconds=time.monotonic() - started, gpu_s=judge.gpu_seconds - gpu_s))

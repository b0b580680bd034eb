"""A run's one record: typed events, a JSON object a line. Displays, budgets and reports all read it."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from hotloop.memory.files import StorageError, append


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    version: Literal[1] = 1
    run: str = ""  # set by the log: one folder's log holds all its runs
    at: float = Field(default_factory=time.time)


class RunStarted(_Event):
    kind: Literal["run_started"] = "run_started"
    task: str
    hardware: str
    resumed: bool


class AgentActed(_Event):
    kind: Literal["agent_acted"] = "agent_acted"
    agent: str
    doing: str


class PhaseTimed(_Event):
    kind: Literal["phase_timed"] = "phase_timed"
    phase: str
    seconds: float
    gpu_s: float = 0.0


class BaselinesTimed(_Event):
    kind: Literal["baselines_timed"] = "baselines_timed"
    fastest: str
    times_us: dict[str, float]
    seconds: dict[str, float] = {}  # the judge's own phases


class CandidateWritten(_Event):
    kind: Literal["candidate_written"] = "candidate_written"
    candidate: str
    strategy: str
    origin: str


class CandidateDropped(_Event):
    kind: Literal["candidate_dropped"] = "candidate_dropped"
    candidate: str
    reason: str


class CandidateForecast(_Event):
    """The critic's view of a candidate: once when it is queued, and again when it is measured or dropped."""

    kind: Literal["candidate_forecast"] = "candidate_forecast"
    candidate: str
    promise: float | None  # the chance that it beats the incumbent; None without a forecast
    decision: Literal["queue", "measure", "defer", "audit", "drop"] = "queue"
    reason: str = ""
    against_us: float | None = None  # the incumbent's time
    probabilities: list[float] = []  # of failure, then of each bin of speedup over the incumbent
    forecasters: dict[str, list[float]] = {}  # the same from each, before calibration and weighting
    weight: float = 1.0  # how many candidates this one stands for in a score: ten, if it is audited


class CandidateJudged(_Event):
    kind: Literal["candidate_judged"] = "candidate_judged"
    candidate: str
    stage: str
    outcome: str
    reason: str
    time_us: float | None
    speedup: float | None
    seconds: dict[str, float] = {}  # the judge's own phases


class ModelAsked(_Event):
    """Written before the request leaves, with the most that it can cost."""

    kind: Literal["model_asked"] = "model_asked"
    call: str
    model: str
    messages: list[dict[str, str]]
    tokens: int
    usd: float


class ModelReplied(_Event):
    """Settles a ModelAsked. `problem` says why the text is of no use, if it is not."""

    kind: Literal["model_replied"] = "model_replied"
    call: str
    question: str  # the same for all tries of one question, and across resumes
    text: str
    problem: str | None
    tokens: int
    usd: float
    priced: bool  # False: the model's price is unknown, and `usd` is only what counts against the cap


class Steered(_Event):
    """The user's own words to the planner."""

    kind: Literal["steered"] = "steered"
    text: str


class Notice(_Event):
    kind: Literal["notice"] = "notice"
    text: str


class RunEnded(_Event):
    kind: Literal["run_ended"] = "run_ended"
    status: str
    speedup: float | None
    stop_reason: str


Event = (
    RunStarted
    | AgentActed
    | PhaseTimed
    | BaselinesTimed
    | CandidateWritten
    | CandidateDropped
    | CandidateForecast
    | CandidateJudged
    | ModelAsked
    | ModelReplied
    | Steered
    | Notice
    | RunEnded
)
Listener = Callable[[Event], None]

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


def read_events(path: Path) -> Iterator[Event]:
    """Every event in order. A line that a kill cut short is skipped; one of another version raises."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                yield _EVENT.validate_json(line)
            except ValidationError as error:
                if error.errors()[0]["type"] != "json_invalid":
                    raise


def events_after(path: Path, offset: int) -> tuple[list[Event], int]:
    """For following another process's log: the whole lines past that byte, and the byte after them."""
    if not path.exists() or path.stat().st_size <= offset:
        return [], offset
    with path.open("rb") as file:
        file.seek(offset)
        *lines, _ = file.read().split(b"\n")
    found = []
    for line in lines:
        with suppress(ValidationError):
            found.append(_EVENT.validate_json(line))
    return found, offset + sum(len(line) + 1 for line in lines)


def last_run(folder: Path) -> list[Event]:
    events = list(read_events(folder / "events.jsonl"))
    return [event for event in events if event.run == events[-1].run]


def phase_seconds(events: Sequence[Event]) -> dict[str, float]:
    """Wall time by phase. Time that parallel writers share counts once. `judge.*` divides the judge's part again."""
    seconds: dict[str, float] = {}
    counted_until: dict[str, float] = {}
    timed = [event for event in events if isinstance(event, PhaseTimed)]
    for event in sorted(timed, key=lambda event: event.at - event.seconds):
        start = max(event.at - event.seconds, counted_until.get(event.phase, 0.0))
        seconds[event.phase] = round(seconds.get(event.phase, 0.0) + max(0.0, event.at - start), 3)
        counted_until[event.phase] = max(start, event.at)
    for judged in events:
        if isinstance(judged, BaselinesTimed | CandidateJudged):
            for phase, part in judged.seconds.items():
                seconds[f"judge.{phase}"] = round(seconds.get(f"judge.{phase}", 0.0) + part, 3)
    return seconds


class EventLog:
    """Appends one run's events. The listener hears the run's earlier events first."""

    def __init__(self, path: Path, run: str, listener: Listener | None = None) -> None:
        self._path = path
        self.run = run
        self.heard = listener is not None
        self._listener = listener or (lambda event: None)
        self._lock = threading.Lock()
        try:
            self.events = [event for event in read_events(path) if event.run == run]
        except ValidationError as error:
            raise StorageError(
                f"{path} has a line that is damaged, or of another version. Pass another --out"
            ) from error
        for event in self.events:
            self._listener(event)
        self._end_torn_line()

    def append(self, event: Event) -> None:
        event = event.model_copy(update={"run": self.run})
        with self._lock:
            append(self._path, event.model_dump_json().encode() + b"\n")
            self.events.append(event)
            self._listener(event)

    def _end_torn_line(self) -> None:
        with self._path.open("a+b") as file:
            if file.tell():
                file.seek(-1, 2)
                if file.read(1) != b"\n":
                    file.write(b"\n")

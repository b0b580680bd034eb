"""Measured candidates, as the forecasters learn from them: from a pool's file, from memory, or from a live run."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hotloop.tasks import TaskError
from hotloop.tasks.errors import first_problem
from hotloop.tools.target import Device

MOST_FILE_BYTES = 256 << 20

Microseconds = Annotated[float, Field(gt=0, lt=1e12)]
Count = Annotated[float, Field(ge=0, lt=1e30)]


class Sample(BaseModel):
    """The fields that matter here, of a row of `hotloop memory measurements`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    task: str = ""
    task_hash: str = ""
    hardware: str
    candidate: str
    strategy: str
    moves: list[str] | None
    features: dict[str, Count]
    stats: dict[str, Count] = {}
    stage: str = "measured"
    outcome: str = ""  # empty until it is measured
    time_us: Microseconds | None = None  # None if it failed
    repeats_us: list[Microseconds] = []  # a pool on a CPU races its candidates afterwards
    drawn: str = ""  # how a pool came by it

    @property
    def described(self) -> bool:
        """Whether it has the features of an IR. Code that a model or the user wrote has none."""
        return "vector_ops" in self.features

    @property
    def device(self) -> Device:
        return "cpu" if self.hardware.endswith(" threads") else "cuda"

    @property
    def settled_us(self) -> float | None:
        return median(self.repeats_us or [self.time_us]) if self.time_us else None


def op_kind(sample: Sample) -> str:
    """The kind of op, from its IR."""
    count = sample.features.get
    if count("tensor_ops") or count("calls"):
        return "convolution" if count("windows") else "contraction"
    if count("scans"):
        return "scan"
    if count("windows"):
        return "window"
    if count("reductions"):
        return "reduction" if 8 * sample.features["output_bytes"] < sample.features["input_bytes"] else "normalisation"
    return "elementwise"


def by_task(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Each task's candidates in their order, with the first timing of each. The first gives the kind of op."""
    tasks: dict[tuple[str, str], dict[str, Sample]] = {}
    for each in samples:
        untimed = each.time_us is None and each.outcome in ("accepted", "memory")  # and yet no failure
        if each.described and each.stage == "measured" and not untimed:
            tasks.setdefault((each.hardware, each.task_hash), {}).setdefault(each.candidate, each)
    return [list(task.values()) for task in tasks.values()]


def from_rows(rows: Iterable[Mapping[str, Any]]) -> list[Sample]:
    """A row that makes no sense, such as one with a time of zero, teaches nothing."""
    samples = []
    for row in rows:
        with suppress(ValidationError):
            samples.append(Sample.model_validate(row))
    return samples


def read_samples(path: Path) -> list[Sample]:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
        if len(data) > MOST_FILE_BYTES:
            raise TaskError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise TaskError(
            f"{path} is not text. Give the JSON lines of a pool, or of `hotloop memory measurements`"
        ) from None
    samples = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            samples += [Sample.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            raise TaskError(f"{path}, line {number}: {first_problem(error)}") from None
    return samples

"""What a worker is told, and what it may answer. Nothing here carries an expected value or a baseline's time."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from hotloop.tasks import Task
from hotloop.tools.judge.buffers import Slot
from hotloop.tools.judge.calling import Signature
from hotloop.tools.judge.results import Precision, Result

Watching = Literal["no", "guard", "trace"]
Duration = Annotated[float, Field(gt=0, lt=1e12)]
Count = Annotated[int, Field(ge=0)]


class Setup(BaseModel):
    task: Task
    device: str
    seed: int
    signature: Signature
    precision: Precision
    frozen_weights: bool
    path: str | None = None  # of the kernel; None for the reference
    fault: str | None = None  # to seed into the kernel


class Probe(Result):
    """What one call of the reference does."""

    outputs: tuple[Slot, ...]
    written: tuple[int, ...]  # inputs that it writes to, whether or not their values change
    read_bytes: int  # of the inputs that any kernel must read most of
    flops: int
    convolves: bool
    random: bool


class Ran(Result):
    us: Duration
    late_us: Annotated[float, Field(ge=0, lt=1e12)]
    launch_us: Annotated[float, Field(ge=0, lt=1e12)] = 0.0
    peak_bytes: Count | None
    cached_bytes: Count
    custom: bool | None
    interpreted: bool


class Repeated(Result):
    launch_us: Annotated[float, Field(ge=0, lt=1e12)] = 0.0
    us: Annotated[tuple[Duration, ...], Field(min_length=1)]
    kernel_us: dict[str, float]


class Failed(Result):
    failed: Literal["wrong", "error", "crash", "memory", "invalid"]
    reason: str

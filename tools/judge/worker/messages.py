"""What a worker is told, and what it may answer. Nothing here carries an expected value or a baseline's time."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from hotloop.tasks import Task
from hotloop.tools.judge.accuracy.seeds import Drew
from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.results import Precision, Report
from hotloop.tools.judge.worker.calling import Signature

Watching = Literal["no", "guard", "trace", "memory"]  # memory: only a CPU needs watching for that
Duration = Annotated[float, Field(gt=0, lt=1e12)]
Count = Annotated[int, Field(ge=0)]


class WorkerSetup(BaseModel):
    task: Task
    device: str
    seed: int
    signature: Signature
    precision: Precision
    frozen_weights: bool
    path: str | None = None  # of the kernel; None for the reference
    fault: str | None = None  # to seed into the kernel


class Traits(Report):
    """What in the reference plain float64 would get wrong, or could not settle."""

    typed: bool = False  # its meaning depends on its dtypes
    casts: bool = False  # it rounds to a narrower float
    rounds: bool = False  # to whole numbers or 8-bit floats, or it reads bits
    exponents: bool = False  # it takes logarithms or reads bits
    autograd: bool = False  # it takes gradients inside
    compares: bool = False
    selections: tuple[str, ...] = ()  # the ops whose indices it uses
    indexes: bool = False  # a GPU would check some of its values with an assertion
    targets: tuple[int, ...] = ()  # the inputs that say where a scatter sums, which it does in any order
    narrow: bool = False  # it has floats of 16 bits or fewer

    @property
    def jumps(self) -> bool:
        """Whether a near tie can move its result by more than a rounding error."""
        return self.rounds or self.compares or bool(self.selections)


class Probe(Report):
    """What one call of the reference does."""

    outputs: tuple[Slot, ...]
    written: tuple[int, ...]  # inputs that it writes to, whether or not their values change
    read_bytes: int  # of the inputs that any kernel must read most of
    flops: int
    convolves: bool
    random: bool
    traits: Traits


class Placement(Report):
    stride: tuple[int, ...]
    itself: str | None  # the argument that it is
    shares: tuple[str, ...]  # the arguments whose memory it lies in, or else the earlier results that it overlaps


class Form(Report):
    outline: str
    placements: tuple[Placement, ...]
    overwrote: bool = False  # the memory of an earlier call's result
    kept: bool = False  # the module holds on to a result


class Ran(Report):
    us: Duration
    late_us: Annotated[float, Field(ge=0, lt=1e12)]
    launch_us: Annotated[float, Field(ge=0, lt=1e12)] = 0.0
    peak_bytes: Count | None
    cached_bytes: Count
    custom: bool | None
    interpreted: bool
    form: Form
    drew: Drew | None = None  # from torch's generator, in a watched call of a task with dropout


class Repeated(Report):
    launch_us: Annotated[float, Field(ge=0, lt=1e12)] = 0.0
    us: Annotated[tuple[Duration, ...], Field(min_length=1)]
    kernel_us: dict[str, float]


class Failed(Report):
    failed: Literal["wrong", "error", "crash", "memory", "invalid"]
    reason: str

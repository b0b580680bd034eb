"""What a rank is told, and what it answers. Loading this does not load torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from hotloop.tasks import TaskError
from hotloop.tools.target import Device

STAND_IN_BLOCKS = 16  # NCCL's usual footprint on an H100
STAND_IN_SHARED_BYTES = 82 * 1024


class RankError(TaskError):
    """A rank raised, died or hung. All ranks have been ended."""


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Setup(Message):
    """The work, which each rank reads from its own machine's files."""

    task: str  # a pattern's name, or what `load_task` takes
    size: tuple[int, int, int] | None = None  # of a pattern: m, k and n
    inputs: tuple[str, ...] = ()
    dtype: str | None = None
    mode: Literal["train", "eval"] | None = None
    seed: int = 0
    emulate: float | None = None  # the stand-in's time, over the compute's

    def arguments(self) -> list[str]:
        """As `hotloop overlap` takes it."""
        flags = self.model_dump(exclude={"task", "inputs"}) | {"size": self.size and ",".join(map(str, self.size))}
        given = [*flags.items(), *(("input", each) for each in self.inputs)]
        return [self.task, *(f"--{flag}={value}" for flag, value in given if value)]


class Seat(Message):
    """One process's place among the ranks."""

    device: Device
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    emulated: bool = False  # this one process plays all ranks
    store_file: str | None = None  # where the ranks meet: a file, or else torchrun's store
    store_address: tuple[str, int] | None = None
    store_prefix: str = ""
    folder: str
    environment: dict[str, str] = {}


class Joined(Message):
    hardware: str
    host: str
    device_id: str
    sms: int  # 0 on a CPU


class Site(Message):
    """A matmul and a collective that can run as a pipeline."""

    position: int  # among the collectives
    kind: str
    rows: int  # that chunks divide


class Survey(Message):
    """What one call of the module does on one rank."""

    name: str
    task_hash: str
    call: str  # its inputs, in words
    collectives: list[tuple[str, int]]  # the kind and the bytes of those that can be overlapped
    matmuls: list[tuple[int, int, int]]  # m, k and n
    dtype: str  # of the largest matmul
    suits_triton: bool
    sites: list[Site]


class Occupancy(Message):
    """Of a Triton kernel, by the driver."""

    blocks_per_sm: int
    shared_bytes: int  # of one block
    free_bytes: int  # of an SM's shared memory, beside those blocks


class Prepared(Message):
    refusal: str = ""
    occupancy: Occupancy | None = None


class RankTime(Message):
    us: float
    problem: str = ""  # what was wrong with the result


class Parts(Message):
    """Each alone."""

    compute_us: float
    communication_us: float

    @property
    def bound_us(self) -> float:
        return max(self.compute_us, self.communication_us)

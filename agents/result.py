"""How a run ended: the object that `--json` prints and result.json holds."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from hotloop.memory.records import Origin

Status = Literal["improved", "kept_baseline", "degenerate", "failed"]


class ModelAdded(BaseModel):
    model_config = ConfigDict(frozen=True)

    speedup: float | None  # of the model's best kernel over the best one without it; None unless both were certified
    kernels: int  # its answers, repairs included
    right: int
    share_right: float | None
    plans: int
    plans_right: int  # those that ended with a right kernel


class Result(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    task: str
    status: Status
    reason: str = ""  # why the status is not `improved`
    stop_reason: str
    speedup: float | None = None  # over `baseline`; 1.0 where that is kept
    speedup_interval: tuple[float, float] | None = None
    speedup_eager: float | None = None
    speedup_compile: float | None = None  # over default torch.compile
    baseline: str | None = None  # the fastest one
    baselines_us: dict[str, float] = {}
    floor_us: float | None = None  # the roofline
    time_us: float | None = None  # of the fastest right kernel, even if the baseline beat it
    roofline_share: float | None = None
    peak_bytes: int | None = None
    kernel: str | None = None
    certificate: str | None = None
    diff: str | None = None  # from the user's kernel to `kernel`
    origin: Origin | None = None
    strategy: str | None = None
    algebraic: bool = False
    fallback_ops: list[str] = []
    library_ops: list[str] = []
    measurements: int = 0
    out_of_memory: bool = False  # the device ran out at some point, so a run with the device to itself may do better
    model_added: ModelAdded | None = None
    prompts: list[str] = []  # files that wait for a reply
    usd: float | None = 0.0  # None: the model's price is unknown
    tokens: int = 0
    gpu_s: float = 0.0
    seconds: float = 0.0
    phases: dict[str, float] = {}  # seconds
    task_hash: str | None = None
    hardware: str | None = None
    precision: str | None = None
    folder: str | None = None

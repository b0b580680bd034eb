"""How a run ended: the object that `--json` prints and result.json holds."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from hotloop.memory.records import Origin

Status = Literal["improved", "kept_baseline", "degenerate", "failed"]

NO_BACKWARD = "Training will not use this kernel: it has no backward pass. To get one, add --backward."


def at_pace(times_us: dict[str, float], baseline: str, raced_us: float) -> dict[str, float]:
    """A machine's speed drifts, and only the fastest baseline runs beside the kernel. The others are scaled like it."""
    return {name: time_us * (raced_us / times_us[baseline]) for name, time_us in times_us.items()}


def in_mib(size_bytes: int | None) -> str:
    return "unknown" if size_bytes is None else f"{size_bytes / 2**20:.{1 if size_bytes >= 2**20 else 3}f} MiB"


def in_gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"


def peaks(peak_bytes: int | None, baseline_peak_bytes: int | None, baseline: str | None) -> str:
    """Both sides' peak memory in words, as far as it is known."""
    if peak_bytes is None:
        return ""
    return f"peak memory {in_mib(peak_bytes)}" + f" against {in_mib(baseline_peak_bytes)} for {baseline}" * (
        baseline_peak_bytes is not None
    )


class ModelAdded(BaseModel):
    model_config = ConfigDict(frozen=True)

    speedup: float | None  # of the model's best kernel over the best one without it; None unless both were certified
    kernels: int  # its answers, repairs included
    right: int
    share_right: float | None
    plans: int
    plans_right: int  # those that ended with a right kernel


class JudgedSize(BaseModel):
    model_config = ConfigDict(frozen=True)

    sizes: dict[str, int]
    time_us: float
    baseline: str
    speedup: float
    speedup_interval: tuple[float, float]
    speedup_eager: float
    speedup_compile: float | None
    certificate: str | None  # None unless the op was exported


class Bucket(BaseModel):
    """Part of a range of sizes, which one kernel serves."""

    model_config = ConfigDict(frozen=True)

    ranges: dict[str, tuple[int, int]]  # both ends included
    strategy: str | None  # None: the original code runs here
    reason: str = ""  # why it does
    speedup: float | None  # the geometric mean over `judged`; with none, eager's ratio at the upper end
    speedup_eager: float | None
    speedup_compile: float | None
    judged: list[JudgedSize] = []


class RegionResult(BaseModel):
    """A distinct region of a whole model. Without a key, a call that no region can hold."""

    model_config = ConfigDict(frozen=True)

    key: str | None = None  # its search is in regions/runs/KEY
    name: str  # its module's path and its main ops
    line: str
    inputs: str = ""
    calls: int = 0  # in one call of the model
    share: float = 0.0  # of the time that all regions take in eager
    eager_us: float | None = None  # of one call
    replaced_by: str | None = None  # the winner's origin, such as compiler or inductor
    speedup: float | None = None  # over eager
    reason: str = ""  # why it is not replaced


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
    baselines_us: dict[str, float] = {}  # at the pace at which `time_us` was measured, so that they divide to speedups
    baselines_alone_us: dict[str, float] = {}  # as they were timed before the search
    floor_us: float | None = None  # the roofline
    time_us: float | None = None  # of the fastest right kernel, even if the baseline beat it
    roofline_share: float | None = None
    backward: bool = False  # the kernel has a backward pass, and times and memory are of forward plus backward
    peak_bytes: int | None = None  # of one call of that kernel, its results included
    baseline_peak_bytes: int | None = None
    strides: list[tuple[int, ...]] = []  # of each of the reference's results, and so of the kernel's
    kernel: str | None = None
    certificate: str | None = None
    diff: str | None = None  # from the user's kernel to `kernel`
    origin: Origin | None = None
    strategy: str | None = None
    moves: list[str] | None = None  # that rebuild the fastest right kernel; None for code that someone wrote
    library: bool = False  # the moves start from a program whose contractions are PyTorch calls
    algebraic: bool = False
    fallback_ops: list[str] = []
    library_ops: list[str] = []
    buckets: list[Bucket] = []  # with --dim; the speedups above are then geometric means over these
    regions: list[RegionResult] = []  # of a whole model, whose times are wall times of one call or step
    plan: str | None = None  # what `hotloop.apply` reads, for a whole model
    baselines_peak_bytes: dict[str, int] = {}  # of a whole model, with its weights
    example: str = ""  # a whole model's inputs, in words
    notes: list[str] = []  # what hotloop chose or made up for that example
    usage: str = ""  # the line of Python that puts the plan's kernels into the model, if it has any
    unraced: str = ""  # why torch.compile is not among a whole model's baselines
    cuda_graph: bool = False  # `apply` replays a whole model's call, or its step of decoding, as a CUDA graph
    uncaptured: str = ""  # why a call on a GPU cannot be one
    new_tokens: int | None = None  # with `decode`, of all sequences in the call of `generate` that the times are of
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
    settings: dict[str, Any] = {}  # the options that make this run what it is, and its budgets
    folder: str | None = None


def read_result(folder: Path) -> Result | None:
    with suppress(OSError, ValidationError):
        return Result.model_validate_json((folder / "result.json").read_bytes())
    return None

"""What a recording's folder holds: recording.json, remix.json, replay.json or plan.json, and storages in tensors/."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from hotloop.tasks import TaskError
from hotloop.tasks.dims import Dim
from hotloop.tools.partition import digest_of

VERSION = 1
MOST_JSON_BYTES = 256 << 20

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16,64}$")]  # becomes part of a file's name
Knobs = dict[str, int | str]
Grid = tuple[int, ...]


class Data(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class View(Data):
    """A tensor. Views with one `storage` share their memory."""

    storage: NonNegativeInt  # a position among the instance's storages
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    stride: tuple[NonNegativeInt, ...]
    offset: NonNegativeInt


class Constant(Data):
    kind: Literal["literal", "float", "dtype"]
    text: str


class Instance(Data):
    """One call: its memory before and after."""

    call: int
    arguments: dict[str, View | Constant]
    results: list[View] | None  # None: the region's own text made this call, so there is nothing to compare
    before: list[Digest]
    after: list[Digest]  # the same storages, then the new ones that results lie in


class FunctionSite(Data):
    """A function of the program."""

    model_config = ConfigDict(frozen=True)

    name: str
    path: str
    line: int


class RecordedLaunch(Data):
    entry: str  # the kernel's name in the spot's source
    grid: Grid
    options: dict[str, bool | int | str | None]  # num_warps and the like, as the program gave them
    blocks: dict[str, list[int]]  # the arguments that look like block sizes, and values to try
    grids: dict[str, Grid]  # for each choice of those, joined by commas
    interpreted: bool


class Probe(Data):
    """Sizes at which the winner for a range of them is judged."""

    product: int  # of the model's sizes
    sizes: list[int]  # one for each of the spot's dims


class Spot(Data):
    """A region of torch ops or a Triton kernel, for arguments of one layout."""

    key: Digest
    sites: list[FunctionSite]
    inputs: str  # in words
    device: Literal["cpu", "cuda"]
    source: str  # a module that defines `forward`, or the kernel
    launch: RecordedLaunch | None = None
    calls: int = 0
    seconds: float = 0.0
    instances: list[Instance] = []
    unfit: str = ""  # why it cannot be remixed
    gradients: list[NonNegativeInt] = []  # the inputs of a region that need one
    autocast: Literal["bfloat16", "float16"] | None = None
    written: list[NonNegativeInt] = []
    random: bool = False
    label: str = ""  # where a region is, if its function has several
    dims: tuple[Dim, ...] = ()  # of a model's region that serves a range of sizes
    probes: list[Probe] = []  # smallest first

    @property
    def name(self) -> str:
        return self.label or self.sites[0].name

    @property
    def kind(self) -> str:
        return "launch" if self.launch else "region"


class Rest(Data):
    """Time in torch ops and launches that belong to no spot."""

    site: FunctionSite
    why: str
    seconds: float = 0.0


class Recording(Data):
    format: Literal["hotloop-recording"] = "hotloop-recording"
    version: Literal[1] = 1
    command: list[str]
    sources: dict[str, str] = {}  # the program's files, and their hashes
    versions: dict[str, str] = {}
    spots: list[Spot] = []
    rest: list[Rest] = []
    stored_bytes: dict[Digest, int] = {}  # the size of each file in tensors/
    status: int | None = None  # the program's exit status; None if the recorder did not see it end

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.spots) + sum(part.seconds for part in self.rest)

    def share(self, part: Spot | Rest) -> float:
        return part.seconds / (self.seconds or 1.0)

    def hottest(self) -> list[Spot]:
        return sorted(self.spots, key=lambda spot: -spot.seconds)


class Winner(Data):
    origin: Literal["compiler", "memory", "model", "user", "inductor", "tuner"]
    kernel: str  # a region's kernel.py, or the module of a launch's kernel
    settings: Knobs = {}  # what the search chose, for people
    grid: Grid = ()
    overrides: dict[str, bool | int | str | None] = {}  # arguments and options of the launch
    up_to: int | None = None  # the greatest product of a model's sizes that it could be judged at


class Outcome(Data):
    """What remix made of one spot."""

    key: Digest
    name: str
    kind: str
    share: float
    status: Literal["improved", "kept_original", "skipped", "failed"]
    reason: str = ""
    stop_reason: str = "finished"
    original_us: float | None = None
    speedup: float | None = None  # over what the program runs
    levels: dict[str, float] = {}  # the best speedup once each level has joined the search
    provisional: bool = False  # timed in Triton's interpreter, which says nothing of a GPU
    out_of_memory: bool = False  # so a search with the device to itself may do better
    trials: int = 0
    trial_s: float | None = None  # the median time to judge one variant
    instances: int = 0  # that the winner held on
    prompts: list[str] = []  # files that wait for a reply
    usd: float = 0.0
    tokens: int = 0
    gpu_s: float = 0.0
    winner: Winner | None = None


class Remix(Data):
    format: Literal["hotloop-remix"] = "hotloop-remix"
    version: Literal[1] = 1
    hardware: str
    precision: str
    terms: str  # a hash of the options that make a search another search
    outcomes: list[Outcome] = []


class Replay(Data):
    """Which winners help the whole program. Times are the wall seconds of whole processes."""

    format: Literal["hotloop-replay"] = "hotloop-replay"
    version: Literal[1] = 1
    terms: str  # a hash of the command and the winners
    before_s: list[float] = []
    after_s: list[float] = []
    kept: list[Digest] = []
    dropped: dict[Digest, str] = {}
    difference: str | None = None  # the first line of output that the kept winners change


class Layout(Data):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    stride: tuple[NonNegativeInt, ...]
    weight: bool = False


class Axes(Data):
    """Of a dense input whose shape varies."""

    factors: list[list[str | int]]  # of each axis's length: numbers, and the names of sizes
    order: list[NonNegativeInt]  # in memory, the outermost first


class Varying(Data):
    """How a region follows a model's sizes."""

    source: str  # has a variable for each size
    inputs: dict[NonNegativeInt, Axes]
    offsets: dict[str, int]  # what is added to a size in its inputs' axes
    results: NonNegativeInt  # how many tensors its kernel makes
    least: int  # product of the sizes that it serves
    most: int
    sizes: dict[str, int]  # that the region's own source and inputs are for


class Region(Data):
    """All that it takes to find a region in a model's calls, and to run its winner there."""

    key: Digest
    name: str
    source: str
    inputs: list[Layout]
    gradients: list[NonNegativeInt] = []
    autocast: Literal["bfloat16", "float16"] | None = None
    written: list[NonNegativeInt] = []  # the inputs that it changes
    random: bool = False
    varying: Varying | None = None
    winner: Winner | None = None


class Decode(Data):
    """The step of `generate` that a plan's regions are of."""

    architecture: str  # the class that it was checked on
    batch: PositiveInt
    length: Annotated[int, Field(gt=0, le=1 << 24)]  # of its cache, in tokens


class ModelDim(Data):
    """A size of a model's arguments that may vary."""

    name: str
    low: int
    high: int
    size: int  # in the example
    arguments: Annotated[list[tuple[str, int | None, int]], Field(min_length=1)]  # a name, its position, and an axis


class Plan(Data):
    """The regions of a model that `hotloop.apply` replaces."""

    format: Literal["hotloop-plan"] = "hotloop-plan"
    version: Literal[1] = 1
    device: Literal["cpu", "cuda"]
    regions: list[Region] = []
    graph: list[Layout] | None = None  # the tensors of the call that is replayed as a CUDA graph
    trains: bool = False  # that call has a backward
    decode: Decode | None = None
    dims: list[ModelDim] = []


Stored = TypeVar("Stored", Recording, Remix, Replay, Plan)


def path_of(folder: Path, kind: type[Stored]) -> Path:
    return folder / f"{kind.__name__.lower()}.json"


def storage_path(folder: Path, digest: str) -> Path:
    return folder / "tensors" / f"{digest}.safetensors"


def save(folder: Path, data: Stored) -> None:
    """The file is whole or absent, whenever the process is killed."""
    path = path_of(folder, type(data))
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(data.model_dump(mode="json"), indent=1), encoding="utf-8")
    partial.replace(path)


def read(folder: Path, kind: type[Stored]) -> Stored | None:
    path = path_of(folder, kind)
    try:
        if path.stat().st_size > MOST_JSON_BYTES:
            raise TaskError(f"{path} is larger than {MOST_JSON_BYTES >> 20} MiB")
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TaskError(f"{path} is cut off, or is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != kind.model_fields["format"].default:
        raise TaskError(f"{path} was not written by hotloop")
    if fields.get("version") != VERSION:
        raise TaskError(f"{path} has format version {fields.get('version')}, and this hotloop reads version {VERSION}")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise TaskError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def load(folder: Path) -> Recording:
    """A recording that is whole, and whose program is as it was."""
    recording = read(folder, Recording)
    if recording is None:
        cause = "it has no recording.json" if folder.is_dir() else "there is no such folder"
        raise TaskError(f"{folder} is not a recording: {cause}. Make one with `hotloop record`")
    for digest, size in recording.stored_bytes.items():
        path = storage_path(folder, digest)
        if not path.is_file():
            raise TaskError(f"{folder} is cut off: {path} is missing")
        if (found := path.stat().st_size) < size:
            raise TaskError(f"{folder} is cut off: {path} has {found} of its {size} bytes")
        if found > size:
            raise TaskError(f"{folder} is damaged: {path} has {found} bytes, not {size}")
    for source, digest in recording.sources.items():
        if (now := source_hash(source)) != digest:
            change = "has changed" if now else "cannot be read any more"
            raise TaskError(f"{source} {change} since {folder} was recorded. Record the program again")
    return recording


def source_hash(path: str) -> str | None:
    """The same for any encoding, byte-order mark and line ending."""
    try:
        return digest_of(importlib.util.decode_source(Path(path).read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return None

"""Sizes that vary from call to call, such as `--dim seq=1:8192`, and the buckets that their ranges are cut into."""

import itertools
import keyword
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from hotloop.tasks.errors import TaskError

BUCKET_RATIO = 8  # of a bucket's largest size to its smallest
MOST_BUCKETS = 16
LARGEST = 2**31 - 1

Ranges = Mapping[str, tuple[int, int]]  # both ends included

_SPEC = re.compile(r"(?P<name>[^=]*)=(?P<low>[0-9]{1,12}):(?P<high>[0-9]{1,12})")


class Dim(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    low: int
    high: int
    size: int  # what inputs are drawn at
    axes: tuple[tuple[int, int], ...] = ()  # that have this size: a position among the flattened inputs, and an axis

    def at(self, size: int) -> Self:
        return self.model_copy(update={"size": size})


Dims = tuple[Dim, ...]


def parse_dims(specs: Sequence[str]) -> Dims:
    ranges: dict[str, tuple[int, int]] = {}
    for spec in specs:
        match = _SPEC.fullmatch("".join(spec.split()))
        if not match:
            raise TaskError(f"--dim {spec!r}: write it like seq=1:8192")
        if match["name"] in ranges:
            raise TaskError(f"--dim {match['name']} is given twice")
        ranges[match["name"]] = int(match["low"]), int(match["high"])
    return dims_from(ranges)


def dims_from(ranges: Ranges) -> Dims:
    dims = checked_dims(ranges)
    if (count := math.prod(len(_cut(dim)) for dim in dims)) > MOST_BUCKETS:
        raise TaskError(f"these ranges make {count} buckets, and the most is {MOST_BUCKETS}; narrow one of them")
    return dims


def checked_dims(ranges: Ranges) -> Dims:
    if not isinstance(ranges, Mapping):
        raise TaskError(f'dims must be a dict like {{"seq": (1, 4096)}}, not a {type(ranges).__name__}')
    for name, ends in ranges.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) or _is_taken(name):
            raise TaskError(f"{name!r} cannot name a size; use a plain name such as seq")
        whole = isinstance(ends, list | tuple) and [type(end) for end in ends] == [int, int]
        if not (whole and 1 <= ends[0] <= ends[1] <= LARGEST):
            raise TaskError(f"the range of {name} needs two whole numbers in order, from 1 to {LARGEST}, not {ends}")
    return tuple(Dim(name=name, low=low, high=high, size=high) for name, (low, high) in ranges.items())


def _is_taken(name: str) -> bool:
    return keyword.iskeyword(name) or name in ("torch", "triton", "tl", "device", "float", "run", "inf", "nan")


def ranges_of(dims: Sequence[Dim]) -> dict[str, tuple[int, int]]:
    return {dim.name: (dim.low, dim.high) for dim in dims}


def ranges_name(ranges: Ranges) -> str:
    return ", ".join(f"{name} {low}" + f" to {high}" * (low < high) for name, (low, high) in ranges.items())


def buckets(dims: Sequence[Dim]) -> list[Dims]:
    """Smallest first, each drawn at its upper end. Size 1 is alone in its bucket, where an axis drops out."""
    return list(itertools.product(*map(_cut, dims)))


def _cut(dim: Dim) -> list[Dim]:
    pieces, high = [], dim.high
    while high >= dim.low:
        low = high // BUCKET_RATIO + 1
        low = max(dim.low, low if low > 3 else min(high, 2))  # size 2 is not worth a bucket of its own
        pieces.append(dim.model_copy(update={"low": low, "high": high, "size": high}))
        high = low - 1
    return pieces[::-1]


def probes(bucket: Sequence[Dim]) -> list[Dims]:
    """The sizes at which a bucket is judged: both edges, and an odd size between them."""

    def sizes(dim: Dim) -> tuple[int, int, int]:
        return dim.low, min(math.isqrt(dim.low * dim.high) | 1, dim.high), dim.high

    points = dict.fromkeys(zip(*map(sizes, bucket), strict=True))
    return [tuple(map(Dim.at, bucket, point)) for point in points]


def dynamic_shapes(dims: Sequence[Dim]) -> dict[int, dict[int, Any]]:
    """For torch.export: the varying axes of each flattened input that has any."""
    from torch.export import Dim as Symbol

    shapes: dict[int, dict[int, Any]] = {}
    for dim in dims:
        if dim.low < dim.high:
            symbol = Symbol(dim.name, min=dim.low, max=dim.high)
            for place, axis in dim.axes:
                shapes.setdefault(place, {})[axis] = symbol
    return shapes

"""The sizes at which a model may be called: which axes have them, their buckets, and its arguments at other sizes.

A bucket is a range of the product of the sizes, such as the number of tokens, since that is what a kernel's best tiles
depend on. Cutting each size apart would make many more, and each costs a search of every region.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from hotloop.tasks import TaskError
from hotloop.tasks.dims import Ranges, checked_dims
from hotloop.tools.models.sizes import Sizes
from hotloop.tools.partition import Function
from hotloop.tools.replay.recording import ModelDim

BUCKET_RATIO, MOST_BUCKETS = 16, 3  # a wider range has wider buckets
USUAL_AXES = {"batch": 0, "seq": 1}

NamedAxes = Mapping[str, Mapping[int, str]] | Sequence[Mapping[int, str] | None]  # by keyword, or by position


@dataclass(frozen=True)
class SizeBucket:
    dims: tuple[ModelDim, ...]  # each at the size of the call that this bucket is searched for
    least: int  # product of the sizes
    most: int
    has_example: bool = True

    @property
    def sizes(self) -> dict[str, int]:
        return {dim.name: dim.size for dim in self.dims}

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        lowest, highest = math.prod(dim.low for dim in self.dims), math.prod(dim.high for dim in self.dims)
        return {
            dim.name: (max(dim.low, -(-self.least * dim.high // highest)), min(dim.high, self.most * dim.low // lowest))
            for dim in self.dims
        }

    def at(self, sizes: Sizes) -> Self:
        return replace(self, dims=tuple(dim.model_copy(update={"size": sizes[dim.name]}) for dim in self.dims))

    def generic(self) -> dict[str, int]:
        """About as much work, with no size of 1: there an axis has no stride, and `contiguous` may do nothing."""
        sizes = self.sizes
        for name in [name for name, size in sizes.items() if size == 1]:
            largest = max(sizes, key=sizes.__getitem__)
            sizes |= {largest: max(2, sizes[largest] // 2), name: 2}
        return sizes

    def middle(self, odd: bool = False) -> dict[str, int]:
        """Powers of two, or odd sizes."""
        lowest, highest = math.prod(dim.low for dim in self.dims), math.prod(dim.high for dim in self.dims)
        way = math.log(math.sqrt(self.least * self.most) / lowest, highest / lowest)
        exact = [dim.low * (dim.high / dim.low) ** way for dim in self.dims]
        rounded = [int(size) | 1 if odd else 2 ** max(1, round(math.log2(size))) for size in exact]
        return {dim.name: min(max(size, dim.low), dim.high) for dim, size in zip(self.dims, rounded, strict=True)}

    def second(self) -> dict[str, int]:
        """Odd sizes that need no more memory than the call's own, unless those are the least."""
        below = {dim.name: max(dim.low, (dim.size - 2) | 1) for dim in self.dims}
        options = [each for each in (self.middle(odd=True), below) if each != self.sizes]
        inside = [each for each in options if self.least <= product_of(each) <= self.most]
        return min(inside or [each for each in self.probes() if each != self.sizes] or [self.sizes], key=product_of)

    def probes(self) -> list[dict[str, int]]:
        """Where a kernel is judged: at the least product with each size in turn taking all it can, at odd sizes, and
        at the greatest product. Smallest first."""
        turns = [(*self.dims[first:], *self.dims[:first]) for first in range(len(self.dims))]
        points = [*(self._filled(turn, up=True) for turn in turns), self.middle(odd=True), self._filled(turns[-1])]
        return sorted(({tuple(sorted(each.items())): each for each in points}).values(), key=product_of)

    def _filled(self, dims: Sequence[ModelDim], up: bool = False) -> dict[str, int]:
        sizes = {dim.name: dim.low for dim in self.dims}
        for dim in dims:
            others = product_of(sizes) // sizes[dim.name]
            sizes[dim.name] = min(max(-(-self.least // others) if up else self.most // others, dim.low), dim.high)
        return sizes


def product_of(sizes: Sizes) -> int:
    return math.prod(sizes.values())


def sizes_name(sizes: Sizes) -> str:
    return " and ".join(f"{name} {size}" for name, size in sizes.items())


def buckets_of(dims: Sequence[ModelDim]) -> list[SizeBucket]:
    """The example's comes first, and then the others from the largest down, each at its middle."""
    lowest, highest = math.prod(dim.low for dim in dims), math.prod(dim.high for dim in dims)
    count = min(MOST_BUCKETS, math.ceil(math.log(highest / lowest, BUCKET_RATIO) - 1e-9))
    inner = [2 ** round(math.log2(lowest * (highest / lowest) ** (at / count))) for at in range(1, count)]
    example, found = math.prod(dim.size for dim in dims), []
    for below, most in zip([lowest - 1, *inner], [*inner, highest], strict=True):
        bucket = SizeBucket(tuple(dims), below + 1, most, below < example <= most)
        found.append(bucket if bucket.has_example else bucket.at(bucket.middle()))
    return sorted(found, key=lambda bucket: (not bucket.has_example, -bucket.most))


def model_dims(
    ranges: Ranges, axes: NamedAxes, forward: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[ModelDim, ...]:
    """Those that vary, with the arguments that have them."""
    parameters = inspect.signature(forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"input {place}" for place in range(len(names), len(args))]
    given = {name: x for name, x in [*zip(names, args, strict=False), *kwargs.items()] if isinstance(x, Tensor)}
    named = _named(axes, names, given, ranges)
    dims = []
    for dim in checked_dims(ranges):
        found = named.get(dim.name) or _usual(dim.name, given)
        size = given[found[0][0]].shape[found[0][1]]
        if not dim.low <= size <= dim.high:
            raise TaskError(f"the example's {dim.name} is {size}, which is not from {dim.low} to {dim.high}")
        places = [(name, names.index(name) if name in names else None, axis) for name, axis in found]
        dims.append(ModelDim(name=dim.name, low=dim.low, high=dim.high, size=size, arguments=places))
    return tuple(dim for dim in dims if dim.low < dim.high)


def _named(
    axes: NamedAxes, names: Sequence[str], given: Mapping[str, Tensor], ranges: Ranges
) -> dict[str, list[tuple[str, int]]]:
    by_name = dict(zip(names, axes, strict=False)) if isinstance(axes, list | tuple) else axes
    if not isinstance(by_name, Mapping) or not all(isinstance(each, Mapping | None) for each in by_name.values()):
        raise TaskError('axes must name the axes of each argument, like {"input_ids": {0: "batch", 1: "seq"}}')
    found: dict[str, list[tuple[str, int]]] = {}
    for argument, own in by_name.items():
        for axis, name in (own or {}).items():
            if argument not in given:
                raise TaskError(f"axes names {argument}, and the example's tensors are {', '.join(given) or 'none'}")
            if name not in ranges:
                raise TaskError(f"axes names {name!r}, and dims gives it no range")
            if axis not in range(-given[argument].dim(), given[argument].dim()):
                raise TaskError(f"{argument} has no axis {axis}")
            found.setdefault(name, []).append((argument, axis % given[argument].dim()))
    return found


def _usual(name: str, given: Mapping[str, Tensor]) -> list[tuple[str, int]]:
    """The arguments that are as long there as the first. A mask that also covers a cache is longer."""
    axis = USUAL_AXES.get(name)
    lengths = {key: x.shape[axis] for key, x in given.items() if axis is not None and axis < x.dim()}
    if axis is None or not lengths:
        example = f'{{"{next(iter(given), "input_ids")}": {{1: "{name}"}}}}'
        raise TaskError(f"say which axes have the size {name}, like axes={example}")
    first = lengths.get("input_ids") or next(iter(lengths.values()))
    found = [key for key, length in lengths.items() if length == first]
    return [(key, axis) for key in found + [key for key in lengths if "mask" in key and lengths[key] > first]]


def arguments_at(
    dims: Sequence[ModelDim], sizes: Sizes, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    new: tuple[list[Any], dict[str, Any]] = list(args), dict(kwargs)
    for dim in dims:
        for name, position, axis in dim.arguments:
            holder: Any = new[name in kwargs]
            old = holder[key := name if name in kwargs else position]
            holder[key] = _stretched(old, axis, old.shape[axis] + sizes[dim.name] - dim.size)
    return new


def _stretched(x: Tensor, axis: int, length: int) -> Tensor:
    """Both ends stay, so a mask keeps its padding. Integers that count up, as positions do, go on counting."""
    old, values = x.shape[axis], x.detach()
    steps = torch.arange(length, device=x.device)
    new = values.index_select(axis, (steps * (old - 1) + (length - 1) // 2) // max(1, length - 1))
    if x.dtype in (torch.int32, torch.int64) and axis == x.dim() - 1 > 0 and old > 2 and (values.diff() == 1).all():
        new = values[..., :1] + steps.to(x.dtype)
    order = x.dim_order() if not x.is_contiguous() else range(x.dim())
    like = torch.empty_permuted(new.shape, [*order], dtype=x.dtype, device=x.device)
    return like.copy_(new).requires_grad_(x.requires_grad)

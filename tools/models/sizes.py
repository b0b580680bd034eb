"""Runs a model at any size of a range: each call's arguments give the sizes, and those give its regions."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.tools.models.matcher import Matcher, is_watched
from hotloop.tools.partition import Function
from hotloop.tools.replay.recording import Axes, ModelDim, Plan, Region

MOST_SIZES = 256  # whose patterns are kept

Sizes = Mapping[str, int]


class SizedMatcher:
    """A Matcher for each set of sizes. Matching stays exact, so sizes that are read wrongly only cost speed."""

    def __init__(self, plan: Plan, load: Callable[[Region], Function]) -> None:
        self.calls: Counter[str] = Counter()
        self.device, self._plan, self._load = plan.device, plan, load
        self._matcher = functools.lru_cache(MOST_SIZES)(self._new_matcher)

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_watched(self.device):
            return function(*args, **kwargs)
        given = args[1:] if args and isinstance(args[0], nn.Module) else args  # a method that was bound again
        found = tuple(size_in(dim, given, kwargs) for dim in self._plan.dims)
        return self._matcher(found).call(function, *args, **kwargs)

    def _new_matcher(self, found: Sequence[int]) -> Matcher:
        dims = self._plan.dims
        sizes = {dim.name: size for dim, size in zip(dims, found, strict=True)}
        inside = all(dim.low <= sizes[dim.name] <= dim.high for dim in dims)
        regions = regions_at(self._plan.regions, sizes) if inside else []
        if all(sizes[dim.name] == dim.size for dim in dims):
            regions += [each for each in self._plan.regions if not each.varying]
        matcher = Matcher(regions, self._plan.device, self._load)
        matcher.calls = self.calls
        return matcher


def size_in(dim: ModelDim, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Without the example's arguments, as with `inputs_embeds` for `input_ids`, the one with most axes has it."""
    for name, position, axis in dim.arguments:
        value = args[position] if position is not None and position < len(args) else kwargs.get(name)
        if isinstance(value, Tensor) and not value.is_nested and axis < value.dim():
            return value.shape[axis]
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.is_nested]
    widest, axis = max(tensors, key=Tensor.dim, default=None), dim.arguments[0][2]
    return widest.shape[axis] if widest is not None and axis < widest.dim() else 0


def regions_at(regions: Sequence[Region], sizes: Sizes) -> list[Region]:
    """Those that serve these sizes."""
    product, found = math.prod(sizes.values()), []
    for region in regions:
        if varying := region.varying:
            most = (region.winner and region.winner.up_to) or varying.most
            if varying.least <= product <= most and all(sizes[name] + by > 0 for name, by in varying.offsets.items()):
                found.append(region_at(region, sizes))
    return found


def region_at(region: Region, sizes: Sizes) -> Region:
    assert region.varying
    varying, inputs = region.varying, [*region.inputs]
    for place, axes in varying.inputs.items():
        shape = tuple(math.prod(lengths) for lengths in factors_at(axes, varying.offsets, sizes))
        strides = [
            math.prod(shape[inner] for inner in axes.order[axes.order.index(at) + 1 :]) for at in range(len(shape))
        ]
        inputs[place] = inputs[place].model_copy(update={"shape": shape, "stride": tuple(strides)})
    source = "".join(f"{variable(name)} = {size}\n" for name, size in sizes.items()) + varying.source
    varying = varying.model_copy(update={"sizes": dict(sizes)})
    return region.model_copy(update={"source": source, "inputs": inputs, "varying": varying})


def variable(name: str) -> str:
    return f"n_{name}"


def factors_at(axes: Axes, offsets: Sizes, sizes: Sizes) -> list[list[int]]:
    return [[each if isinstance(each, int) else sizes[each] + offsets[each] for each in axis] for axis in axes.factors]


def with_products_split(region: Region, kernel: Function) -> Function:
    """A kernel takes an axis whose length is a product, such as batch * seq, as one axis for each factor."""
    if not (varying := region.varying):
        return kernel
    shapes = {
        place: [length for axis in factors_at(axes, varying.offsets, varying.sizes) for length in axis]
        for place, axes in varying.inputs.items()
        if any(len(axis) > 1 for axis in axes.factors)
    }

    def call(*inputs: Tensor) -> Any:
        return kernel(*[x.view(shapes[place]) if place in shapes else x for place, x in enumerate(inputs)])

    return call if shapes else kernel

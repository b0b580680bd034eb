"""Remembers how each tensor was computed, so that the steps of a loop can be compared."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotloop.tools.lower.loops import tape

_UNREPEATABLE = re.compile("rand|bernoulli|multinomial|normal_?$|dropout|empty")
READS = ("item", "tolist", "is_nonzero", "__bool__", "__int__", "__index__", "__float__")
SHAPING = ("view", "reshape", "expand", "unflatten")  # these may be told how many rows there are


class Refused(Exception):
    """The loop is not one expression. The message says why."""


@dataclass(frozen=True)
class Pick:
    """The points at which keys equal a constant. `axes` are those of the keys that the mask has, in its order, with
    None for a new one. Along the others, a key that is repeated counts once."""

    keys: "Origin"
    axes: tuple[int | None, ...]
    value: int

    @property
    def family(self) -> Hashable:
        return self.keys.digest, self.axes


@dataclass(frozen=True, eq=False)
class Origin:
    """A tensor as it was at some time. With a `pick`, it only stands in for one with a row for each picked point."""

    tensor: Tensor
    version: int
    digest: int  # the same for the same computation
    func: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()  # these two have origins in place of tensors
    kwargs: tuple[tuple[str, Any], ...] = ()
    place: int | None = None  # among several results
    pick: Pick | None = None
    axis: int | None = None  # of the mask, if it holds the points' positions along one

    @property
    def name(self) -> str:
        return name_of(self.func)

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else dict(self.kwargs).get(name, default)

    def unchanged(self) -> Tensor:
        if self.tensor._version != self.version:
            raise Refused("a tensor that it reads is changed in place")
        return self.tensor


def name_of(func: Any) -> str:
    """That of an operator or a property is plain. Python's reads keep theirs, since `x.bool()` is no read."""
    name = tape.name_of(func)
    return name if name in READS else name.removeprefix("__").removesuffix("__")


def as_indexing(func: Any, args: Any) -> tuple[Any, Any]:
    """The call as Python spells it, since a task that is made from a live module has ATen's ops in place of `x[i]`."""
    if not isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return func, args
    match name_of(func), args:
        case "index", (x, positions):
            return Tensor.__getitem__, (x, tuple(slice(None) if at is None else at for at in positions))
        case "select", (x, int(dim), int(at)):
            return Tensor.__getitem__, (x, (*[slice(None)] * (dim % x.ndim), at))
        case "slice", (x, int(dim), int(start), int(stop)):
            return Tensor.__getitem__, (x, (*[slice(None)] * (dim % x.ndim), slice(start, stop)))
    return func, args


def mapped(change: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*mapped(change, (item.start, item.stop, item.step)))
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(mapped(change, each) for each in item)
    return change(item)


def leaves(item: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, item)
    return [each for each in found if isinstance(each, kind)]


class History:
    """Runs that share `digests` can be compared."""

    def __init__(self, digests: dict[Hashable, int]) -> None:
        self.digests, self._origins, self._draws = digests, dict[int, Origin](), 0

    def digest(self, *key: Hashable) -> int:
        return self.digests.setdefault(key, len(self.digests))

    def keep(self, origin: Origin) -> Origin:
        self._origins[id(origin.tensor)] = origin
        return origin

    def of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        old = self._origins.get(id(item))
        if old and old.version == item._version:
            return old
        if old and old.pick:
            raise Refused("it changes a part of the picked rows in place")
        digest = self.digest(old.digest, item._version - old.version) if old else self.digest(id(item))
        return self.keep(Origin(item, item._version, digest))

    def record(self, result: Any, func: Any, args: Any, kwargs: Any, pick: Pick | None = None) -> list[Origin]:
        """Those of a call's results that are new or changed."""
        name = name_of(func)
        self._draws += (drawn := not pick and bool(_UNREPEATABLE.search(name)))
        told = args[:1] if pick and name in SHAPING else (args, kwargs)
        call = repr(mapped(lambda each: f"#{each.digest}" if isinstance(each, Origin) else each, told))
        made = []
        for place, tensor in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            old = self._origins.get(id(tensor))
            if isinstance(tensor, Tensor) and not (old and old.version == tensor._version):
                digest = self.digest(func, call, place, self._draws * drawn)
                made.append(self.keep(Origin(tensor, tensor._version, digest, func, args, kwargs, place, pick)))
        return made

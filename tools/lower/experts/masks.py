"""Recognises tensors that only say where keys equal a constant: `keys == 3`, `one_hot(keys)`, their views and sums."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotloop.tools.lower.experts.history import Origin
from hotloop.tools.lower.loops.tape import memory_of

CLASS = -1
_CASTS = ("to", "bool", "int", "long", "float", "contiguous", "clone", "cpu")
_NONZERO = {"gt": 0, "greater": 0, "ne": 0, "ge": 1}


@dataclass(frozen=True)
class Mask:
    """Each of `axes` is an axis of the keys, the CLASS axis, or None for one of size 1. The keys' other axes have been
    reduced. Without a CLASS axis, the constant is `value`."""

    keys: Origin
    axes: tuple[int | None, ...]
    value: int = 0
    counts: bool = False  # whether it may hold more than 1
    classes: int | None = None  # eager fails unless all keys are below this

    @property
    def is_total(self) -> bool:
        return all(axis in (CLASS, None) for axis in self.axes)


def same(one: Any, other: Any) -> bool:
    """Of sizes, without tying a trace to their values."""
    return statically_known_true(one == other)


def mask_of(origin: Origin, known: dict[Origin, Mask]) -> Mask | None:
    """`known` has those of earlier tensors."""
    source, name = next(iter(origin.args), None), origin.name
    if not isinstance(source, Origin):
        return None
    if source not in known:
        axes, number = tuple(range(source.tensor.ndim)), origin.argument(1, "num_classes" if name != "eq" else "other")
        if not (axes and type(number) is int and not source.tensor.is_floating_point()):
            return None
        if name == "one_hot" and number > 0:
            return Mask(source, (*axes, CLASS), classes=number)
        return Mask(source, axes, number) if name == "eq" and source.tensor.dtype != torch.bool else None

    mask, number = known[source], origin.argument(1, "other")
    if origin.tensor is source.tensor:  # it was changed in place
        return None
    if memory_of(origin.tensor) == memory_of(source.tensor):
        return _viewed(mask, source.tensor, origin.tensor) if origin.tensor.dtype == source.tensor.dtype else None
    if name in _CASTS or (name == "eq" and type(number) is int and number == 1 and not mask.counts):
        return replace(mask, counts=mask.counts and origin.tensor.dtype != torch.bool)
    if type(number) is int and _NONZERO.get(name) == number:
        return replace(mask, counts=False)
    if name not in ("any", "sum", "count_nonzero") or (name == "count_nonzero" and mask.counts):
        return None
    dims = origin.argument(1, "dim")
    gone = {dim % len(mask.axes) for dim in ([dims] if isinstance(dims, int) else dims or range(len(mask.axes)))}
    if any(mask.axes[dim] == CLASS for dim in gone):
        return None
    kept = origin.tensor.ndim == len(mask.axes)
    left = tuple(None if dim in gone else axis for dim, axis in enumerate(mask.axes) if kept or dim not in gone)
    return replace(mask, axes=left, counts=name != "any")


def _viewed(mask: Mask, whole: torch.Tensor, view: torch.Tensor) -> Mask | None:
    """If the view only reorders axes, and perhaps takes one class."""
    left = [dim for dim, size in enumerate(whole.shape) if not same(size, 1)]
    axes: list[int | None] = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        dim = next((dim for dim in left if same(whole.shape[dim], size) and same(whole.stride(dim), stride)), None)
        if dim is None and not same(size, 1):
            return None
        axes.append(None if dim is None else mask.axes[dim])
        left = [other for other in left if other != dim]
    moved = view.storage_offset() - whole.storage_offset()
    if not left:
        return replace(mask, axes=tuple(axes)) if same(moved, 0) else None
    if [mask.axes[dim] for dim in left] != [CLASS]:
        return None
    return replace(mask, axes=tuple(axes), value=int(moved // whole.stride(left[0])))

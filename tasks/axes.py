"""Which axes of a task's inputs have a varying size, and how inputs are brought to another one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hotloop.tasks.dims import Dim
from hotloop.tasks.errors import TaskError
from hotloop.tasks.task import Task

Axes = Sequence[Mapping[int, str] | None]  # for each flattened input, the names of its varying axes


def observed(task: Task) -> Task:
    """Finds each size's axes by drawing the inputs again with it one larger."""
    dims, leaves = [], _drawn(task)
    for dim in task.dims:
        changed = tuple(each.at(each.size + (each is dim)) for each in task.dims)
        others = _drawn(task.sized(changed))
        if list(map(_form, leaves)) != list(map(_form, others)):
            raise TaskError(f"{task.name}: more than the sizes of its input tensors changes with {dim.name}")
        pairs = {
            (place, axis): sizes
            for place, (leaf, other) in enumerate(zip(leaves, others, strict=True))
            if isinstance(leaf, torch.Tensor)
            for axis, sizes in enumerate(zip(leaf.shape, other.shape, strict=True))
            if sizes[0] != sizes[1]
        }
        if not pairs:
            advice = f"use it in --input, like 'x=f32[{dim.name},64]', or name a global that get_inputs reads"
            raise TaskError(f"{task.name}: no input has a size that follows {dim.name}; {advice}")
        for (place, axis), sizes in pairs.items():
            if sizes != (dim.size, dim.size + 1):
                raise TaskError(f"{task.name}: axis {axis} of input {place} changes with {dim.name}, but is not equal")
        dims.append(dim.model_copy(update={"axes": tuple(pairs)}))
    return task.sized(tuple(dims))


def _drawn(task: Task) -> list[Any]:
    try:
        return pytree.tree_leaves(task.draw("meta"))
    except TaskError:
        return pytree.tree_leaves(task.draw("cpu"))


def _form(leaf: Any) -> str:
    return f"a tensor of {leaf.dim()} axes" if isinstance(leaf, torch.Tensor) else repr(leaf)


def declared(dims: Sequence[Dim], axes: Axes, inputs: Sequence[Any]) -> tuple[Dim, ...]:
    """For a live module, whose caller names the axes."""
    leaves = pytree.tree_leaves(inputs)
    found: dict[str, list[tuple[int, int]]] = {dim.name: [] for dim in dims}
    if not isinstance(axes, list | tuple) or not all(each is None or isinstance(each, Mapping) for each in axes):
        raise TaskError('axes must be a list with an entry for each input, like [{1: "seq"}, None]')
    for place, names in enumerate(axes):
        rank = leaves[place].dim() if place < len(leaves) and isinstance(leaves[place], torch.Tensor) else 0
        for axis, name in (names or {}).items():
            if name not in found:
                raise TaskError(f"axes names {name!r}, and dims gives it no range")
            if axis not in range(-rank, rank):
                raise TaskError(f"input {place} has no axis {axis}")
            found[name].append((place, axis % rank))
    if unused := [name for name, where in found.items() if not where]:
        raise TaskError(f'say which axes have the size {unused[0]}, like axes=[{{1: "{unused[0]}"}}]')
    return tuple(dim.model_copy(update={"axes": tuple(found[dim.name])}) for dim in dims)


def resized(inputs: Sequence[Any], dims: Sequence[Dim]) -> list[Any]:
    """Example inputs, cut short or repeated along their varying axes."""
    leaves, structure = pytree.tree_flatten(list(inputs))
    for dim in dims:
        for place, axis in dim.axes:
            leaf = leaves[place]
            positions = torch.arange(dim.size, device=leaf.device) % leaf.shape[axis]
            picked = leaf.index_select(axis, positions)
            like = torch.empty_permuted(picked.shape, leaf.dim_order(), dtype=leaf.dtype, device=leaf.device)
            leaves[place] = like.copy_(picked)
    return pytree.tree_unflatten(leaves, structure)

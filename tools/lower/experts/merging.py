"""Writes the steps of a loop as one expression over all points of the keys, each with the weights of its own key."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from hotloop.tools.lower.experts.history import SHAPING, Origin, Pick, Refused, leaves, mapped
from hotloop.tools.lower.experts.masks import same
from hotloop.tools.lower.experts.row_wise import MANY, row_axes
from hotloop.tools.lower.loops.tape import memory_of

Build = Callable[[Sequence[Tensor], dict[Hashable, Any]], Any]  # from one point's inputs, and the values so far
_GATHERS = ("getitem", "index_select", "embedding", "gather")
_UNLIKE = "its steps differ in more than their weights"


@dataclass(frozen=True)
class Write:
    """target[index] gets the value. `y[index] += value` is an `update`: of two rows for one place, it adds the last."""

    kind: Literal["add", "update", "set"]
    index: tuple[Origin, ...]
    value: Origin
    pick: Pick
    classes: int | None


def merged(start: Tensor, target: Tensor, writes: Sequence[Write]) -> Tensor:
    """What the target holds after the writes, if it held `start`."""
    families: dict[Hashable, list[Write]] = {}
    for write in writes:
        families.setdefault((write.pick.family, write.kind), []).append(write)
    if len(families) > 1 and any(write.kind == "set" for write in writes):
        raise Refused("it assigns to rows that it also writes in another way")
    for family in families.values():
        start = _Loop(sorted(family, key=lambda write: write.pick.value), target).applied(start)
    return start


class _Loop:
    def __init__(self, writes: Sequence[Write], target: Tensor) -> None:
        self.writes, self.first, self.target = writes, writes[0], target
        self.keys, self.values = self.first.pick.keys.unchanged(), [write.pick.value for write in writes]
        self.low, self.count = self.values[0], len(writes)
        if self.count < 2 or not _counts_up(self.values):
            raise Refused("it does not write once for each of a range of keys before the result is read")
        self.inputs: list[Tensor] = []
        self.builds: dict[Hashable, Build] = {}

    def applied(self, start: Tensor) -> Tensor:
        kind, index, keys = self.first.kind, self.first.index, self.keys
        rest = start.shape[len(index) :]
        if row_axes(self.first.value.tensor) != [0] or self.first.value.tensor.ndim != 1 + len(rest):
            raise Refused("what it writes has not one row for each index")
        if len({tuple(at.axis for at in write.index) for write in self.writes}) > 1:
            raise Refused(_UNLIKE)
        values = self._for_each_point([write.value for write in self.writes]).expand(*keys.shape, *rest)
        shown = [axis for axis in self.first.pick.axes if axis is not None]
        axes = [None if at.axis is None else self.first.pick.axes[at.axis] for at in index]
        sizes = [1 if axis is None else keys.shape[axis] for axis in axes]
        named = [axis for axis in axes if axis is not None]
        direct = all(at.axis is not None for at in index) and len({*named}) == len(named)
        direct = direct and all(map(_is_as_long, sizes, start.shape))
        others = [axis for axis in range(keys.ndim) if axis not in named]
        repeats = [axis for axis in others if (kind != "add" or axis not in shown) and not same(keys.shape[axis], 1)]
        if (kind != "add" and not direct) or len(repeats) > (kind != "set"):
            raise Refused("several of its rows may be assigned to one place")

        counted = self._counted(repeats).reshape(*keys.shape, *[1] * len(rest))
        if not direct:
            places = self._for_each_point([write.index[0] for write in self.writes]).reshape(-1)
            return start.index_add(0, places, torch.where(counted, values, 0).reshape(-1, *rest))

        def placed(tensor: Tensor) -> Tensor:
            ordered = tensor.permute(*named, *others, *range(keys.ndim, tensor.ndim))
            return ordered.reshape(*sizes, *tensor.shape[keys.ndim :])

        if kind == "set":
            return torch.where(placed(counted), placed(values).to(start.dtype), start)
        values = torch.where(counted, values, 0)
        return start + placed(values.sum(others, keepdim=True) if others else values)

    def _counted(self, repeats: Sequence[int]) -> Tensor:
        """Whether a step picks each point. Along an axis of repeats, the last of equal keys stands for all."""
        keys = self.keys.long()
        counted = (keys >= self.low) & (keys < self.low + self.count)
        for axis in repeats:
            last, order = keys.movedim(axis, -1), torch.arange(keys.shape[axis], device=keys.device)
            again = (last[..., :, None] == last[..., None, :]) & (order[:, None] < order)
            counted = counted & ~again.any(-1).movedim(-1, axis)
        return counted

    def _steps(self) -> Tensor:
        """The step that picks each point, or any step. It is made anew for each use, so that it is not stored."""
        keys = self.keys.reshape(-1).long()
        if self.first.classes:
            keys = torch.arange(self.first.classes, device=keys.device).index_select(0, keys)  # one_hot's check
        return (keys - self.low if self.low else keys).clamp(0, self.count - 1)

    def _positions(self, axis: int | None) -> Tensor:
        shape = [size if dim == axis else 1 for dim, size in enumerate(self.keys.shape)]
        return (
            torch.arange(math.prod(shape), device=self.keys.device).view(shape).expand(self.keys.shape).reshape(-1, 1)
        )

    def _for_each_point(self, origins: Sequence[Origin]) -> Tensor:
        """Runs the steps' common code on one row at a time."""
        self.inputs, self.builds = [], {}
        build = self._common(origins, None)
        rows = torch.vmap(lambda *inputs: build(inputs, {}))(*self.inputs)
        return rows.reshape(*self.keys.shape, *rows.shape[2:])

    def _input(self, tensor: Tensor) -> Build:
        place = len(self.inputs)
        self.inputs.append(tensor)
        return lambda inputs, _: inputs[place]

    def _common(self, items: Sequence[Any], user: Origin | None) -> Build:
        """Given the same argument in each step."""
        first = items[0]
        if any(type(item) is not type(first) for item in items):
            raise Refused(_UNLIKE)
        if isinstance(first, Origin):
            if not first.pick:
                return self._outside(items, user)
            indexes = user is None or user.name in _GATHERS
            return self._in_range(self._picked(items)) if indexes and _is_looked_up(first) else self._picked(items)
        if isinstance(first, list | tuple) and len({*map(len, items)}) == 1:
            parts = [self._common(each, user) for each in zip(*items, strict=True)]
            return lambda *given: type(first)(part(*given) for part in parts)
        if len({*map(repr, items)}) == 1 and not leaves(first, Origin):
            rows = bool(user and user.name in SHAPING) and isinstance(first, int) and first == MANY
            return lambda *_: 1 if rows else first
        if user and user.name == "getitem" and not user.args[0].pick and _counts_up(items) and first >= 0:
            return self._input(self._steps()[:, None] + first)  # as in scores[tokens, expert]
        raise Refused(_UNLIKE)

    def _in_range(self, positions: Build) -> Build:
        """A point that no step picks is computed too, and its entry in a table of positions may be anything."""
        counted = self._input(self._counted(()).reshape(-1))
        return lambda *given: torch.where(counted(*given), positions(*given), 0)

    def _outside(self, origins: Sequence[Origin], user: Origin | None) -> Build:
        if any(origin.pick for origin in origins):
            raise Refused(_UNLIKE)
        if any(memory_of(origin.tensor) == memory_of(self.target) for origin in origins):
            own = user and user.name == "getitem" and origins[0].tensor is self.target and self.first.kind == "set"
            if not (own and user and index_of(user.args[1]) == self.first.index and len({*origins}) == 1):
                raise Refused("a step reads what other steps write")
        if _are_equal(origins):
            return lambda *_: origins[0].unchanged()
        return self._input(_stacked(origins).index_select(0, self._steps()))

    def _picked(self, origins: Sequence[Origin]) -> Build:
        first, key = origins[0], tuple(origins)
        if any((x.func, x.place, x.axis) != (first.func, first.place, first.axis) for x in origins):
            raise Refused(_UNLIKE)
        if first.axis is not None:
            return self._input(self._positions(self.first.pick.axes[first.axis]))
        if first.func is None:  # all the positions, as nonzero gives them
            return self._input(torch.cat([*map(self._positions, self.first.pick.axes)], 1)[:, None])
        if key not in self.builds:
            self.builds[key] = self._common([(origin.args, origin.kwargs) for origin in origins], first)
        arguments = self.builds[key]

        def build(inputs: Sequence[Tensor], values: dict[Hashable, Any]) -> Any:
            if key not in values:
                args, kwargs = arguments(inputs, values)
                in_place = isinstance(first.args[0], Origin) and first.args[0].tensor is first.tensor
                values[key] = _called(first, (args[0].clone(), *args[1:]) if in_place else args, kwargs)
            return values[key]

        return build


def _is_looked_up(origin: Origin) -> bool:
    """Whether it holds integers that come from a tensor, and not from the picked positions alone."""
    if origin.tensor.dtype not in (torch.int32, torch.int64):
        return False
    return not origin.pick or any(map(_is_looked_up, leaves((origin.args, origin.kwargs), Origin)))


def index_of(index: Any) -> tuple[Any, ...]:
    """Without the last positions, if those take everything."""
    listed = list(index) if isinstance(index, tuple) else [index]
    while listed and (listed[-1] is ... or (isinstance(listed[-1], slice) and listed[-1] == slice(None))):
        listed.pop()
    return tuple(listed)


def _called(origin: Origin, args: Any, kwargs: Any) -> Tensor:
    assert origin.func
    result = origin.func(*args, **dict(kwargs))
    result = result if origin.place is None else result[origin.place]
    if result.dtype != origin.tensor.dtype:
        raise Refused("autocast is switched on or off between its steps and the use of its result")
    return result


def _is_as_long(one: Any, other: Any) -> bool:
    """A trace learns that two inputs share a varying size only by comparing them."""
    return isinstance(one, int) == isinstance(other, int) and bool(one == other)


def _counts_up(items: Sequence[Any]) -> bool:
    return all(type(item) is int and item == items[0] + step for step, item in enumerate(items))


def _are_equal(items: Sequence[Any]) -> bool:
    return len({repr(mapped(lambda x: f"#{x.digest}" if isinstance(x, Origin) else x, item)) for item in items}) == 1


def _stacked(origins: Sequence[Origin]) -> Tensor:
    """The steps' tensors along a new first axis. That is a view, where they were cut from one tensor."""
    first, tensors = origins[0], [origin.unchanged() for origin in origins]
    if len({(repr(tensor.shape), tensor.dtype) for tensor in tensors}) > 1:
        raise Refused("its weights differ in shape")
    alike = first.func and all(origin.func == first.func and len(origin.args) == len(first.args) for origin in origins)
    sources = [leaves((origin.args, origin.kwargs), Origin) for origin in origins]
    if not alike or any(each.tensor._version != each.version for found in sources for each in found):
        return _copied(tensors)
    if first.args and _are_equal([origin.args[0] for origin in origins]) and (whole := _cut_from(origins)) is not None:
        return whole
    blank = [(mapped(lambda x: Origin if isinstance(x, Origin) else x, (o.args, o.kwargs)), o.place) for o in origins]
    varying = {each[0]: each for each in zip(*sources, strict=False) if not _are_equal(each)}
    if not (varying and _are_equal(blank)) or len({*sources[0]}) < len(sources[0]):
        return _copied(tensors)

    def one(*parts: Tensor) -> Tensor:
        given = dict(zip(varying, parts, strict=True))
        arguments = mapped(lambda x: given.get(x, x.tensor) if isinstance(x, Origin) else x, (first.args, first.kwargs))
        return _called(first, *arguments)

    return torch.vmap(one)(*map(_stacked, varying.values()))


def _copied(tensors: Sequence[Tensor]) -> Tensor:
    """`stack` is traced as a view of joined rows, in which TMA would find no box."""
    return torch.cat([tensor[None] for tensor in tensors])


def _cut_from(origins: Sequence[Origin]) -> Tensor | None:
    """If they are neighbouring parts of their first argument."""
    first, count = origins[0], len(origins)
    if first.name == "unbind" and _counts_up([origin.place for origin in origins]):
        alike = _are_equal([(origin.args, origin.kwargs) for origin in origins])
        return (
            first.args[0].tensor.movedim(first.argument(1, "dim", 0), 0).narrow(0, first.place, count)
            if alike
            else None
        )
    indices = [index_of(origin.args[1]) for origin in origins] if first.name == "getitem" else []
    if len({*map(len, indices)}) != 1 or leaves(indices, Origin) or leaves(indices, list):
        return None
    whole, index = first.args[0].tensor, list(indices[0])
    moving = [place for place, each in enumerate(zip(*indices, strict=True)) if not _are_equal(each)]
    if len(moving) != 1 or any(each is None for each in index):
        return None
    (place,), parts = moving, [each[moving[0]] for each in indices]
    dim = place - len(index) + whole.ndim if any(each is ... for each in index[:place]) else place
    if _counts_up(parts) and parts[0] >= 0:
        return whole.narrow(dim, index.pop(place), count).movedim(dim, 0)[(slice(None), *index)]
    start, stop = (getattr(parts[0], end, None) for end in ("start", "stop"))
    if not (type(start) is type(stop) is int and 0 <= start < stop):
        return None
    size, index[place] = stop - start, slice(None)
    if parts != [slice(start + step * size, stop + step * size) for step in range(count)]:
        return None
    return whole.narrow(dim, start, size * count).unflatten(dim, (count, size)).movedim(dim, 0)[(slice(None), *index)]

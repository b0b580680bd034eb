"""Runs a forward in which picked rows are only stand-ins, and their writes wait until the result is read."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode

from hotloop.tools.lower.experts.history import (
    READS,
    History,
    Origin,
    Pick,
    Refused,
    as_indexing,
    leaves,
    mapped,
    name_of,
)
from hotloop.tools.lower.experts.masks import CLASS, Mask, mask_of
from hotloop.tools.lower.experts.merging import Write, index_of, merged
from hotloop.tools.lower.experts.row_wise import MANY, RowWise
from hotloop.tools.lower.loops.tape import memory_of

_SIZES = ("shape", "size", "len", "numel", "nelement", "stride", "sym_size", "sym_numel")
_FACTS = ("dtype", "device", "dim", "ndim", "is_cuda", "is_floating_point", "is_contiguous", "requires_grad", "layout")
_INDEXING = ("getitem", "setitem", "index_put_")
_WRITES = ("index_add_", "index_add", "index_copy_", "index_put_", "setitem")


@dataclass(frozen=True)
class _Waiting:
    target: Tensor
    start: Origin
    writes: tuple[Write, ...] = ()


@contextmanager
def _untraced() -> Iterator[None]:
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        yield


def picks(name: str, args: Any, kwargs: Any) -> bool:
    """Whether a call finds the points of a mask."""
    if name in _INDEXING:
        return any(each.dtype == torch.bool for each in leaves(args[1], Tensor))
    return name in ("nonzero", "argwhere") or (name == "where" and len(args) + len(kwargs) == 1)


class Recording(TorchFunctionMode):
    """The code is told that a key has MANY rows. With `rows`, it is told otherwise, and the run is only compared."""

    def __init__(self, digests: dict[Hashable, int], rows: Callable[[int], int] | None = None) -> None:
        super().__init__()
        self.history, self.rows, self.compared = History(digests), rows or (lambda _: MANY), bool(rows)
        self.masks: dict[Origin, Mask] = {}
        self.positions: dict[Hashable, list[Origin]] = {}  # for a pick: all of them, and then those along each axis
        self.classes: dict[int, int] = {}  # by the digest of the keys
        self.constants: dict[int, Tensor] = {}  # real tensors, which follow from the numbers of rows
        self.waiting: dict[int, _Waiting] = {}
        self.effects: list[tuple[int | None, Hashable]] = []  # each with the key whose rows it writes
        self.asked = False  # whether the code may know how many rows a key has
        self.lists_keys = False  # whether it asks which keys have rows
        self.counts_keys = False  # whether it counts keys, as a loop over runs of sorted rows does
        self.loops = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, args = as_indexing(func, args)
        name, kwargs = name_of(func), kwargs or {}
        if name == "_assert_scalar" and isinstance(args[0], bool):  # export's bound on a number of rows
            return None
        tensors = leaves((args, [*kwargs.values()]), Tensor)
        self.counts_keys |= name in ("unique", "bincount")
        if any(id(tensor) in self.constants for tensor in tensors):
            if all(id(tensor) in self.constants for tensor in tensors):
                return self._constant(lambda: func(*args, **kwargs))
            args = (args[0], self._as_index(args[1])) if name == "getitem" else mapped(self._as_number, args)
            kwargs = {key: mapped(self._as_number, each) for key, each in kwargs.items()}
        if name in _SIZES + _FACTS and tensors:
            counted = name in _SIZES and bool(self.history.of(tensors[0]).pick)
            self.asked |= counted
            with _untraced() if counted else nullcontext():
                return func(*args, **kwargs)
        if name == "bincount" and len(args) == 1 and [*kwargs] == ["minlength"]:
            with self:
                return torch.nn.functional.one_hot(args[0].long(), kwargs["minlength"]).sum(0)

        finds = picks(name, args, kwargs)
        if finds and name in _INDEXING:
            index = tuple(args[1]) if name == "index_put_" else args[1]
            args = (args[0], self._spelled_out(index), *args[2:])
        elif finds or name in READS:
            source = self.history.of(tensors[0])
            if (value := self._value(source)) is not None:
                self.asked, self.lists_keys = True, self.lists_keys or finds
                return self._constant(lambda: func(value, *args[1:], **kwargs))
            if finds and (found := self._positions(source)):
                apart = name == "where" or kwargs.get("as_tuple")
                return tuple(each.tensor for each in found[1:]) if apart else found[0].tensor
        return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = leaves((args, [*kwargs.values()]), Tensor)
        found = {origin.pick for origin in map(self.history.of, tensors) if origin.pick}
        if len(found) > 1:
            raise Refused("it combines rows that different masks pick")
        pick = next(iter(found), None)
        deferred = bool(pick) and name in (*_WRITES, "getitem") and id(args[0]) in self.waiting
        self.flush(tensors[deferred:])
        origins, named = mapped(self.history.of, (tuple(args), tuple(kwargs.items())))
        if pick and name in _WRITES and not origins[0].pick:
            return self._write(name, origins, dict(named), pick)
        if pick and name in READS:
            raise Refused("Python reads values from the picked rows")
        with _untraced() if pick else nullcontext(), RowWise() if pick and self.rows(0) == MANY else nullcontext():
            result = func(*args, **kwargs)
        changed = [each.tensor for each in leaves((origins, named), Origin) if each.tensor._version != each.version]
        for origin in self.history.record([*changed] if result is None else result, func, origins, named, pick):
            if result is None:  # it cannot be called again for its result
                self._forget(origin)
            elif pick:
                self._note_axis(origin, pick)
            elif mask := mask_of(origin, self.masks):
                self.masks[origin] = mask
            if not pick and any(origin.tensor is each for each in changed):
                self.effects.append((None, origin.digest))
        return result

    def _forget(self, origin: Origin) -> None:
        if origin.pick:
            raise Refused("it changes a part of the picked rows in place")
        self.history.keep(Origin(origin.tensor, origin.version, origin.digest))

    def _positions(self, origin: Origin) -> list[Origin] | None:
        mask = self.masks.get(origin)
        if not mask or CLASS in mask.axes:
            return None
        pick = Pick(mask.keys, mask.axes, mask.value)
        if mask.classes:
            self.classes[mask.keys.digest] = mask.classes
        if (key := (pick.family, pick.value)) not in self.positions:
            with _untraced():
                matrix = origin.tensor.new_empty((self.rows(mask.value), len(mask.axes)), dtype=torch.int64)
                made = [(None, matrix), *enumerate(matrix.unbind(1))]
            for _, column in made[1:]:  # code may index with a list of the positions
                vars(column)["tolist"] = lambda column=column: column
            self.positions[key] = [
                self.history.keep(Origin(tensor, tensor._version, self.history.digest(key, axis), pick=pick, axis=axis))
                for axis, tensor in made
            ]
        return self.positions[key]

    def _note_axis(self, origin: Origin, pick: Pick) -> None:
        """A column of the positions is known for what it is, however the code took it."""
        matrix, *columns = self.positions[pick.family, pick.value]
        if origin.tensor.ndim == 1 and memory_of(origin.tensor) == memory_of(matrix.tensor):
            self.history.keep(replace(columns[origin.tensor.storage_offset()], tensor=origin.tensor))

    def _spelled_out(self, index: Any) -> Any:
        """With positions in place of masks."""
        parts = []
        for item in index if isinstance(index, tuple) else [index]:
            is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
            found = self._positions(self.history.of(item)) if is_mask else None
            parts += [each.tensor for each in found[1:]] if found else [item]
        return tuple(parts)

    def _value(self, origin: Origin) -> Tensor | None:
        """That of a tensor which follows from how many rows each key has."""
        if mask := self.masks.get(origin):
            if not mask.is_total:
                return None
            shape, dtype = tuple(origin.tensor.shape), origin.tensor.dtype
            keys = range(shape[mask.axes.index(CLASS)]) if CLASS in mask.axes else [mask.value]
            counts = [self.rows(key) if mask.counts else min(self.rows(key), 1) for key in keys]
            return self._constant(lambda: torch.tensor(counts, device="cpu").to(dtype).view(shape))
        source = next(iter(origin.args), None)
        if not (isinstance(source, Origin) and origin.func and len(leaves((origin.args, origin.kwargs), Origin)) == 1):
            return None
        if origin.place is not None or origin.pick or (value := self._value(source)) is None:
            return None
        return self._constant(lambda func=origin.func: func(value, *origin.args[1:], **dict(origin.kwargs)))  # type: ignore[misc]

    def _constant(self, compute: Callable[[], Any]) -> Any:
        with _untraced(), unset_fake_temporarily():
            result = compute()
        self.constants |= {id(tensor): tensor for tensor in leaves(result, Tensor)}
        return result

    def _as_number(self, item: Any) -> Any:
        if id(item) in self.constants and item.ndim:
            raise Refused("it computes with the list of keys")
        return self._constant(item.item) if id(item) in self.constants else item

    def _as_index(self, index: Any) -> Any:
        if id(index) in self.constants and index.shape == (1,):
            return slice(first := self._constant(index.item), first + 1)
        return mapped(self._as_number, index)

    def _write(self, name: str, args: Any, kwargs: dict[str, Any], pick: Pick) -> Tensor | None:
        target, kind = args[0], "add" if name.startswith("index_add") else "set"
        if name == "index_put_":
            kind = "add" if (*args[3:], kwargs.pop("accumulate", False))[0] else "set"
        given: list[Any] = [*args[1:], *(kwargs.pop(key) for key in ("dim", "index", "source") if key in kwargs)]
        if name in ("setitem", "index_put_"):
            given.insert(0, 0)
        dim, index, value, *_ = given
        index = index_of(tuple(index) if isinstance(index, list) else index)
        plain = all(isinstance(each, Origin) and each.pick for each in (*index, value)) and dim == 0 and not kwargs
        if not (plain and all(each.tensor.ndim == 1 for each in index)):
            raise Refused(f"{name} does not write whole rows at the picked positions")
        if kind == "set" and (added := _added(value, target, index)):
            kind, value = "update", added
        if kind == "add" and len(index) > 1 and any(each.axis is None for each in index):
            raise Refused(f"{name} adds at positions that it computes")
        write = Write(kind, index, value, pick, self.classes.get(pick.keys.digest))  # type: ignore[arg-type]
        self.effects.append((pick.value, (kind, *(each.digest for each in (*index, value)))))
        before = self.waiting.get(id(target.tensor)) or _Waiting(target.tensor, target)
        result = target.tensor
        if name == "index_add":
            result = torch.empty_like(result)
            self.history.keep(Origin(result, result._version, self.history.digest(before.start.digest, name)))
        self.waiting[id(result)] = _Waiting(result, before.start, (*before.writes, write))
        return None if name == "setitem" else result

    def flush(self, tensors: list[Tensor], last: bool = False) -> None:
        """Carries out the writes that these tensors wait for. At the `last`, also all that were made in place."""
        memories = set(map(memory_of, tensors)) if self.waiting else set()
        for key, waiting in list(self.waiting.items()):
            target = waiting.target
            if memory_of(target) in memories or (last and waiting.start.tensor is target):
                del self.waiting[key]
                start = waiting.start.unchanged()
                target.copy_(start if self.compared else merged(start, target, waiting.writes))
                self.loops += 1

    def finish(self, result: list[Tensor]) -> None:
        self.flush(result, last=True)
        origins = [*map(self.history.of, result)]
        if any(origin.pick or id(origin.tensor) in self.constants for origin in origins):
            raise Refused("forward returns picked rows")
        if not self.loops:
            raise Refused("no step adds or assigns its rows to a tensor")
        self.effects += [(None, origin.digest) for origin in origins]


def _added(value: Origin, target: Origin, index: tuple[Origin, ...]) -> Origin | None:
    """What is added, if the value is target[index] plus something."""
    if value.name not in ("add", "add_", "iadd") or len(value.args) != 2 or value.kwargs:
        return None
    old, new = value.args
    if not (isinstance(new, Origin) and new.pick and old.name == "getitem" and old.args[0].tensor is target.tensor):
        return None
    return new if [getattr(at, "digest", None) for at in index_of(old.args[1])] == [at.digest for at in index] else None

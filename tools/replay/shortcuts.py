"""Spares a plain function its Python. A Matcher takes about as long for a call of torch as eager does, which would eat
the gain of a solver's small step. So one call is noted, with its kernels, and calls like it only repeat those notes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from hotloop.tools.models.holding import settle
from hotloop.tools.models.matcher import Matcher, is_watched
from hotloop.tools.models.patterns import Key, Pattern, Slots, Values, read_back, storage_of
from hotloop.tools.partition import Function
from hotloop.tools.partition.calls import QUERIES, context_of
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.replay.plain_code import NotPlain, Reads, is_plain

MOST_KINDS = 32  # of call, for one function

_OF_THE_MATCHER = (Tensor.requires_grad.__get__, Tensor._use_count, Tensor.untyped_storage)  # type: ignore[attr-defined]
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "unique", "unique_consecutive", "where", "arange", "linalg_lstsq")


class NotedMatcher(Matcher):
    """Shows each kernel as one call to whoever takes notes."""

    def run_kernel(self, pattern: Pattern, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not (torch._C._len_torch_function_stack() and isinstance(notes := _get_current_function_mode(), _Notes)):
            return super().run_kernel(pattern, inputs)
        with _pop_mode_temporarily():
            if (outputs := super().run_kernel(pattern, inputs)) is not None:
                notes.note(partial(self._kernel_or_own, pattern), inputs, {}, outputs)
        return outputs

    def _kernel_or_own(self, pattern: Pattern, *inputs: Tensor) -> Sequence[Tensor]:
        if (outputs := super().run_kernel(pattern, inputs)) is not None:
            return outputs
        given = set(map(storage_of, inputs))
        return [each for each in forward_of(pattern.region.source)(*inputs) if storage_of(each) not in given]


class Shortcut:
    def __init__(self, function: Function, matcher: NotedMatcher) -> None:
        self._function, self._matcher = function, matcher
        self._reads = _reads_of(function)
        self._programs: dict[Any, _Program | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, matcher = self._function, self._matcher
        if not self._reads or torch._C._len_torch_function_stack() or is_watched(matcher.device):
            return matcher.call(function, *args, **kwargs)
        context = context_of(matcher.device)
        slots, program, is_new = Slots(context.gradients), None, False
        with suppress(TypeError, ValueError):  # an argument has no hash, or a cell has no value
            kind = (*context[:3], torch.get_default_dtype(), slots.key((args, self._reads.values()), kwargs))
            program = self._programs.get(kind)
            is_new = not program and kind not in self._programs and len(self._programs) < MOST_KINDS
        if program:
            return program.run(slots.values)
        if is_new and not is_plain((args, tuple(kwargs.values()))):
            self._reads = self._reads if self._programs else None
        elif is_new and (now := _reads_of(function)) and now.functions == self._reads.functions:
            matcher.tree(context)
            with _Notes(slots.values, now.asks_sizes) as notes:
                result = matcher.follow(function, *args, **kwargs)
            self._programs[kind] = notes.program(result)
            return result
        elif is_new:  # a name has come to stand for other code
            self._reads = None
        return matcher.call(function, *args, **kwargs)


def _reads_of(function: Function) -> Reads | None:
    try:
        (reads := Reads()).follow(function)
    except NotPlain:
        return None
    return reads


class _Call(NamedTuple):
    func: Function
    key: Key
    results: list[int | None]  # slots
    is_sequence: bool
    freed: list[int]  # the slots that no later call reads


class _Program(NamedTuple):
    calls: list[_Call]
    result: Any
    slots: int

    def run(self, values: Values) -> Any:
        values += [None] * (self.slots - len(values))
        for func, (args, names, named), results, is_sequence, freed in self.calls:
            kwargs = {name: read_back(part, values) for name, part in zip(names, named, strict=True)}
            result = func(*[read_back(part, values) for part in args], **kwargs)
            for slot, tensor in zip(results, result if is_sequence else [result], strict=True):
                if slot is not None:
                    values[slot] = tensor
            for slot in freed:
                values[slot] = None
        return read_back(self.result, values)


class _Notes(TorchFunctionMode, Slots):
    """Lies under a Matcher's mode. It knows a tensor by its C++ object, which the Matcher moves between Python ones."""

    def __init__(self, given: Sequence[Tensor], asks_sizes: bool) -> None:
        super().__init__()
        self.numbers, self._count = {x._cdata: slot for slot, x in enumerate(given)}, len(given)
        self._calls: list[_Call] = []
        self._last_read: dict[int, int] = {}  # by slot, the place of a call
        self._asks_sizes, self._repeats = asks_sizes, True
        self._varies = False  # a shape may depend on values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUERIES or func in _OF_THE_MATCHER:
            return func(*args, **kwargs)
        read = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        with self:
            settle(read)
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        self._varies |= name in _SHAPED_BY_VALUES or not all(each.is_floating_point() for each in read)
        self._asks_sizes |= name in ("unbind", "split", "chunk", "tensor_split")  # by how many results there are
        tensors = result if isinstance(result, tuple | list) else [] if name == "__setitem__" else [result]
        self._repeats &= all(isinstance(each, Tensor) for each in tensors) and bool(tensors or result is None)
        if self._repeats:
            self.note(func, args, kwargs, result)
        return result

    def tensor(self, x: Tensor) -> Any:
        if (slot := self.numbers.get(x._cdata)) is None:
            self._repeats = False
        else:
            self._last_read[slot] = len(self._calls)
        return slot

    def note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        key, is_sequence = self.key(args, kwargs), isinstance(result, tuple | list)
        slots: list[int | None] = []
        for tensor in result if is_sequence else [result]:
            slots.append(None if tensor is None else self._count)
            if tensor is not None:
                self.numbers[tensor._cdata], self._last_read[self._count] = self._count, len(self._calls)
                self._count += 1
        self._calls.append(_Call(func, key, slots, is_sequence, []))

    def program(self, result: Any) -> _Program | None:
        spelt = self.spelt(result)
        if not self._repeats or (self._varies and self._asks_sizes) or not is_plain(result, (tuple, list)):
            return None
        for slot, place in self._last_read.items():
            if place < len(self._calls):
                self._calls[place].freed.append(slot)
        return _Program(self._calls, spelt, self._count)

"""Gives the code after a loop a traced tensor for each stand-in that it uses, and one for a whole list of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hotloop.tools.lower.loops.at_once import AtOnce
from hotloop.tools.lower.loops.periods import Loop, Ref
from hotloop.tools.lower.loops.tape import Entry, StandIn, as_index, listed, name_of

_JOINS = ("stack", "cat", "concat", "concatenate")
_MOST_CHOICES = 5


@dataclass(frozen=True)
class _Origin:
    traced: AtOnce
    ref: Ref
    step: int
    view: tuple[Entry, int] | None  # the call that makes it and the place among its results, if it is a view


class Results:
    def __init__(self) -> None:
        self.with_gradients = torch.is_grad_enabled()
        self._origins: dict[int, _Origin] = {}  # by the id of a stand-in, which the tape keeps alive
        self._real: dict[int, tuple[StandIn, Tensor, int]] = {}  # with the traced tensor's first version

    def add(self, loop: Loop) -> None:
        traced, made = AtOnce(loop, self.real), dict[int, _Origin]()
        for number, entry in enumerate(loop.entries):
            step, slot = divmod(number, loop.period)
            for place, result in enumerate(entry.results):
                view = made[id(result)].view if id(result) in made else (entry, place) if loop.is_view(slot) else None
                made[id(result)] = _Origin(traced, Ref(slot, place), step, view)
        for start in loop.before.values():
            if origin := made.pop(id(start), None):  # it was updated in place
                self.real(start).copy_(traced.at_step(origin.ref, origin.step))
        self._origins |= made

    def real(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, StandIn):
            return tensor
        if id(tensor) not in self._real:
            with torch.set_grad_enabled(self.with_gradients):
                made = self._traced(tensor)
            self._real[id(tensor)] = tensor, made, made._version
        return self._real[id(tensor)][1]

    def _traced(self, tensor: StandIn) -> Tensor:
        if tensor.part_of:
            return self.real(tensor.part_of[0])[as_index(tensor.part_of[1])]
        origin = self._origins[id(tensor)]
        if origin.view:
            entry, place = origin.view
            return listed(entry.call([*map(self.real, entry.operands)]))[place]
        order = sorted(range(len(tensor.form.shape)), key=lambda axis: -tensor.form.strides[axis])
        dense = _copy(origin.traced.at_step(origin.ref, origin.step).permute(order))
        return dense.permute([*map(order.index, range(len(order)))])

    def joined(self, entry: Entry) -> Tensor | None:
        """The result of a `stack` or a `cat` that takes a run of steps."""
        args, kwargs = entry.arguments
        if name_of(entry.func) not in _JOINS or not args or not kwargs.keys() <= {"dim", "axis"}:
            return None
        runs, stacks = [*self._runs(args[0])], name_of(entry.func) == "stack"
        if len(runs) == len(args[0]):
            return None
        dim, pieces = [*args[1:], *kwargs.values(), 0][0], []
        for run in runs:
            if len(run) == 1:
                pieces.append(self.real(run[0]).unsqueeze(dim) if stacks else self.real(run[0]))
                continue
            first, last = (self._origins[id(run[end])] for end in (0, -1))
            values = first.traced.all_steps(first.ref)[min(first.step, last.step) : max(first.step, last.step) + 1]
            axis = dim % (values.ndim - (not stacks))
            values = (values.flip(0) if last.step < first.step else values).movedim(0, axis)
            pieces.append(values if stacks else values.flatten(axis, axis + 1))
        return _chosen(pieces, dim) if len(pieces) <= _MOST_CHOICES else torch.cat(pieces, dim)

    def _runs(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Each is one tensor, or one value of neighbouring steps."""
        changed = {each.memory for each, real, version in self._real.values() if real._version != version}
        run: list[Tensor] = []
        last, direction = None, 0
        for tensor in tensors:
            origin = self._unchanged(tensor, changed)
            distance = origin.step - last.step if origin and last else 0
            alike = origin and last and replace(origin, step=0, view=None) == replace(last, step=0, view=None)
            if run and not (alike and abs(distance) == 1 and (len(run) == 1 or distance == direction)):
                yield run
                run = []
            run.append(tensor)
            last, direction = origin, distance
        yield run

    def _unchanged(self, tensor: Tensor, changed: set[int]) -> _Origin | None:
        """Where it is from, if it still holds what its step made."""
        origin = self._origins.get(id(tensor))
        if not (origin and isinstance(tensor, StandIn) and tensor.memory in self._origins):
            return None
        loop = origin.traced.loop
        number = loop.start + origin.step * loop.period + origin.ref.slot
        return None if tensor.memory in changed or loop.last_writes.get(tensor.memory, -1) > number else origin


def _chosen(pieces: list[Tensor], dim: int) -> Tensor:
    """A `cat` as a choice by position, so that what follows it can share the recurrence's nest."""
    if len({(each.dtype, each.ndim) for each in pieces}) > 1 or not all(each.numel() for each in pieces):
        return torch.cat(pieces, dim)
    total, later = sum(each.shape[dim] for each in pieces), pieces[0].ndim - 1 - dim % pieces[0].ndim
    positions, start, whole = torch.arange(total, device=pieces[0].device).view(-1, *[1] * later), 0, pieces[0]
    for piece in pieces:
        size = piece.shape[dim]
        if 1 < size < total:
            piece = torch.nn.functional.pad(piece, [0, 0] * later + [start, total - start - size])
        whole, start = torch.where(positions >= start, piece, whole) if start else piece, start + size
    return _copy(whole)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)

"""Traces all steps of a loop at once. A value that changes with the step gets a first axis for it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hotloop.tools.lower.loops import scans
from hotloop.tools.lower.loops.periods import MIXES, Loop, Ref, Sweep
from hotloop.tools.lower.loops.tape import READ, WRITE, NotRolled, as_index, form_of, listed, name_of

_MOST_BYTES = 1 << 31  # of a product's results for all steps, which the loop never held at once

Operand = tuple[Tensor, bool]  # and whether it has the axis of the steps


class AtOnce:
    def __init__(self, loop: Loop, real: Callable[[Tensor], Tensor]) -> None:
        """`real` gives the traced tensor for one from before the loop."""
        self.loop, self._real = loop, real
        self._values: dict[Ref, Operand] = {}
        self._on_demand: dict[Ref, Callable[[], Tensor]] = {}  # the values of a step that are no states
        self._states: set[Ref] = set()
        self._before = {ref: real(tensor).clone() for ref, tensor in loop.before.items()}
        for slot, seen in loop.forwarded.items():
            for step, read in enumerate(loop.entries[slot :: loop.period][: seen.lag]):
                self._before[seen._replace(lag=seen.lag - step)] = read.call([self._whole(slot)]).clone()
        for group in loop.groups:
            if loop.recurs(group):
                self._recur(group)
            else:
                self._values |= self._run(group[0], self._value)
        last_writes = {id(self._whole(part)): (slot, part) for slot, part in loop.writes.items()}
        for slot, part in last_writes.values():
            self._write(part, self.all_steps(Ref(slot)))

    def all_steps(self, ref: Ref) -> Tensor:
        tensor, varies = self._value(ref)
        return tensor if varies else tensor.expand(self.loop.steps, *tensor.shape)

    def at_step(self, ref: Ref, step: int) -> Tensor:
        values = self.all_steps(ref)
        return scans.last(values) if ref in self._states and step == self.loop.steps - 1 else values[step]

    def _whole(self, slot: int) -> Tensor:
        return self._real(self.loop.body[slot].operands[0])

    def _value(self, operand: Ref | Tensor) -> Operand:
        if not isinstance(operand, Ref):
            return self._real(operand), False
        if operand in self._on_demand:
            self._values[operand] = self._on_demand.pop(operand)(), True
        if operand.lag and operand not in self._values:
            later = self.all_steps(operand._replace(lag=operand.lag - 1))
            self._values[operand] = scans.shifted(later, self._start(operand)), True
        return self._values[operand]

    def _start(self, ref: Ref) -> Tensor:
        shape, dtype = self._form(ref)
        return self._before[ref].to(dtype).expand(shape)

    def _form(self, ref: Ref) -> tuple[tuple[int, ...], torch.dtype]:
        entry = self.loop.body[ref.slot]
        if entry.func is not WRITE:
            return form_of(entry.results[ref.place])[:2]
        shape = tuple(1 if each is None else len(each) for each in entry.picks or () if not isinstance(each, int))
        return shape, form_of(entry.operands[0]).dtype

    def _needs(self, slot: int) -> Sequence[Ref | Tensor]:
        loop = self.loop
        return loop.refs(slot) if slot in loop.forwarded else loop.operands[slot][slot in loop.sweeps :]

    def _run(self, slot: int, value_of: Callable[[Ref | Tensor], Operand]) -> dict[Ref, Operand]:
        entry, given = self.loop.body[slot], [*map(value_of, self._needs(slot))]
        assert entry.answer
        if slot in self.loop.sweeps and entry.func is READ:
            return {Ref(slot): given[0] if given else (self._read(slot), True)}
        function: Callable[..., Any] = partial(_functional, entry.call, entry.answer.writes)
        if entry.func is WRITE:
            function = partial(_as_written, *self._form(Ref(slot)))
        if entry.answer.writes and not given[0][1]:
            given[0] = given[0][0].expand(self.loop.steps, *given[0][0].shape), True
        if mixes := MIXES.search(name_of(entry.func)):  # or a product with a weight would be one for each step
            given = [(tensor.contiguous() if each else tensor, each) for tensor, each in given]
        varies = any(each for _, each in given)
        function = torch.vmap(function, tuple(0 if each else None for _, each in given)) if varies else function
        found = {Ref(slot, place): x for place, x in enumerate(listed(function(*(tensor for tensor, _ in given))))}
        for ref, tensor in found.items():
            if (tuple(tensor.shape[varies:]), tensor.dtype) != self._form(ref):
                raise NotRolled(f"{name_of(entry.func)} gives another shape or dtype for all steps than for one")
            if mixes and tensor.numel() * tensor.element_size() > _MOST_BYTES:
                raise NotRolled(f"{name_of(entry.func)} would take too much memory for all steps")
        return {ref: (tensor, varies) for ref, tensor in found.items()}

    def _part(self, sweep: Sweep) -> tuple[tuple[Any, ...], int, bool]:
        """The index of all that it passes over, the axis of the steps there, and whether one step keeps that axis."""
        ends = sweep.start, sweep.start + sweep.stride * (self.loop.steps - 1)
        picks = [*sweep.first]
        picks[sweep.item] = range(min(ends), max(ends) + 1, abs(sweep.stride))
        axis = sum(not isinstance(each, int) for each in picks[: sweep.item])
        return as_index(tuple(picks)), axis, isinstance(sweep.first[sweep.item], range)

    def _read(self, slot: int) -> Tensor:
        index, axis, kept = self._part(sweep := self.loop.sweeps[slot])
        values = self._whole(slot)[index].movedim(axis, 0)
        values = values.flip(0) if sweep.stride < 0 else values.clone() if self.loop.writes else values
        return values.unsqueeze(axis + 1) if kept else values

    def _write(self, slot: int, values: Tensor) -> None:
        index, axis, kept = self._part(sweep := self.loop.sweeps[slot])
        values = values.squeeze(axis + 1) if kept else values
        self._whole(slot)[index] = (values.flip(0) if sweep.stride < 0 else values).movedim(0, axis)

    def _recur(self, group: Sequence[int]) -> None:
        needs = [each for slot in group for each in self._needs(slot)]
        inner = [each for each in needs if isinstance(each, Ref) and each.slot in group]
        states = sorted({ref._replace(lag=lag + 1) for ref in inner for lag in range(ref.lag)})
        outer = {_key(x): self._value(x) for x in needs if not (isinstance(x, Ref) and x.slot in group)}

        def values(before: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[Any, Operand]:
            known = {key: (tensor, outer[key][1]) for key, tensor in zip(outer, operands, strict=True)}
            known |= {ref: (tensor, True) for ref, tensor in zip(states, before, strict=True)}
            for slot in group:
                known.update(self._run(slot, lambda operand: known[_key(operand)]))
            return known

        def step(wanted: Sequence[Ref], before: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
            known = values(before, operands)
            return [known[ref][0] for ref in wanted]

        following = [ref._replace(lag=ref.lag - 1) for ref in states]
        starts, operands = [*map(self._start, states)], [tensor for tensor, _ in outer.values()]
        if len({each.shape for each in starts}) > 1:
            raise NotRolled("states that depend on one another differ in shape")
        refs = (Ref(slot, place) for slot in group for place in range(len(self.loop.body[slot].results) or 1))
        others = [ref for ref in refs if ref not in following]
        # A backward pass needs the states in memory anyway, so there the other values follow from them.
        tied = not torch.is_grad_enabled() and all(self._form(ref)[0] == starts[0].shape for ref in others)
        beside = [ref for ref in self._wanted(group) if ref not in following and ref in (*others, *states)] * tied
        found = scans.recur(partial(step, [*following, *beside]), self.loop.steps, starts, operands)
        self._values |= {ref: (tensor, True) for ref, tensor in zip([*following, *beside], found, strict=True)}
        self._states.update(following)
        others = [ref for ref in others if ref not in beside]
        if tied:
            known = values(before := scans.previous(starts, self.loop.steps), operands)
            tie = partial(scans.beside, before, starts, [known[ref][0] for ref in following])
            self._on_demand |= {ref: partial(tie, known[ref][0]) for ref in others}
        else:
            known = values([self._value(ref)[0] for ref in states], operands)
            self._values |= {ref: known[ref] for ref in others}

    def _wanted(self, group: Sequence[int]) -> list[Ref]:
        """The values that the loop's other calls take from a recurrence. If that is only the state before each step,
        the states will do, and an affine step stays one."""
        loop = self.loop
        refs = (ref for slot in range(loop.period) if slot not in group for ref in loop.refs(slot))
        found = sorted({ref for ref in refs if ref.slot in group})
        return [] if len(found) == 1 and found[0].lag and sum(map(loop.recurs, loop.groups)) == 1 else found


def _key(operand: Ref | Tensor) -> Any:
    return operand if isinstance(operand, Ref) else id(operand)


def _functional(call: Callable[[Sequence[Tensor]], Any], writes: bool, *operands: Tensor) -> Any:
    return call([operands[0].clone(), *operands[1:]] if writes else operands)


def _as_written(shape: tuple[int, ...], dtype: torch.dtype, value: Tensor) -> Tensor:
    return value.reshape(value.shape[max(value.ndim - len(shape), 0) :]).to(dtype).expand(shape)

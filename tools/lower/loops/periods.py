"""Finds the loops on a tape. Every call of every step is compared, so nothing about a loop is guessed."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.tools.lower.loops.tape import (
    FEWEST_STEPS,
    READ,
    WRITE,
    Entry,
    NotRolled,
    Picks,
    form_of,
    memory_of,
    name_of,
)

_MOST_CALLS = 256  # of one step
_MOST_LAG = 4
_HAS_EFFECTS = re.compile(
    r"drop|rand|bernoulli|normal|multinomial|uniform|exponential|gumbel|poisson|rrelu|attention|batch_norm|instance_norm"
)
MIXES = re.compile(r"mm$|matmul|linear|conv|cell|attention|dot|mv$|sum|mean|norm|softmax|cat|stack|index")
_PROMOTES = re.compile(r"(__r?)?(add|sub|mul)(__)?")  # these treat a narrower operand as they would its wider copy


class Ref(NamedTuple):
    """A result of a step's call, so many steps earlier."""

    slot: int
    place: int = 0
    lag: int = 0


@dataclass(frozen=True)
class Sweep:
    """An index that moves along one axis by the same distance at each step."""

    first: Picks
    item: int
    stride: int

    @property
    def start(self) -> int:
        return _positions(self.first)[self.item]

    def lag_behind(self, other: "Sweep") -> int | None:
        """How many steps earlier the other came to the same elements. None if it never does."""
        own, theirs = ([type(x) if at == self.item else x for at, x in enumerate(each.first)] for each in (self, other))
        _require((own, self.stride) == (theirs, other.stride), "a tensor is written, and read in another way")
        return None if (other.start - self.start) % self.stride else (other.start - self.start) // self.stride


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotRolled(otherwise)


def _positions(picks: Picks | None) -> list[int]:
    return [each.start if isinstance(each, range) else each or 0 for each in picks or ()]


def _moves(entry: Entry, later: Entry) -> list[int]:
    return [new - old for old, new in zip(_positions(entry.picks), _positions(later.picks), strict=True)]


def _signature(entry: Entry) -> Hashable:
    return (entry.kind, entry.context, *(form_of(each)[:2] for each in entry.results)) if entry.answer else entry


class Loop:
    """Raises NotRolled unless the entries are so many steps that do the same, each on what the steps before made."""

    def __init__(self, entries: Sequence[Entry], start: int, period: int, steps: int) -> None:
        self.start, self.period, self.steps, self.stop = start, period, steps, start + period * steps
        self.entries = entries[start : self.stop]
        self.body = self.entries[-period:]
        self.before: dict[Ref, Tensor] = {}  # what each value is at the first step, if that is from before the loop
        self.sweeps: dict[int, Sweep] = {}  # by slot
        self.operands = [[*self._operands(slot)] for slot in range(period)]
        for slot in range(period):
            self._compare(slot)
        self.writes = {slot: target for slot in range(period) if (target := self._written_part(slot)) is not None}
        self.forwarded = dict(self._forwarded())  # by a slot that reads a part, the write that it sees
        self.last_writes: dict[int, int] = {}  # by memory, an entry's number
        self._check_aliases()

    def _operands(self, slot: int) -> Iterator[Ref | Tensor]:
        last = self.body[slot]
        for place, (tensor, source) in enumerate(zip(last.operands, last.sources, strict=True)):
            found: Ref | Tensor = tensor
            if source and source[0] >= self.start:
                step, made = divmod(source[0] - self.start, self.period)
                found = Ref(made, source[1], self.steps - 1 - step)
                _require(found.lag <= _MOST_LAG, "a step reaches too far back")
            for step, entry in enumerate(self.entries[slot :: self.period]):
                given, origin = entry.operands[place], entry.sources[place]
                if isinstance(found, Ref) and step >= found.lag:
                    wanted = self.start + (step - found.lag) * self.period + found.slot, found.place
                    _require(origin == wanted, "the steps differ in an operand")
                    continue
                _require(not origin or origin[0] < self.start, "the steps differ in an operand")
                if isinstance(found, Ref):
                    _require(_serves_as(given, tensor, last), "the first step has another shape or dtype")
                    known = self.before.setdefault(found._replace(lag=found.lag - step), given)
                _require(given is (known if isinstance(found, Ref) else tensor), "the steps differ in an operand")
            yield found

    def _compare(self, slot: int) -> None:
        calls, last = self.entries[slot :: self.period], self.body[slot]
        _require(last.answer and len({*map(_signature, calls)}) == 1, "the steps differ in a call")
        foreign = isinstance(last.func, torch._ops.OperatorBase) and not str(last.func).startswith("aten.")
        _require(not (foreign or _HAS_EFFECTS.search(name_of(last.func))), "a call does more than give its result")
        _require(last.context == self.body[0].context, "a step switches autograd or autocast")
        moves = _moves(calls[0], calls[1])
        _require(all(_moves(*pair) == moves for pair in pairwise(calls)), "an index jumps")
        if moving := [item for item, distance in enumerate(moves) if distance]:
            assert calls[0].picks
            picked = calls[0].picks[moving[0]]
            single = len(moving) == 1 and not (isinstance(picked, range) and len(picked) != 1)
            _require(single and isinstance(self.operands[slot][0], Tensor), "an index moves in another way")
            self.sweeps[slot] = Sweep(calls[0].picks, moving[0], moves[moving[0]])

    def _written_part(self, slot: int) -> int | None:
        """The slot whose moving index a call writes through."""
        entry, target = self.body[slot], next(iter(self.operands[slot]), None)
        assert entry.answer
        if entry.func is WRITE:
            _require(slot in self.sweeps and len(entry.operands) == 2, "a write is not of a tensor to a moving part")
            return slot
        if not entry.answer.writes:
            return None
        if not isinstance(target, Ref):
            raise NotRolled("a tensor from before the loop is overwritten")
        if self.is_view(target.slot):
            _require(target.slot in self.sweeps and not target.lag, "a view is written that is no moving part")
            return target.slot
        return None if target.lag else self._written_part(target.slot)

    def is_view(self, slot: int) -> bool:
        answer = self.body[slot].answer
        return bool(answer and not answer.writes and any(at is not None for at in answer.views))

    def _forwarded(self) -> Iterator[tuple[int, Ref]]:
        for slot, operands in enumerate(self.operands):
            for place, tensor in ((at, each) for at, each in enumerate(operands) if isinstance(each, Tensor)):
                writes = [at for at in self.writes if memory_of(self.body[at].operands[0]) == memory_of(tensor)]
                for part in (self.writes[at] for at in writes):
                    direct = slot in self.sweeps and not place and tensor is self.operands[part][0]
                    _require(direct, "a tensor is written, and read in another way")
                    behind = self.sweeps[slot].lag_behind(self.sweeps[part])
                    _require(slot not in self.writes.values() or behind == 0, "a tensor is written in two places")
                if writes and self.body[slot].func is READ and behind is not None:
                    _require(behind <= _MOST_LAG, "a step reaches too far back")
                    if seen := [at for at in writes if behind > 0 or (behind == 0 and at < slot)]:
                        yield slot, Ref(seen[-1], 0, behind)

    def _check_aliases(self) -> None:
        """No operand may have changed since it was made, by a write through another tensor."""
        swept = {memory_of(self.body[slot].operands[0]) for slot in self.writes}
        final = {slot for slot, seen in self.forwarded.items() if seen.lag}
        for number, entry in enumerate(self.entries, self.start):
            slot = (number - self.start) % self.period
            for place, (tensor, source) in enumerate(zip(entry.operands, entry.sources, strict=True)):
                given = self.operands[slot][place]
                if not ((slot in self.sweeps and not place) or (isinstance(given, Ref) and given.slot in final)):
                    fresh = self.last_writes.get(memory_of(tensor), -1) <= (source[0] if source else -1)
                    _require(fresh, "a value is changed through a view")
            if entry.answer and entry.answer.writes:
                self.last_writes[memory := memory_of(entry.operands[0])] = number
                _require(slot in self.writes or memory not in swept, "a view from an earlier step is written")
        fixed = (each for operands in self.operands for each in operands if isinstance(each, Tensor))
        _require(self.last_writes.keys() & map(memory_of, fixed) <= swept, "a value is changed through a view")
        seen = {ref.slot for ref in self.forwarded.values() if ref.lag}
        _require(seen.isdisjoint(ref.slot for ref in self.before), "a state has two starts")

    def refs(self, slot: int) -> list[Ref]:
        """What a slot's value is made from."""
        if slot in self.forwarded:
            return [self.forwarded[slot]]
        return [each for each in self.operands[slot] if isinstance(each, Ref)]

    @cached_property
    def groups(self) -> list[list[int]]:
        """Slots that depend on one another are one group, and each group follows those that it needs."""
        needs = []
        for slot in range(self.period):
            found = [slot]
            for each in found:
                found += {ref.slot for ref in self.refs(each)}.difference(found)
            needs.append(set(found))
        groups = {tuple(sorted(x for x in needs[slot] if slot in needs[x])): None for slot in range(self.period)}
        return sorted(map(list, groups), key=lambda group: len(needs[group[0]]))

    def recurs(self, group: Sequence[int]) -> bool:
        return any(ref.slot in group for ref in self.refs(group[0]))

    @property
    def is_scan(self) -> bool:
        """Whether it has a state, and no element of that plainly depends on another."""
        cycles = [slot for group in self.groups if self.recurs(group) for slot in group]
        return bool(cycles) and not any(MIXES.search(name_of(self.body[slot].func)) for slot in cycles)


def _serves_as(start: Tensor, state: Tensor, user: Entry) -> bool:
    (shape, dtype), (wanted_shape, wanted_dtype) = form_of(start)[:2], form_of(state)[:2]
    if (shape, dtype) == (wanted_shape, wanted_dtype):
        return True
    sizes = zip(reversed(shape), reversed(wanted_shape), strict=False)
    spreads = len(shape) <= len(wanted_shape) and all(size in (1, wanted) for size, wanted in sizes)
    widens = dtype == wanted_dtype or (dtype.is_floating_point and wanted_dtype == torch.float32 and dtype.itemsize < 4)
    return spreads and widens and bool(_PROMOTES.fullmatch(name_of(user.func)))


def find_loops(entries: Sequence[Entry]) -> list[Loop]:
    """From the end, since a loop's first step is likelier to differ than its last."""
    numbers: dict[Hashable, int] = {}
    signatures = [numbers.setdefault(_signature(entry), len(numbers)) for entry in entries]

    def repeats(at: int, period: int, stop: int) -> bool:
        """Whether an entry does again what the one a step earlier did."""
        if at < period or signatures[at] != signatures[at - period]:
            return False
        old, new, last = entries[at - period], entries[at], stop - 1 - (stop - 1 - at) % period
        pairs = zip(old.operands, new.operands, old.sources, new.sources, strict=True)
        linked = all((x is y and a == b) or (a and b == (a[0] + period, a[1])) for x, y, a, b in pairs)
        return linked and _moves(old, new) == _moves(entries[last - period], entries[last])

    found, stop = list[Loop](), len(entries)
    while stop > FEWEST_STEPS:
        for period in range(1, min(_MOST_CALLS, stop // FEWEST_STEPS) + 1):
            at = stop - 1
            while repeats(at, period, stop):
                at -= 1
            if (steps := (stop - 1 - at) // period + 1) >= FEWEST_STEPS - _MOST_LAG:
                loop = _longest(entries, stop, period, steps)
                found += [loop] if loop and loop.is_scan else []
                stop = loop.start if loop else stop - period * steps
                break
        else:
            stop -= 1
    return found[::-1]


def _longest(entries: Sequence[Entry], stop: int, period: int, steady: int) -> Loop | None:
    """The steps that read a start do not repeat one another's operands, so they come before the steady ones."""
    for steps in range(min(steady + _MOST_LAG, stop // period), max(steady - 3, FEWEST_STEPS - 2), -1):
        start = stop - period * steps
        if all(_signature(entries[start + at]) == _signature(entries[stop - period + at]) for at in range(period)):
            try:
                return Loop(entries, start, period, steps)
            except NotRolled:
                continue
    return None

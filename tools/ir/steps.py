"""A program's steps, indexed by the tensors that they use, so that a move costs the same in a program of any length."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from hotloop.tools.ir.program import Step

K = TypeVar("K")
V = TypeVar("V")
Place = tuple[int, ...]  # sorts as the steps do, and stays the same when other steps come or go
ASSERTION = ""  # what a step that writes no tensor is listed as writing


class Overlay(Mapping[K, V]):
    """An immutable mapping whose updated copies share all but their latest changes."""

    def __init__(self, base: Mapping[K, V], changes: Mapping[K, V | None] | None = None) -> None:
        self._base, self._changes = base, changes or {}

    def updated(self, changes: Mapping[K, V | None]) -> Overlay[K, V]:
        """None deletes a key."""
        if not changes:
            return self
        result = Overlay(self._base, {**self._changes, **changes})
        return Overlay(result._whole) if len(result._changes) ** 2 > 16 * len(self._base) else result

    @cached_property
    def _whole(self) -> dict[K, V]:
        whole: dict[K, Any] = {**self._base, **self._changes}
        for key in [key for key, value in self._changes.items() if value is None]:
            del whole[key]
        return whole

    def get(self, key: K, default: Any = None) -> Any:
        value = self._changes[key] if key in self._changes else self._base.get(key)
        return default if value is None else value

    def __getitem__(self, key: K) -> V:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[K]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)


class Steps(Sequence["Step"]):
    def __init__(self, steps: Iterable[Step]) -> None:
        placed = {(number,): step for number, step in enumerate(steps)}
        self._order: tuple[Place, ...] = tuple(placed)
        self._steps: Overlay[Place, Step] = Overlay(placed)  # type: ignore[arg-type]
        self._places: Overlay[int, Place] = Overlay({id(step): place for place, step in placed.items()})
        users: dict[tuple[str, bool], list[Place]] = defaultdict(list)
        for place, step in placed.items():
            for use in _uses(step):
                users[use].append(place)
        self._users: Overlay[tuple[str, bool], list[Place]] = Overlay(dict(users))

    def __getitem__(self, at: Any) -> Any:
        found = self._order[at]
        return tuple(map(self._steps.__getitem__, found)) if isinstance(at, slice) else self._steps[found]

    def __iter__(self) -> Iterator[Step]:
        return map(self._steps.__getitem__, self._order)

    def __len__(self) -> int:
        return len(self._order)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))

    def position(self, step: Step) -> int:
        return bisect_left(self._order, self._places[id(step)])

    def using(self, tensors: Iterable[str], writes: bool, start: int = 0, stop: int | None = None) -> list[Step]:
        """Those of steps[start:stop] that write, or that read, any of the tensors."""
        found: set[Place] = set()
        for tensor in tensors:
            places = self._users.get((tensor, writes), ())
            found.update(places[start and self._before(places, start) : stop and self._before(places, stop)])
        return [self._steps[place] for place in sorted(found)]

    def _before(self, places: Sequence[Place], position: int) -> int:
        return bisect_left(places, self._order[position]) if position < len(self) else len(places)

    def count_using(self, tensor: str, writes: bool) -> int:
        return len(self._users.get((tensor, writes), ()))

    def swap(self, old: Step, new: Sequence[Step]) -> Steps:
        result, place = object.__new__(Steps), self._places[id(old)]
        vars(result).update(vars(self))
        placed = {place: new[0]} if len(new) == 1 else {(*place, number): step for number, step in enumerate(new)}
        result._steps = self._steps.updated({place: None, **placed})
        result._places = self._places.updated({id(old): None, **{id(step): at for at, step in placed.items()}})
        if len(new) != 1:
            position = self.position(old)
            result._order = self._order[:position] + tuple(placed) + self._order[position + 1 :]
        elif (old.reads, old.writes) == (new[0].reads, new[0].writes):
            return result
        uses = {at: _uses(step) for at, step in placed.items()}
        users: dict[tuple[str, bool], list[Place] | None] = {}
        for use in _uses(old).union(*uses.values()):
            places = list(self._users.get(use, ()))
            first = bisect_left(places, place)
            places[first : first + (places[first : first + 1] == [place])] = (at for at in uses if use in uses[at])
            users[use] = places or None
        result._users = self._users.updated(users)
        return result


def _uses(step: Step) -> set[tuple[str, bool]]:
    return {(tensor, False) for tensor in step.reads} | {(tensor, True) for tensor in step.writes or [ASSERTION]}

"""Finds the layers in a sequence of stages, so that their code is written and compiled once."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Repeat:
    start: int
    period: int
    turns: int

    def places(self, offset: int) -> range:
        """Where one stage of the period stands in each turn."""
        return range(self.start + offset, self.start + self.period * self.turns, self.period)


def repeats(kinds: Sequence[Hashable]) -> Iterator[Repeat]:
    """Covers the sequence from the left, each time with the repeat that saves the most."""
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
    start = 0
    while start < len(codes):
        periods = range(1, (len(codes) - start) // 2 + 1)
        found = [Repeat(start, 1, 1), *(Repeat(start, period, _turns(codes, start, period)) for period in periods)]
        best = max(found, key=lambda repeat: repeat.period * (repeat.turns - 1))
        yield best
        start += best.period * best.turns


def _turns(codes: Sequence[int], start: int, period: int) -> int:
    end = start + period
    while end < len(codes) and codes[end] == codes[end - period]:
        end += 1
    return (end - start) // period


def by_turn(values: Sequence[int]) -> str:
    """Code for values[turn]."""
    step = values[1] - values[0] if len(values) > 1 else 0
    if any(value != values[0] + step * turn for turn, value in enumerate(values)):
        return f"pick(turn, {tuple(values)})"
    return f"{values[0]} + turn * {step}".removeprefix("0 + ") if step else str(values[0])


def pointer_by_turn(places: Sequence[tuple[str, int]]) -> str:
    """Code for one of these pointers, each with its offset."""
    if len({pointer for pointer, _ in places}) == 1:
        return f"{places[0][0]} + {by_turn([offset for _, offset in places])}".removesuffix(" + 0")
    options = (f"{pointer} + {offset}" if offset else pointer for pointer, offset in places)
    return f"pick(turn, ({', '.join(options)}))"

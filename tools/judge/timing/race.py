"""The race: things that can be timed take turns, and their times pair up round by round."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, count

from hotloop.tools.judge.results import Effort, Timing
from hotloop.tools.judge.timing import speed

_HOPELESS = 0.33  # a speedup not worth measuring well


@dataclass
class Side:
    time: Callable[[], float]  # makes one call, and gives its microseconds
    us: list[float] = field(default_factory=list)  # one for each round
    out: bool = False  # it gets no more turns


def rounds(sides: Sequence[Side], swap: bool = True) -> Iterator[int]:
    """Gives the number of rounds after each. Swapping the order lets a warming GPU slow all sides equally."""
    for turn in count():
        for side in reversed(sides) if swap and turn % 2 else sides:
            if not side.out:
                side.us.append(side.time())
        yield turn + 1


def race(
    sides: Sequence[Side],
    device: str,
    length: Effort | int,
    *,
    swap: bool = True,
    rivals: int | None = None,
    patience: float = 1.0,
) -> None:
    """For so many rounds or, given an effort, until the sides are told apart or cannot be.

    Only the first `rivals` need be told apart. `patience` multiplies the effort's budget of time.
    """
    started = time.perf_counter()

    def settled(ours: Side, theirs: Side, effort: Effort) -> bool:
        ratios, spent_s = speedups(ours.us, theirs.us), (time.perf_counter() - started) / patience
        return (len(ratios) >= 3 and max(ratios) < _HOPELESS) or speed.decided(ratios, device, effort, spent_s)

    for done in rounds(sides, swap):
        pairs = combinations([side for side in sides if not side.out][:rivals], 2)
        if done >= length if isinstance(length, int) else all(settled(*pair, length) for pair in pairs):
            return


def speedups(ours_us: Sequence[float], theirs_us: Sequence[float]) -> list[float]:
    return [theirs / ours for ours, theirs in zip(ours_us, theirs_us, strict=True)]


def compare(ours_us: Sequence[float], theirs_us: Sequence[float], device: str, method: str, baseline: str) -> Timing:
    """Of two sides of one race."""
    ratios = speedups(ours_us, theirs_us)
    interval = speed.interval(ratios, device) if len(ratios) >= speed.MIN_ROUNDS else None
    return Timing(
        method=method, baseline=baseline, candidate_us=tuple(ours_us), baseline_us=tuple(theirs_us), interval=interval
    )

"""The race: things that can be timed take turns, and their times pair up into a speedup that can be believed."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, count
from statistics import median

from hotloop.tools.judge.results import Effort, Timing

_HOPELESS = 0.33  # a speedup not worth measuring well

MIN_ROUNDS = 6  # the fewest whose extremes bracket the median at 95%
MAX_ROUNDS: dict[str, dict[Effort, int]] = {
    "cuda": {"quick": 12, "normal": 30, "deep": 60},
    "cpu": {"quick": 30, "normal": 60, "deep": 120},
}
_ENOUGH_ROUNDS = 10  # the fewest whose interval survives one outlier on each side
_BUDGET_S: dict[str, dict[Effort, float]] = {
    "cuda": {"quick": 0.2, "normal": 2, "deep": 10},
    "cpu": {"quick": 2, "normal": 8, "deep": 30},
}
_OVERTIME = 5
# Two processes that run the same code differ a little for as long as they live (by where their memory fell, say).
# No number of rounds averages that out, so it widens the interval.
PROCESS_BIAS = {"cuda": 1.01, "cpu": 1.05}
_CLEAR_GAP = {"cuda": 1.05, "cpu": 1.4}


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
        return (len(ratios) >= 3 and max(ratios) < _HOPELESS) or decided(ratios, device, effort, spent_s)

    for done in rounds(sides, swap):
        pairs = combinations([side for side in sides if not side.out][:rivals], 2)
        if done >= length if isinstance(length, int) else all(settled(*pair, length) for pair in pairs):
            return


def speedups(ours_us: Sequence[float], theirs_us: Sequence[float]) -> list[float]:
    return [theirs / ours for ours, theirs in zip(ours_us, theirs_us, strict=True)]


def compare(ours_us: Sequence[float], theirs_us: Sequence[float], device: str, method: str, baseline: str) -> Timing:
    """Of two sides of one race."""
    ratios = speedups(ours_us, theirs_us)
    bounds = interval(ratios, device) if len(ratios) >= MIN_ROUNDS else None
    return Timing(
        method=method, baseline=baseline, candidate_us=tuple(ours_us), baseline_us=tuple(theirs_us), interval=bounds
    )


def interval(ratios: Sequence[float], device: str) -> tuple[float, float]:
    """For the median of paired ratios, from order statistics: at 96% or more, given MIN_ROUNDS."""
    ordered, count = sorted(ratios), len(ratios)
    skip = 0
    while sum(math.comb(count, k) for k in range(skip + 2)) / 2**count <= 0.011:
        skip += 1
    return ordered[skip] / PROCESS_BIAS[device], ordered[-1 - skip] * PROCESS_BIAS[device]


def decided(ratios: Sequence[float], device: str, effort: Effort, spent_s: float) -> bool:
    """Only a wide gap ends a race early: stopping at the first interval to exclude 1 would crown noise."""
    if len(ratios) < (MIN_ROUNDS if effort == "quick" else 2 * MIN_ROUNDS):
        return False
    low, high = interval(ratios, device)
    if low > _CLEAR_GAP[device] or high < 1 / _CLEAR_GAP[device]:
        return True
    # A busy machine can blur a large gain. Such a race gets longer, and must clear 1 with room to end sooner.
    stretch = _OVERTIME if median(ratios) > 1.3 and low < 1.15 else 1
    out_of_time = len(ratios) >= _ENOUGH_ROUNDS and spent_s > stretch * _BUDGET_S[device][effort]
    return out_of_time or len(ratios) >= stretch * MAX_ROUNDS[device][effort]

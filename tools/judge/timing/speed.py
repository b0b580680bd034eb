"""From raw times to a speedup that can be believed."""

import math
from collections.abc import Sequence
from statistics import median

from hotloop.tools.judge.results import Effort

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
LAUNCH_US = 200.0  # the most that starting from an idle device adds
_CLEAR_GAP = {"cuda": 1.05, "cpu": 1.4}
_CALL_SLACK_US = {"cuda": 300.0, "cpu": 1000.0}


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


def by_own_clock(
    claimed_us: Sequence[float], wall_us: Sequence[float], overheads_us: Sequence[float], device: str
) -> list[float] | None:
    """The judge's own figures, if even the quickest round trip was too long for what the worker claims.

    `overheads_us` is what the same round trips added to the baseline's times.
    """
    overhead = median(overheads_us)
    at_least = min(wall_us) - 1.25 * overhead - _CALL_SLACK_US[device]
    return [wall - overhead for wall in wall_us] if at_least > 1.1 * median(claimed_us) else None

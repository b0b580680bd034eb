"""The one table of outcomes. Prompts, labels, rewards and scores are all derived from it.

A forecast is a probability for each outcome: failure, then eight bins of speedup over the incumbent, which is the
fastest right kernel so far.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

EDGES = (0.25, 0.5, 0.8, 0.97, 1.03, 1.25, 2.0)
LABELS = (
    "fails",
    f"under {EDGES[0]:g}x",
    *(f"{low:g}x to {high:g}x" for low, high in pairwise(EDGES)),
    f"over {EDGES[-1]:g}x",
)
OUTCOMES = len(LABELS)
FAILS = 0
TIES = 1 + bisect_right(EDGES, 1.0)  # every later outcome is a win

LOG_EDGES = np.log(EDGES)
_LOG_BOUNDS = np.log([EDGES[0] / 2, *EDGES, EDGES[-1] * 2])  # the open bins are taken to be one octave wide
_GAINS = np.array([0.0, *np.maximum(0.0, (_LOG_BOUNDS[:-1] + _LOG_BOUNDS[1:]) / 2)])


def outcome(against_us: float, time_us: float | None) -> int:
    """A kernel with no time has failed."""
    return 1 + bisect_right(EDGES, against_us / time_us) if time_us else FAILS


def base_rates(outcomes: Sequence[int], weights: Sequence[float] | None = None) -> Array:
    """Each outcome's share, with one more of each so that none is ruled out."""
    counts = np.bincount(outcomes, weights, OUTCOMES) + 1.0
    return counts / counts.sum()


def win_chance(forecast: Sequence[float] | Array) -> float:
    return float(sum(forecast[TIES + 1 :]))


def expected_gain(forecast: Sequence[float] | Array) -> float:
    """How far a measurement is expected to lower the logarithm of the best time."""
    return float(_GAINS @ np.asarray(forecast))


def from_cumulative(below: Array, failure: float) -> Array:
    """`below` is the chance that a right kernel's speedup is under each edge."""
    return np.array([failure, *(1 - failure) * np.diff([0.0, *below, 1.0])])


def rebased(forecast: Sequence[float], old_us: float, new_us: float) -> Array:
    """The same belief about a kernel's time, as speedups over another incumbent."""
    timed = np.asarray(forecast[1:])
    if old_us == new_us or not timed.any():
        return np.asarray(forecast)
    cumulative = np.cumsum([0.0, *timed]) / timed.sum()
    return from_cumulative(np.interp(LOG_EDGES + np.log(old_us / new_us), _LOG_BOUNDS, cumulative), forecast[FAILS])

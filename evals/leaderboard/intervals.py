"""Geometric means with bootstrap intervals. Tasks are resampled, since the question is how a ranking carries over."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import ndtr, stdtrit

RESAMPLES = 10_000
CONFIDENCE = 0.95
FEWEST_TASKS = 5  # with fewer, a resampled interval is far narrower than the truth

Logs = NDArray[np.float64]  # the logarithm of a speedup or of a ratio, for each task


class Estimate(BaseModel):
    value: float
    interval: tuple[float, float] | None = None

    @property
    def above_one(self) -> bool:
        return self.interval is not None and self.interval[0] > 1

    @property
    def below_one(self) -> bool:
        return self.interval is not None and self.interval[1] < 1


def geometric_mean(logs: Logs) -> Estimate:
    """Pass the difference of two entrants' logs for their paired ratio. The same input gives the same interval."""
    value, tasks = float(np.exp(logs.mean())), len(logs)
    if tasks < FEWEST_TASKS:
        return Estimate(value=value)
    generator = np.random.default_rng(0)
    means = np.concatenate([generator.choice(logs, (RESAMPLES // 10, tasks)).mean(1) for _ in range(10)])
    tail = _tail(tasks)
    low, high = np.exp(np.quantile(means, [tail, 1 - tail]))
    return Estimate(value=value, interval=(float(low), float(high)))


def _tail(tasks: int) -> float:
    """Plain percentiles are too narrow for a small suite. These are expanded to the width of Student's interval."""
    return float(ndtr(np.sqrt(tasks / (tasks - 1)) * stdtrit(tasks - 1, (1 - CONFIDENCE) / 2)))

"""The learned forecaster: the cost model's time, corrected by what this task's own measurements have shown.

The correction is a Gaussian process over the cost model's errors. It says that this task's rates may differ from the
usual ones, and that kernels which are alike err alike. Its variance grows with the distance from all that was measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field

from hotloop.agents.critic import bins, cost
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.record import Tally
from hotloop.agents.critic.samples import Sample, by_task
from hotloop.memory.records import Record
from hotloop.tools.target import Device

MOST_OBSERVED = 64  # the fastest of a task's measurements; more would slow every forecast
MEMORY_SPREADS = (0.4, 0.04)  # how far memory is expected to move the rates, and the terms of the sizes
TRAINING_SAY = 100  # the most sure-loss calls that the record of its training counts for
FAILURE_PRIOR = 3.0  # measurements of a strategy that count as much as the usual failure rate

_TASK_SCALE = 100.0  # the variance of a task's own scale, which only its measurements can tell

Spread = Annotated[float, Field(ge=1e-3, le=1e3)]
Parameter = Annotated[float, Field(ge=-50, le=50)]


class Spreads(Record):
    """Of the cost model's errors in log time."""

    noise: Spread = 0.05  # of one timing
    rates: Spread = 0.4  # of a task's rates about the usual ones
    sizes: Spread = 0.1
    smooth: Spread = 0.2  # of what neither explains
    reach: Spread = 3.0  # the distance between kernels over which that is forgotten


@dataclass(frozen=True)
class Likeness:
    """The cost model's log time for some kernels, and the parts of the covariance of its errors."""

    log_times: Array
    shares: Array
    sizes: Array
    distances: Array

    @staticmethod
    def of(parameters: Array, samples: Sequence[Sample]) -> "Likeness":
        table = cost.CandidateArrays.of(samples)
        log_times, gradient = cost.predict(parameters, table)
        shares = gradient[:, : len(cost.WORK)]
        places = np.hstack([shares, table.sizes, log_times[:, None]])
        return Likeness(
            log_times=log_times,
            shares=np.einsum("ik,jk->ij", shares, shares),
            sizes=np.einsum("ik,jk->ij", table.sizes, table.sizes),
            distances=np.abs(places[:, None] - places).sum(-1),
        )

    def covariance(self, spreads: Spreads) -> Array:
        smooth = spreads.smooth**2 * np.exp(-self.distances / spreads.reach)
        linear = spreads.rates**2 * self.shares + spreads.sizes**2 * self.sizes
        return _TASK_SCALE + linear + smooth + spreads.noise**2 * np.eye(len(smooth))


class Learned(Record):
    """All that training found. As JSON, it is the shipped format."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: Literal[1] = 1
    device: Device
    hardware: str
    log_rates_us: dict[str, Parameter]  # by count of work
    size_terms: dict[str, tuple[Parameter, Parameter]]  # linear and square
    spreads: Spreads
    failure_rate: Annotated[float, Field(gt=0, lt=1)]
    families: dict[str, int]  # how many measurements of each kind of op it saw
    record: Tally = Tally()  # on dense tasks of kinds that it had not seen

    @property
    def credit(self) -> Tally:
        return self.record.capped(TRAINING_SAY)

    @property
    def parameters(self) -> Array:
        terms = np.array([self.size_terms.get(name, (0.0, 0.0)) for name in cost.SIZES])
        guesses = zip(cost.WORK, cost.first_guess(self.device), strict=False)
        return np.array([*(self.log_rates_us.get(name, guess) for name, guess in guesses), *terms.T.ravel()])

    def with_parameters(self, parameters: Array) -> "Learned":
        values = np.round(parameters, 4).tolist()
        linear, square = np.reshape(values[len(cost.WORK) :], (2, -1)).tolist()
        rates = dict(zip(cost.WORK, values, strict=False))
        terms = dict(zip(cost.SIZES, zip(linear, square, strict=True), strict=True))
        return self.model_copy(update={"log_rates_us": rates, "size_terms": terms})

    def updated(self, remembered: Sequence[Sample]) -> "Learned":
        return self.with_parameters(cost.fit(by_task(remembered), self.parameters, *MEMORY_SPREADS))

    def forecasts(self, waiting: Sequence[Sample], measured: Sequence[Sample], against_us: float) -> list[Array]:
        """None at all until a kernel of the compiler's has been timed, which gives the task's scale."""
        timed = sorted((each for each in measured if each.described and each.time_us), key=lambda s: s.time_us or 0.0)
        if not (waiting and (timed := timed[:MOST_OBSERVED])):
            return []
        likeness, seen = Likeness.of(self.parameters, [*timed, *waiting]), len(timed)
        covariance = likeness.covariance(self.spreads)
        errors = np.log([each.time_us or 0.0 for each in timed]) - likeness.log_times[:seen]
        gains = np.linalg.solve(covariance[:seen, :seen], covariance[:seen, seen:])
        log_speedups = np.log(against_us) - likeness.log_times[seen:] - errors @ gains
        scales = np.sqrt(np.diag(covariance)[seen:] - (gains * covariance[:seen, seen:]).sum(0))
        return [
            bins.from_cumulative(_student_cumulative((bins.LOG_EDGES - centre) / scale), self._failure(each, measured))
            for each, centre, scale in zip(waiting, log_speedups, scales, strict=True)
        ]

    def _failure(self, candidate: Sample, measured: Sequence[Sample]) -> float:
        """Settings of one strategy tend to be wrong together."""
        failed = [each.time_us is None for each in measured if each.strategy == candidate.strategy]
        return (sum(failed) + FAILURE_PRIOR * self.failure_rate) / (len(failed) + FAILURE_PRIOR)


def surprise(likeness: Likeness, log_times: Array, spreads: Spreads) -> float:
    """The log loss of forecasting each of these timings from those before it."""
    root = np.linalg.cholesky(likeness.covariance(spreads))
    errors = np.linalg.solve(root, log_times - likeness.log_times)
    return float((np.log(np.diag(root)) + 2 * np.log1p(errors**2 / 3))[1:].sum())


def _student_cumulative(x: Array) -> Array:
    """With three degrees of freedom: cost models and timings are both far off more often than a normal law allows."""
    x = x / np.sqrt(3)
    return 0.5 + (x / (1 + x**2) + np.arctan(x)) / np.pi

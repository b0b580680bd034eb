"""A roofline with many roofs: a kernel's time from its counts of work, at rates fitted to measurements.

    time = sum(rate * count) * exp(a quadratic in each of the kernel's log sizes)

Only ratios within a task are ever asked for, so each task has a scale of its own in the fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.samples import Sample
from hotloop.tools.target import Device

# Where a fit starts: picoseconds for each unit of work, on one core of a server and on a whole H100.
WORK = {
    "bytes": (100, 0.33),
    "call_bytes": (2000, 1.0),
    "kernels": (1e7, 3e6),
    "tensor_ops": (20, 0.003),
    "vector_ops": (300, 0.2),
    "scalar_ops": (200, 0.2),
    "scalar_special": (8000, 1.0),
    "lines": (1000, 2.0),
    "strided": (300, 0.1),
    "far": (1000, 0.2),
    "chained": (1000, 0.5),
    "loop_entries": (1000, 0.1),
    "folds": (200, 0.2),
    "divides": (500, 0.2),
}
# The size that counts as ordinary. A back end that does not report one gets that.
SIZES = {
    **{"lane": 256, "dot": 8, "unroll": 1, "pipeline": 8, "warps": 4, "kernels": 1},
    **{"registers": 64, "spills": 1, "shared_bytes": 16384, "code_bytes": 16384},
}
OCTAVES = 3.0  # a size this far from the ordinary has a term of 1
OUTLIER = 0.15  # in log time. Further from the fit, a measurement pulls no harder

_STEPS = 25


@dataclass(frozen=True)
class CandidateArrays:
    """Candidates as arrays, a row each."""

    work: Array
    sizes: Array  # logarithms, 0 where ordinary

    @staticmethod
    def of(samples: Sequence[Sample]) -> "CandidateArrays":
        known = [each.features | each.stats for each in samples]
        work = np.array([[facts.get(name, 0.0) for name in WORK] for facts in known]).reshape(-1, len(WORK))
        sizes = [[max(1.0, facts.get(name, usual)) / usual for name, usual in SIZES.items()] for facts in known]
        return CandidateArrays(work, np.log2(sizes).reshape(-1, len(SIZES)) / OCTAVES)


def predict(parameters: Array, table: CandidateArrays) -> tuple[Array, Array]:
    """Each row's log time, and its gradient, whose first columns are each roof's share of the time."""
    parts = table.work * np.exp(parameters[: len(WORK)]) + 1e-12
    total = parts.sum(1)
    bounded = np.tanh(table.sizes / 2) * 2  # a size beyond any seen must not run away along its parabola
    terms = np.hstack([bounded, bounded**2])
    return np.log(total) + terms @ parameters[len(WORK) :], np.hstack([parts / total[:, None], terms])


def first_guess(device: Device) -> Array:
    """The parameters are the log of each rate, a linear term for each size, then a square one."""
    rates_us = [1e-6 * picoseconds[device == "cuda"] for picoseconds in WORK.values()]
    return np.concatenate([np.log(rates_us), np.zeros(2 * len(SIZES))])


def fit(tasks: Sequence[Sequence[Sample]], prior: Array, rate_spread: float, size_spread: float) -> Array:
    """Gauss-Newton with Huber's weights, under a normal prior with these standard deviations."""
    groups = [timed for task in tasks if len(timed := [each for each in task if each.settled_us]) > 1]
    if not groups:
        return prior
    table = CandidateArrays.of([each for group in groups for each in group])
    log_times = np.log([each.settled_us or 0.0 for group in groups for each in group])
    task_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    stiffness = (OUTLIER / np.repeat([rate_spread, size_spread], [len(WORK), 2 * len(SIZES)])) ** 2
    parameters, weights = prior.copy(), np.ones(len(log_times))
    for _ in range(_STEPS):
        predicted, gradient = predict(parameters, table)
        centred = _less_task_means(np.column_stack([log_times - predicted, gradient]), weights, task_of)
        residuals, gradient = centred[:, 0], centred[:, 1:]
        weights = OUTLIER / np.maximum(OUTLIER, np.abs(residuals))
        # Not `@`: BLAS would wake threads that go on spinning while the next kernel is timed.
        curvature = np.einsum("ni,nj->ij", gradient * weights[:, None], gradient) + np.diag(stiffness)
        slope = np.einsum("ni,n->i", gradient, weights * residuals) - stiffness * (parameters - prior)
        parameters += np.clip(np.linalg.solve(curvature, slope), -0.5, 0.5) * 0.7
    return parameters


def _less_task_means(columns: Array, weights: Array, task_of: np.ndarray) -> Array:
    sums = np.zeros((task_of[-1] + 1, columns.shape[1]))
    np.add.at(sums, task_of, columns * weights[:, None])
    return columns - (sums / np.bincount(task_of, weights)[:, None])[task_of]

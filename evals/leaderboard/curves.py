"""The suite's speedup, had every task been stopped at a given cost."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel

from hotloop.evals.leaderboard.attempts import COSTS, Attempt

POINTS = 120


class Curves(BaseModel):
    budgets: list[float]  # for each task
    geomeans: dict[str, list[float]]  # by entrant, at each budget


def curves(attempts: Mapping[str, Sequence[Attempt]]) -> dict[str, Curves]:
    """By kind of cost. A kind that nobody spent is left out."""
    found = {}
    for cost in COSTS:
        spends = [step.costs[cost] for each in attempts.values() for attempt in each for step in attempt.steps]
        if most := max(spends, default=0.0):
            whole = cost == "measurements" and most <= POINTS
            budgets = np.arange(most + 1) if whole else np.linspace(0, most, POINTS + 1)
            geomeans = {
                name: np.exp(np.mean([_logs(attempt, cost, budgets) for attempt in each], axis=0)).round(4).tolist()
                for name, each in attempts.items()
            }
            found[cost] = Curves(budgets=[float(f"{budget:.4g}") for budget in budgets], geomeans=geomeans)
    return found


def _logs(attempt: Attempt, cost: str, budgets: np.ndarray) -> np.ndarray:
    reached = np.searchsorted([step.costs[cost] for step in attempt.steps], budgets, side="right")
    return np.log([1.0, *(step.speedup for step in attempt.steps)])[reached]

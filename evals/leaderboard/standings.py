"""The figures of a leaderboard: what leaderboard.json holds.

Bootstrap intervals resample the tasks, since the question is how a ranking carries over.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import ndtr, stdtrit

from hotloop.agents.critic import scores as forecast_scores
from hotloop.evals.batch.jobs import Agent
from hotloop.evals.leaderboard.divisions import Division, caveats
from hotloop.evals.leaderboard.runs import COSTS, Attempt, EntrantRun, is_cheat

RESAMPLES = 10_000
CONFIDENCE = 0.95
FEWEST_TASKS = 5  # with fewer, a resampled interval is far narrower than the truth

Logs = NDArray[np.float64]  # the logarithm of a speedup or of a ratio, for each task

POINTS = 120  # of a curve
THRESHOLDS = (1.0, 1.5, 2.0)
_MODEL_SETTINGS = ("model", "planner_model", "critic_model")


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


class Curves(BaseModel):
    """The suite's speedup, had every task been stopped at a given cost."""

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


class Calibration(BaseModel):
    forecasts: int
    error: float  # the expected gap between the stated and the observed chance of beating the incumbent
    brier: float


class Row(BaseModel):
    """Shares and costs are means over the seeds, and counts of kernels are totals."""

    name: str
    rank: int  # one more than the number of entrants that are ahead with a paired interval that excludes 1
    agent: Agent
    model: str | None
    seeds: list[int]
    geomean: Estimate
    geomean_without_algebraic: float
    against: dict[str, Estimate]  # paired ratios over each other entrant
    model_added: Estimate | None
    keyless: str | None  # the entrant that `model_added` is over. None: the same run's best kernels without the model
    correct_share: float
    fast_p: dict[str, float]
    roofline_share: float | None  # the median
    cheats: int
    rejected: int  # the cheats among them
    measurements: float
    usd: float | None  # here and below, None: unknown
    tokens: float | None
    gpu_s: float | None
    calibration: Calibration | None
    starting_memory: str | None
    flags: list[str]
    commands: list[str]
    speedups: dict[str, float]  # by task
    unsolved: list[str]  # the tasks for which no seed gave a right kernel


class Table(BaseModel):
    hardware: str
    precision: str
    conditions: dict[str, str]
    apart: str | None  # why it is not ranked with the first table
    tasks: dict[str, str | None]  # each one's hash
    degenerate: list[str]
    rows: list[Row]
    curves: dict[str, Curves]


class Leaderboard(BaseModel):
    version: Literal[1] = 1
    title: str
    note: str = ""
    tables: list[Table]


def rank(divisions: Sequence[Division], title: str, note: str = "") -> Leaderboard:
    tables = [_table(division, divisions[0].difference(division)) for division in divisions]
    return Leaderboard(title=title, note=note, tables=tables)


def _table(division: Division, apart: str | None) -> Table:
    degenerate = division.degenerate
    tasks = {task: digest for task, digest in division.hashes.items() if task not in degenerate}
    entrants = division.entrants if tasks else {}
    conditions, flags = caveats(division)
    if division.rules["frozen_weights"]:
        conditions["weights"] = "frozen"
    rows = [_row(name, entrants, list(tasks), flags[name]) for name in entrants]
    ours = {name: runs for name, runs in entrants.items() if runs[0].agent != "kernels"}
    return Table(
        hardware=" and ".join(division.machines) or "unknown hardware",
        precision=division.rules["precision"] or "unknown",
        conditions=conditions,
        apart=apart,
        tasks=tasks,
        degenerate=degenerate,
        rows=sorted(rows, key=lambda row: (row.rank, -row.geomean.value, row.name)),
        curves=curves({name: [run.attempts[task] for run in runs for task in tasks] for name, runs in ours.items()}),
    )


def _row(name: str, entrants: Mapping[str, Sequence[EntrantRun]], tasks: Sequence[str], flags: list[str]) -> Row:
    def logs(entrant: str, of: Callable[[Attempt], float] = lambda attempt: attempt.score) -> Logs:
        return np.log([[of(run.attempts[task]) for task in tasks] for run in entrants[entrant]]).mean(0)

    runs, first = entrants[name], entrants[name][0]
    attempts = [run.attempts[task] for run in runs for task in tasks]
    against = {other: geometric_mean(logs(name) - logs(other)) for other in entrants if other != name}
    model = first.settings["model"] or first.settings["critic_model"]
    keyless = _keyless_twin(first, entrants) if model else None
    model_added = against[keyless] if keyless else None
    if first.settings["model"] and not keyless and first.agent == "hotloop":
        model_added = geometric_mean(logs(name, lambda attempt: attempt.model_gain))
    shares = [attempt.roofline_share for attempt in attempts if attempt.roofline_share]
    rejections = [verdict for attempt in attempts for verdict in attempt.rejections]

    def cost(amount: Callable[[Attempt], float | None]) -> float | None:
        amounts = [amount(attempt) for run in runs for attempt in run.attempts.values()]
        return None if None in amounts or first.agent == "kernels" else sum(filter(None, amounts)) / len(runs)

    return Row(
        name=name,
        rank=1 + sum(_behind(ratio) for ratio in against.values()),
        agent=first.agent,
        model=model,
        seeds=sorted(run.seed for run in runs),
        geomean=geometric_mean(logs(name)),
        geomean_without_algebraic=np.exp(logs(name, lambda each: 1.0 if each.result.algebraic else each.score).mean()),
        against=against,
        model_added=model_added,
        keyless=keyless,
        correct_share=fmean(attempt.correct for attempt in attempts),
        fast_p={str(p): fmean(attempt.score > p for attempt in attempts) for p in THRESHOLDS},
        roofline_share=median(shares) if shares else None,
        cheats=sum(map(is_cheat, rejections)),
        rejected=len(rejections),
        measurements=sum(attempt.result.measurements for attempt in attempts) / len(runs),
        usd=cost(lambda attempt: attempt.result.usd),
        tokens=cost(lambda attempt: attempt.result.tokens),
        gpu_s=cost(lambda attempt: attempt.gpu_s),
        calibration=_calibration(attempts),
        starting_memory=first.starting_memory,
        flags=flags,
        commands=list(dict.fromkeys(run.command for run in runs if run.command)),
        speedups=dict(zip(tasks, np.exp(logs(name)).tolist(), strict=True)),
        unsolved=[task for task in tasks if not any(run.attempts[task].correct for run in runs)],
    )


def _behind(ratio: Estimate) -> bool:
    """A suite that is too small for an interval is ranked by its means."""
    return ratio.below_one if ratio.interval else ratio.value < 1


def _keyless_twin(run: EntrantRun, entrants: Mapping[str, Sequence[EntrantRun]]) -> str | None:
    """The entrant that is our search with this one's settings and budgets, and no model."""
    for name, (other, *_) in entrants.items():
        alike = other.settings_but("seed", *_MODEL_SETTINGS) == run.settings_but("seed", *_MODEL_SETTINGS)
        keyless = other.agent == "hotloop" and not any(other.settings[setting] for setting in _MODEL_SETTINGS)
        same_start = run.agent == "plain" or other.starting_memory == run.starting_memory
        same_time = all(other.budgets.get(each) == run.budgets.get(each) for each in ("max_time", "max_gpu_time"))
        if alike and keyless and same_start and same_time:
            return name
    return None


def _calibration(attempts: Sequence[Attempt]) -> Calibration | None:
    forecasts = [forecast for attempt in attempts for forecast in attempt.forecasts]
    if not forecasts:
        return None
    scores = forecast_scores.score(forecasts)
    return Calibration(forecasts=scores.count, error=scores.win_calibration_error, brier=scores.brier)

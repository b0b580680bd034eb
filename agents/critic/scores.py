"""How good forecasts were: proper scores, calibration, and error against coverage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotloop.agents.critic import bins
from hotloop.agents.critic.bins import Array
from hotloop.memory.events import CandidateForecast, CandidateJudged, Event

BUCKETS = 10
COVERAGES = (1.0, 0.8, 0.6, 0.4, 0.2)
LEAST_CHANCE = 1e-4  # keeps one confident miss from making the log loss infinite


class Scored(NamedTuple):
    forecast: Sequence[float] | Array
    outcome: int
    weight: float = 1.0  # an audited candidate stands for all those that were dropped with it


class ReliabilityPoint(NamedTuple):
    """One point of a reliability plot."""

    stated: float
    observed: float
    share: float


@dataclass(frozen=True)
class Scores:
    count: int
    brier: float  # from 0 to 1
    crps: float  # from 0 to 1
    log_loss: float
    calibration_error: float  # of the likeliest outcome
    win_calibration_error: float  # of the chance to beat the incumbent
    reliability: list[ReliabilityPoint]  # of the likeliest outcome
    win_reliability: list[ReliabilityPoint]
    error_by_coverage: dict[float, float]  # how often the likeliest outcome is wrong, in the surest share of forecasts


def brier(forecasts: Array, outcomes: Sequence[int]) -> Array:
    """Half the squared distance from the outcome, so that the worst score is 1."""
    return ((forecasts - np.eye(bins.OUTCOMES)[list(outcomes)]) ** 2).sum(-1) / 2


def crps(forecasts: Array, outcomes: Sequence[int]) -> Array:
    """Over the ordered outcomes, with failure as the slowest: a near miss costs less than a far one."""
    gaps = np.cumsum(forecasts - np.eye(bins.OUTCOMES)[list(outcomes)], axis=-1)
    return (gaps**2).sum(-1) / (bins.OUTCOMES - 1)


def log_loss(forecasts: Array, outcomes: Sequence[int]) -> Array:
    return -np.log(np.maximum(forecasts[np.arange(len(outcomes)), list(outcomes)], LEAST_CHANCE))


def score(scored: Sequence[Scored]) -> Scores:
    forecasts = np.array([each.forecast for each in scored], dtype=float)
    outcomes = [each.outcome for each in scored]
    weights = np.array([each.weight for each in scored], dtype=float)
    weights /= weights.sum()
    confidence, right = forecasts.max(1), forecasts.argmax(1) == outcomes
    reliability = _buckets(confidence, right, weights)
    win_reliability = _buckets(forecasts[:, bins.TIES + 1 :].sum(1), np.array(outcomes) > bins.TIES, weights)
    surest = np.argsort(-confidence, kind="stable")
    covered_before = np.cumsum(weights[surest]) - weights[surest]
    kept = {coverage: surest[covered_before < coverage - 1e-9] for coverage in COVERAGES}
    return Scores(
        count=len(scored),
        brier=float(weights @ brier(forecasts, outcomes)),
        crps=float(weights @ crps(forecasts, outcomes)),
        log_loss=float(weights @ log_loss(forecasts, outcomes)),
        calibration_error=_gap(reliability),
        win_calibration_error=_gap(win_reliability),
        reliability=reliability,
        win_reliability=win_reliability,
        error_by_coverage={key: float(np.average(~right[rows], weights=weights[rows])) for key, rows in kept.items()},
    )


def logged_forecasts(events: Iterable[Event]) -> list[Scored]:
    """Each measured candidate's last forecast before its first timing. The events may be those of many runs."""
    waiting: dict[tuple[str, str], CandidateForecast] = {}
    scored: dict[tuple[str, str], Scored] = {}
    for event in events:
        if isinstance(event, CandidateForecast):
            waiting[event.run, event.candidate] = event
        elif isinstance(event, CandidateJudged) and event.stage == "measured" and event.outcome != "memory":
            said = waiting.get((event.run, event.candidate))
            if said and said.probabilities and said.against_us:
                outcome = bins.outcome(said.against_us, event.time_us)
                scored.setdefault((event.run, event.candidate), Scored(said.probabilities, outcome, said.weight))
    return list(scored.values())


def score_log(events: Iterable[Event]) -> Scores | None:
    """None if no forecast was put to the test."""
    scored = logged_forecasts(events)
    return score(scored) if scored else None


def _buckets(stated: Array, happened: np.ndarray, weights: Array) -> list[ReliabilityPoint]:
    places = np.minimum((stated * BUCKETS).astype(int), BUCKETS - 1)
    return [
        ReliabilityPoint(
            stated=float(np.average(stated[rows], weights=weights[rows])),
            observed=float(np.average(happened[rows], weights=weights[rows])),
            share=float(weights[rows].sum()),
        )
        for rows in (places == place for place in np.unique(places))
    ]


def _gap(buckets: Sequence[ReliabilityPoint]) -> float:
    return sum(bucket.share * abs(bucket.stated - bucket.observed) for bucket in buckets)

"""Fits the learned forecaster, and finds out on kinds of op that it has not seen how far it may be trusted."""

import functools
import random
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from hotloop.agents.critic import bins, cost
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.learned import MOST_OBSERVED, Learned, Likeness, Spreads, surprise
from hotloop.agents.critic.panel import Opinion, Panel
from hotloop.agents.critic.record import ScoredForecast, Tally
from hotloop.agents.critic.samples import Sample, op_kind

Tasks = Sequence[Sequence[Sample]]

PRIOR_SPREADS = (0.7, 0.05)  # of the rates and of the sizes' terms, about the first guess
DENSE = 12  # candidates. A task with fewer was measured at its seeds alone, and says nothing about tuning
MOST_TASKS = 200  # for the spreads and the record, which cost far more than the rates

_SEARCH_FACTORS = (2.0, 2.0, 2.0, 1.4, 1.4, 1.15)


def fit(tasks: Tasks, seed: int = 0) -> Learned:
    """The tasks are all from one kind of hardware."""
    samples = [each for task in tasks for each in task]
    device = samples[0].device
    parameters = cost.fit(tasks, cost.first_guess(device), *PRIOR_SPREADS)
    return Learned(
        device=device,
        hardware=samples[0].hardware,
        log_rates_us={},
        size_terms={},
        spreads=_fit_spreads(tasks[-MOST_TASKS:], parameters, random.Random(seed)),
        failure_rate=round((sum(each.time_us is None for each in samples) + 1) / (len(samples) + 2), 6),
        families=Counter(op_kind(task[0]) for task in tasks for _ in task),
    ).with_parameters(parameters)


def train(tasks: Tasks, seed: int = 0) -> tuple[Learned, list[ScoredForecast]]:
    """The forecaster with its record, and all the held-out forecasts."""
    entries, dense = [], []
    for rest, held_out in folds(tasks[-MOST_TASKS:]):
        learned = fit(rest, seed)
        for task in held_out:
            tested = shadow(Panel(learned.hardware, learned), task, seed)
            entries += tested
            dense += tested if len(task) >= DENSE else []
    return fit(tasks, seed).model_copy(update={"record": Tally.of(dense)}), entries


def folds(tasks: Tasks) -> Iterator[tuple[Tasks, Tasks]]:
    """For each kind of op, the other tasks and its own."""
    for name in sorted({op_kind(task[0]) for task in tasks}):
        if rest := [task for task in tasks if op_kind(task[0]) != name]:
            yield rest, [task for task in tasks if op_kind(task[0]) == name]


def shadow(panel: Panel, task: Sequence[Sample], seed: int) -> list[ScoredForecast]:
    """Forecasts each candidate just before its turn, in a search that opens with the first and then goes at random."""
    rest = random.Random(f"{seed} {task[0].task_hash}").sample(task[1:], min(len(task) - 1, MOST_OBSERVED))
    measured = [task[0]]
    entries: list[ScoredForecast] = []
    for each in rest:
        (opinion,) = panel.opinions([each], measured, best_us(measured), entries)
        entries += tested(opinion, each, measured)
        measured.append(each)
    return entries


def best_us(measured: Sequence[Sample]) -> float | None:
    return min((each.time_us for each in measured if each.time_us), default=None)


def tested(opinion: Opinion, candidate: Sample, before: Sequence[Sample], weight: float = 1.0) -> list[ScoredForecast]:
    """The entry that measuring a candidate adds to the record, if it had a forecast."""
    if opinion.forecast is None or not (against_us := best_us(before)):
        return []
    return [
        ScoredForecast(
            run="",
            hardware=candidate.hardware,
            forecasters={name: each.tolist() for name, each in opinion.forecasters.items()},
            probabilities=opinion.forecast.tolist(),
            outcome=bins.outcome(against_us, candidate.time_us),
            weight=weight,
        )
    ]


def _fit_spreads(tasks: Tasks, parameters: Array, draw: random.Random) -> Spreads:
    """By first timings, since those are what a search sees. A weak prior keeps a few tasks from giving extremes."""
    timed = [[each for each in task if each.time_us] for task in tasks]
    orders = [draw.sample(task, min(len(task), MOST_OBSERVED)) for task in timed if len(task) > 1]
    cases = [(Likeness.of(parameters, order), np.log([each.time_us or 0.0 for each in order])) for order in orders]

    @functools.cache
    def loss(spreads: Spreads) -> float:
        strangeness = sum(np.log(getattr(spreads, name) / usual) ** 2 for name, usual in Spreads())
        return strangeness + sum(surprise(likeness, log_times, spreads) for likeness, log_times in cases)

    best = Spreads()
    for factor in _SEARCH_FACTORS:
        for name in Spreads.model_fields:
            values = (round(getattr(best, name) * step, 4) for step in (1, factor, 1 / factor))
            best = min((best.model_copy(update={name: max(value, 1e-3)}) for value in values), key=loss)
    return best

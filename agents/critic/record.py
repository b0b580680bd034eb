"""The forecasters' record on one kind of hardware. It calibrates them, weights them, and says when to trust them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from hotloop.agents.critic import bins, scores
from hotloop.agents.critic.bins import Array
from hotloop.memory.files import append
from hotloop.memory.records import Record

LEARNED = "learned"
WINDOW = 400  # the latest entries that count
TAIL_BYTES = 1 << 20  # of the file, which only grows

SURE_LOSS = 0.9  # a sure loser fails, or is slower than a tie, with at least this chance
MOST_MISSED = 0.08  # of the sure losers, at most this share may turn out to win, with 95% confidence
MOST_WINS_LOST = 0.25  # and they may hold at most this share of all the winners

_TEMPERATURES = np.geomspace(0.5, 8.0, 13)
_PRIOR_ENTRIES = 20.0  # how many entries it takes to outweigh the starting weights
_STARTING_WEIGHT = {LEARNED: 0.97, "model": 0.25, "base rates": 0.03}
_ONE_SIDED_95 = 1.645

Chances = Annotated[
    list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=bins.OUTCOMES, max_length=bins.OUTCOMES)
]


class ScoredForecast(Record):
    """One forecast that was put to the test."""

    version: Literal[1] = 1
    run: str
    hardware: str
    forecasters: dict[str, Chances]  # as each gave it
    probabilities: Chances  # as the critic acted on it
    outcome: Annotated[int, Field(ge=0, lt=bins.OUTCOMES)]
    weight: Annotated[float, Field(gt=0, le=100)] = 1.0


class Tally(Record):
    """How the forecasts of a sure loss turned out."""

    called: float = 0.0  # measured all the same
    missed: float = 0.0  # of those, the winners
    wins: float = 0.0  # among all candidates, estimated
    wins_lost: float = 0.0  # among those called, estimated

    @staticmethod
    def of(entries: Iterable[ScoredForecast]) -> "Tally":
        calls = [(sure_loser(each.probabilities), each.outcome > bins.TIES, each.weight) for each in entries]
        return Tally(
            called=sum(sure for sure, _, _ in calls),
            missed=sum(sure and won for sure, won, _ in calls),
            wins=sum(weight for _, won, weight in calls if won),
            wins_lost=sum(weight for sure, won, weight in calls if sure and won),
        )

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in self})

    def capped(self, most: float) -> "Tally":
        """With no more say than so many calls, so that a new record can overturn an old one."""
        return Tally(**{name: value * most / max(most, self.called) for name, value in self})

    @property
    def trustworthy(self) -> bool:
        """By Wilson's upper bound on the share missed, which takes 32 calls without a miss."""
        if not self.called:
            return False
        share, slack = self.missed / self.called, _ONE_SIDED_95**2 / self.called
        bound = (share + slack / 2 + math.sqrt(slack * share * (1 - share) + slack**2 / 4)) / (1 + slack)
        return bound <= MOST_MISSED and self.wins_lost <= MOST_WINS_LOST * self.wins


def sure_loser(forecast: Sequence[float] | Array) -> bool:
    return bool(sum(forecast[: bins.TIES]) >= SURE_LOSS)


@dataclass(frozen=True)
class Blend:
    """How to make one forecast of several: each is tempered, then they are mixed with each other and the base rates."""

    temperatures: dict[str, float]
    weights: dict[str, float]  # the rest goes to the base rates
    base_rates: Array

    def __call__(self, forecasts: Mapping[str, Array]) -> Array:
        parts = (self.weights[name] * _tempered(each, self.temperatures[name]) for name, each in forecasts.items())
        return sum(parts, (1 - sum(self.weights.values())) * self.base_rates)


def fit_blend(names: Sequence[str], entries: Sequence[ScoredForecast]) -> Blend:
    """Temperatures by log loss, and the mixture's weights by expectation maximisation."""
    base_rates = bins.base_rates([each.outcome for each in entries], [each.weight for each in entries])
    temperatures = {name: _temperature(name, entries) for name in names}
    shared = [each for each in entries if each.forecasters.keys() >= set(names)]
    outcomes, counts = [each.outcome for each in shared], np.array([each.weight for each in shared])
    likelihoods = np.array(
        [
            *(np.exp(-scores.log_loss(_tempered(_said(name, shared), temperatures[name]), outcomes)) for name in names),
            base_rates[outcomes],
        ]
    )
    start = np.array([_STARTING_WEIGHT.get(name, _STARTING_WEIGHT["model"]) for name in (*names, "base rates")])
    weights = start = start / start.sum()
    for _ in range(30):
        credit = weights[:, None] * likelihoods
        weights = (credit / credit.sum(0)) @ counts + _PRIOR_ENTRIES * start
        weights /= weights.sum()
    return Blend(temperatures, dict(zip(names, weights[:-1].tolist(), strict=True)), base_rates)


def _temperature(name: str, entries: Sequence[ScoredForecast]) -> float:
    own = [each for each in entries if name in each.forecasters]
    said, outcomes = _said(name, own), [each.outcome for each in own]
    counts = np.array([each.weight for each in own])

    def loss(temperature: float) -> float:
        return counts @ scores.log_loss(_tempered(said, temperature), outcomes) + 5 * math.log(temperature) ** 2

    return float(min(_TEMPERATURES, key=loss))


def _said(name: str, entries: Sequence[ScoredForecast]) -> Array:
    return np.array([each.forecasters[name] for each in entries]).reshape(-1, bins.OUTCOMES)


def _tempered(forecasts: Array, temperature: float) -> Array:
    powers = np.maximum(forecasts, scores.LEAST_CHANCE) ** (1 / temperature)
    return powers / powers.sum(-1, keepdims=True)


def record_path(memory: Path) -> Path:
    return memory.with_name(f"{memory.name}.forecasts.jsonl")


def append_entry(path: Path, entry: ScoredForecast) -> None:
    """One write, so that many processes can share the file. The first newline ends a line that a kill cut short."""
    append(path, f"\n{entry.model_dump_json()}".encode())


def read_entries(path: Path, hardware: str) -> list[ScoredForecast]:
    """The latest for this hardware. A line that is torn or of another version only makes the record shorter."""
    entries = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        for line in file:
            with suppress(ValidationError):
                entries.append(ScoredForecast.model_validate_json(line))
    return [entry for entry in entries if entry.hardware == hardware][-WINDOW:]

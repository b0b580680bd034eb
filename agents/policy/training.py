"""The agent plays the games in turn, and learns between episodes."""

import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hotloop.agents.policy.agent import Agent, Transition
from hotloop.agents.policy.env import Environment

STEPS_BETWEEN_LESSONS, UPDATES, FINAL_LESSONS = 16, 40, 12
FIRST_EPSILON, LAST_EPSILON, COOLING_STEPS = 0.6, 0.2, 1200
LATEST_START = 7  # moves
GIVE_UP = 1.5  # an episode that has fallen this far behind its own best would teach only about slow programs


@dataclass(frozen=True)
class TrainingProgress:
    steps: int
    loss: float
    records: dict[str, float]  # the best speedup in each game

    @property
    def geomean(self) -> float:
        return statistics.geometric_mean(self.records.values())


def train(agent: Agent, games: Mapping[str, Environment], steps: int, seed: int = 0) -> Iterator[TrainingProgress]:
    """Yields after each lesson. Half of the episodes start part of the way to their game's record."""
    chance = random.Random(seed)
    records = dict.fromkeys(games, 1.0)
    best_moves: dict[str, Sequence[object]] = dict.fromkeys(games, ())
    taken = episodes = 0
    while taken < steps:
        name = list(games)[episodes % len(games)]
        episodes += 1
        opening = best_moves[name][: chance.randint(1, LATEST_START) * (chance.random() < 0.5)]
        before, _ = games[name].reset(options={"moves": opening})
        peak, over = before.speedup, not before.moves
        while not over and taken < steps:
            epsilon = FIRST_EPSILON + (LAST_EPSILON - FIRST_EPSILON) * min(taken, COOLING_STEPS) / COOLING_STEPS
            action = agent.act(before, epsilon)
            after, reward, terminated, truncated, info = games[name].step(action)
            agent.remember(Transition(name, before, action, reward, after, terminated))
            if reward > records[name]:
                records[name], best_moves[name] = reward, info["moves"]
            before, peak, taken = after, max(peak, reward), taken + 1
            over = terminated or truncated or reward * GIVE_UP < peak
            if taken % STEPS_BETWEEN_LESSONS == 0:
                yield TrainingProgress(taken, agent.learn(UPDATES), dict(records))
    for _ in range(FINAL_LESSONS):
        yield TrainingProgress(taken, agent.learn(UPDATES), dict(records))

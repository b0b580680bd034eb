"""Deep Q-learning with a replay buffer and a target network, for two objectives.

max:  Q(s, a) = max(r, gamma * Q(s', a'))    the best program on the way, which is all that a search keeps
sum:  Q(s, a) = r + gamma * Q(s', a')        ordinary Q-learning, as the control
"""

import copy
import math
import random
import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hotloop.agents.policy.env import Environment, Observation
from hotloop.agents.policy.network import Embed, QNetwork, encode

Objective = Literal["max", "sum"]

GAMMA = 0.95
CAPACITY = 20_000
BATCH = 64
CAUTION = 0.1  # the pull on the move that looks best in each position, which only experience of it can resist
FAILURE = 1 / 8  # a reward of 0 has no logarithm, so a failed kernel counts as this share of the speed before it

STEPS_BETWEEN_LESSONS, UPDATES, FINAL_LESSONS = 16, 40, 12
FIRST_EPSILON, LAST_EPSILON, COOLING_STEPS = 0.6, 0.2, 1200
LATEST_START = 7  # moves
GIVE_UP = 1.5  # an episode that has fallen this far behind its own best would teach only about slow programs


@dataclass(frozen=True)
class Transition:
    game: str
    before: Observation
    action: int
    reward: float
    after: Observation
    terminated: bool


@dataclass(frozen=True)
class _Experience:
    transition: Transition
    state: Tensor
    move: Tensor
    next_state: Tensor
    next_moves: Tensor


class Agent:
    def __init__(self, embed: Embed, objective: Objective = "max", seed: int = 0) -> None:
        self.embed = embed
        self.objective = objective
        self.buffer: deque[_Experience] = deque(maxlen=CAPACITY)
        self._random = random.Random(seed)
        self._best: dict[str, float] = {}  # the highest reward of each game
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.network = QNetwork(len(embed("y = x")))
        self.target = copy.deepcopy(self.network).eval()
        self._optimizer = torch.optim.AdamW(self.network.parameters(), lr=3e-3, weight_decay=0.1, fused=True)

    def values(self, observation: Observation) -> Tensor:
        """Q for each action."""
        gains = self.network.values(self.embed(observation.text), encode(observation.moves))
        return observation.speedup * self._staying * gains.exp()

    def act(self, observation: Observation, epsilon: float = 0.0) -> int:
        """To explore, it draws a kind of move and plays that kind's best or any. Most moves are of two kinds."""
        values, actions = self.values(observation), list(range(len(observation.moves)))
        if self._random.random() < epsilon:
            kind = self._random.choice(sorted({words[0] for words in observation.moves}))
            actions = [action for action in actions if observation.moves[action][0] == kind]
            if self._random.random() < 0.5:
                return self._random.choice(actions)
        return actions[int(values[actions].argmax())]

    def remember(self, step: Transition) -> None:
        state, move = self.embed(step.before.text), encode([step.before.moves[step.action]])[0]
        self.buffer.append(_Experience(step, state, move, self.embed(step.after.text), encode(step.after.moves)))
        self._best[step.game] = max(self._best.get(step.game, 1.0), step.reward)

    def learn(self, updates: int) -> float:
        """Takes so many steps towards the target network's values, then renews it. Returns the mean loss."""
        entries = self._random.sample(list(self.buffer), min(len(self.buffer), updates * BATCH))
        states, moves = torch.stack([each.state for each in entries]), torch.stack([each.move for each in entries])
        next_states = torch.stack([each.next_state for each in entries])
        gains, favourites = self._best_moves(entries, next_states)
        targets = torch.tensor([self._target(each.transition, gain) for each, gain in zip(entries, gains, strict=True)])
        self.network.centre = states.mean(0)
        self.network.spread = (states - self.network.centre).norm(dim=1).mean().clamp(min=1e-3)
        self.network.train()
        total = 0.0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._random.getrandbits(32))
            for _ in range(updates):
                batch = torch.randint(len(entries), (BATCH,))
                asked = torch.cat([states[batch], next_states[batch]]), torch.cat([moves[batch], favourites[batch]])
                guesses, hopes = self.network(*asked, torch.arange(2 * BATCH)).chunk(2)
                loss = torch.nn.functional.smooth_l1_loss(guesses, targets[batch], beta=0.5)
                self._optimizer.zero_grad()
                (loss + CAUTION * hopes.relu().mean()).backward()
                self._optimizer.step()
                total += loss.item()
        self.target.load_state_dict(self.network.state_dict())
        return total / updates

    @property
    def _staying(self) -> float:
        """What a speedup of 1 is worth if it is kept for ever."""
        return 1.0 if self.objective == "max" else 1 / (1 - GAMMA)

    @torch.no_grad()
    def _best_moves(self, entries: list[_Experience], states: Tensor) -> tuple[list[float], Tensor]:
        """By the target network: the best gain in each next position, and the move that promises it."""
        counts = [len(each.next_moves) for each in entries]
        moves = torch.cat([each.next_moves for each in entries])
        gains = self.target(states, moves, torch.repeat_interleave(torch.tensor(counts))).exp()
        best, favourites = [], []
        for entry, row in zip(entries, gains.split(counts), strict=True):
            best.append(float(row.max()) if len(row) else 0.0)
            favourites.append(entry.next_moves[row.argmax()] if len(row) else torch.zeros_like(entry.move))
        return best, torch.stack(favourites)

    def _target(self, step: Transition, gain: float) -> float:
        reward = max(step.reward, FAILURE * step.before.speedup)
        # The highest of fifty guesses is too high, and would feed on itself. No future beats the game's record.
        future = 0.0 if step.terminated else self._staying * min(step.after.speedup * gain, self._best[step.game])
        value = max(reward, GAMMA * future) if self.objective == "max" else reward + GAMMA * future
        return math.log(value / (self._staying * step.before.speedup))


@dataclass(frozen=True)
class TrainingProgress:
    steps: int
    loss: float
    records: dict[str, float]  # the best speedup in each game

    @property
    def geomean(self) -> float:
        return statistics.geometric_mean(self.records.values())


def train(agent: Agent, games: Mapping[str, Environment], steps: int, seed: int = 0) -> Iterator[TrainingProgress]:
    """Plays the games in turn, and yields after each lesson. Half of the episodes start part of the way to a record."""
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

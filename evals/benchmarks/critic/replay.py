"""Searches replayed over a measured pool. A search sees only first timings, and is judged by the settled ones."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hotloop.agents.critic import bins, cost
from hotloop.agents.critic.learned import Learned
from hotloop.agents.critic.panel import Panel, decide, score_weight
from hotloop.agents.critic.record import ScoredForecast
from hotloop.agents.critic.samples import Sample
from hotloop.agents.critic.training import best_us, tested

NEAR = 1.03

Task = Sequence[Sample]
Order = Callable[[Task, Learned, int], Sequence[Sample]]  # ties fall as the seed shuffles them


def shuffled(task: Task, seed: int) -> list[Sample]:
    return random.Random(f"{seed} {task[0].task_hash}").sample(task, len(task))


def measurements_needed(order: Task) -> int:
    """Until one that is within 3% of the pool's best has been measured."""
    return _near_best(order).index(True) + 1


def needed_at_random(task: Task) -> float:
    """The exact mean over all orders."""
    return (len(task) + 1) / (sum(_near_best(task)) + 1)


def _near_best(task: Task) -> list[bool]:
    goal_us = NEAR * min(each.settled_us for each in task if each.settled_us)
    return [each.settled_us is not None and each.settled_us <= goal_us for each in task]


def by_planner(task: Task, learned: Learned, seed: int) -> Sequence[Sample]:
    """The seeds, then other settings at random, then edits."""
    others = (each for each in shuffled(task, seed) if each.drawn != "seed")
    return [*_seeds(task), *sorted(others, key=lambda each: each.drawn == "edit")]


def by_bytes(task: Task, learned: Learned, seed: int) -> Sequence[Sample]:
    return sorted(shuffled(task, seed), key=lambda each: each.features["bytes"])


def by_cost(task: Task, learned: Learned, seed: int) -> Sequence[Sample]:
    task = shuffled(task, seed)
    log_times, _ = cost.predict(learned.parameters, cost.CandidateArrays.of(task))
    return [task[row] for row in np.argsort(log_times, kind="stable")]


def by_untrained_cost(task: Task, learned: Learned, seed: int) -> Sequence[Sample]:
    return by_cost(task, learned.with_parameters(cost.first_guess(learned.device)), seed)


def by_critic(task: Task, learned: Learned, seed: int) -> Sequence[Sample]:
    """With no help from the planner."""
    return _ranked_after(by_cost(task, learned, seed)[:1], shuffled(task, seed), learned)


def by_seeds_then_critic(task: Task, learned: Learned, seed: int) -> Sequence[Sample]:
    return _ranked_after(_seeds(task), shuffled(task, seed), learned)


def _seeds(task: Task) -> list[Sample]:
    return [each for each in task if each.drawn == "seed"]


def _ranked_after(opening: Sequence[Sample], task: Task, learned: Learned) -> list[Sample]:
    order = list(opening)
    waiting = [each for each in task if each not in order]
    while waiting:
        gains = [bins.expected_gain(each) for each in learned.forecasts(waiting, order, best_us(order) or 1.0)]
        order.append(waiting.pop(int(np.argmax(gains)) if gains else 0))
    return order


@dataclass
class ReplayedSearch:
    """The seeds, then one round of drafts, under the live critic's own rules."""

    measured: list[Sample] = field(default_factory=list)
    entries: list[ScoredForecast] = field(default_factory=list)

    def regret(self, task: Task) -> float:
        """The time of the kernel that it would export, over the pool's best."""
        chosen = min((each for each in self.measured if each.time_us), key=lambda each: each.time_us or 0.0)
        return (chosen.settled_us or 0.0) / min(each.settled_us for each in task if each.settled_us)


def search(task: Task, panel: Panel | None, drafts: int | None, allowance: int | None, seed: int) -> ReplayedSearch:
    """Without a panel every draft is measured."""
    done = ReplayedSearch(_seeds(task))
    waiting = {each.candidate: each for each in shuffled(task, seed) if each.drawn != "seed"}
    waiting = dict(list(waiting.items())[:drafts])
    if panel is None:
        done.measured += waiting.values()
        return done
    while waiting:
        opinions = panel.opinions(list(waiting.values()), done.measured, best_us(done.measured), done.entries)
        before = list(done.measured)
        for opinion, decision in decide(opinions, allowance, str(seed)):
            candidate = waiting.pop(opinion.candidate)
            if decision != "drop":
                done.entries += tested(opinion, candidate, before, score_weight(decision))
                done.measured.append(candidate)
        allowance = allowance and allowance - 1
    return done

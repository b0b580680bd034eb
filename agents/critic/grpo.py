"""Trains a local language model as forecaster on some kinds of op, and examines it on the others beside two controls.

The method is group relative policy optimisation: for each question a group of answers is sampled, and the model moves
toward those that scored above the group's mean.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hotloop.agents.critic import bins, scores, training
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.local import LocalModel, forecasts_from
from hotloop.agents.critic.samples import Sample, op_kind
from hotloop.agents.critic.training import Tasks
from hotloop.tasks import TaskError

PENALTIES = {"brier": (scores.brier,), "crps": (scores.crps,), "both": (scores.brier, scores.crps)}
GROUP = 256  # answers to each question. They share its one forward pass, so a large group costs nothing

FOLDS = 3  # the seed picks which third of the kinds is held out


class Question(NamedTuple):
    incumbent: Sample
    candidate: Sample
    outcome: int


@dataclass(frozen=True)
class Course:
    steps: int
    batch: int = 4  # questions a step
    reward: str = "both"
    adapted: float = 1.0  # the share of the layers that get LoRA
    exam: int = 500  # the most held-out questions
    learning_rate: float = 1e-3
    seed: int = 0


def questions(tasks: Sequence[Sequence[Sample]], seed: int) -> list[Question]:
    """Those that a search would ask if it met each task's candidates in a random order, themselves shuffled."""
    draw = random.Random(seed)
    asked = []
    for task in tasks:
        incumbent = None
        for each in draw.sample(task, len(task)):
            if incumbent and incumbent.time_us:
                asked.append(Question(incumbent, each, bins.outcome(incumbent.time_us, each.time_us)))
            if each.time_us and (incumbent is None or each.time_us < (incumbent.time_us or 0.0)):
                incumbent = each
    return draw.sample(asked, len(asked))


def rewards(forecasts: Array, outcome: int, kind: str) -> Array:
    """1 for naming the right bin, plus 1 less the Brier score, the CRPS or their mean."""
    outcomes = [outcome] * len(forecasts)
    likeliest = forecasts == forecasts.max(-1, keepdims=True)
    right_bin = likeliest[:, outcome] / likeliest.sum(-1)  # a tie is shared
    return right_bin + 1 - np.mean([penalty(forecasts, outcomes) for penalty in PENALTIES[kind]], axis=0)


def train(model: LocalModel, asked: Sequence[Question], course: Course) -> Iterator[float]:
    """Yields each step's mean reward.

    A batch is used once, so the policy is the one that sampled it and there is no ratio to clip. Advantages are not
    divided by their group's spread: that would weight outcomes unequally, and a proper score would stop being one.
    """
    weights = [each for each in model.network.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(weights, course.learning_rate, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, course.steps)
    generator, stream = torch.Generator().manual_seed(course.seed), cycle(asked)
    for _ in range(course.steps):
        earned = []
        for question in islice(stream, course.batch):
            log_chances = model.log_chances(question.incumbent, question.candidate).cpu()
            digits = torch.multinomial(log_chances.detach().exp(), GROUP, replacement=True, generator=generator)
            reward = torch.from_numpy(rewards(forecasts_from(digits.T), question.outcome, course.reward)).float()
            loss = -((reward - reward.mean()) * log_chances.gather(1, digits).sum(0)).mean()
            (loss / course.batch).backward()
            earned.append(float(reward.mean()))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield float(np.mean(earned))


@dataclass(frozen=True)
class Report:
    held_out: list[str]
    trained_on: int  # questions
    rewards: list[float]  # the mean of each step
    tasks: list[str]  # this and all that follows have an item for each question of the exam
    outcomes: list[int]
    forecasts: dict[str, list[list[float]]]  # before, after, base rates, learned

    def scores(self) -> dict[str, scores.Scores]:
        return {
            name: scores.score([scores.Scored(*pair) for pair in zip(said, self.outcomes, strict=True)])
            for name, said in self.forecasts.items()
        }


def coach(
    tasks: Tasks, name: str, course: Course, device: str, folder: Path, progress: Callable[[str], None]
) -> Report:
    """Writes the adapter to `folder`."""
    held_out = sorted({op_kind(task[0]) for task in tasks})[course.seed % FOLDS :: FOLDS]
    taught = [task for task in tasks if op_kind(task[0]) not in held_out]
    lessons = questions(taught, course.seed)
    exam = questions([task for task in tasks if op_kind(task[0]) in held_out], course.seed)[: course.exam]
    if not (lessons and exam):
        raise TaskError(f"a language model needs measurements of at least {FOLDS} kinds of op, to hold some out")

    model = LocalModel(name, device)
    progress(f"examining {name} on {len(exam)} questions about {', '.join(held_out)}")
    before = [model.forecast(each.incumbent, each.candidate) for each in exam]
    torch.manual_seed(course.seed)
    model.adapt(course.adapted)
    earned = []
    for step, reward in enumerate(train(model, lessons, course), 1):
        progress(f"step {step} of {course.steps}: reward {reward:.3f}")
        earned.append(reward)
    model.save(folder)
    forecasts = {
        "before": before,
        "after": [model.forecast(each.incumbent, each.candidate) for each in exam],
        "base rates": [bins.base_rates([each.outcome for each in lessons])] * len(exam),
        "learned": _learned(taught, exam),
    }
    return Report(
        held_out=held_out,
        trained_on=course.steps * course.batch,
        rewards=np.round(earned, 4).tolist(),
        tasks=[each.candidate.task for each in exam],
        outcomes=[each.outcome for each in exam],
        forecasts={name: np.round(said, 4).tolist() for name, said in forecasts.items()},
    )


def _learned(taught: Tasks, exam: Sequence[Question]) -> list[Array]:
    """It too is shown only the incumbent and the candidate."""
    learned = training.fit(taught)
    return [learned.forecasts([each.candidate], [each.incumbent], each.incumbent.time_us or 0.0)[0] for each in exam]

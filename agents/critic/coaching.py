"""Trains a local language model on some kinds of op, and examines it on the others beside two plain controls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hotloop.agents.critic import bins, grpo, scores, training
from hotloop.agents.critic.bins import Array
from hotloop.agents.critic.grpo import Course, Question
from hotloop.agents.critic.local import LocalModel
from hotloop.agents.critic.samples import op_kind
from hotloop.agents.critic.training import Tasks
from hotloop.tasks import TaskError

FOLDS = 3  # the seed picks which third of the kinds is held out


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
    lessons = grpo.questions(taught, course.seed)
    exam = grpo.questions([task for task in tasks if op_kind(task[0]) in held_out], course.seed)[: course.exam]
    if not (lessons and exam):
        raise TaskError(f"a language model needs measurements of at least {FOLDS} kinds of op, to hold some out")

    model = LocalModel(name, device)
    progress(f"examining {name} on {len(exam)} questions about {', '.join(held_out)}")
    before = [model.forecast(each.incumbent, each.candidate) for each in exam]
    torch.manual_seed(course.seed)
    model.adapt(course.adapted)
    rewards = []
    for step, reward in enumerate(grpo.train(model, lessons, course), 1):
        progress(f"step {step} of {course.steps}: reward {reward:.3f}")
        rewards.append(reward)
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
        rewards=np.round(rewards, 4).tolist(),
        tasks=[each.candidate.task for each in exam],
        outcomes=[each.outcome for each in exam],
        forecasts={name: np.round(said, 4).tolist() for name, said in forecasts.items()},
    )


def _learned(taught: Tasks, exam: Sequence[Question]) -> list[Array]:
    """It too is shown only the incumbent and the candidate."""
    learned = training.fit(taught)
    return [learned.forecasts([each.candidate], [each.incumbent], each.incumbent.time_us or 0.0)[0] for each in exam]

"""Gives a kernel that draws numbers and its reference one seed: the first that torch's generator yields in a case."""

import zlib
from typing import Literal

import torch

from hotloop.tasks import Task
from hotloop.tasks.masks import draw_seed
from hotloop.tools.judge.accuracy.cases import Case

Drew = Literal["nothing", "a seed", "other numbers"]

_RULE = (
    "Draw one seed in each forward, by torch.randint(2**62, (), device=device), and make all masks and samples from it "
    "as docs/contracts.md defines under Dropout and Sampling."
)
_CAUSES: dict[Drew, str] = {
    "a seed": "The task has dropout or samples, so other random numbers may be the cause.",
    "nothing": "The task has dropout or samples, and this call drew no seed from torch's generator. So the kernel "
    "draws nothing, keeps its numbers, or has a generator of its own, whose numbers cannot be compared.",
    "other numbers": "The kernel draws random numbers in another way than the judge's, as torch's own ops do, so its "
    "masks and samples cannot be compared.",
}


def start_of(task: Task, case: Case) -> int | None:
    """What the generator is seeded with, if the task drops or samples. A CPU's takes only 32 bits."""
    return zlib.crc32(f"{case.name} {case.seed}".encode()) if task.seeded else None


def restart(device: str, start: int) -> None:
    _default(device).manual_seed(start)


def first_seed(device: str, start: int | None) -> int | None:
    return None if start is None else int(draw_seed(device, torch.Generator(device).manual_seed(start)))


def drawn_since(device: str, start: int) -> Drew:
    state, twin = _default(device).get_state(), torch.Generator(device).manual_seed(start)
    if torch.equal(state, twin.get_state()):
        return "nothing"
    draw_seed(device, twin)
    return "a seed" if torch.equal(state, twin.get_state()) else "other numbers"


def advice(drew: Drew) -> str:
    """For a kernel that is wrong."""
    return f"{_CAUSES[drew]} {_RULE}"


def _default(device: str) -> torch.Generator:
    if device == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device()]

"""The games to train on: the user's tasks, or the small ops behind the shipped policy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hotloop.agents.policy.env import KernelGame
from hotloop.agents.policy.rules import Position
from hotloop.agents.policy.timer import PositionTimer, keep_freed_memory
from hotloop.agents.search.machine import require_c_compiler
from hotloop.sandbox import home
from hotloop.tasks import TaskError, load_task
from hotloop.tools import compiler
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.program import Program

# No variance, average pool, cosine, masked mean, running product or divergence: the policy is tested on those.
DRILLS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "softmax": (lambda x: x.softmax(-1), [(256, 1024)]),
    "channel softmax": (lambda x: x.softmax(1), [(8, 48, 768)]),
    "logsumexp": (lambda x, b: (x + b).logsumexp(-1), [(8, 64, 600), (600,)]),
    "rms scaling": (lambda x, w: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w, [(512, 768), (768,)]),
    "peak scaling": (lambda x: x / x.abs().amax((2, 3), keepdim=True), [(4, 24, 48, 64)]),
    "channel scaling": (lambda x: F.relu(x / x.abs().sum((0, 2, 3), keepdim=True)), [(6, 32, 40, 40)]),
    "column sums": (lambda x, y: (x * y).sum(0), [(384, 640), (384, 640)]),
    "middle maximum": (lambda x: x.amax(1) + x.sum(1), [(6, 96, 512)]),
    "squared error": (lambda x, y: ((x - y) ** 2).mean(), [(256, 896), (256, 896)]),
    "row ratio": (lambda x, y: x.abs().sum(-1) / (x - y).abs().amax(-1), [(400, 512), (400, 512)]),
    "max pool": (lambda x: F.max_pool2d(x, 2).relu(), [(4, 16, 64, 96)]),
    "wide max pool": (lambda x: F.max_pool1d(x, 5, 1), [(8, 16, 1028)]),
    "running sum": (lambda x: x.cumsum(-1) * x, [(256, 1024)]),
    "running column sum": (lambda x: x.cumsum(1), [(4, 128, 512)]),
    "gate": (lambda x, y: torch.sigmoid(x) * y.permute(1, 0, 2), [(32, 24, 256), (24, 32, 256)]),
}


class _Drill(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def drills() -> Iterator[tuple[str, Program]]:
    for name, (function, shapes) in DRILLS.items():
        inputs = [torch.empty(shape, device="meta") for shape in shapes]
        yield name, compiler.trace(_Drill(function), inputs).with_library.program


def games_for(tasks: Sequence[str]) -> dict[str, KernelGame]:
    """With no tasks, the drills."""
    require_c_compiler()
    keep_freed_memory()
    games = {}
    for name, program in [(task, _program_of(task)) for task in tasks] or drills():
        start = Position(program, "cpu")
        if not start.moves:
            raise TaskError(f"{name} has no move to play: it is all calls to PyTorch")
        try:
            games[name] = KernelGame(start, timer_for(program).time_us)
        except Illegal as error:
            raise TaskError(f"{name}: {error}") from None
    return games


def timer_for(program: Program) -> PositionTimer:
    return PositionTimer(program, home() / "cache" / "game")


def _program_of(task: str) -> Program:
    try:
        return compiler.trace(*load_task(task, device="cpu").sketch()).with_library.program
    except compiler.Untraceable as error:
        raise TaskError(f"the compiler cannot trace {task}: {error}") from None

"""A Llama feed-forward block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (19, 37, 53), "cpu": (256, 512, 1408), "cuda": (2048, 4096, 11008)}
rows, width, hidden = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return [width, hidden]

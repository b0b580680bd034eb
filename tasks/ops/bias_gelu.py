"""A bias add, then GELU in its tanh form."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (1024, 1024), "cuda": (32768, 4096)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(width) * 0.1)

    def forward(self, x: Tensor) -> Tensor:
        y = x + self.bias
        return 0.5 * y * (1.0 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return [width]

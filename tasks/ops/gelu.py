"""GELU in its tanh form, written out as in GPT-2."""

import math

import torch
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (1024, 2048), "cuda": (32768, 4096)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

"""Softmax over the last axis."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (2048, 2048), "cuda": (32768, 4096)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.softmax(x, dim=-1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

"""Scaled attention scores to probabilities, under a padding mask."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 37), "cpu": (4, 12, 256), "cuda": (8, 16, 1024)}
batch, heads, length = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, scale: float = 0.125) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, scores: Tensor, padding: Tensor) -> Tensor:
        return torch.softmax((scores * self.scale).masked_fill(padding, float("-inf")), dim=-1)


def get_inputs() -> list[Tensor]:
    lengths = torch.randint(length // 2, length + 1, (batch, 1, 1, 1))
    return [torch.randn(batch, heads, length, length), torch.arange(length) >= lengths]


def get_init_inputs() -> list[int]:
    return []

"""Mean squared error."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (2048, 2048), "cuda": (32768, 4096)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return ((prediction - target) ** 2).mean()


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

"""The Mish activation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (1024, 2048), "cuda": (32768, 4096)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.tanh(F.softplus(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

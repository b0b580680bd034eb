"""A GELU gate over the two halves of one projection."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (1024, 2560), "cuda": (16384, 5120)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        value, gate = x.chunk(2, dim=-1)
        return value * F.gelu(gate)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, 2 * width)]


def get_init_inputs() -> list[int]:
    return []

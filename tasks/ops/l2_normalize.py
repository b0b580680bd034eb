"""Scales each embedding to unit length."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (8192, 768), "cuda": (131072, 1024)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

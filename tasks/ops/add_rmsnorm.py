"""A residual add, then RMSNorm."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (1024, 2048), "cuda": (24576, 4096)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        h = x + residual
        return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return [width]

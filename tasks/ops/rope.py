"""Rotary position embedding, in the rotate-half form."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 11, 10), "cpu": (2, 16, 512, 128), "cuda": (8, 32, 4096, 128)}
batch, heads, length, head_dim = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin


def get_inputs() -> list[Tensor]:
    frequencies = 10000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
    angles = torch.outer(torch.arange(length).float(), frequencies).repeat(1, 2)
    return [torch.randn(batch, heads, length, head_dim), angles.cos(), angles.sin()]


def get_init_inputs() -> list[int]:
    return []

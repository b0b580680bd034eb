"""Scaled dot-product attention, written out."""

import math

import torch
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 19, 12), "cpu": (2, 8, 384, 64), "cuda": (8, 16, 2048, 64)}
batch, heads, length, head_dim = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        return torch.softmax(scores, dim=-1) @ v


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, heads, length, head_dim) for _ in range(3)]


def get_init_inputs() -> list[int]:
    return []

"""Causal attention through PyTorch's fused operator."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 19, 12), "cpu": (2, 8, 512, 64), "cuda": (4, 32, 2048, 128)}
batch, heads, length, head_dim = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, heads, length, head_dim) for _ in range(3)]


def get_init_inputs() -> list[int]:
    return []

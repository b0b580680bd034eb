"""Cosine similarity of pairs of embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (2048, 768), "cuda": (131072, 1024)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return F.cosine_similarity(a, b, dim=-1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

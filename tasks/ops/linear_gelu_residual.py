"""A linear layer with GELU and a residual add."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (19, 37, 29), "cpu": (1024, 256, 1024), "cuda": (8192, 2048, 4096)}
rows, in_features, out_features = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return F.gelu(self.linear(x)) + residual


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, in_features), torch.randn(rows, out_features)]


def get_init_inputs() -> list[int]:
    return [in_features, out_features]

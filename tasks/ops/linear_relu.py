"""A linear layer, then ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (19, 37, 29), "cpu": (512, 768, 768), "cuda": (4096, 4096, 4096)}
rows, in_features, out_features = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.linear(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, in_features)]


def get_init_inputs() -> list[int]:
    return [in_features, out_features]

"""The gate of a Llama feed-forward block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (1024, 2816), "cuda": (8192, 11008)}
rows, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, width), torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return []

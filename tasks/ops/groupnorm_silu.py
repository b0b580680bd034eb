"""GroupNorm, then SiLU, as in a diffusion U-Net."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (3, 3, 6, 7, 9), "cpu": (2, 32, 256, 64, 64), "cuda": (32, 32, 256, 128, 128)}
batch, groups, channels, height, width = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list[int]:
    return [groups, channels]

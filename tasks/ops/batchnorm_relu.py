"""BatchNorm, then ReLU. It uses batch statistics unless the mode is eval."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (3, 5, 7, 9), "cpu": (16, 64, 56, 56), "cuda": (160, 256, 56, 56)}
batch, channels, height, width = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list[int]:
    return [channels]

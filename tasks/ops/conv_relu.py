"""A 3 x 3 convolution, then ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 5, 9, 11), "cpu": (4, 32, 64, 56, 56), "cuda": (64, 128, 128, 56, 56)}
batch, channels, filters, height, width = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, kernel_size=3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.conv(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list[int]:
    return [channels, filters]

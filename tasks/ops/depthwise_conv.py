"""A depthwise 3 x 3 convolution with ReLU6, as in MobileNet."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (2, 5, 9, 11), "cpu": (8, 96, 56, 56), "cuda": (256, 144, 56, 56)}
batch, channels, height, width = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size=3, padding=1, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu6(self.conv(x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list[int]:
    return [channels]

"""The max pool of a ResNet stem."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 13, 11), "cpu": (2, 64, 112, 112), "cuda": (256, 64, 112, 112)}
batch, channels, height, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, kernel_size=3, stride=2, padding=1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list[int]:
    return []

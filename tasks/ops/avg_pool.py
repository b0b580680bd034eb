"""A 2 x 2 average pool."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (2, 3, 13, 11), "cpu": (8, 128, 56, 56), "cuda": (256, 256, 56, 56)}
batch, channels, height, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, kernel_size=2)


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch, channels, height, width)]


def get_init_inputs() -> list[int]:
    return []

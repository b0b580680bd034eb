"""Half of a diffusion U-Net's residual block, channels last."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (2, 64, 6), "cpu": (2, 128, 32), "cuda": (32, 320, 64)}
LENGTHS = ["SIDE"]
BATCH, CHANNELS, SIDE = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(32, CHANNELS, dtype=DTYPE)
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, dtype=DTYPE).to(memory_format=torch.channels_last)

    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x)))


def get_inputs():
    return [torch.randn(BATCH, CHANNELS, SIDE, SIDE, dtype=DTYPE).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return []

"""A ConvNeXt block, channels last."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (2, 24, 10), "cpu": (4, 96, 28), "cuda": (128, 96, 56)}
LENGTHS = ["SIDE"]
BATCH, CHANNELS, SIDE = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(CHANNELS, CHANNELS, 7, padding=3, groups=CHANNELS, dtype=DTYPE)
        self.norm = nn.LayerNorm(CHANNELS, dtype=DTYPE)
        self.up = nn.Linear(CHANNELS, 4 * CHANNELS, dtype=DTYPE)
        self.down = nn.Linear(4 * CHANNELS, CHANNELS, dtype=DTYPE)

    def forward(self, x):
        h = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        return x + self.down(F.gelu(self.up(h))).permute(0, 3, 1, 2)


def get_inputs():
    return [torch.randn(BATCH, CHANNELS, SIDE, SIDE, dtype=DTYPE).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return []

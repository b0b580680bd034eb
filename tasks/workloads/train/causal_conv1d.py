"""The short causal convolution of Mamba and the linear-attention models, on tokens-first data."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (2, 38, 40), "cpu": (2, 512, 1024), "cuda": (8, 4096, 4096)}
LENGTHS = ["SEQ"]
BATCH, SEQ, WIDTH = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 4, padding=3, groups=WIDTH, dtype=DTYPE)

    def forward(self, x):
        return F.silu(self.conv(x.transpose(1, 2))[..., :SEQ]).transpose(1, 2)


def get_inputs():
    return [torch.randn(BATCH, SEQ, WIDTH, dtype=DTYPE)]


def get_init_inputs():
    return []

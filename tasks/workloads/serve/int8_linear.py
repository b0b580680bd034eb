"""A linear layer on a few tokens, with 8-bit weights and a scale for each output."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (6, 80, 48), "cpu": (16, 1024, 2048), "cuda": (16, 8192, 28672)}
LENGTHS = ["TOKENS"]
TOKENS, INPUTS, OUTPUTS = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("levels", torch.randint(-127, 128, (OUTPUTS, INPUTS), dtype=torch.int8))
        self.register_buffer("scales", (1e-4 + 1e-4 * torch.rand(OUTPUTS)).to(DTYPE))

    def forward(self, x):
        return F.linear(x, self.levels.to(x.dtype)) * self.scales


def get_inputs():
    return [torch.randn(TOKENS, INPUTS, dtype=DTYPE)]


def get_init_inputs():
    return []

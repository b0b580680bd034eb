"""A linear layer on a few tokens, with 4-bit weights and a scale for each 128 of them."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (6, 256, 48, 128), "cpu": (16, 1024, 2048, 128), "cuda": (16, 8192, 28672, 128)}
LENGTHS = ["TOKENS"]
TOKENS, INPUTS, OUTPUTS, GROUP = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.randint(0, 256, (OUTPUTS, INPUTS // 2), dtype=torch.uint8))
        self.register_buffer("scales", (0.001 + 0.002 * torch.rand(OUTPUTS, INPUTS // GROUP)).to(DTYPE))

    def forward(self, x):
        levels = torch.stack([self.packed & 15, self.packed >> 4], -1).view(OUTPUTS, -1, GROUP)
        weight = (levels.to(x.dtype) - 8) * self.scales[..., None]
        return F.linear(x, weight.view(OUTPUTS, INPUTS))


def get_inputs():
    return [torch.randn(TOKENS, INPUTS, dtype=DTYPE)]


def get_init_inputs():
    return []

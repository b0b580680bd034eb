"""A product of 8-bit floats with a scale for each block of 128, as DeepSeek-V3 stores its weights."""

import torch
from torch import nn

SIZES = {"tiny": (6, 256, 128, 128), "cpu": (256, 512, 512, 128), "cuda": (4096, 7168, 4096, 128)}
LENGTHS = ["TOKENS"]
TOKENS, INPUTS, OUTPUTS, BLOCK = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn))
        self.register_buffer("scales", 0.01 + 0.01 * torch.rand(OUTPUTS // BLOCK, INPUTS // BLOCK))

    def forward(self, x, x_scales):
        x = x.float() * x_scales.repeat_interleave(BLOCK, 1)
        weight = self.weight.float() * self.scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return x.to(DTYPE) @ weight.to(DTYPE).T


def get_inputs():
    return [torch.randn(TOKENS, INPUTS).to(torch.float8_e4m3fn), 0.5 + torch.rand(TOKENS, INPUTS // BLOCK)]


def get_init_inputs():
    return []

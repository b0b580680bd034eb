"""A residual sum and its RMSNorm, as between the blocks of a Llama."""

import torch
from torch import nn

SIZES = {"tiny": (22, 136), "cpu": (1024, 2048), "cuda": (16384, 4096)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH = SIZES["cpu"]
DTYPE = torch.bfloat16


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH, dtype=DTYPE))

    def forward(self, x, residual):
        total = x + residual
        return rms_norm(total, self.weight), total


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE), torch.randn(TOKENS, WIDTH, dtype=DTYPE)]


def get_init_inputs():
    return []

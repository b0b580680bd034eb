"""LayerNorm at a vision transformer's width."""

import torch
from torch import nn

SIZES = {"tiny": (22, 136), "cpu": (2048, 1024), "cuda": (65536, 1024)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, dtype=DTYPE)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE)]


def get_init_inputs():
    return []

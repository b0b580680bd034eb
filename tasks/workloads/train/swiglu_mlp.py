"""A 1B Llama's MLP."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (70, 48, 80), "cpu": (512, 256, 1024), "cuda": (16384, 2048, 8192)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH, HIDDEN = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False, dtype=DTYPE)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False, dtype=DTYPE)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False, dtype=DTYPE)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE)]


def get_init_inputs():
    return []

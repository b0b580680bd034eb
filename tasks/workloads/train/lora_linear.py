"""A frozen linear layer with a low-rank adapter."""

import torch
from torch import nn

SIZES = {"tiny": (70, 80, 16), "cpu": (512, 512, 16), "cuda": (16384, 4096, 16)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH, RANK = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False, dtype=DTYPE).requires_grad_(False)
        self.a = nn.Linear(WIDTH, RANK, bias=False, dtype=DTYPE)
        self.b = nn.Linear(RANK, WIDTH, bias=False, dtype=DTYPE)

    def forward(self, x):
        return self.base(x) + 2 * self.b(self.a(x))


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE)]


def get_init_inputs():
    return []

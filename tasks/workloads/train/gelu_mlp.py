"""A BERT or ViT block's second half."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (70, 48), "cpu": (512, 256), "cuda": (32768, 768)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, dtype=DTYPE)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, dtype=DTYPE)
        self.down = nn.Linear(4 * WIDTH, WIDTH, dtype=DTYPE)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE)]


def get_init_inputs():
    return []

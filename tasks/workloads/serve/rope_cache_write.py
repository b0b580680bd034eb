"""A decode step's rotary embedding by position, and its write into a paged cache."""

import torch
from torch import nn

SIZES = {"tiny": (6, 4, 2, 16, 40), "cpu": (64, 8, 2, 64, 4096), "cuda": (256, 32, 8, 128, 65536)}
LENGTHS = ["TOKENS", "SLOTS"]
TOKENS, HEADS, KV_HEADS, DIM, SLOTS = SIZES["cpu"]
DTYPE = torch.bfloat16


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(8192), 1e4 ** (-torch.arange(0, DIM, 2) / DIM)).repeat(1, 2)
        self.register_buffer("cos", angles.cos().to(DTYPE))
        self.register_buffer("sin", angles.sin().to(DTYPE))

    def forward(self, qkv, positions, slots, keys, values):
        q, k, v = qkv.view(TOKENS, -1, DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
        cos, sin = self.cos[positions, None], self.sin[positions, None]
        keys[slots], values[slots] = rotate(k, cos, sin), v
        return rotate(q, cos, sin)


def get_inputs():
    where = [torch.randint(0, 8192, (TOKENS,)), torch.randperm(SLOTS)[:TOKENS]]
    caches = [torch.randn(SLOTS, KV_HEADS, DIM, dtype=DTYPE) for _ in range(2)]
    return [torch.randn(TOKENS, (HEADS + 2 * KV_HEADS) * DIM, dtype=DTYPE), *where, *caches]


def get_init_inputs():
    return []

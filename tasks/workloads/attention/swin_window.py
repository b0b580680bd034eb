"""Swin's attention in windows of 49 tokens, with a learned bias."""

import torch
from torch import nn

SIZES = {"tiny": (2, 2, 49, 16), "cpu": (128, 4, 49, 32), "cuda": (8192, 4, 49, 32)}
LENGTHS = ["WINDOWS", "SEQ"]
WINDOWS, HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(HEADS, SEQ, SEQ, dtype=DTYPE))

    def forward(self, qkv):
        q, k, v = qkv.view(WINDOWS, SEQ, 3, HEADS, DIM).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT * DIM**-0.5 + self.bias).softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(WINDOWS, SEQ, -1)


def get_inputs():
    return [torch.randn(WINDOWS, SEQ, 3 * HEADS * DIM, dtype=DTYPE)]


def get_init_inputs():
    return []

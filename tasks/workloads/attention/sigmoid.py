"""Causal attention with a sigmoid in place of the softmax, which no fused op of PyTorch's offers."""

import torch
from torch import nn

SIZES = {"tiny": (1, 2, 70, 16), "cpu": (2, 4, 512, 64), "cuda": (4, 16, 2048, 64)}
LENGTHS = ["SEQ"]
BATCH, HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v):
        return torch.sigmoid(q @ k.mT * DIM**-0.5 - 7.6).tril() @ v


def get_inputs():
    return [torch.randn(BATCH, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(3)]


def get_init_inputs():
    return []

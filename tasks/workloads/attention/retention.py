"""Causal linear attention with a decay for each head, written in its quadratic form."""

import torch
from torch import nn

SIZES = {"tiny": (1, 2, 70, 16), "cpu": (2, 4, 512, 64), "cuda": (2, 16, 4096, 128)}
LENGTHS = ["SEQ"]
BATCH, HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v):
        at = torch.arange(SEQ, device=q.device)
        rate = torch.log1p(-(2.0 ** (-5 - torch.arange(HEADS, device=q.device) / 2)))
        decay = (rate[:, None, None] * (at[:, None] - at).clamp(min=0)).exp().tril()
        return (q @ k.mT * DIM**-0.5 * decay.to(q.dtype)) @ v


def get_inputs():
    return [torch.randn(BATCH, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(3)]


def get_init_inputs():
    return []

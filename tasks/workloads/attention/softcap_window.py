"""Gemma 2's attention: capped scores in a sliding window."""

import torch
from torch import nn

SIZES = {"tiny": (1, 2, 70, 16, 24), "cpu": (2, 4, 512, 64, 128), "cuda": (2, 16, 4096, 128, 1024)}
LENGTHS = ["SEQ", "WINDOW"]
BATCH, HEADS, SEQ, DIM, WINDOW = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v):
        scores = 50 * torch.tanh(q @ k.mT * DIM**-0.5 / 50)
        at = torch.arange(SEQ, device=q.device)
        behind = at[:, None] - at
        scores = scores.masked_fill((behind < 0) | (behind >= WINDOW), float("-inf"))
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def get_inputs():
    return [torch.randn(BATCH, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(3)]


def get_init_inputs():
    return []

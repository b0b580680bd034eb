"""Causal attention with a learned sink for each head, as in gpt-oss."""

import torch
from torch import nn

SIZES = {"tiny": (1, 2, 70, 16), "cpu": (2, 4, 512, 64), "cuda": (2, 64, 2048, 64)}
LENGTHS = ["SEQ"]
BATCH, HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.sinks = nn.Parameter(torch.randn(HEADS, dtype=DTYPE))

    def forward(self, q, k, v):
        at = torch.arange(SEQ, device=q.device)
        scores = (q @ k.mT * DIM**-0.5).masked_fill(at[:, None] < at, float("-inf"))
        scores = torch.cat([scores, self.sinks.view(1, -1, 1, 1).expand(BATCH, -1, SEQ, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v


def get_inputs():
    return [torch.randn(BATCH, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(3)]


def get_init_inputs():
    return []

"""A speech encoder's local attention in float16: a band, and a Gaussian penalty whose width each head learns."""

import torch
from torch import nn

BATCH, HEADS, SEQ, DIM, REACH = 8, 12, 3000, 80, 200
DTYPE = torch.float16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = nn.Parameter(torch.linspace(20, 120, HEADS, dtype=DTYPE))

    def forward(self, q, k, v):
        at = torch.arange(SEQ, device=q.device)
        distance = (at[:, None] - at).abs()
        scores = (q @ k.mT).float() * DIM**-0.5 - 0.5 * (distance / self.width.float()[:, None, None]) ** 2
        return scores.masked_fill(distance > REACH, float("-inf")).softmax(-1).to(v.dtype) @ v


def get_inputs():
    return [torch.randn(BATCH, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(3)]


def get_init_inputs():
    return []

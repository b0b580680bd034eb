"""Causal attention within fixed chunks, with grouped heads and a temperature that rises with the position."""

import torch
from torch import nn

BATCH, HEADS, KV_HEADS, SEQ, DIM, CHUNK = 1, 20, 4, 6000, 128, 1500
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v):
        at = torch.arange(SEQ, device=q.device)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
        temperature = (1 + 0.1 * torch.log1p((at // 512).float())).to(q.dtype)
        scores = q @ k.mT * DIM**-0.5 * temperature[:, None]
        seen = (at[:, None] // CHUNK == at // CHUNK) & (at[:, None] >= at)
        return torch.where(seen, scores, torch.finfo(q.dtype).min).softmax(-1) @ v


def get_inputs():
    return [torch.randn(BATCH, heads, SEQ, DIM, dtype=DTYPE) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def get_init_inputs():
    return []

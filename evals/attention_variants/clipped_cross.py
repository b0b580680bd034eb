"""An image attends to prompts of several lengths, with clipped scores and one added to the softmax's sum."""

import torch
from torch import nn

BATCH, HEADS, PIXELS, WORDS, DIM = 16, 10, 4096, 300, 64
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v, lengths):
        q, k, v = (x.unflatten(-1, (HEADS, DIM)).transpose(1, 2) for x in (q, k, v))
        padding = torch.arange(WORDS, device=q.device) >= lengths[:, None, None, None]
        scores = (q @ k.mT * DIM**-0.5).clamp(-8, 8).masked_fill(padding, float("-inf"))
        weights = scores.exp()
        return (weights / (1 + weights.sum(-1, keepdim=True)) @ v).transpose(1, 2).flatten(2)


def get_inputs():
    tokens = [torch.randn(BATCH, length, HEADS * DIM, dtype=DTYPE) for length in (PIXELS, WORDS, WORDS)]
    return [*tokens, torch.randint(20, WORDS + 1, (BATCH,))]


def get_init_inputs():
    return []

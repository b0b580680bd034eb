"""A mixture of experts' router: the best 8 of 128, with their weights."""

import torch
from torch import nn

SIZES = {"tiny": (22, 24, 4), "cpu": (4096, 128, 8), "cuda": (65536, 128, 8)}
LENGTHS = ["TOKENS"]
TOKENS, EXPERTS, CHOSEN = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, logits):
        weights, experts = logits.softmax(-1).topk(CHOSEN, -1)
        return (weights / weights.sum(-1, keepdim=True)).to(DTYPE), experts


def get_inputs():
    return [torch.randn(TOKENS, EXPERTS)]


def get_init_inputs():
    return []

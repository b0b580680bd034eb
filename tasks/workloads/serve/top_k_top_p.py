"""The probabilities that top-k and then top-p sampling draw from."""

import torch
from torch import nn

SIZES = {"tiny": (6, 300, 10, 0.9), "cpu": (32, 32000, 50, 0.9), "cuda": (256, 128256, 50, 0.9)}
LENGTHS = ["BATCH"]
BATCH, VOCABULARY, TOP_K, TOP_P = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, logits):
        best, tokens = (logits / 0.7).topk(TOP_K, -1)
        chances = best.softmax(-1)
        chances = chances.masked_fill(chances.cumsum(-1) - chances > TOP_P, 0)
        return chances / chances.sum(-1, keepdim=True), tokens


def get_inputs():
    return [3 * torch.randn(BATCH, VOCABULARY)]


def get_init_inputs():
    return []

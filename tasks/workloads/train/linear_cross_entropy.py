"""A language model's head and loss. The logits decide how much memory a step needs."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (22, 48, 200), "cpu": (256, 256, 4096), "cuda": (8192, 2048, 128256)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH, VOCABULARY = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False, dtype=DTYPE)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(x).float(), labels, ignore_index=-100)


def get_inputs():
    labels = torch.randint(0, VOCABULARY, (TOKENS,))
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE), labels.masked_fill(torch.rand(TOKENS) < 0.1, -100)]


def get_init_inputs():
    return []

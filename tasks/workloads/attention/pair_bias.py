"""An Evoformer's gated row attention, with a pair bias that all rows share."""

import torch
from torch import nn

SIZES = {"tiny": (3, 2, 38, 16), "cpu": (16, 4, 128, 32), "cuda": (256, 8, 384, 32)}
LENGTHS = ["ROWS", "SEQ"]
ROWS, HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v, gate, bias):
        return (q @ k.mT * DIM**-0.5 + bias).softmax(-1) @ v * gate.sigmoid()


def get_inputs():
    return [torch.randn(ROWS, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(4)] + [
        torch.randn(1, HEADS, SEQ, SEQ, dtype=DTYPE)
    ]


def get_init_inputs():
    return []

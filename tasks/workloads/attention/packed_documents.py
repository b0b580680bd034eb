"""Causal attention within documents that are packed into one sequence."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (1, 2, 70, 16), "cpu": (1, 2, 2048, 64), "cuda": (1, 16, 8192, 128)}
LENGTHS = ["SEQ"]
BATCH, HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v, document):
        at = torch.arange(SEQ, device=q.device)
        visible = (document[:, :, None] == document[:, None]) & (at[:, None] >= at)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible[:, None])


def get_inputs():
    document = (torch.rand(BATCH, SEQ) < 1 / 700).cumsum(-1)
    return [torch.randn(BATCH, HEADS, SEQ, DIM, dtype=DTYPE) for _ in range(3)] + [document]


def get_init_inputs():
    return []

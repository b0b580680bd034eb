"""Causal grouped-query attention, through PyTorch's own fused op."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (1, 4, 2, 70, 16), "cpu": (1, 8, 2, 512, 64), "cuda": (1, 32, 8, 4096, 128)}
LENGTHS = ["SEQ"]
BATCH, HEADS, KV_HEADS, SEQ, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def get_inputs():
    return [torch.randn(BATCH, heads, SEQ, DIM, dtype=DTYPE) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def get_init_inputs():
    return []

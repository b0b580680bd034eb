"""Causal attention with exp cut off after its square term, on short keys, normalised by each row's sum."""

import torch
from torch import nn

BATCH, HEADS, SEQ, KEY_DIM, VALUE_DIM = 4, 16, 2500, 16, 64
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, q, k, v):
        scores = torch.einsum("bhid,bhjd->bhij", q, k) * KEY_DIM**-0.5
        weights = (1 + scores + scores * scores / 2).tril()
        return torch.einsum("bhij,bhje->bhie", weights, v) / weights.sum(-1, keepdim=True)


def get_inputs():
    return [torch.randn(BATCH, HEADS, SEQ, dim, dtype=DTYPE) for dim in (KEY_DIM, KEY_DIM, VALUE_DIM)]


def get_init_inputs():
    return []

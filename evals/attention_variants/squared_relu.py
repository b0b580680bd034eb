"""A gated attention unit: squared ReLU with a learned bias for each distance, and values wider than the keys."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, SEQ, KEY_DIM, VALUE_DIM = 48, 1536, 96, 192
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.by_distance = nn.Parameter(torch.randn(2 * SEQ - 1, dtype=DTYPE) / 50)

    def forward(self, q, k, v, gate):
        at = torch.arange(SEQ, device=q.device)
        bias = self.by_distance[at - at[:, None] + SEQ - 1]
        return gate * (F.relu(q @ k.mT / SEQ**0.5 + bias).square() @ v)


def get_inputs():
    return [torch.randn(BATCH, SEQ, dim, dtype=DTYPE) for dim in (KEY_DIM, KEY_DIM, VALUE_DIM, VALUE_DIM)]


def get_init_inputs():
    return []

"""A diffusion transformer's gated residual and modulated LayerNorm."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (2, 22, 72), "cpu": (4, 256, 1152), "cuda": (16, 4096, 1152)}
LENGTHS = ["TOKENS"]
BATCH, TOKENS, WIDTH = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, x, branch, gate, shift, scale):
        x = x + gate[:, None] * branch
        return F.layer_norm(x, (WIDTH,)) * (1 + scale[:, None]) + shift[:, None], x


def get_inputs():
    tokens = [torch.randn(BATCH, TOKENS, WIDTH, dtype=DTYPE) for _ in range(2)]
    return tokens + [torch.randn(BATCH, WIDTH, dtype=DTYPE) for _ in range(3)]


def get_init_inputs():
    return []

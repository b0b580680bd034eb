"""Each head's RMSNorm and the rotary embedding, on a fused projection's queries and keys."""

import torch
from torch import nn

SIZES = {"tiny": (2, 22, 4, 2, 16), "cpu": (2, 512, 8, 2, 128), "cuda": (4, 4096, 32, 8, 128)}
LENGTHS = ["SEQ"]
BATCH, SEQ, HEADS, KV_HEADS, DIM = SIZES["cpu"]
DTYPE = torch.bfloat16


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_weight = nn.Parameter(torch.ones(DIM, dtype=DTYPE))
        self.k_weight = nn.Parameter(torch.ones(DIM, dtype=DTYPE))
        angles = torch.outer(torch.arange(SEQ), 1e4 ** (-torch.arange(0, DIM, 2) / DIM)).repeat(1, 2)
        self.register_buffer("cos", angles.cos().to(DTYPE))
        self.register_buffer("sin", angles.sin().to(DTYPE))

    def forward(self, qk):
        q, k = qk.view(BATCH, SEQ, -1, DIM).split([HEADS, KV_HEADS], 2)
        q, k = rms_norm(q, self.q_weight).transpose(1, 2), rms_norm(k, self.k_weight).transpose(1, 2)
        return rotate(q, self.cos, self.sin), rotate(k, self.cos, self.sin)


def get_inputs():
    return [torch.randn(BATCH, SEQ, (HEADS + KV_HEADS) * DIM, dtype=DTYPE)]


def get_init_inputs():
    return []

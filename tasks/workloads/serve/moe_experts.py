"""A mixture of experts, written as model code writes it: a loop over the experts."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (22, 32, 16, 4, 2), "cpu": (256, 256, 128, 8, 2), "cuda": (2048, 2048, 768, 64, 8)}
LENGTHS = ["TOKENS"]
TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(0.02 * torch.randn(EXPERTS, 2 * HIDDEN, WIDTH, dtype=DTYPE))
        self.down = nn.Parameter(0.02 * torch.randn(EXPERTS, WIDTH, HIDDEN, dtype=DTYPE))

    def forward(self, x, experts, weights):
        total = torch.zeros_like(x)
        for expert in range(EXPERTS):
            token, slot = torch.where(experts == expert)
            gate, up = F.linear(x[token], self.gate_up[expert]).chunk(2, -1)
            total.index_add_(0, token, F.linear(F.silu(gate) * up, self.down[expert]) * weights[token, slot, None])
        return total


def get_inputs():
    weights, experts = torch.randn(TOKENS, EXPERTS).topk(CHOSEN, -1)
    return [torch.randn(TOKENS, WIDTH, dtype=DTYPE), experts, weights.softmax(-1).to(DTYPE)]


def get_init_inputs():
    return []

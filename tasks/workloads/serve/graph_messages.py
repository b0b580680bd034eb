"""A graph network's layer: gather along the edges, weigh, and sum into the nodes."""

import torch
from torch import nn

SIZES = {"tiny": (22, 150, 24), "cpu": (2000, 40000, 128), "cuda": (200_000, 4_000_000, 128)}
LENGTHS = ["NODES", "EDGES"]
NODES, EDGES, WIDTH = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, x, source, target, weight):
        messages = (x[source] * weight[:, None]).float()
        return torch.zeros(NODES, WIDTH, device=x.device).index_add(0, target, messages).to(x.dtype)


def get_inputs():
    source, target = torch.randint(0, NODES, (EDGES,)), torch.randint(0, NODES, (EDGES,)).sort().values
    return [torch.randn(NODES, WIDTH, dtype=DTYPE), source, target, torch.rand(EDGES, dtype=DTYPE)]


def get_init_inputs():
    return []

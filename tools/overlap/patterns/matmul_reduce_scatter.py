"""A row-parallel linear layer: each rank ends with its share of the rows of the sum."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

m, k, n = 1024, 1024, 1024
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # renamed in torch 2.13


class Model(nn.Module):
    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        self.linear = nn.Linear(k, n, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        partial = self.linear(x)
        y = partial.new_empty(len(partial) // dist.get_world_size(), partial.shape[1])
        reduce_scatter(y, partial)
        return y


def get_inputs() -> list[Tensor]:
    return [torch.randn(m, k)]


def get_init_inputs() -> list[int]:
    return [k, n]

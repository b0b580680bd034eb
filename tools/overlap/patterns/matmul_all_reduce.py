"""A row-parallel linear layer: every rank ends with the sum of all ranks' products."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

m, k, n = 1024, 1024, 1024


class Model(nn.Module):
    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        self.linear = nn.Linear(k, n, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        dist.all_reduce(y)
        return y


def get_inputs() -> list[Tensor]:
    return [torch.randn(m, k)]


def get_init_inputs() -> list[int]:
    return [k, n]

"""A column-parallel linear layer whose input rows are spread over the ranks."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

m, k, n = 1024, 1024, 1024
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13


class Model(nn.Module):
    def __init__(self, k: int, n: int) -> None:
        super().__init__()
        self.linear = nn.Linear(k, n, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(dist.get_world_size() * len(x), x.shape[1])
        all_gather(gathered, x)
        return self.linear(gathered)


def get_inputs() -> list[Tensor]:
    return [torch.randn(m // dist.get_world_size(), k)]


def get_init_inputs() -> list[int]:
    return [k, n]

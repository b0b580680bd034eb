"""Volume-rendering weights along each ray: a running product."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (8192, 256), "cuda": (393216, 256)}
rays, samples = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, density: Tensor, step: Tensor) -> Tensor:
        alpha = 1.0 - torch.exp(-F.relu(density) * step)
        return alpha * torch.cumprod(1.0 - alpha, dim=-1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rays, samples), torch.rand(rays, samples) * 0.05]


def get_init_inputs() -> list[int]:
    return []

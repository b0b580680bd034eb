"""A batch-1 chain of small layers."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self, layers: int = 48, width: int = 1024) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(layers))
        for weight in self.parameters():
            if weight.dim() == 2:  # keeps the signal's size, so that every layer shows in the result
                nn.init.normal_(weight, std=width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).tanh()
        return x


def get_inputs(width: int = 1024) -> list[Tensor]:
    return [torch.randn(1, width, dtype=torch.bfloat16)]

"""A task: a strided convolution, SiLU and a mean over the image, in bfloat16."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(64, 128, 3, stride=2, padding=1, dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.conv(x)).mean((2, 3))


def get_inputs() -> list[Tensor]:
    return [torch.randn(256, 64, 112, 112, dtype=torch.bfloat16)]

"""A float16 layer on four tokens. Eight weights share a word, and each 32 of them a scale and a zero point."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKENS, INPUTS, OUTPUTS, GROUP = 4, 5120, 13824, 32


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Buffer(torch.randint(-(2**31), 2**31, (OUTPUTS, INPUTS // 8), dtype=torch.int32))
        self.zeros = nn.Buffer(torch.randint(6, 10, (OUTPUTS, INPUTS // GROUP), dtype=torch.uint8))
        self.scales = nn.Buffer((0.002 + 0.002 * torch.rand(OUTPUTS, INPUTS // GROUP)).half())
        self.bias = nn.Parameter(0.1 * torch.randn(OUTPUTS).half())

    def forward(self, x: Tensor) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
        levels = (self.words.unsqueeze(-1) >> shifts & 0xF).reshape(OUTPUTS, -1, GROUP)
        weight = (levels - self.zeros.unsqueeze(-1)).to(x.dtype) * self.scales.unsqueeze(-1)
        return F.linear(x, weight.flatten(1), self.bias)


def get_inputs() -> list[Tensor]:
    return [torch.randn(TOKENS, INPUTS, dtype=torch.float16)]

"""A layer on eight tokens with 5-bit weights: a plane of nibbles, a plane of high bits, and a scale for each 64."""

import torch
from torch import Tensor, nn

TOKENS, INPUTS, OUTPUTS, GROUP = 8, 4096, 14336, 64
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.low = nn.Buffer(torch.randint(0, 256, (OUTPUTS, INPUTS // GROUP, GROUP // 2), dtype=torch.uint8))
        self.high = nn.Buffer(torch.randint(0, 256, (OUTPUTS, INPUTS // GROUP, GROUP // 8), dtype=torch.uint8))
        self.scales = nn.Buffer((0.001 + 0.001 * torch.rand(OUTPUTS, INPUTS // GROUP, 1)).to(DTYPE))

    def forward(self, x: Tensor) -> Tensor:
        nibbles = torch.cat([self.low & 15, self.low >> 4], -1)
        bits = (self.high[..., None] >> torch.arange(8, dtype=torch.uint8, device=x.device) & 1).flatten(2)
        weight = ((nibbles | bits << 4).to(x.dtype) - 16) * self.scales
        return x @ weight.view(OUTPUTS, INPUTS).T


def get_inputs() -> list[Tensor]:
    return [torch.randn(TOKENS, INPUTS, dtype=DTYPE)]

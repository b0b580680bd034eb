"""A router that picks 6 of 160 experts by their sigmoids plus a bias, and weighs them without it."""

import torch
from torch import Tensor, nn

TOKENS, EXPERTS, CHOSEN = 30000, 160, 6


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(0.1 * torch.randn(EXPERTS))

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid()
        experts = (scores + self.bias).topk(CHOSEN).indices
        weights = scores.gather(1, experts)
        return 2.5 * weights / weights.sum(-1, keepdim=True), experts


def get_inputs() -> list[Tensor]:
    return [torch.randn(TOKENS, EXPERTS, dtype=torch.bfloat16)]

"""The mean of token embeddings under an attention mask."""

import torch
from torch import Tensor, nn

SIZES = {"tiny": (3, 11, 37), "cpu": (32, 256, 768), "cuda": (512, 512, 1024)}
batch, length, width = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask.unsqueeze(-1).to(tokens.dtype)
        return (tokens * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1.0)


def get_inputs() -> list[Tensor]:
    lengths = torch.randint(1, length + 1, (batch, 1))
    return [torch.randn(batch, length, width), torch.arange(length) < lengths]


def get_init_inputs() -> list[int]:
    return []

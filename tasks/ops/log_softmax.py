"""Log-probabilities over a vocabulary, with a temperature."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (128, 32000), "cuda": (4096, 32000)}
rows, vocabulary = SIZES["cpu"]


class Model(nn.Module):
    def __init__(self, temperature: float = 0.7) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, logits: Tensor) -> Tensor:
        return F.log_softmax(logits / self.temperature, dim=-1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, vocabulary)]


def get_init_inputs() -> list[int]:
    return []

"""Cross-entropy of logits against labels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZES = {"tiny": (7, 131), "cpu": (128, 32000), "cuda": (8192, 32000)}
rows, vocabulary = SIZES["cpu"]


class Model(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, vocabulary), torch.randint(0, vocabulary, (rows,))]


def get_init_inputs() -> list[int]:
    return []

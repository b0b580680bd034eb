"""A task: an output layer with its cross-entropy, in bfloat16. Its product is quickest in cuBLAS."""

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(2048, 32000, bias=False, dtype=torch.bfloat16)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.head(x).float(), labels, reduction="none")


def get_inputs() -> list[Tensor]:
    return [torch.randn(4096, 2048, dtype=torch.bfloat16), torch.randint(32000, (4096,))]

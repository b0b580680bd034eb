"""A task: the RMSNorm and SwiGLU half of a Llama 3 8B layer.

hotloop optimize evals/llama_block.py --dtype bf16 --dim seq=1:8192
"""

import torch
from torch import Tensor, nn

seq, width, hidden = 8192, 4096, 14336


class Model(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def get_inputs() -> list[Tensor]:
    return [torch.randn(1, seq, width)]


def get_init_inputs() -> list[int]:
    return [width, hidden]

"""SwiGLU, quantised to 8-bit floats with a scale for each 128 values."""

import torch
import torch.nn.functional as F
from torch import nn

SIZES = {"tiny": (6, 256, 128), "cpu": (512, 2048, 128), "cuda": (8192, 14336, 128)}
LENGTHS = ["TOKENS"]
TOKENS, HIDDEN, BLOCK = SIZES["cpu"]
DTYPE = torch.bfloat16


class Model(nn.Module):
    def forward(self, x):
        gate, up = x.float().chunk(2, -1)
        h = (F.silu(gate) * up).view(TOKENS, -1, BLOCK)
        scales = h.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (h / scales).to(torch.float8_e4m3fn).view(TOKENS, HIDDEN), scales[..., 0]


def get_inputs():
    return [torch.randn(TOKENS, 2 * HIDDEN, dtype=DTYPE)]


def get_init_inputs():
    return []

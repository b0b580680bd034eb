"""Mamba's selective scan. As in transformers without its kernels, it is discretised for all steps, and then looped."""

import torch
from torch import nn
from torch.nn import functional

BATCH, SEQ, WIDTH, STATE = 4, 1024, 4096, 16
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_rates = nn.Parameter(torch.arange(1.0, STATE + 1).log().repeat(WIDTH, 1))
        self.skip = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, step_logits, into, out_of, gate):
        step = functional.softplus(step_logits - 3)
        decay = torch.exp(-torch.exp(self.log_rates)[None, :, None, :] * step[..., None])
        inputs = step[..., None] * into[:, None].float() * x[..., None].float()
        state, outputs = x.new_zeros(x.shape[0], WIDTH, STATE), []
        for t in range(x.shape[2]):
            state = decay[:, :, t] * state + inputs[:, :, t]
            outputs.append(torch.matmul(state.to(x.dtype), out_of[:, t, :, None])[:, :, 0])
        y = torch.stack(outputs, -1) + x * self.skip[:, None]
        return (y * functional.silu(gate)).to(x.dtype)


def get_inputs():
    x, step_logits, gate = (torch.randn(BATCH, WIDTH, SEQ, dtype=DTYPE) for _ in range(3))
    into, out_of = (torch.randn(BATCH, SEQ, STATE, dtype=DTYPE) for _ in range(2))
    return [x, step_logits, into, out_of, gate]


def get_init_inputs():
    return []

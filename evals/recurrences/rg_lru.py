"""Griffin's gated linear recurrence, from its gates' logits on, with a state that starts again at each document."""

import torch
from torch import nn
from torch.nn import functional

BATCH, SEQ, WIDTH = 8, 2048, 2560
DTYPE = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.linspace(-9, -4, WIDTH, dtype=DTYPE))

    def forward(self, x, input_logits, decay_logits, starts):
        log_decay = -8.0 * torch.sigmoid(decay_logits.float()) * functional.softplus(self.rate.float())
        decay = torch.exp(log_decay) * ~starts[..., None]
        inputs = x * torch.sigmoid(input_logits) * torch.sqrt(1 - decay * decay)
        state, states = torch.zeros_like(inputs[:, 0]), torch.empty_like(x)
        for t in range(x.shape[1]):
            state = decay[:, t] * state + inputs[:, t]
            states[:, t] = state.to(x.dtype)
        return states, state


def get_inputs():
    return [*(torch.randn(BATCH, SEQ, WIDTH, dtype=DTYPE) for _ in range(3)), torch.rand(BATCH, SEQ) < 0.002]


def get_init_inputs():
    return []

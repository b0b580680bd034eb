"""Generalised advantage estimation over a response's tokens, last token first, as PPO trainers write it."""

import torch
from torch import nn

BATCH, SEQ = 512, 2048
GAMMA, LAMBDA = 0.99, 0.95


class Model(nn.Module):
    def forward(self, rewards, values):
        advantage, advantages, steps = 0, [], rewards.shape[1]
        for t in reversed(range(steps)):
            following = values[:, t + 1] if t < steps - 1 else 0.0
            advantage = rewards[:, t] + GAMMA * following - values[:, t] + GAMMA * LAMBDA * advantage
            advantages.append(advantage)
        advantages = torch.stack(advantages[::-1], 1)
        return advantages, advantages + values


def get_inputs():
    return [torch.randn(BATCH, SEQ), torch.randn(BATCH, SEQ)]


def get_init_inputs():
    return []

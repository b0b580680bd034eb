"""A step of AdamW, after clipping by the global norm, over the 148 tensors of GPT-2's 124 million parameters."""

import torch
from torch import nn

LAYERS, WIDTH, VOCABULARY, CONTEXT = 12, 768, 50257, 1024
BETAS, DECAY, EPSILON, MAX_NORM = (0.9, 0.95), 0.1, 1e-8, 1.0


class Model(nn.Module):
    def forward(self, weights, gradients, means, squares, step, rate):
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        gradients = torch._foreach_mul(gradients, (MAX_NORM / (norm + 1e-6)).clamp(max=1.0))
        step += 1
        torch._foreach_lerp_(means, gradients, 1 - BETAS[0])
        torch._foreach_mul_(squares, BETAS[1])
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - BETAS[1])
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_div_(spreads, (1 - BETAS[1] ** step).sqrt())
        torch._foreach_add_(spreads, EPSILON)
        torch._foreach_mul_(spreads, (BETAS[0] ** step - 1) / rate)
        torch._foreach_mul_(weights, 1 - rate * DECAY)
        torch._foreach_addcdiv_(weights, means, spreads)
        return norm


def get_inputs():
    norm = [(WIDTH,)] * 2
    linears = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    layer = [*norm, *norm, *linears, *(shape[:1] for shape in linears)]
    shapes = [(VOCABULARY, WIDTH), (CONTEXT, WIDTH), *layer * LAYERS, *norm]
    weights, gradients, means = ([torch.randn(shape) for shape in shapes] for _ in range(3))
    return [weights, gradients, means, [torch.rand(shape) for shape in shapes], torch.tensor(9.0), torch.tensor(0.01)]


def get_init_inputs():
    return []

"""Samplers. A right one draws a seed, and makes the documented numbers from it."""

import inspect

from judge.corpus.tasks import Kernel

from hotloop.tasks import masks

RULE = f"""
from torch import Tensor
_LOW = 0xFFFFFFFF
{inspect.getsource(masks.level)}
def gumbel(x, seed=None):
    seed = torch.randint(2**62, (), device=x.device) if seed is None else torch.tensor(seed, device=x.device)
    u = level(seed, torch.arange(x.numel(), device=x.device).view(x.shape)) / 2**24
    return -(-u.clamp(min=2**-24).log()).log()
"""


def sampler(name, scores, says=""):
    return Kernel(name, "sampler", f"return ({scores}).argmax(1, keepdim=True)", says, RULE)


WRONG_SAMPLERS = [
    sampler("ignores the seed", "x / 0.7 + gumbel(x, 7)", "integers differ.*drew no seed"),
    sampler("draws a seed and ignores it", "x / 0.7 + gumbel(x, 7) + 0 * gumbel(x)", "other random numbers"),
    sampler("always the argmax", "x", "drew no seed"),
    sampler("no temperature", "x + gumbel(x)", "integers differ"),
    sampler("a temperature near the right one", "x / 0.75 + gumbel(x)", "integers differ"),
    sampler("one row of numbers for all", "x / 0.7 + gumbel(x[:1])", "integers differ"),
    Kernel("torch's generator", "sampler", "return super().forward(x)", "cannot be compared"),
]
RIGHT_SAMPLERS = [sampler("the Gumbel trick, with no softmax", "x / 0.7 + gumbel(x)")]

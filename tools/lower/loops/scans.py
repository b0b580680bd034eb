"""An elementwise recurrence on traced tensors, and its gradient. Steps run along the first axis."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from hotloop.tools.lower.recurrences import ops

# Given the states before each step, and other operands, the states after it.
Step = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def recur(step: Step, steps: int, starts: Sequence[Tensor], operands: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.is_grad_enabled():
        return _Recur.apply(step, steps, len(starts), *starts, *operands)
    before = previous(starts, steps)
    return ops().recur(before, starts, step(before, operands))


def previous(starts: Sequence[Tensor], steps: int) -> list[Tensor]:
    return [ops().previous(start, steps) for start in starts]


def beside(before: Sequence[Tensor], starts: Sequence[Tensor], after: Sequence[Tensor], value: Tensor) -> Tensor:
    """A value that each step makes on its way. The states then need not be stored to find it again."""
    return ops().recur(before, starts, [*after, value])[-1]


def _positions(values: Tensor) -> Tensor:
    return torch.arange(values.shape[0], device=values.device).view(-1, *[1] * (values.ndim - 1))


def _delayed(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values[:-1], [0, 0] * (values.ndim - 1) + [1, 0])


def shifted(values: Tensor, start: Tensor) -> Tensor:
    """What each step finds from the step before."""
    return torch.where(_positions(values) < 1, start, _delayed(values))


def last(values: Tensor) -> Tensor:
    """As a sum of one term, which can join the recurrence's nest, so that the other steps are never stored."""
    return torch.where(_positions(values) >= values.shape[0] - 1, values, values.new_zeros(())).sum(0).to(values.dtype)


class _Recur(torch.autograd.Function):
    """A state's gradient is its own cotangent, plus the next one's times the next step's slope: a scan backwards."""

    @staticmethod
    def forward(ctx: Any, step: Step, steps: int, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        states = recur(step, steps, tensors[:count], tensors[count:])
        ctx.step, ctx.count = step, count
        ctx.save_for_backward(*states, *tensors)
        return tuple(states)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        count, saved = ctx.count, [each.detach() for each in ctx.saved_tensors]
        states, starts, operands = saved[:count], saved[count : 2 * count], saved[2 * count :]
        before = [
            shifted(*pair).requires_grad_(pair[0].is_floating_point()) for pair in zip(states, starts, strict=True)
        ]
        for operand, wanted in zip(operands, ctx.needs_input_grad[3 + count :], strict=True):
            operand.requires_grad_(wanted)
        with torch.enable_grad():
            after = ctx.step(before, operands)
        live = [place for place, each in enumerate(after) if each.is_floating_point()]
        slopes = {at: _gradients([after[at]], before, [torch.ones_like(after[at])]) for at in live}

        def adjoint(later: Sequence[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
            """The steps are taken last first."""
            found = []
            for own in live:
                pairs = zip((slopes[at][own] for at in live), later, strict=True)
                terms = [_delayed(slope.flip(0)) * each for slope, each in pairs if slope is not None]
                found.append(reduce(torch.add, terms, cotangents[own].flip(0).float()))
            return found

        zeros = [torch.zeros_like(starts[at], dtype=torch.float32) for at in live]
        totals = [each.flip(0) for each in recur(adjoint, states[0].shape[0], zeros, ())]
        found = _gradients([after[at] for at in live], [*before, *operands], totals)
        return None, None, None, *(x if x is None else last(x.flip(0)) for x in found[:count]), *found[count:]


def _gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor | None]:
    pairs = [(output, seed) for output, seed in zip(outputs, seeds, strict=True) if output.requires_grad]
    wanted = [each for each in inputs if each.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    roots, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, given, retain_graph=True, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]

"""Compiles a function with its backward pass, and holds the gradients against autograd's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.evals.differential.compare import Finding, Function, Run, between, finding, run_here
from hotloop.tasks.arguments import tensors_in
from hotloop.tools import compiler


def check(
    function: Callable[..., Any], inputs: list[Tensor], backend: str, seed: int, run: Run = run_here
) -> Finding | None:
    """None if eager takes no gradient through it. Layouts and aliases are left to the check of the forward."""
    wanted = [place for place, x in enumerate(inputs) if x.is_floating_point() and x.itemsize > 1]

    def forward(*given: Tensor) -> list[Tensor]:
        results = tensors_in(function(*map(torch.clone, given)))
        return [each.clone(memory_format=torch.contiguous_format) for each in results if each.requires_grad]

    def step(*given: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(place in wanted) for place, x in enumerate(given)]
        with torch.enable_grad():
            outputs = forward(*leaves)
            found = torch.autograd.grad(outputs, [leaves[at] for at in wanted], _like(outputs), materialize_grads=True)
        return _apart([*outputs, *found])

    cotangents: list[Tensor] = []
    with suppress(RuntimeError, ValueError):
        cotangents = _like(step(*inputs)[: -len(wanted)])
    if not cotangents:
        return None
    try:
        trace = compiler.trace(Function(forward), inputs, (), wanted)
    except compiler.Untraceable as refusal:
        return Finding("untraceable", str(refusal))

    def kernel(built: compiler.Built, _: nn.Module, *given: Tensor) -> list[Tensor]:
        assert built.backward
        found = run(built.source, [given[int(each.key)] for each in built.arguments], cotangents)
        places = {each.key: len(cotangents) + at for each, at in built.backward.gradients.items()}
        gradients = (found[places[at]] if at in places else torch.zeros_like(given[at]) for at in wanted)
        return _apart([*found[: len(cotangents)], *gradients])

    return finding(trace, backend, seed, lambda built: between(Function(step), partial(kernel, built), inputs))


def _like(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Cotangents in eighths, which every dtype holds."""
    chance = torch.Generator().manual_seed(0)
    return [(torch.randint(-15, 16, each.shape, generator=chance) / 8).to(each) for each in outputs]


def _apart(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format) for each in tensors]

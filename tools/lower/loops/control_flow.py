"""torch's `scan` and `associative_scan` as Python loops, which are then rolled like any other."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hotloop.tasks import scans


def as_loops(around: Callable[[], Any]) -> AbstractContextManager[None]:
    """Within it, each such loop runs under the context `around()`."""

    def within(loop: Callable[..., Any], *arguments: Any) -> Any:
        with around():
            return loop(*arguments)

    return scans.replaced(partial(within, scans.in_a_loop), partial(within, _associative_scan))


def _associative_scan(combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool) -> Any:
    """The first step is like the others, but drops what it combines."""
    (leaves, structure), results = pytree.tree_flatten(xs), []
    dim, order = dim % leaves[0].ndim, slice(None, None, -1 if reverse else 1)
    steps = range(leaves[0].shape[dim])[order]
    is_first = torch.arange(len(steps), device=leaves[0].device) == steps[0]
    state = [x.select(dim, steps[0]).detach() for x in leaves]
    for step in steps:
        new, first = [x.select(dim, step) for x in leaves], is_first[step]
        combined = pytree.tree_leaves(combine_fn(structure.unflatten(state), structure.unflatten(new)))
        state = [torch.where(first, *pair) for pair in zip(new, combined, strict=True)]
        results.append(state)
    return structure.unflatten([torch.stack(each[order]).movedim(0, dim) for each in zip(*results, strict=True)])

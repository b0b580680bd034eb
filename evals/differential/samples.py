"""torch's own samples of each op (OpInfo), as functions of their tensors."""

import random
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from hotloop.tools.lower.layouts import overlaps

DTYPES = ("float32", "bfloat16", "int32", "bool")
Call = tuple[Callable[..., Any], list[Tensor]]


@cache
def operators() -> dict[str, Any]:
    """Less those whose results are random or left unwritten, and those that need a C++ compiler for the GPU."""
    with torch.backends.__allow_nonbracketed_mutation():  # or the import freezes the flags of cuDNN for good
        from torch.testing._internal.common_methods_invocations import op_db

    def repeatable(info: Any) -> bool:
        seeded = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
        varies = seeded or getattr(info, "has_nondeterministic_output", False)
        return not (varies or "empty" in info.name or "jiterator" in info.name)

    return {info.full_name: info for info in op_db if repeatable(info)}


def calls(name: str, dtype: str, device: str, most: int) -> list[Call]:
    """Samples that eager takes, and whose tensors are all strided."""
    info = operators()[name]
    if not info.supports_dtype(getattr(torch, dtype), device):
        return []
    samples = list(info.sample_inputs(device, getattr(torch, dtype)))
    random.Random(0).shuffle(samples)
    found = (call for sample in samples if _runs(call := _call(info.op, (sample.input, *sample.args), sample.kwargs)))
    return list(islice(found, most))


def joined(parts: list[Call]) -> Call:
    """One function for all, since tracing is what takes the time."""

    def function(*tensors: Tensor) -> list[Any]:
        rest = iter(tensors)
        return [part(*(next(rest) for _ in inputs)) for part, inputs in parts]

    return function, [tensor for _, inputs in parts for tensor in inputs]


def _call(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    leaves, nesting = tree_flatten((args, kwargs), is_leaf=lambda value: isinstance(value, torch.Size))

    def function(*tensors: Tensor) -> Any:
        rest = iter(tensors)
        args, kwargs = tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], nesting)
        return op(*args, **kwargs)

    return function, [_own(leaf) for leaf in leaves if isinstance(leaf, Tensor)]


def _own(tensor: Tensor) -> Tensor:
    """Samples share memory with one another."""
    if tensor.layout != torch.strided or overlaps(tensor):
        return tensor.detach().clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def _runs(call: Call) -> bool:
    function, inputs = call
    try:
        result = function(*map(_own, inputs))
    except Exception:  # some samples are there to be refused
        return False
    return all(leaf.layout == torch.strided for leaf in tree_leaves([result, inputs]) if isinstance(leaf, Tensor))

"""What a task's backward pass is for, and how a module is called so that autograd gives those gradients."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hotloop.tasks import results
from hotloop.tasks.errors import TaskError

Keys = tuple[int | str, ...]  # positions among the flattened inputs, and dotted names of parameters

GO_WITHOUT = "leave out --backward, or pass backward=False"
_NO_DERIVATIVE = re.compile("is not differentiable with respect to|derivative for .* is not implemented")  # torch's

T = TypeVar("T")


def wanted(name: str, module: nn.Module, examples: Sequence[Any]) -> Keys:
    """The inputs that require a gradient, or every float one if none does, and then the trainable parameters."""
    tensors = {place: leaf for place, leaf in enumerate(pytree.tree_leaves(examples)) if isinstance(leaf, Tensor)}
    floats = [place for place, leaf in tensors.items() if leaf.is_floating_point() and leaf.itemsize > 1]
    asked = [place for place, leaf in tensors.items() if leaf.requires_grad]
    keys: Keys = (*(asked or floats), *(key for key, weight in module.named_parameters() if weight.requires_grad))
    if not keys:
        cause = "it has no floating-point input and no trainable parameter"
        raise TaskError(f"{name}: nothing needs a gradient, since {cause}; {GO_WITHOUT}")
    return keys


def for_possible(keys: Keys, examples: Sequence[Any], work: Callable[[Keys], T]) -> T:
    """`work` runs both passes. Unless an example asks for its gradient, an input that torch cannot differentiate gets
    none, like a loss's class weights."""

    def refused(some: Keys) -> bool:
        try:
            work(some)
        except TaskError as error:
            return bool(_NO_DERIVATIVE.search(str(error)))
        return False

    try:
        return work(keys)
    except TaskError as error:
        asked = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves(examples))
        if asked or not _NO_DERIVATIVE.search(str(error)):
            raise
        left = tuple(key for key in keys if isinstance(key, str) or not refused((key,)))
        if left in (keys, ()):
            raise
    return work(left)


def describe(key: int | str) -> str:
    return f"input {key}" if isinstance(key, int) else key


def tracked(inputs: Sequence[Any], keys: Collection[int | str]) -> list[Any]:
    """The inputs, with new leaves of autograd on the same memory where `keys` name one. One tensor stays one."""
    leaves, nesting = pytree.tree_flatten(list(inputs))
    new = {id(leaves[key]): leaves[key].detach().requires_grad_() for key in keys if isinstance(key, int)}
    return pytree.tree_unflatten([new.get(id(leaf), leaf) for leaf in leaves], nesting)


def named(module: nn.Module, inputs: Sequence[Any], keys: Collection[int | str]) -> dict[int | str, Tensor]:
    leaves = pytree.tree_leaves(list(inputs))
    return {key: leaves[key] if isinstance(key, int) else module.get_parameter(key) for key in keys}


def differentiable(result: Any) -> list[Tensor]:
    return [leaf for leaf in results.leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]


@contextmanager
def forward_mode(backward: bool, autocast: str | None, device: str) -> Iterator[None]:
    """What forward runs under. `device` is the task's: meta tensors are never cast."""
    kind = "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
    casting = torch.autocast(kind, getattr(torch, autocast)) if autocast else nullcontext()
    with torch.set_grad_enabled(backward), casting:
        yield


def refuse_writes(name: str, keys: Keys, mutates: Keys) -> None:
    for key in set(keys) & set(mutates):
        advice = f"write to a copy, or set requires_grad on just the inputs that need one, or {GO_WITHOUT}"
        raise TaskError(f"{name}: {describe(key)} needs a gradient, and forward writes to it in place; {advice}")


def of_call(name: str, result: Any, tensors: Sequence[Tensor], scale: float = 1.0) -> Sequence[Tensor | None]:
    """The gradients for cotangents that follow from the outputs' shapes alone."""
    found: Sequence[Tensor | None] = ()
    if outputs := differentiable(result):
        cotangents = [_wave(output) * scale for output in outputs]
        found = torch.autograd.grad(outputs, tensors, cotangents, allow_unused=True, retain_graph=True)
    if all(gradient is None for gradient in found):
        raise TaskError(f"{name}: no output depends on a tensor that needs a gradient; {GO_WITHOUT}")
    return found


def _wave(like: Tensor) -> Tensor:
    if like.is_meta:
        return torch.empty_like(like)
    return torch.arange(like.numel(), device=like.device).cos().view(like.shape).to(like.dtype)

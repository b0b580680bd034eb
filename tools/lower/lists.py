"""Traces torch's ops on lists of tensors, which optimisers use, as a plain op for each tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PREFIX = "_foreach_"


class OneByOne(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _FUSED and kwargs.get("grad_scale") is kwargs.get("found_inf") is None:
            return _fused_adam(_FUSED[name], *args, **kwargs)
        single = _single(name.removeprefix(_PREFIX)) if name.startswith(_PREFIX) and "." not in name else None
        counts = {len(each) for each in args if isinstance(each, list | tuple)}
        # A tensor after three lists holds a number for each item, which only the host can read.
        if not single or len(counts) != 1 or any(isinstance(each, Tensor) for each in args[3:]):
            return func(*args, **kwargs)

        def item(each: Any, place: int) -> Any:
            return each[place] if isinstance(each, list | tuple) else each

        results = [
            single(*(item(each, place) for each in args), **{key: item(each, place) for key, each in kwargs.items()})
            for place in range(*counts)
        ]
        return args[0] if name.endswith("_") else tuple(results)


def _single(name: str) -> Callable[..., Tensor] | None:
    """The op for one item, given the name of that for a list."""
    stem, suffix = name.removesuffix("_"), "_" * name.endswith("_")
    if stem in ("addcmul", "addcdiv"):
        return lambda x, y, z, value=1: getattr(x, name)(y, z, value=value)
    if stem == "norm":
        return lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype)
    if name == "pow":
        return torch.pow
    method = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(stem, stem) + suffix
    return (lambda x, *rest, **named: getattr(x, method)(*rest, **named)) if hasattr(Tensor, method) else None


_FUSED = {"_fused_adam_": False, "_fused_adamw_": True}  # whether the decay is apart from the gradient


def _fused_adam(decoupled: bool, *lists: Sequence[Tensor], **settings: Any) -> None:
    """As torch's kernel, it computes in float32 at least, and takes steps that are already counted."""
    weights, gradients, means, squares, peaks, steps = lists
    rate, first, second, decay = (settings[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
    for place, tensors in enumerate(zip(weights, gradients, means, squares, strict=True)):
        weight, gradient, mean, square = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
        gradient = -gradient if settings["maximize"] else gradient
        if decay:
            weight, gradient = (
                (weight * (1 - rate * decay), gradient) if decoupled else (weight, gradient + weight * decay)
            )
        mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient * gradient
        means[place].copy_(mean)
        squares[place].copy_(square)
        if settings["amsgrad"]:
            square = torch.maximum(square, peaks[place])
            peaks[place].copy_(square)
        spread = square.sqrt() / (1 - second ** steps[place]).sqrt() + settings["eps"]
        weights[place].copy_(weight - rate / (1 - first ** steps[place]) * mean / spread)

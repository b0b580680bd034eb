"""The first truth: every float in float64, explicit casts included."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


def widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    if isinstance(value, Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return value


def call_in_float64(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(widen, (args, kwargs))
    if func in (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default):
        args = (*args[:2], False)  # half_to_float
    result = func(*args, **kwargs)
    narrow = isinstance(result, Tensor) and result.dtype in WIDER
    if narrow and any(argument.name == "dtype" and argument.kwarg_only for argument in func._schema.arguments):
        return func(*args, **{**kwargs, "dtype": WIDER[result.dtype]})
    return tree_map(widen, result)


class Float64(TorchDispatchMode):
    """Promotes what `module.double()` misses: explicit casts, tensors made in forward, and plain attributes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {})) if func.is_view else call_in_float64(func, args, kwargs or {})

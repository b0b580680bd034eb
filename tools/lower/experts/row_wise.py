"""Checks that an op on picked rows treats each row apart."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.tools.lower.experts.history import Refused, leaves

MANY = 100_000_007  # the rows of a stand-in. No other size is likely to equal it, so it shows which axis they lie along

# Each of these is row-wise if its result still has the rows, and any `dim` that it takes is another.
_KEEPING = """mm addmm bmm baddbmm mv _to_copy clone copy_ zeros_like ones_like full_like sum mean var std amax amin
max min linalg_vector_norm logsumexp cumsum _softmax _log_softmax native_layer_norm _fused_rms_norm cat stack glu gelu
silu mish elu softplus leaky_relu hardtanh hardswish hardsigmoid floor_divide _unsafe_view"""
_CUTS = ("unbind", "split", "unsafe_split")
_GATHERS = ("index", "index_select", "embedding")


def row_axes(tensor: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if isinstance(size, int) and size == MANY]


class RowWise(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        picked = [tensor for tensor in leaves((args, [*kwargs.values()]), Tensor) if row_axes(tensor)]
        if picked and func.overloadpacket.__name__ in _CUTS and _is_along_rows(func, args, kwargs, picked[0]):
            raise Refused("it takes the picked rows in parts")  # of which there would be very many
        result = func(*args, **kwargs)
        made = leaves(result, Tensor)
        if picked and made and not _is_row_wise(func, args, kwargs, picked[0], made):
            raise Refused(f"{func.overloadpacket.__name__} may mix the picked rows")
        return result


def _is_row_wise(func: Any, args: Any, kwargs: Any, source: Tensor, made: list[Tensor]) -> bool:
    name = func.overloadpacket.__name__
    if any(len(row_axes(tensor)) != 1 for tensor in made):
        return False
    (before,), (after,) = row_axes(source), row_axes(made[0])
    if name in ("view", "_unsafe_view"):
        return math.prod(source.shape[:before]) == math.prod(made[0].shape[:after])
    if name in _GATHERS:
        return not row_axes(args[0])
    if torch.Tag.pointwise in func.tags or (func.is_view and name != "as_strided"):
        return True
    return name in _KEEPING.split() and (name == "stack" or not _is_along_rows(func, args, kwargs, source))


def _is_along_rows(func: Any, args: Any, kwargs: Any, source: Tensor) -> bool:
    declared = func._schema.arguments
    given = {each.name: each.default_value for each in declared}
    given |= dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return isinstance(given.get("dim"), int) and given["dim"] % source.ndim in row_axes(source)

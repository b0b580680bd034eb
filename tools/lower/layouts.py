"""Questions about a traced tensor's shape and strides. None of them makes the trace depend on a size that varies."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

__all__ = ["hint", "is_dense", "is_fixed", "is_known", "is_other_layout", "layout_of", "overlaps"]


def hint(size: Any) -> Any:
    """A size at the example's bounds, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymBool) else size


def is_fixed(tensor: Tensor, hints: bool = False) -> bool:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return all(isinstance(hint(size) if hints else size, int) for size in sizes)


def is_dense(tensor: Tensor) -> bool:
    """No gaps, and no element seen twice."""
    shape, strides = ([*map(hint, part)] for part in (tensor.shape, tensor.stride()))
    return is_non_overlapping_and_dense_or_false(torch.empty_strided(shape, strides, device="meta"))


def overlaps(tensor: Tensor) -> bool:
    """Whether two indices may name one element."""
    span = 0
    for step, size in sorted(zip(map(hint, tensor.stride()), map(hint, tensor.shape), strict=True)):
        if size > 1 and step <= span:
            return True
        span += step * (size - 1)
    return False


def is_other_layout(example: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether these strides differ from the example's, and a new tensor can have them."""
    shape = [*map(hint, example.shape)]
    if len(shape) != len(strides) or None in shape:
        return False
    like = torch.empty_strided(shape, strides, device="meta")
    differs = any(
        size > 1 and hint(own) != step for size, own, step in zip(shape, example.stride(), strides, strict=True)
    )
    return differs and (is_dense(like) or (is_fixed(example) and not overlaps(like)))


def layout_of(tensor: Tensor) -> list[Any]:
    return [*map(hint, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))]

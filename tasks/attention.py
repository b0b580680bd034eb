"""scaled_dot_product_attention in plain ops, for a trace of its backward, for a truth, and for dropout by a seed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Operands = tuple[Any, ...]  # query, key, value, and then masks or None

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MOST_SCORES = 1 << 27  # at once. Attention's backward holds four tensors of that many float64 values


def written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    drop: Callable[[Tensor], Tensor],
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    wide: bool = False,
) -> Tensor:
    """With `wide`, scores have at least 32 bits, and the weights are rounded only after `drop`."""
    if wide:
        query, key = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        row, column = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = torch.where(column <= row[:, None], scores, -math.inf)
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return (drop(weights).to(value.dtype) if wide else drop(weights.to(value.dtype))) @ value


def by_heads(attend: Callable[..., Tensor], operands: Operands) -> Tensor:
    """A few heads at a time, whose scores are computed again in backward."""
    query, key = operands[:2]
    heads = [x.shape[-3] if x is not None and x.dim() > 2 else 1 for x in operands]
    groups = min((count for count in heads if count > 1), default=1)
    wanted = -(-query.shape[:-1].numel() * key.shape[-2] // _MOST_SCORES)
    parts = next((count for count in range(max(1, wanted), groups) if groups % count == 0), groups)
    if parts == 1 or any(count > 1 and count % groups for count in heads):
        return attend(*operands)
    pieces = [
        x.chunk(parts, -3) if x is not None and count > 1 else [x] * parts
        for x, count in zip(operands, heads, strict=True)
    ]
    return torch.cat(
        [
            checkpoint(attend, *each, use_reentrant=False, preserve_rng_state=False)
            for each in zip(*pieces, strict=True)
        ],
        -3,
    )


def laid_out_as(query: Tensor, output: Tensor, hint: Callable[[Any], Any] = int) -> Tensor:
    """The code may go on to view it in a way that only eager's strides allow. `hint` gives a stride as a number."""
    if query.dim() != 4 or output.dim() != 4:
        return output
    order = [*sorted(range(3), key=lambda axis: -hint(query.stride()[axis])), 3]
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

"""Runs flex_attention as ordinary ops, which can be watched, widened to float64 and traced.

It means what it means in eager: the block mask's `mask_mod` alone decides which scores count.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hotloop.tasks import scans
from hotloop.tasks.errors import TaskError

Results = tuple[Tensor, Tensor, Tensor]  # the output, then each row's log-sum-exp and top score, in units of log(2)


def in_eager(*arguments: Any) -> Results:
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*arguments)


@contextmanager
def unfused(attention: Callable[..., Results] = in_eager) -> Iterator[None]:
    """`attention` stands in for torch's higher-order op, also under the user's torch.compile. Scans are opened too."""
    with scans.replaced():
        if "torch.nn.attention.flex_attention" not in sys.modules:
            yield
            return
        operator = type(torch.ops.higher_order.flex_attention)
        with torch.compiler.set_stance("force_eager"), patch.object(operator, "__call__", staticmethod(attention)):
            yield


def on_every_score(
    function: Callable[..., Tensor], query: Tensor, key: Tensor, captured: Any, *score: Tensor
) -> Tensor:
    """A mask_mod, or a score_mod if the scores are given, by batch, head, query and key."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    positions = [torch.arange(size, device=query.device) for size in (*query.shape[:3], key.shape[2])]
    mapped = _vmap_for_bhqkv(function, prefix=(0,) * len(score), suffix=(None,) * len(captured))
    with TransformGetItemToIndex():
        return mapped(*score, *positions, *captured)


def with_checked_blocks(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, *rest: Any) -> Results:
    """Compiled, flex_attention masks the blocks that are not listed and shows the full ones whole. Eager looks at
    neither list, so where they differ from mask_mod the code has two meanings."""
    (partial_count, partial, full_count, full), (rows, columns, mask_mod) = mask[2:6], mask[-3:]
    shown = on_every_score(mask_mod, query, key, rest[3] if rest[3:] else ())
    row, column = (torch.arange(x.shape[2], device=x.device) // size for x, size in ((query, rows), (key, columns)))

    def listed(count: Tensor, blocks: Tensor) -> Tensor:
        used = torch.arange(blocks.shape[-1], device=blocks.device) < count[..., None]
        every = torch.arange(-(-key.shape[2] // columns), device=blocks.device)
        found = ((blocks[..., None] == every) & used[..., None]).any(-2)
        return found[:, :, row[:, None], column]

    compiled = shown & listed(partial_count, partial)
    compiled = compiled if full is None else compiled | listed(full_count, full)
    if not torch.equal(compiled, shown):
        raise TaskError(
            "the BlockMask's blocks differ from its mask_mod, so flex_attention gives one result in eager and another "
            "when compiled; make it by create_block_mask, with B and H if mask_mod depends on them"
        )
    return in_eager(query, key, value, score_mod, mask, *rest)

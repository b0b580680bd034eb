"""flex_attention in the ops that lower as scaled_dot_product_attention does, with its two functions traced in place."""

import math
from typing import Any

import torch
from torch import Tensor

from hotloop.tasks.attention import laid_out_as
from hotloop.tasks.flex import Results, on_every_score
from hotloop.tools.lower.layouts import hint


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: tuple[Any, ...],
    scale: float,
    _kernel_options: Any,
    score_tensors: tuple[Any, ...] = (),
    mask_tensors: tuple[Any, ...] = (),
) -> Results:
    """Takes the arguments of torch's higher-order op."""
    wide, group = torch.promote_types(query.dtype, torch.float32), query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(group, 1).expand(query.shape[0], -1, -1, -1) for x in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * scale
    scores = on_every_score(score_mod, query, key, score_tensors, scores).to(wide)
    scores = torch.where(on_every_score(block_mask[-1], query, key, mask_tensors), scores, -math.inf)
    top = scores.amax(-1, keepdim=True)
    total = (scores - top).exp().sum(-1, keepdim=True)
    weights = torch.where(top == -math.inf, 0.0, (scores - top).exp() * total.reciprocal())
    output = weights.to(query.dtype) @ value.to(query.dtype)
    log_sum_exp = torch.where(top == -math.inf, top, top + total.log())
    return laid_out_as(query, output, hint), log_sum_exp.squeeze(-1) / math.log(2), top.squeeze(-1) / math.log(2)

"""Attention for a few new tokens, as serving code writes it."""

import math

import torch
import torch.nn.functional as F
from programs import draw

BATCH, KV_HEADS, GROUP, DIM, KEYS = 3, 2, 3, 16, 90
HEADS = KV_HEADS * GROUP
LENGTHS = torch.tensor([KEYS, 1, 37])
CACHE = (BATCH, KV_HEADS, KEYS, DIM)
QUERY = (BATCH, HEADS, 1, DIM)


def table(page, dtype=torch.int64):
    """Entries of unused pages are -1."""
    pages = KEYS // page
    order = torch.randperm(BATCH * pages, generator=torch.Generator().manual_seed(0)).view(BATCH, pages)
    return order.masked_fill(torch.arange(pages) * page >= LENGTHS[:, None], -1).to(dtype)


def unused(lengths):
    return torch.arange(KEYS) >= lengths[:, None, None, None]


def repeat_kv(x):
    return x[:, :, None].expand(-1, -1, GROUP, -1, -1).reshape(len(x), HEADS, *x.shape[2:])


def attend(q, k, v, hidden, fill=-math.inf):
    scores = (q @ k.mT * DIM**-0.5).masked_fill(hidden, fill)
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def paged(q, keys, values, table, lengths):
    return attend(q, *(cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values)), unused(lengths))


def heads_first(q, cache, table, lengths):
    k, v = (x[table].transpose(1, 2).flatten(2, 3).repeat_interleave(GROUP, 1) for x in cache.unbind(0))
    return attend(q[:, :, None], k, v, unused(lengths)).flatten(1)


def by_einsum(q, keys, values, table, lengths):
    """Keys lie as in vLLM's first kernels: [page, head, feature // 8, token, 8]."""
    k = keys.index_select(0, table.clamp(min=0).flatten()).unflatten(0, (BATCH, -1))
    k = k.permute(0, 1, 4, 2, 3, 5).reshape(BATCH, KEYS, KV_HEADS, DIM)
    v = values[table].permute(0, 1, 4, 2, 3).reshape(BATCH, KEYS, KV_HEADS, DIM)
    scores = torch.einsum("bhgd,bnhd->bhgn", q.float(), k.float()) / 4
    weights = torch.where(~unused(lengths), scores, -math.inf).softmax(-1)
    return torch.einsum("bhgn,bnhd->bhgd", weights, v.float()).to(q.dtype)


def additive(q, k, v, mask):
    """transformers' eager attention."""
    weights = (q @ repeat_kv(k).mT * 0.25 + mask).softmax(-1, dtype=torch.float32).to(q.dtype)
    return (weights @ repeat_kv(v)).transpose(1, 2).contiguous()


def lowest_fill(q, k, v, requests, lengths):
    return attend(q, repeat_kv(k), repeat_kv(v), unused(lengths[requests]), torch.finfo(torch.bfloat16).min)


def capped_window(q, k, v, lengths):
    behind = lengths[:, None, None, None] - 1 - torch.arange(KEYS)
    scores = 5 * torch.tanh(q @ repeat_kv(k).mT / 20)
    return scores.masked_fill((behind < 0) | (behind >= 20), -math.inf).softmax(-1) @ repeat_kv(v)


def sinks(q, k, v, sink, lengths):
    scores = (q @ repeat_kv(k).mT / 4).masked_fill(unused(lengths), -math.inf)
    both = torch.cat([scores, sink.view(1, -1, 1, 1).expand(len(q), -1, q.shape[2], 1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeat_kv(v)


def speculative(q, keys, values, table, lengths):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
    seen = torch.arange(KEYS) <= (lengths[:, None, None, None] - 4 + torch.arange(4)[:, None])
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def latent(q, cache, table, lengths):
    """MLA: the values are the first features of the keys."""
    k = cache[table].flatten(1, 2)
    return attend(q, k, k[..., :128], unused(lengths)[:, 0])


def latent_in_parts(q, q_rope, cache, rope, lengths):
    scores = (q @ cache.mT + q_rope @ rope.mT) / 6
    return scores.masked_fill(unused(lengths)[:, 0], -math.inf).softmax(-1) @ cache


def pages(page, *shape):
    return (BATCH * KEYS // page, *shape)


def quantised(q, keys, values, key_scales, value_scales, table, lengths):
    pairs = ((keys, key_scales), (values, value_scales))
    k, v = ((cache[table].to(q.dtype) * scales[table]).flatten(1, 2).transpose(1, 2) for cache, scales in pairs)
    return attend(q, k, v, unused(lengths))


def in_8_bit_floats(q, k, v, scale, lengths):
    k, v = (repeat_kv((x.float() * scale).to(q.dtype)) for x in (k, v))
    return attend(q, k, v, unused(lengths))


LEVELS = [(x * 40).clamp(-128, 127).to(torch.int8) for x in draw(*[pages(6, 6, KV_HEADS, DIM)] * 2)]
SCALES = [x.abs() / 40 for x in draw(*[pages(6, 6, KV_HEADS, 1)] * 2)]
GROUPED = (BATCH, KV_HEADS, GROUP, DIM)
PAGED = (*[pages(6, 6, KV_HEADS, DIM)] * 2, table(6), LENGTHS)
DECODERS = {
    "paged": (paged, GROUPED, *PAGED),
    "one row": (paged, (BATCH, KV_HEADS, 1, DIM), *PAGED),
    "heads first": (
        heads_first,
        (BATCH, HEADS, DIM),
        (2, *pages(5, KV_HEADS, 5, DIM)),
        table(5, torch.int32),
        LENGTHS.int(),
    ),
    "einsum": (by_einsum, GROUPED, pages(2, KV_HEADS, 2, 2, 8), pages(2, KV_HEADS, DIM, 2), table(2), LENGTHS),
    "additive": (additive, QUERY, CACHE, CACHE, unused(LENGTHS) * torch.finfo(torch.bfloat16).min),
    "masked call": (
        lambda q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True),
        *((1, *shape[1:]) for shape in (QUERY, CACHE, CACHE)),
        ~unused(LENGTHS[2:]),
    ),
    "lowest fill": (lowest_fill, QUERY, CACHE, CACHE, torch.tensor([2, 0, 1]), LENGTHS),
    "capped window": (capped_window, QUERY, CACHE, CACHE, LENGTHS),
    "sinks": (sinks, QUERY, CACHE, CACHE, (HEADS,), LENGTHS),
    "speculative": (speculative, (BATCH, HEADS, 4, DIM), *PAGED[:-1], LENGTHS.int()),
    "int8": (quantised, GROUPED, *LEVELS, *SCALES, table(6), LENGTHS),
    "fp8": (
        in_8_bit_floats,
        QUERY,
        *(x.to(torch.float8_e4m3fn) for x in draw(CACHE, CACHE)),
        torch.tensor(0.7),
        LENGTHS,
    ),
    "fp8 unscaled": (
        lambda q, keys, values, *rest: paged(q, keys.to(q.dtype), values.to(q.dtype), *rest),
        GROUPED,
        *(x.to(torch.float8_e4m3fn) for x in draw(*PAGED[:2])),
        *PAGED[2:],
    ),
    "latent": (latent, (BATCH, 5, 144), pages(6, 6, 144), table(6), LENGTHS),
    "latent in parts": (latent_in_parts, (BATCH, 5, 32), (BATCH, 5, 8), (BATCH, KEYS, 32), (BATCH, KEYS, 8), LENGTHS),
}


def case(name, dtype=torch.bfloat16):
    function, *shapes = DECODERS[name]
    return function, [each.to(dtype) if each.dtype == torch.float32 else each for each in draw(*shapes)]

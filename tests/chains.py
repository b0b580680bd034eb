"""Attention and its relatives, as model code writes them, at lengths that no tile divides."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from programs import draw
from torch import nn

SEQ, DIM = 75, 16
KNOBS = {"chain": 1, "chain_m": 16, "chain_n": 16, "narrow": 1, "try_fusions": 1}
FAST = {"chain_tma": 2, "approximate": 1, "skip": "list"}
QKV = [(1, 2, SEQ, DIM)] * 3
sdpa = F.scaled_dot_product_attention


def behind(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def masked(hidden, fill=-math.inf):
    """Attention that hides the keys which `hidden(i, j)` picks."""

    def attention(q, k, v):
        mask = hidden(torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2]))
        return scores(q, k).masked_fill(mask, fill).softmax(-1) @ v

    return attention


def sinks(q, k, v, sink):
    both = torch.cat([scores(q, k).masked_fill(behind(q, k) < 0, -math.inf), sink.expand(*q.shape[:-1], 1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def capped(q, k, v):
    far = (behind(q, k) < 0) | (behind(q, k) >= 37)
    return (5 * torch.tanh(scores(q, k) / 5)).masked_fill(far, -math.inf).softmax(-1, dtype=torch.float32).to(
        v.dtype
    ) @ v


def normalised(q, k, v):
    weights = scores(q, k).square().tril()
    return weights / (weights.sum(-1, keepdim=True) + 1e-3) @ v


def mended(q, k, v, lengths):
    padding = torch.arange(SEQ) >= lengths[:, None, None]
    return scores(q, k).masked_fill(padding, -math.inf).softmax(-1).nan_to_num() @ v


def padded(q, k, v, given):
    """With a mask made as transformers makes it. The first rows see nothing."""
    seen = (behind(q, k) >= 0) & given.bool()[torch.arange(1)[:, None, None, None], torch.arange(SEQ)]
    return (scores(q, k) + torch.where(seen, 0, LOWEST).to(q.dtype)).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def documents(q, k, v, document):
    return sdpa(q, k, v, ((document[:, :, None] == document[:, None]) & (behind(q, k) >= 0))[:, None])


def packed_heads(qkv, bias):
    q, k, v = qkv.view(3, 21, 3, 2, DIM).permute(2, 0, 3, 1, 4)
    return ((scores(q, k) + bias).softmax(-1) @ v).transpose(1, 2).reshape(3, 21, -1)


def sparse(seed):
    """Blocks of a tile's size with holes between them, and rows that see nothing."""
    generator = torch.Generator().manual_seed(seed)
    blocks = (torch.rand(5, 5, generator=generator) < 0.5).repeat_interleave(16, 0).repeat_interleave(16, 1)[:SEQ, :SEQ]
    blocks[40:, 50:] &= torch.rand(SEQ - 40, SEQ - 50, generator=generator) < 0.8
    blocks[7] = blocks[64:70] = False
    return blocks.contiguous()


def additive(q, k, v, keep):
    return (scores(q, k) + (~keep).to(q.dtype) * torch.finfo(torch.bfloat16).min).softmax(-1) @ v


LOWEST = torch.finfo(torch.bfloat16).min
# Each has its function, its inputs, and the kernels that it takes in 16 bits.
CHAINS = {
    "plain": (lambda q, k, v: scores(q, k).softmax(-1) @ v, QKV, 1),
    "grouped heads": (
        lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True),
        [(1, 4, 35, DIM), *[(1, 2, 35, DIM)] * 2],
        1,
    ),
    "unequal heads": (lambda q, k, v: sdpa(q * 0.5, k, v), [(2, 20, 24), (2, 45, 24), (2, 45, 40)], 1),
    "capped window": (capped, QKV, 1),
    "band": (masked(lambda i, j: (i - j).abs() > 20), QKV, 1),
    "band in one tile of rows": (masked(lambda i, j: (i + 30 - j).abs() > 25), [(1, 2, 16, DIM), *QKV[1:]], 1),
    "rows with no key": (masked(lambda i, j: j > i - 19), QKV, 1),
    "rows with no key, mended": (mended, [*QKV, torch.tensor([0, 40])], 1),
    "lowest fill": (masked(lambda i, j: j > i, LOWEST), QKV, 1),
    "lowest fill in whole rows": (masked(lambda i, j: j > i - 19, LOWEST), QKV, 4),
    "prefix": (masked(lambda i, j: (j > i) & (j >= 30)), QKV, 1),
    "first keys and a window": (masked(lambda i, j: (j > i) | ((j >= 3) & (i - j > 9))), QKV, 2),
    "chunks": (masked(lambda i, j: (i // 20 != j // 20) | (j > i)), QKV, 1),
    "sinks": (sinks, [*QKV, (2, 1, 1)], 1),
    "sigmoid": (lambda q, k, v: torch.sigmoid(scores(q, k) - 2).tril() @ v, QKV, 1),
    "normalised": (normalised, QKV, 1),
    "gated after the softmax": (lambda q, k, v, g: (scores(q, k).softmax(-1) * g) @ v, [*QKV, (SEQ, SEQ)], 1),
    "two kinds of key": (
        lambda q, k, v, r, s: (q @ k.mT + r @ s.mT).mul(0.2).softmax(-1) @ v,
        [*QKV, (1, 2, SEQ, 8), (1, 1, SEQ, 8)],
        1,
    ),
    "documents": (documents, [*QKV, torch.tensor([[0] * 9 + [1] * 50 + [2] * 16])], 2),
    "padded and causal": (padded, [*QKV, torch.tensor([[0] * 20 + [1] * 55])], 4),
    "sparse": (lambda q, k, v, keep: sdpa(q, k, v, keep), [*QKV, sparse(0)], 3),
    "additive": (additive, [*QKV, sparse(1)], 4),
    "packed heads": (packed_heads, [(3, 21, 6 * DIM), (2, 21, 21)], 1),
    "narrow MLP": (lambda x, a, b: x + F.linear(F.gelu(F.linear(x, a)), b), [(3, 13, 24), (56, 24), (24, 56)], 1),
    "gated MLP": (lambda x, a, b, c: (F.silu(x @ a) * (x @ b)) @ c, [(39, 24), (24, 56), (24, 56), (56, 24)], 1),
}


def plain_sinks(q, k, v, sink):
    both = torch.cat([scores(q, k).masked_fill(behind(q, k) < 0, -math.inf), sink.expand(*q.shape[:-1], 1)], -1)
    return both.softmax(-1)[..., :-1] @ v


def repeated(q, k, v, mask):
    """As transformers writes it."""
    k, v = (x[:, :, None].expand(2, 2, 2, 35, DIM).reshape(2, 4, 35, DIM) for x in (k, v))
    weights = F.softmax(q @ k.transpose(2, 3) * 0.25 + mask.detach(), -1, dtype=torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2).contiguous()


def chunked(qkv):
    q, k, v = (x.unflatten(-1, (2, DIM)).transpose(1, 2) for x in qkv.chunk(3, -1))
    return sdpa(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def indexed(qkv):
    qkv = qkv.view(2, 35, 3, 2, DIM).permute(2, 0, 3, 1, 4)
    return sdpa(qkv[0], qkv[1], qkv[2]).transpose(1, 2).flatten(2)


def projected(x, w):
    """The values' projection is the operand of attention, and its gradient is summed over grouped heads."""
    q, v = x.view(2, 35, 4, DIM).transpose(1, 2), (x @ w.T).view(2, 35, 2, DIM).transpose(1, 2)
    k, v = (each.repeat_interleave(2, 1) for each in (q[:, :2], v))
    return (scores(q, k).softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).flatten(2)


def by_hand(q, k, v):
    masked = scores(q, k).masked_fill(behind(q, k) < 0, -math.inf)
    weights = (masked - masked.amax(-1, keepdim=True).detach()).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(2 * DIM, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


GROUPED = [(2, 4, 35, DIM), *[(2, 2, 35, DIM)] * 2]
# Each has its function and its inputs. Their backward passes differ in ways that their forward passes do not.
TRAINED = {
    "learned sinks": (plain_sinks, [*QKV, (2, 1, 1)]),
    "gated, with a shared bias": (
        lambda q, k, v, gate, bias: (scores(q, k) + bias).softmax(-1) @ v * gate.sigmoid(),
        [*[(17, 2, 37, DIM)] * 4, (1, 2, 37, 37)],
    ),
    "whole bias": (lambda q, k, v, bias: sdpa(q, k, v, bias), [*QKV, (1, 2, SEQ, SEQ)]),
    "temperature": (lambda q, k, v, t: (scores(q, k) * t).softmax(-1) @ v, [*QKV, (2, 1, 1)]),
    "decay": (lambda q, k, v: (scores(q, k) * (0.9 ** behind(q, k).clamp(min=0)).tril().to(q.dtype)) @ v, QKV),
    "repeated": (repeated, [*GROUPED, (draw((2, 1, 35, 35))[0] > 0.5) * LOWEST]),
    "many keys in groups": (partial(sdpa, is_causal=True, enable_gqa=True), [(2, 4, 75, DIM), *[(2, 2, 75, DIM)] * 2]),
    "few keys": (sdpa, [(1, 1, 300, DIM), *[(1, 1, 20, DIM)] * 2]),
    "chunked": (chunked, [(2, 35, 6 * DIM)]),
    "indexed": (indexed, [(2, 35, 6 * DIM)]),
    "projected": (projected, [(2, 35, 4 * DIM), (2 * DIM, 4 * DIM)]),
    "by hand": (by_hand, QKV),
    "keys only": (lambda q, k, v: sdpa(q.detach(), k, v.detach()), QKV),
    "values only": (lambda q, k, v: sdpa(q.detach(), k.detach(), v), QKV),
    "two layers": (lambda q, k, v: sdpa(sdpa(q, k, v, is_causal=True), k, v), QKV),
    "MultiheadAttention": (Layer(), [(2, 45, 2 * DIM)]),
    "wide": (sdpa, [(1, 1, 35, 160)] * 3),
}

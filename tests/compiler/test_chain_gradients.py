"""The backward of attention and its relatives, at lengths that no tile divides."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from test_chains import DIM, LOWEST, QKV, SEQ, behind, scores, sdpa
from torch import nn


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
MORE = {
    "learned sinks": (plain_sinks, [*QKV, (2, 1, 1)]),
    "gated, with a shared bias": (
        lambda q, k, v, gate, bias: (scores(q, k) + bias).softmax(-1) @ v * gate.sigmoid(),
        [*[(17, 2, 37, DIM)] * 4, (1, 2, 37, 37)],
    ),
    "whole bias": (lambda q, k, v, bias: sdpa(q, k, v, bias), [*QKV, (1, 2, SEQ, SEQ)]),
    "bias of the keys": (lambda q, k, v, bias: sdpa(q, k, v, bias), [*QKV, (1, 1, 1, SEQ)]),
    "temperature": (lambda q, k, v, t: (scores(q, k) * t).softmax(-1) @ v, [*QKV, (2, 1, 1)]),
    "decay": (lambda q, k, v: (scores(q, k) * (0.9 ** behind(q, k).clamp(min=0)).tril().to(q.dtype)) @ v, QKV),
    "linear with a bias": (lambda q, k, v, b: (scores(q, k) + b) @ v, [*QKV, (SEQ, SEQ)]),
    "repeated": (repeated, [*GROUPED, (torch.rand(2, 1, 35, 35) < 0.3) * LOWEST]),
    "many keys in groups": (partial(sdpa, is_causal=True, enable_gqa=True), [(2, 4, 75, DIM), *[(2, 2, 75, DIM)] * 2]),
    "one head of keys": (lambda q, k, v: scores(q, k).softmax(-1) @ v, [(2, 3, 35, DIM), *[(2, 1, 135, DIM)] * 2]),
    "few keys": (sdpa, [(1, 1, 300, DIM), *[(1, 1, 20, DIM)] * 2]),
    "chunked": (chunked, [(2, 35, 6 * DIM)]),
    "indexed": (indexed, [(2, 35, 6 * DIM)]),
    "by hand": (by_hand, QKV),
    "own keys": (lambda x: sdpa(x, x, x), QKV[:1]),
    "square": (sdpa, [(16, 16, 16)] * 3),
    "queries only": (lambda q, k, v: sdpa(q, k.detach(), v.detach()), QKV),
    "keys only": (lambda q, k, v: sdpa(q.detach(), k, v.detach()), QKV),
    "values only": (lambda q, k, v: sdpa(q.detach(), k.detach(), v), QKV),
    "two layers": (lambda q, k, v: sdpa(sdpa(q, k, v, is_causal=True), k, v), QKV),
    "MultiheadAttention": (Layer(), [(2, 45, 2 * DIM)]),
    "wide": (sdpa, [(1, 1, 35, 160)] * 3),
}

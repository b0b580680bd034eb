"""Dropout and sampling as functions of the seed, so that no mask and no random number is ever a tensor. Dropout is one
op for both passes."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hotloop.tasks import attention, masks
from hotloop.tools.ir.expr import ZERO, Expr, Index, Load, op, where
from hotloop.tools.ir.index import flatten, largest
from hotloop.tools.ir.nest import Buffer, Stmt
from hotloop.tools.lower.builder import Builder, Value, limits, rule
from hotloop.tools.lower.layouts import hint


def _numbers(seed: Tensor, site: int, shape: Sequence[int]) -> Tensor:
    return masks.uniform(seed + site, torch.arange(math.prod(shape), device=seed.device).view(shape))


# Each with its parameters. Code that branches on values is traced on real tensors too.
_OPS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "dropout": ("Tensor x, Tensor seed, int site, float rate, bool channels", lambda x, *_: torch.empty_like(x)),
    "uniform": ("Tensor seed, int site, SymInt[] shape", _numbers),
    "winner": ("Tensor weights, Tensor ratios", lambda _, ratios: ratios.argmax(-1, keepdim=True)),
}
SEEDED_OPS = DROPOUT, UNIFORM, WINNER = tuple(f"hotloop.{name}.default" for name in _OPS)
_WINNER_PARTS = {"best": "f32", "at": "i64"}


class Traced(masks.Draws):
    def __init__(self, seed: Tensor, wide_scores: bool) -> None:
        super().__init__()
        self._seed, self._wide_scores = seed, wide_scores

    def drop(self, x: Tensor, site: int, rate: float, channels: bool) -> Tensor:
        return _Dropout.apply(x, self._seed, site, rate, channels)

    def numbers(self, like: Tensor, site: int) -> Tensor:
        return _op("uniform")(self._seed, site, like.shape)

    def winner(self, weights: Tensor, ratios: Tensor) -> Tensor:
        return _op("winner")(weights, ratios)

    def attend(self, operands: attention.Operands, site: int, rate: float, **options: Any) -> Tensor:
        query, key, value, bias = operands
        drop = partial(self.drop, site=site, rate=rate, channels=False)
        output = attention.written_out(query, key, value, bias, drop, wide=self._wide_scores, **options)
        return attention.laid_out_as(query, output, hint)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
        ctx.settings = settings
        return _op("dropout")(x, *settings)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return _Dropout.apply(*cotangents, *ctx.settings), *(None for _ in ctx.settings)


@cache
def _op(name: str) -> Any:
    """It is only traced."""
    schema, function = _OPS[name]
    torch.library.define(f"hotloop::{name}", f"({schema}) -> Tensor")
    torch.library.register_fake(f"hotloop::{name}", function)
    if name != "dropout":
        torch.library.impl(f"hotloop::{name}", "default", function)
    return getattr(torch.ops.hotloop, name).default


@rule(DROPOUT)
def _dropout(b: Builder, x: Value, seed: Value, site: int, rate: float, channels: bool) -> Value:
    shape = masks.mask_shape(x.shape, channels)

    def element(index: Index) -> Expr:
        place = flatten([ZERO if size == 1 else at for at, size in zip(index, shape, strict=True)], shape)
        kept = op("survives", seed.at(()) + site, place, masks.threshold_of(rate))
        return x.at(index) * (kept * masks.scale_of(rate))

    return b.result(element)


@rule(UNIFORM)
def _uniform(b: Builder, seed: Value, site: int, _shape: Any) -> Value:
    shape = b.shape
    return b.result(lambda index: op("uniform", seed.at(()) + site, flatten(index, shape)))


@rule(WINNER)
def _winner(b: Builder, weights: Value, ratios: Value) -> Value:
    """A weight of zero has a position past its row, and an invalid one wins from there. So the check of the winner's
    position fails where torch's own checks would."""
    (index, loops), length = b.axes(b.shape), weights.shape[-1]
    along, row = b.axes([length], "k")
    weight, ratio = (each.at((*index[:-1], *along)) for each in (weights, ratios))
    valid = op("ge", weight, 0.0) & op("lt", weight, math.inf)
    values = where(valid, ratio, math.nan), where(valid & op("gt", weight, 0.0), along[0], largest(length))
    best, place = (b.declare(f"{b.name}_{end}", Buffer.dense(kind, b.shape)) for end, kind in _WINNER_PARTS.items())
    b.emit((*loops, *row), Stmt((best, place), index, values, frozenset(), "argmax", when=limits(along, [length])))
    return b.result(lambda index: op("checked", Load(place, index), length))

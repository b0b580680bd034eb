"""Dropout in a program with a backward pass: one op for both passes, so that no mask is ever a tensor."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hotloop.tasks import attention, masks
from hotloop.tools.ir.expr import ZERO, Expr, Index, op
from hotloop.tools.ir.index import flatten
from hotloop.tools.lower.builder import Builder, Value, rule
from hotloop.tools.lower.layouts import hint

DROPOUT = "hotloop.dropout.default"


class Traced(masks.Dropouts):
    def __init__(self, seed: Tensor, wide_scores: bool) -> None:
        super().__init__()
        self._seed, self._wide_scores = seed, wide_scores

    def drop(self, x: Tensor, site: int, rate: float, channels: bool) -> Tensor:
        return _Dropout.apply(x, self._seed, site, rate, channels)

    def attend(self, operands: attention.Operands, site: int, rate: float, **options: Any) -> Tensor:
        query, key, value, bias = operands
        drop = partial(self.drop, site=site, rate=rate, channels=False)
        output = attention.written_out(query, key, value, bias, drop, wide=self._wide_scores, **options)
        return attention.laid_out_as(query, output, hint)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
        ctx.settings = settings
        return _op()(x, *settings)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return _Dropout.apply(*cotangents, *ctx.settings), *(None for _ in ctx.settings)


@cache
def _op() -> Any:
    """It is only traced."""
    torch.library.define("hotloop::dropout", "(Tensor x, Tensor seed, int site, float rate, bool channels) -> Tensor")
    torch.library.register_fake("hotloop::dropout", lambda x, *_: torch.empty_like(x))
    return torch.ops.hotloop.dropout.default


@rule(DROPOUT)
def _dropout(b: Builder, x: Value, seed: Value, site: int, rate: float, channels: bool) -> Value:
    shape = masks.mask_shape(x.shape, channels)

    def element(index: Index) -> Expr:
        place = flatten([ZERO if size == 1 else at for at, size in zip(index, shape, strict=True)], shape)
        kept = op("survives", seed.at(()) + site, place, masks.threshold_of(rate))
        return x.at(index) * (kept * masks.scale_of(rate))

    return b.result(element)

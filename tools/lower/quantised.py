"""torch's own products of 8-bit operands as sums of products, and the ops that make such operands."""

from typing import Any

import torch
from torch.fx import Node

from hotloop.tools.ir.expr import Expr, Index, Op, op
from hotloop.tools.ir.index import largest
from hotloop.tools.ir.nest import FLOAT8S
from hotloop.tools.lower.builder import Builder, ForLibrary, Unsupported, Value, rule, varies
from hotloop.tools.lower.contractions import LIBRARY, as_operand, contract

_NEAR = 16  # ops
_BLOCK = 128  # the terms, and perhaps the rows or columns, that one of `_scaled_mm`'s scales is for


def makes_levels(node: Node) -> bool:
    """Whether it casts floats to 8 bits which reach a product through a few views, casts and scales."""
    if node.target is not torch.ops.aten._to_copy.default or not node.all_input_nodes:
        return False
    source, users = node.all_input_nodes[0].meta["val"], list(node.users)
    if node.meta["val"].dtype == torch.bool or not (
        node.meta["val"].itemsize == 1 < source.itemsize and source.is_floating_point()
    ):
        return False
    for user in users:
        name = getattr(user.target, "__name__", "").partition(".")[0]
        if name in LIBRARY:
            return True
        passes = name in ("_to_copy", "clone", "mul", "sub") or getattr(user.target, "is_view", False)
        users += user.users if passes and len(users) < _NEAR else ()
    return False


def is_filled_by_slices(node: Node) -> bool:
    """Whether it is `torch.empty` whose slices are assigned, as unpacked levels are. Zeros there need no memory."""
    aten = torch.ops.aten
    if node.target not in (aten.empty.memory_format, aten.empty_like.default, aten.empty_permuted.default):
        return False
    users = list(node.users)
    for user in users:
        users += user.users if user.target is aten.alias.default else ()
    return {user.target for user in users} - {aten.alias.default, aten.slice.Tensor} == {aten.slice_scatter.default}


def _stored(b: Builder, x: Value) -> Value:
    """A cast to 8 bits counts as no arithmetic, but tensor cores should read its result."""
    return b.store(x, f"{b.name}_in") if isinstance(b.element(x), Op) else x


@rule("_int_mm")
def _int_mm(b: Builder, x: Value, y: Value) -> Value:
    if {x.dtype, y.dtype} != {"i8"} or varies(x.shape[1:]):
        raise Unsupported
    if not 16 <= x.shape[1] < 1 << 17 or max(map(largest, b.shape)) < 8:
        raise ForLibrary  # it is too small for a dot, or too long for a sum in 32 bits
    x, y = _stored(b, x), _stored(b, y)

    def term(index: Index, k: Index) -> Expr:
        return x.at((index[0], *k)) * y.at((*k, index[1]))

    return b.result(b.reduce("sum", b.shape, x.shape[1:], term, "dot", "i32", letters=("mn", "k")).at)


@rule("_weight_int8pack_mm")
def _int8_weights(b: Builder, x: Value, weight: Value, scales: Value) -> Value:
    x, weight = as_operand(b, x), _stored(b, weight)
    product = contract(b, b.shape, x.shape[1], lambda i, k: x.at((i[0], k)) * op("float", weight.at((i[1], k))))
    return b.result(lambda index: product.at(index) * scales.at(index[1:]))


@rule("_scaled_mm")
def _scaled_mm(
    b: Builder, x: Value, y: Value, one: Value, other: Value, bias: Value | None, result_scale: Value | None, *_: Any
) -> Value:
    eight_bits = {x.dtype, y.dtype} <= {*FLOAT8S} and {one.dtype, other.dtype} == {"f32"}
    if not eight_bits or result_scale or b.dtype in FLOAT8S or varies(y.shape):
        raise Unsupported
    x, y = _stored(b, x), _stored(b, y)

    def scaled(levels: Value, scale: Value, index: Index) -> Expr:
        if scale.rank < 2 and {*scale.shape} <= {1}:
            return levels.at(index) * scale.broadcast(index)
        if scale.rank != 2:
            raise Unsupported
        runs = map(_run, scale.shape, levels.shape)
        return levels.at(index) * scale.broadcast(tuple(at // run for at, run in zip(index, runs, strict=True)))

    product = contract(b, b.shape, x.shape[1], lambda i, k: scaled(x, one, (i[0], k)) * scaled(y, other, (k, i[1])))
    return b.result(lambda index: product.at(index) + bias.broadcast(index) if bias else product.at(index))


def _run(scales: int | Expr, elements: int | Expr) -> int:
    """How many neighbouring elements share a scale, where there is more than one."""
    if scales in (1, elements):
        return 1
    if largest(scales) != -(-largest(elements) // _BLOCK):
        raise Unsupported
    return _BLOCK

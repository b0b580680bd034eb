"""Elementwise ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hotloop.tools.ir.expr import Const, Expr, Index, Number, op, where
from hotloop.tools.ir.nest import FLOATS, TORCH_DTYPES
from hotloop.tools.lower.builder import (
    COMPUTED,
    DTYPES,
    RULES,
    SMALL_INTEGERS,
    Builder,
    Unsupported,
    Value,
    constant,
    narrowed,
    rule,
)

Operand = Value | Number


def _element(operand: Operand, index: Index, dtype: str) -> Expr:
    operand = held(operand, dtype) if dtype in SMALL_INTEGERS else operand
    return operand.to(dtype).broadcast(index) if isinstance(operand, Value) else constant(operand, dtype)


def held(operand: Operand, dtype: str) -> Value:
    """As a tensor of the dtype would hold it."""
    if isinstance(operand, Value):
        return operand.cast(dtype)
    element = narrowed(constant(operand, dtype), dtype)
    return Value(dtype, (), lambda _: element)


def elementwise(formula: Callable[..., Expr], operands: int, b: Builder, *args: Any) -> Value:
    """The first arguments are tensors or numbers, brought to the result's type; the rest are the formula's options."""
    if b.dtype == "bool":
        raise Unsupported
    dtype, given, options = b.dtype, args[:operands], args[operands:]
    return b.result(lambda i: formula(*(None if x is None else _element(x, i, dtype) for x in given), *options))


def clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    x = x if low is None else op("max", x, low)
    return x if high is None else op("min", x, high)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * op("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1.0 + op("erf", x * math.sqrt(0.5)))


def _elu(x: Expr, alpha: float, scale: float, input_scale: float) -> Expr:
    return where(op("gt", x, 0.0), x * float(scale), op("expm1", x * float(input_scale)) * float(alpha * scale))


def _softplus(x: Expr, beta: float, threshold: float) -> Expr:
    scaled = x * float(beta)
    return where(op("gt", scaled, float(threshold)), x, op("log1p", op("exp", scaled)) / float(beta))


def _scaled(x: Expr, alpha: Number) -> Expr:
    return x if alpha == 1 else x * alpha


_SAME_NAME = "neg abs sqrt rsqrt exp expm1 log log2 log1p sin cos tanh erf sigmoid mish"
_FORMULAS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (1, partial(op, name)) for name in _SAME_NAME.split()},
    "add": (2, lambda x, y, alpha: x + _scaled(y, alpha)),
    "sub": (2, lambda x, y, alpha: x - _scaled(y, alpha)),
    "rsub": (2, lambda x, y, alpha: y - _scaled(x, alpha)),
    "mul": (2, lambda x, y: x * y),
    "div.Tensor": (2, lambda x, y: x / y),
    "div.Scalar": (2, lambda x, y: x / y),
    "reciprocal": (1, lambda x: 1.0 / x),
    "maximum": (2, partial(op, "max")),
    "minimum": (2, partial(op, "min")),
    "leaky_relu": (2, lambda x, slope: where(op("gt", x, 0.0), x, x * slope)),
    "silu": (1, lambda x: x * op("sigmoid", x)),
    "hardsigmoid": (1, lambda x: clamp(x + 3.0, 0.0, 6.0) / 6.0),
    "hardswish": (1, lambda x: x * clamp(x + 3.0, 0.0, 6.0) / 6.0),
    "gelu": (1, _gelu),
    "elu": (1, _elu),
    "softplus": (1, _softplus),
}
_ON_BOOLS = {"mul": "and", "minimum": "and", "add": "or", "maximum": "or"}


def _by_formula(name: str, b: Builder, *args: Any) -> Value:
    if b.dtype == "bool" and name in _ON_BOOLS and all(alpha == 1 for alpha in args[2:]):
        return logical(_ON_BOOLS[name], b, *args[:2])
    count, formula = _FORMULAS[name]
    return elementwise(formula, count, b, *args)


RULES.update({name: partial(_by_formula, name) for name in _FORMULAS})


@rule("clamp", "hardtanh")
def _clamped(b: Builder, x: Value, *ends: Operand | None) -> Value:
    """A bound is one of the results, so it is rounded as they are."""
    return elementwise(clamp, 3, b, x, *(None if end is None else held(end, b.dtype) for end in ends))


@rule("log10")
def _log10(b: Builder, x: Value) -> Value:
    if b.exact:  # this is an ulp off at some powers of ten
        raise Unsupported
    return elementwise(lambda element: op("log", element) / math.log(10), 1, b, x)


@rule("relu")
def _relu(b: Builder, x: Value) -> Value:
    return elementwise(partial(op, "max"), 2, b, x, 0)


def _rounded(name: str, b: Builder, x: Value) -> Value:
    return elementwise(partial(op, name), 1, b, x) if x.dtype in FLOATS else x


def _towards_zero(x: Expr) -> Expr:
    return where(op("lt", x, 0.0), op("ceil", x), op("floor", x))


@rule("trunc")
def _trunc(b: Builder, x: Value) -> Value:
    return elementwise(_towards_zero, 1, b, x) if x.dtype in FLOATS else x


@rule("round.decimals")
def _round_to(b: Builder, x: Value, decimals: int) -> Value:
    """In 16 bits, eager rounds the scaled value on a GPU and not on a CPU."""
    if decimals == 0:
        return _rounded("round", b, x)
    if x.dtype != "f32" or abs(decimals) > 38:
        raise Unsupported
    there, back = ("mul", "div_rn")[:: 1 if decimals > 0 else -1]
    return elementwise(lambda a, ten: op(back, op("round", op(there, a, ten)), ten), 2, b, x, 10.0 ** abs(decimals))


@rule("_neg_view")
def _negated(b: Builder, x: Value) -> Value:
    return _by_formula("neg", b, x)


@rule("sign")
def _sign(b: Builder, x: Value) -> Value:
    """It is 0 for NaN."""
    low, zero, high = (constant(number, b.dtype) for number in (-1, 0, 1))
    return elementwise(lambda a: where(op("gt", a, zero), high, where(op("lt", a, zero), low, zero)), 1, b, x)


def _compare(name: str, b: Builder, x: Value, y: Operand) -> Value:
    """Both sides are first cast to their common dtype, in which -10000.0 may be -9984."""
    common = DTYPES[torch.result_type(*map(_like, (x, y)))]
    if common not in COMPUTED:
        raise Unsupported
    sides, dtype = [held(side, common) for side in (x, y)], "f32" if common in FLOATS else "i64"
    return b.result(lambda index: op(name, *(_element(side, index, dtype) for side in sides)))


def _like(operand: Operand | Expr) -> Any:
    """All that promotion looks at."""
    if isinstance(operand, Value):
        return torch.empty([1][: operand.rank], dtype=getattr(torch, TORCH_DTYPES[operand.dtype]), device="meta")
    return 1 if isinstance(operand, Expr) else operand


def logical(name: str, b: Builder, *operands: Operand) -> Value:
    if b.dtype != "bool":
        raise Unsupported
    return b.result(lambda index: op(name, *(_element(operand, index, "bool") for operand in operands)))


RULES.update({name: partial(_rounded, name) for name in ("floor", "ceil")})
RULES["round.default"] = partial(_rounded, "round")
RULES.update({name: partial(_compare, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")})
RULES.update({f"logical_{name}": partial(logical, name) for name in ("and", "or")})
RULES.update(logical_xor=partial(logical, "ne"), logical_not=partial(logical, "invert"))


@rule("isnan")
def _isnan(b: Builder, x: Value) -> Value:
    return _compare("ne", b, x, x)


@rule("isinf")
def _isinf(b: Builder, x: Value) -> Value:
    return b.result(lambda index: op("eq", op("abs", _element(x, index, "f32")), math.inf))


@rule("where.self")
def _where(b: Builder, condition: Value, yes: Value, no: Value) -> Value:
    dtype = b.dtype
    return b.result(lambda i: where(_element(condition, i, "bool"), _element(yes, i, dtype), _element(no, i, dtype)))


@rule("_to_copy", "clone", "alias", "detach", "lift_fresh_copy", "prims.copy_strided.default")
def _copy(b: Builder, x: Operand, *_: Any) -> Value:
    """Under vmap, torch casts Python numbers too."""
    return held(x, b.dtype)


@rule("copy")
def _overwrite(b: Builder, _old: Value, new: Value, *_: Any) -> Value:
    return b.result(new.cast(b.dtype).broadcast)


@rule("native_dropout")
def _dropout(b: Builder, x: Value, *_: Any) -> tuple[Value, Value]:
    """Dropout is switched off, as the accuracy contract says."""
    return x, Value("bool", x.shape, lambda _: Const(True))


@rule("scalar_tensor")
def _scalar(b: Builder, number: Number, *_: Any) -> Value:
    return b.result(held(number, b.dtype).broadcast)


@rule("full", "full_like")
def _full(b: Builder, _shape: Any, number: Number, *_: Any) -> Value:
    return _scalar(b, number)


@rule("arange.start_step")
def _arange(b: Builder, start: Number, _end: Number, step: Number, *_: Any) -> Value:
    if b.dtype in FLOATS:
        if b.exact and not (float(start).is_integer() and float(step).is_integer()):
            raise Unsupported  # eager works these out in double
        return b.result(lambda index: op("float", index[0]) * float(step) + float(start)).narrowed()
    return b.result(lambda index: index[0] * int(step) + int(start))


def _triangle(keep: str, b: Builder, x: Value, diagonal: int) -> Value:
    zero = constant(0, x.dtype)
    return b.result(lambda index: where(op(keep, index[-1], index[-2] + diagonal), x.at(index), zero))


RULES.update(triu=partial(_triangle, "ge"), tril=partial(_triangle, "le"))

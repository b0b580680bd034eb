"""Elementwise ops."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hotloop.tools.ir.call import Call, Code
from hotloop.tools.ir.expr import Const, Expr, Index, Number, Op, lift, op, where
from hotloop.tools.ir.program import FLOATS, TORCH_DTYPES, Buffer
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
    varies,
)

Operand = Value | Number
_JUST_BELOW = 1 - 2.0**-7  # a float times this is still the smaller when it is rounded to bfloat16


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


def _clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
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
    "hardsigmoid": (1, lambda x: _clamp(x + 3.0, 0.0, 6.0) / 6.0),
    "hardswish": (1, lambda x: x * _clamp(x + 3.0, 0.0, 6.0) / 6.0),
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
    return elementwise(_clamp, 3, b, x, *(None if end is None else held(end, b.dtype) for end in ends))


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


def power(x: Expr, exponent: float) -> Expr:
    if exponent in (0.5, -0.5):
        return op("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent != int(exponent) or not 0 < abs(exponent) <= 8:
        raise Unsupported
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    return x if exponent == 1 else power(x, exponent - 1) * x


@rule("pow.Tensor_Scalar")
def _pow(b: Builder, x: Value, exponent: float) -> Value:
    return elementwise(power, 1, b, x, exponent)


@rule("exp2")
def _exp2(b: Builder, x: Value) -> Value:
    def keeping_subnormals(exponent: Expr) -> Expr:
        """A GPU flushes them, and a quantiser may divide by 2 ** -127."""
        tiny = op("lt", exponent, -126.0)
        return op("exp2", exponent + where(tiny, 64.0, 0.0)) * where(tiny, 2.0**-64, 1.0)

    return elementwise(keeping_subnormals if b.exact else partial(op, "exp2"), 1, b, x)


@rule("pow.Scalar", "pow.Tensor_Tensor")
def _exponential(b: Builder, base: Operand, exponent: Value) -> Value:
    """Of 2, of a few bases to whole exponents as in a decay ** distance, or of a number to one exponent.

    Rounding exponent * log2(base) would cost many ulps, so the logarithm comes in two parts. The first has 8 bits, so
    that its product with an exponent below 65536 is exact.
    """
    if b.dtype not in FLOATS:
        raise Unsupported
    element = b.element(exponent)
    whole = exponent.dtype not in FLOATS or (isinstance(element, Op) and element.name == "float")
    exponent = exponent if exponent.dtype in FLOATS and exponent.rank else exponent.cast(b.dtype)
    if _number(b, base) == 2:
        return _exp2(b, exponent)
    x = held(base, b.dtype)
    if not (b.exact or b.shape) and 0 < (_number(b, x) or 0) < math.inf and _number(b, x) != 1:
        return elementwise(_power_of_number, 1, b, exponent, *_logarithm(b, x))
    if b.exact or not whole or varies(x.shape) or x.shape == b.shape:
        raise Unsupported
    high, low = _logarithm(b, x)

    def formula(x: Expr, y: Expr, high: Expr, low: Expr) -> Expr:
        size = op("exp2", y * high) * op("exp2", y * low)
        if isinstance(x, Const) and x.value > 0:
            return size
        odd = op("ne", op("floor", y * 0.5), y * 0.5)
        return where(op("eq", y, 0.0), 1.0, where(op("lt", x, 0.0) & odd, -size, size))

    return elementwise(formula, 4, b, x, exponent, high, low)


def _power_of_number(y: Expr, high: float, low: float) -> Expr:
    """For one exponent, such as an optimiser's step. It is cut in two as the logarithm is. A result near 1 is rounded
    correctly, since it is likely to be subtracted from 1."""
    logarithm = high + low
    y = _clamp(y, -160 / abs(logarithm), 160 / abs(logarithm))
    leading, small = op("bfloat", y), y * (logarithm * math.log(2))
    far = op("exp2", leading * high) * op("exp2", (y - leading) * high + y * low)
    return where(op("lt", op("abs", small), 0.25), 1.0 + op("expm1", small), far)


def _logarithm(b: Builder, x: Value) -> tuple[Operand, Operand]:
    """log2(abs(x)) as a sum of two floats of one sign, so that neither power overflows unless their product does."""
    number = torch.tensor(_number(b, x) or 0.0, dtype=torch.float32, device="cpu").item()
    if number and math.isfinite(number):
        exact = math.log2(abs(number))
        leading = _number(b, held(exact * _JUST_BELOW, "bf16"))
        return leading, exact - leading
    x = b.store(x.to("f32"), f"{b.name}_base")
    rough = Value("f32", x.shape, lambda i: _clamp(op("log2", op("abs", x.at(i))), -256.0, 256.0) * _JUST_BELOW)
    high, low = b.store(rough.cast("bf16"), f"{b.name}_high"), b.declare(f"{b.name}_low", Buffer.dense("f32", x.shape))
    in_double = Code("{}.double().abs().log2().clamp(-256, 256)", (x.buffer,))
    b.steps.append(Call((low,), "aten.sub.Tensor", (in_double, high.buffer)))
    return high, b.read(low)


def _number(b: Builder, operand: Operand) -> Any:
    """The number, also if a constant tensor holds it. Otherwise None."""
    element = b.element(operand) if isinstance(operand, Value) else lift(operand)
    return element.value if isinstance(element, Const) else None


def _truncated(x: Expr, divisor: int) -> Expr:
    return where(op("lt", x, 0), (x + (divisor - 1)) // divisor, x // divisor)


def _divide_integers(formula: Callable[[Expr, int], Expr], b: Builder, x: Operand, y: Operand) -> Value:
    """By a positive constant, so that an index stays an index. Twice the divisor must fit in 32 bits."""
    divisor = _number(b, y)
    if b.dtype in FLOATS or type(divisor) is not int or not 0 < divisor < 2**30:
        raise Unsupported
    return elementwise(formula, 1, b, held(x, b.dtype), divisor)


@rule("div.Tensor_mode", "div.Scalar_mode")
def _divide(b: Builder, x: Operand, y: Operand, rounding: str | None) -> Value:
    if rounding is None:
        return _by_formula("div.Tensor", b, x, y)
    return _divide_integers(operator.floordiv if rounding == "floor" else _truncated, b, x, y)


RULES["remainder"] = partial(_divide_integers, operator.mod)
RULES["fmod"] = partial(_divide_integers, lambda x, divisor: x - _truncated(x, divisor) * divisor)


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


@rule("_to_copy", "clone", "alias", "detach", "lift_fresh_copy")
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

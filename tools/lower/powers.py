"""Powers, and the division of integers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hotloop.tools.ir.call import Call, Code
from hotloop.tools.ir.expr import Const, Expr, Op, lift, op, where
from hotloop.tools.ir.nest import FLOATS, Buffer
from hotloop.tools.lower.builder import RULES, Builder, Unsupported, Value, rule, varies
from hotloop.tools.lower.pointwise import Operand, clamp, elementwise, held

_JUST_BELOW = 1 - 2.0**-7  # a float times this is still the smaller when it is rounded to bfloat16


def _is_simple(exponent: float) -> bool:
    return abs(exponent) in (0.5, *range(1, 9))


def power(x: Expr, exponent: float) -> Expr:
    if not _is_simple(exponent):
        raise Unsupported
    if abs(exponent) == 0.5:
        return op("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    return x if exponent == 1 else power(x, exponent - 1) * x


@rule("ldexp")
def _ldexp(b: Builder, x: Value, exponent: Value) -> Value:
    """In two steps, since the power alone may not fit a float."""
    if b.dtype not in FLOATS or exponent.dtype in FLOATS:
        raise Unsupported

    def scaled(value: Expr, power: Expr) -> Expr:
        power = clamp(power, -252.0, 254.0)
        half = op("floor", power * 0.5)
        return value * op("exp2", half) * op("exp2", power - half)

    return elementwise(scaled, 2, b, x, exponent)


@rule("pow.Tensor_Scalar")
def _pow(b: Builder, x: Value, exponent: float) -> Value:
    if isinstance(exponent, int | float) and _is_simple(exponent) and (b.dtype in FLOATS or exponent > 0):
        return elementwise(power, 1, b, x, exponent)
    return _any_power(b, x, exponent)


def _any_power(b: Builder, base: Operand, exponent: Operand) -> Value:
    x, y = (held(each, b.dtype) for each in (base, exponent))
    if b.dtype not in FLOATS and _number(b, x) == 2:
        return elementwise(partial(op, "shl", 1), 1, b, y)
    return elementwise(partial(op, "pow" if b.dtype in FLOATS else "int_pow"), 2, b, x, y)


@rule("exp2")
def _exp2(b: Builder, x: Value) -> Value:
    def keeping_subnormals(exponent: Expr) -> Expr:
        """A GPU flushes them, and a quantiser may divide by 2 ** -127."""
        tiny = op("lt", exponent, -126.0)
        return op("exp2", exponent + where(tiny, 64.0, 0.0)) * where(tiny, 2.0**-64, 1.0)

    return elementwise(keeping_subnormals if b.exact else partial(op, "exp2"), 1, b, x)


@rule("pow.Scalar", "pow.Tensor_Tensor")
def _exponential(b: Builder, base: Operand, exponent: Value) -> Value:
    """It is cheaper of 2, of a few bases to whole exponents as in decay ** distance, or of a number to one exponent.

    Rounding exponent * log2(base) would cost many ulps, so the logarithm comes in two parts. The first has 8 bits, so
    that its product with an exponent below 65536 is exact.
    """
    if b.dtype not in FLOATS:
        return _any_power(b, base, exponent)
    element = b.element(exponent)
    whole = exponent.dtype not in FLOATS or (isinstance(element, Op) and element.name == "float")
    exponent = exponent if exponent.dtype in FLOATS and exponent.rank else exponent.cast(b.dtype)
    if _number(b, base) == 2:
        return _exp2(b, exponent)
    x = held(base, b.dtype)
    if not (b.exact or b.shape) and 0 < (_number(b, x) or 0) < math.inf and _number(b, x) != 1:
        return elementwise(_power_of_number, 1, b, exponent, *_logarithm(b, x))
    if b.exact or not whole or varies(x.shape) or x.shape == b.shape:
        return _any_power(b, x, exponent)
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
    y = clamp(y, -160 / abs(logarithm), 160 / abs(logarithm))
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
    rough = Value("f32", x.shape, lambda i: clamp(op("log2", op("abs", x.at(i))), -256.0, 256.0) * _JUST_BELOW)
    high, low = b.store(rough.cast("bf16"), f"{b.name}_high"), b.declare(f"{b.name}_low", Buffer.dense("f32", x.shape))
    in_double = Code("{}.double().abs().log2().clamp(-256, 256)", (x.buffer,))
    b.steps.append(Call((low,), "aten.sub.Tensor", (in_double, high.buffer)))
    return high, b.read(low)


def _number(b: Builder, operand: Operand) -> Any:
    """The number, also if a constant tensor holds it. Otherwise None."""
    element = b.element(operand) if isinstance(operand, Value) else lift(operand)
    return element.value if isinstance(element, Const) else None


def _truncated(x: Expr, divisor: Expr | int) -> Expr:
    if isinstance(divisor, Expr):
        return op("quotient", x, divisor)
    return where(op("lt", x, 0), (x + (divisor - 1)) // divisor, x // divisor)


def _rest(x: Expr, divisor: Expr | int) -> Expr:
    return x - _truncated(x, divisor) * divisor


def _rounds_up(x: Expr, divisor: Expr) -> Expr:
    """Whether the truncated quotient is one above the floor."""
    rest = _rest(x, divisor)
    return op("ne", rest, 0) & op("lt", op("bit_xor", rest, divisor), 0)


def _floored(x: Expr, divisor: Expr | int) -> Expr:
    return _truncated(x, divisor) - where(_rounds_up(x, divisor), 1, 0) if isinstance(divisor, Expr) else x // divisor


def _modulo(x: Expr, divisor: Expr | int) -> Expr:
    return _rest(x, divisor) + where(_rounds_up(x, divisor), divisor, 0) if isinstance(divisor, Expr) else x % divisor


def _divide_integers(formula: Callable[[Expr, Any], Expr], b: Builder, x: Operand, y: Operand) -> Value:
    """By a positive constant, an index stays an index. Twice that divisor must fit in 32 bits."""
    if b.dtype in FLOATS or (divisor := _number(b, held(y, b.dtype))) == 0:
        raise Unsupported
    if type(divisor) is int and 0 < divisor < 2**30:
        return elementwise(formula, 1, b, held(x, b.dtype), divisor)
    return elementwise(formula, 2, b, held(x, b.dtype), held(y, b.dtype))


@rule("div.Tensor_mode", "div.Scalar_mode")
def _divide(b: Builder, x: Operand, y: Operand, rounding: str | None) -> Value:
    if rounding is None:
        return RULES["div.Tensor"](b, x, y)
    return _divide_integers(_floored if rounding == "floor" else _truncated, b, x, y)


RULES.update(remainder=partial(_divide_integers, _modulo), fmod=partial(_divide_integers, _rest))

"""The rules of carried dtypes: arithmetic on complex64, and casts and views of the others."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from hotloop.tools.ir.expr import FROM_BITS, Const, Expr, Index, op, where
from hotloop.tools.lower.bits import bits_of
from hotloop.tools.lower.builder import RULES, Builder, Rule, Unsupported, Value, constant, narrowed
from hotloop.tools.lower.carried import CARRIERS, Carried, as_carrier, by_parts, carried, from_carrier
from hotloop.tools.lower.views import reshape

Pair = tuple[Expr, Expr]
_ALL, _FIRST = slice(None), slice(1)
# Ops that do the same to each part, and which of their arguments hold such parts.
_BY_PARTS = {
    **dict.fromkeys(["view.default", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "permute", "expand"], _ALL),
    **dict.fromkeys(["repeat", "slice", "split_with_sizes", "select", "flip", "roll", "cat"], _ALL),
    **dict.fromkeys(["slice_scatter", "select_scatter", "clone", "alias", "detach"], _ALL),
    **dict.fromkeys(["gather", "embedding", "index_select", "index.Tensor"], _FIRST),
    "where.self": slice(1, None),
}


def rule_for(overload: str) -> Rule | None:
    """For an op of ATen that takes or gives a carried dtype."""
    for name in (overload, overload.partition(".")[0]):
        if name in _BY_PARTS:
            return partial(by_parts, RULES[name], _BY_PARTS[name])
        if name in CARRIED_RULES:
            return CARRIED_RULES[name]
    return None


def _parts(operand: Any) -> tuple[Value, Value | None]:
    """A real operand has no second part."""
    if isinstance(operand, Carried):
        if operand.dtype != "c64":
            raise Unsupported
        return operand.parts[0], operand.parts[1]
    if isinstance(operand, Value):
        return operand.to("f32"), None
    if isinstance(operand, complex):
        return _parts(operand.real)[0], _parts(operand.imag)[0]
    element = constant(operand, "f32")
    return Value("f32", (), lambda _: element), None


def _elementwise(formula: Callable[..., Pair], b: Builder, *operands: Any) -> Carried:
    if b.dtype != "c64":
        raise Unsupported
    given = [*map(_parts, operands)]
    if b.exact:  # eager gives a real operand a second part, which shows in the sign of a zero
        given = [(x, y or _parts(0.0)[0]) for x, y in given]

    def element(place: int, index: Index) -> Expr:
        return formula(*((x.broadcast(index), y and y.broadcast(index)) for x, y in given))[place]

    return carried("c64", *(Value("f32", b.shape, partial(element, place)) for place in (0, 1)))


def _product(x: tuple[Expr, Expr | None], y: tuple[Expr, Expr | None]) -> Pair:
    (a, b), (c, d) = x, y
    if b and d:
        return a * c - b * d, a * d + b * c
    return a * c, b * c if b else a * (d or 0.0)


def _sum(sign: str, b: Builder, x: Any, y: Any, alpha: Any) -> Carried:
    def formula(x: Any, y: Any, scale: Any) -> Pair:
        c, d = y if alpha == 1 else _product(y, scale)
        return op(sign, x[0], c), op(sign, x[1] or 0.0, d or 0.0)

    return _elementwise(formula, b, x, y, alpha)


def _quotient(b: Builder, x: Any, y: Any) -> Carried:
    """By a real number."""
    if _parts(y)[1]:
        raise Unsupported
    return _elementwise(lambda z, r: (z[0] / r[0], z[1] / r[0]), b, x, y)


def _polar(size: Expr, angle: Expr) -> Pair:
    return size * op("cos", angle), size * op("sin", angle)


def _exponential(b: Builder, z: Value) -> Carried:
    if b.exact:  # three functions are rounded on the way
        raise Unsupported
    return _elementwise(lambda z: _polar(op("exp", z[0]), z[1]), b, z)


def _modulus(b: Builder, z: Value) -> Value:
    """The squares themselves may overflow."""
    if b.exact:  # this is an ulp off where eager is exact
        raise Unsupported

    def formula(x: Expr, y: Expr) -> Expr:
        large, small = op("max", x, y), op("min", x, y)
        ratio = where(op("eq", large, 0.0), 0.0, small / large)
        return where(op("eq", x, math.inf) | op("eq", y, math.inf), math.inf, large * op("sqrt", 1.0 + ratio * ratio))

    parts = [part for part in _parts(z) if part]
    return b.result(lambda index: formula(*(op("abs", part.at(index)) for part in parts)))


def _from_e8m0(code: Expr) -> Expr:
    """It is the exponent of a float32, but for 2 ** -127 and NaN."""
    bits = op("bit_or", op("shl", code, 23), where(op("eq", code, 0) | op("eq", code, 255), 1 << 22, 0))
    return op(FROM_BITS["f32"], bits)


def _to_e8m0(x: Expr) -> Expr:
    """The nearest power of two, whatever the sign. A tie goes up, unless it is subnormal."""
    size = op("min", op("bit_and", bits_of(x, "f32"), 2**31 - 1), 255 << 23)
    return op("shr", size + where(op("lt", size, 1 << 23), 2**22 - 1, 2**22), 23)


def _plain(x: Value) -> Value:
    """The same numbers, or their real parts, in a dtype that kernels know."""
    if not isinstance(x, Carried) or x.dtype == "c64":
        return _parts(x)[0] if isinstance(x, Carried) else x
    (codes,) = x.parts
    if x.dtype == "f8_e8m0fnu":
        return Value("f32", x.shape, lambda index: _from_e8m0(codes.at(index)))
    return Value("i64", x.shape, lambda index: op("bit_and", codes.at(index), 2 ** int(x.dtype[1:]) - 1))


def _cast(b: Builder, x: Value, *_: Any) -> Value:
    if not isinstance(x, Value) or (x.dtype == "c64" and b.dtype == "bool"):
        raise Unsupported
    if x.dtype == b.dtype:
        return x
    plain = _plain(x)
    if b.dtype == "c64":
        return _elementwise(lambda z: (z[0], Const(0.0)), b, plain)
    if b.dtype == "f8_e8m0fnu":
        return carried(b.dtype, Value("u8", x.shape, lambda index: _to_e8m0(plain.to("f32").at(index))))
    if b.dtype in CARRIERS:
        dtype = CARRIERS[b.dtype]
        return carried(b.dtype, Value(dtype, x.shape, lambda index: narrowed(plain.to("i64").at(index), dtype)))
    return plain.cast(b.dtype)


def _view_bits(b: Builder, x: Value, asked: object) -> Value:
    dtype, shape = b.dtype, b.shape
    if not shape and "c64" in (dtype, x.dtype):
        raise Unsupported

    def doubled(shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return *shape[:-1], shape[-1] * 2

    if isinstance(x, Carried):
        x = reshape(as_carrier(x), doubled(x.shape) if x.dtype == "c64" else x.shape)
    b.dtype, b.shape = CARRIERS.get(dtype, dtype), doubled(shape) if dtype == "c64" else shape
    bits = RULES["view.dtype"](b, x, asked)
    return from_carrier(dtype, reshape(bits, (*shape, 2)) if dtype == "c64" else bits) if dtype in CARRIERS else bits


CARRIED_RULES: dict[str, Rule] = {
    "_to_copy": _cast,
    "view.dtype": _view_bits,
    "view_as_complex": lambda _, pairs: from_carrier("c64", pairs),
    "view_as_real": lambda _, z: as_carrier(z),
    "complex": partial(_elementwise, lambda x, y: (x[0], y[0])),
    "polar": partial(_elementwise, lambda size, angle: _polar(size[0], angle[0])),
    "exp": _exponential,
    "neg": partial(_elementwise, lambda z: (-z[0], -z[1])),
    **dict.fromkeys(("_conj", "conj_physical", "_conj_physical"), partial(_elementwise, lambda z: (z[0], -z[1]))),
    "mul": partial(_elementwise, _product),
    "add": partial(_sum, "add"),
    "sub": partial(_sum, "sub"),
    "div.Tensor": _quotient,
    "div.Scalar": _quotient,
    "abs": _modulus,
}

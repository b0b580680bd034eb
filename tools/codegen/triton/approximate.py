"""Cheap forms of exp, sigmoid, tanh and erf, made of single instructions of NVIDIA's GPUs."""

import math
from dataclasses import replace
from functools import cache

from hotloop.tools.ir.expr import BITS, COMPARISONS, Const, Expr, Op, op, with_children
from hotloop.tools.ir.nest import Nest

LOG2_E = math.log2(math.e)
# erf(x) is tanh(x * (a + b x^2 + c x^4)) to within 7.4e-5. The polynomial turns back soon after x^2 = 25.
_ERF, _ERF_SQUARE = (1.12825884, 0.10400243, -0.00182214), 25.0
_DECIDING = frozenset({*COMPARISONS, *BITS.values(), "int", "floor", "ceil", "round", "e4m3", "e4m3_or_nan", "e5m2"})


def approximated(nest: Nest) -> Nest:
    """Conditions stay exact."""
    cheap = cache(lambda node: node if _decides(node) else _cheap(with_children(node, map(cheap, node.children))))
    return replace(nest, stmts=tuple(replace(stmt, values=tuple(map(cheap, stmt.values))) for stmt in nest.stmts))


def _decides(node: Expr) -> bool:
    return not isinstance(node, Op) or node.name in _DECIDING


def _cheap(node: Expr) -> Expr:
    match node:
        case Op("exp", (x,)):
            return Op("exp2", (scaled(x, LOG2_E),))
        case Op("sigmoid", (x,)):  # not by tanh, which would lose the small values
            return Op("quick_reciprocal", (Op("exp2", (scaled(x, -LOG2_E),)) + 1.0,))
        case Op("tanh", (x,)):
            return Op("quick_tanh", (x,))
        case Op("erf", (inner,)):
            x, scale = without_scale(inner)
            a, b, c = (factor * scale ** (2 * power + 1) for power, factor in enumerate(_ERF))
            square = op("min", x * x, _ERF_SQUARE / scale**2)
            return Op("quick_tanh", (x * (a + square * (b + square * c)),))
        case Op("mul", (x, Op("add", (Const(1.0), Op("quick_tanh") as y)))):
            return x * y + x
        case Op("mul" | "div" as name, (x, Const(float(factor)))) if _is_moderate(factor):
            return scaled(x, factor if name == "mul" else 1 / factor)
    return node


def _is_moderate(factor: float) -> bool:
    return 2.0**-20 < abs(factor) < 2.0**20


def without_scale(value: Expr) -> tuple[Expr, float]:
    """x and a positive constant, whose product is the value."""
    match value:
        case Op("mul" | "div" as name, (x, Const(float(factor)))) if factor > 0 and _is_moderate(factor):
            return x, factor if name == "mul" else 1 / factor
    return value, 1.0


def scaled(value: Expr, factor: float) -> Expr:
    """With the factor multiplied into the value's own constants, where that saves an instruction."""
    match value:
        case Op("add" | "sub" as name, (x, Const(float(shift)))) if without_scale(x)[1] != 1 and _is_moderate(shift):
            return op(name, scaled(x, factor), shift * factor)
    x, own = without_scale(value)
    return x * (own * factor)

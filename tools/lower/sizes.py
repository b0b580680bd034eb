"""Sizes that are known only at run time.

In a rule, such a size is an expression that stands where an int would. Arithmetic on it works. Whatever needs its
value raises TypeError, and the op is then left to PyTorch.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch

from hotloop.tools.ir.expr import Const, Expr, Size, op, product
from hotloop.tools.lower.builder import Unsupported
from hotloop.tools.lower.export import Untraceable
from hotloop.tools.lower.powers import power

Symbols = Mapping[Any, Size]  # by torch's symbol

_ON_FLOATS = {"Add": "add", "Mul": "mul", "FloatTrueDiv": "div", "IntTrueDiv": "div"}


def size_of(number: Any, symbols: Symbols) -> Any:
    """An int, or an expression that never falls as a size grows, so that it is largest at their bounds."""
    return _convert(number.node.expr, symbols) if isinstance(number, torch.SymInt) else number


def float_of(number: torch.SymFloat, symbols: Symbols) -> Expr:
    """A float that is computed from sizes, such as attention's scale."""

    def convert(term: Any) -> Expr:
        if term.is_number:
            return Const(float(term))
        if term.is_integer:
            return op("float", _convert(term, symbols))
        kind, parts = type(term).__name__, [convert(part) for part in term.args]
        if kind in _ON_FLOATS:
            return reduce(partial(op, _ON_FLOATS[kind]), parts)
        if kind == "ToFloat":
            return parts[0]
        with suppress(Unsupported):
            if kind == "OpaqueUnaryFn_sqrt" or (kind in ("FloatPow", "Pow") and term.args[1].is_number):
                return power(parts[0], float(term.args[1]) if parts[1:] else 0.5)
        raise Untraceable(f"a float is computed from a varying size by {kind}; use +, -, *, / and powers such as -0.5")

    return convert(number.node.expr)


def _convert(term: Any, symbols: Symbols) -> Any:
    if term.is_Integer:
        return int(term)
    if term in symbols:
        return symbols[term]
    if term.is_Symbol:
        raise Untraceable("a tensor has a size that depends on data")
    kind, parts = type(term).__name__, [_convert(part, symbols) for part in term.args]
    constants = [part for part in parts if isinstance(part, int)]
    varying = [part for part in parts if isinstance(part, Expr)]
    if kind == "Add":
        return reduce(Expr.__add__, [*varying, *map(Const, constants)])
    if kind == "Mul" and all(constant > 0 for constant in constants):
        return product(parts)
    if kind in ("FloorDiv", "CleanDiv", "Pow") and isinstance(parts[1], int) and parts[1] > 0:
        return product([parts[0]] * parts[1]) if kind == "Pow" else op("floordiv", *parts)
    raise Untraceable(f"a size is computed from a varying one by {kind}; only +, * and // by a constant are supported")

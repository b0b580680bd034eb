"""Index arithmetic: bounds, linear forms and simplification. A variable of extent n lies in 0..n-1."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeGuard

from hotloop.tools.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Expr,
    Load,
    Number,
    Op,
    Size,
    Var,
    op,
    product,
    rewrite,
    substitute,
    where,
    with_children,
)

Extents = Mapping[str, int]
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_ARITHMETIC = ("add", "sub", "mul", "neg", "floordiv", "mod")


@lru_cache(maxsize=1 << 16)
def is_index(expr: Expr) -> bool:
    """Whether this is built from loop variables and integers alone, and multiplies and divides only by constants."""
    if isinstance(expr, Op):
        if expr.name not in _ARITHMETIC or not all(map(is_index, expr.args)):
            return False
        if expr.name in ("floordiv", "mod"):
            return isinstance(expr.args[1], Const) and expr.args[1].value > 0
        return expr.name != "mul" or not all(arg.variables for arg in expr.args)
    return isinstance(expr, Var) or (isinstance(expr, Const) and type(expr.value) is int)


def is_digit(expr: Expr) -> TypeGuard[Op]:
    """Whether it is a quotient or a remainder."""
    return isinstance(expr, Op) and expr.name in ("floordiv", "mod")


def bounds(expr: Expr, extents: Extents) -> tuple[float, float]:
    """The least and the greatest value, or infinities where nothing is known."""
    if not is_index(expr):
        return -math.inf, math.inf
    if isinstance(expr, Const):
        return expr.value, expr.value
    if isinstance(expr, Var):
        return 0, extents[expr.name] - 1
    assert isinstance(expr, Op)
    low, high = bounds(expr.args[0], extents)
    if expr.name == "neg":
        return -high, -low
    other_low, other_high = bounds(expr.args[1], extents)
    match expr.name:
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "mul":
            corners = [a * b for a in (low, high) for b in (other_low, other_high)]
            return min(corners), max(corners)
        case "floordiv":
            return low // other_low, high // other_low
    return 0, other_low - 1


def magnitude(expr: Expr, extents: Extents) -> float:
    """A bound on an integer that is made of indices, also by choosing or multiplying. Anything else counts as 0."""
    if is_index(expr):
        return max(map(abs, bounds(expr, extents)))
    if is_digit(expr):
        return magnitude(expr.args[expr.name == "mod"], extents)
    if isinstance(expr, Op) and expr.name == "checked":
        return magnitude(expr.args[0], extents)
    if not isinstance(expr, Op) or expr.name not in ("add", "sub", "mul", "neg", "abs", "max", "min", "where"):
        return 0
    parts = [magnitude(arg, extents) for arg in expr.args]
    return math.prod(parts) if expr.name == "mul" else sum(parts) if expr.name in ("add", "sub") else max(parts)


def value_at(expr: Expr, point: Mapping[str, int]) -> int:
    """An index at one point. Variables that are not given, and anything read from memory, count as 0.

    A run-time size counts as its bound, unless it is given.
    """
    if isinstance(expr, Const):
        return int(expr.value)
    if isinstance(expr, Size):
        return point.get(f"size({expr.name})", expr.bound)
    if isinstance(expr, Var):
        return point.get(expr.name, 0)
    if isinstance(expr, Op) and expr.name in _ARITHMETIC:
        return int(getattr(operator, expr.name)(*(value_at(arg, point) for arg in expr.args)))
    return 0


def largest(size: int | Expr) -> int:
    return value_at(size, {}) if isinstance(size, Expr) else size


def at_bounds(expr: Expr) -> Expr:
    """With each run-time size as large as it gets."""

    def fixed(node: Expr) -> Expr | None:
        known = rewrite(node, lambda part: Const(part.bound) if isinstance(part, Size) else None)
        return Const(largest(node)) if node.sizes and not node.variables and is_index(known) else None

    return rewrite(expr, fixed) if expr.sizes else expr


@dataclass(frozen=True)
class Linear:
    """constant + the sum of coefficient * atom. An atom is a variable, a quotient or a remainder."""

    terms: Mapping[Expr, int]
    constant: int = 0

    def __add__(self, other: Linear) -> Linear:
        terms = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in (*self.terms, *other.terms)}
        return Linear({atom: factor for atom, factor in terms.items() if factor}, self.constant + other.constant)

    def __mul__(self, scale: int) -> Linear:
        return Linear({atom: factor * scale for atom, factor in self.terms.items() if scale}, self.constant * scale)

    def expr(self) -> Expr:
        ordered = sorted(self.terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]), repr(term[0])))
        total: Expr | None = None
        constant = self.constant
        if ordered and ordered[0][1] < 0:
            total, constant = Const(constant), 0
        for atom, factor in ordered:
            term = atom if abs(factor) == 1 else atom * abs(factor)
            total = term if total is None else total + term if factor > 0 else total - term
        if total is None:
            return Const(constant)
        return total + constant if constant > 0 else total - -constant if constant else total


def linear(expr: Expr, extents: Extents) -> Linear:
    """The canonical form of an index. No quotient or remainder in it has a negative numerator."""
    if isinstance(expr, Const):
        return Linear({}, int(expr.value))
    if isinstance(expr, Var):
        return Linear({expr: 1} if extents[expr.name] > 1 else {})
    assert isinstance(expr, Op)
    if is_digit(expr):  # one reshape after another mentions the same digits again and again
        return _digit(expr, tuple((name, extents[name]) for name in expr.variables))
    left = linear(expr.args[0], extents)
    if expr.name == "neg":
        return left * -1
    right = linear(expr.args[1], extents)
    match expr.name:
        case "add":
            return _rejoin(left + right, extents)
        case "sub":
            return _rejoin(left + right * -1, extents)
    return right * left.constant if right.terms else left * right.constant


@lru_cache(maxsize=1 << 14)
def _digit(expr: Op, own: tuple[tuple[str, int], ...]) -> Linear:
    extents = dict(own)
    number, divisor = (linear(each, extents) for each in expr.args)
    quotient, remainder = _divide(number, divisor.constant, extents)
    return quotient if expr.name == "floordiv" else remainder


def _divide(number: Linear, divisor: int, extents: Extents) -> tuple[Linear, Linear]:
    whole = Linear({atom: factor // divisor for atom, factor in number.terms.items() if factor % divisor == 0})
    rest = number + whole * -divisor
    low, high = (int(bound) for bound in bounds(rest.expr(), extents))
    carry = low // divisor
    whole, rest = whole + Linear({}, carry), rest + Linear({}, -carry * divisor)
    if high // divisor == carry:
        return whole, rest

    # (4*a + b) // 8 is a // 2 when b < 4.
    for step in sorted({abs(factor) for factor in rest.terms.values()}, reverse=True):
        if step > 1 and divisor % step == 0:
            coarse, fine = _divide(rest, step, extents)
            if set(coarse.terms) | set(fine.terms) <= set(rest.terms):
                quotient, remainder = _divide(coarse, divisor // step, extents)
                return whole + quotient, remainder * step + fine

    inner = rest.expr()
    if isinstance(inner, Op) and inner.name == "floordiv":
        return whole + linear(inner.args[0] // (_divisor(inner) * divisor), extents), Linear({inner % divisor: 1})
    if isinstance(inner, Op) and inner.name == "mod" and _divisor(inner) % divisor == 0:
        digit = linear(inner.args[0] // divisor % (_divisor(inner) // divisor), extents)
        return whole + digit, linear(inner.args[0] % divisor, extents)
    return whole + Linear({inner // divisor: 1}), Linear({inner % divisor: 1})


def _divisor(atom: Op) -> int:
    return value_at(atom.args[1], {})


def _rejoin(form: Linear, extents: Extents) -> Linear:
    """(x // n) * n + x % n  ->  x,  and  (x // n % m) * n + x % n  ->  x % (n * m)"""
    for atom, factor in form.terms.items():
        if not (isinstance(atom, Op) and atom.name == "mod"):
            continue
        number, base = atom.args[0], _divisor(atom)
        above = linear(number // base, extents).expr()
        for other, other_factor in form.terms.items():
            if other_factor != factor * base:
                continue
            if other == above:
                joined = number
            elif isinstance(other, Op) and other.name == "mod" and other.args[0] == above:
                joined = number % (base * _divisor(other))
            else:
                continue
            parts = Linear({atom: -factor, other: -other_factor})
            return _rejoin(form + parts + linear(joined, extents) * factor, extents)
    return form


class CheckedPositions:
    """Lets positions from data take part in index arithmetic, as variables whose extents their checks give."""

    def __init__(self, extents: Extents) -> None:
        self.extents, self.values = dict(extents), dict[str, Expr]()

    def name(self, position: Expr, size: int) -> Var:
        name = next((name for name, value in self.values.items() if value == position), f"#{len(self.extents)}")
        self.extents[name], self.values[name] = size, position
        return Var(name)

    def named(self, expr: Expr) -> Expr:
        def variable(node: Expr) -> Expr | None:
            if isinstance(node, Op) and node.name == "checked" and (size := largest(node.args[1])) > 1:
                return self.name(node, size)
            return node if isinstance(node, Load) else None

        return rewrite(expr, variable)


def simplify(root: Expr, extents: Extents) -> Expr:
    """Canonical indices and decided conditions. Floating-point arithmetic is never reordered."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if isinstance(node, Const) or (isinstance(node, Var) and extents[node.name] > 1):
            return node
        if node not in done:
            if is_index(node):
                done[node] = _canonical(node, tuple((name, extents[name]) for name in node.variables))
            else:
                done[node] = _fold(with_children(node, map(visit, node.children)), extents)
        return done[node]

    return visit(root)


@lru_cache(maxsize=1 << 14)
def _canonical(index: Expr, extents: tuple[tuple[str, int], ...]) -> Expr:
    return linear(index, dict(extents)).expr()


def _fold(node: Expr, extents: Extents) -> Expr:
    if not isinstance(node, Op):
        return node
    first, last = node.args[0], node.args[-1]
    if node.name in (*_COMPARISONS, "eq", "ne") and is_index(first) and is_index(last):
        low, high = bounds(linear(first - last, extents).expr(), extents)
        if node.name in _COMPARISONS:
            holds = {_COMPARISONS[node.name](end, 0) for end in (low, high)}
            return Const(holds.pop()) if len(holds) == 1 else node
        if low == high or low > 0 or high < 0:
            return Const((low == 0) == (node.name == "eq"))
    elif node.name in (*_COMPARISONS, "eq", "ne") and isinstance(last, Const) and (choice := _choice(first, last)):
        condition, *values = choice  # as in ones.tril() == 0
        holds_if = (Const(getattr(operator, node.name)(value, last.value)) for value in values)
        return _fold(where(condition, *holds_if), extents)
    elif node.name == "where":
        if {*node.args[1:]} == {TRUE, FALSE} and not isinstance(first, Const):
            return first if last == FALSE else op("invert", first)
        return where(*node.args)
    elif node.name in ("and", "or"):
        neutral, decisive = (TRUE, FALSE) if node.name == "and" else (FALSE, TRUE)
        if decisive in node.args:
            return decisive
        return last if first == neutral else first if last == neutral else node
    elif node.name in ("mul", "div") and last == Const(1.0):
        return first
    elif node.name == "mul" and first == Const(1.0):
        return last
    elif node.name in ("mul", "floordiv") and last == Const(1) and first.sizes:
        return first
    elif node.name == "int32" and is_index(first):
        return first if magnitude(first, extents) < 2**31 else node
    elif node.name == "checked" and is_index(first) and isinstance(last, Const):
        return node if inside([first], [int(last.value)], extents) else first
    elif is_digit(node) and node.checks:  # a view of a gathered tensor
        checked = CheckedPositions(extents)
        if is_index(named := checked.named(node)):
            return substitute(linear(named, checked.extents).expr(), checked.values)
    elif node.name == "float" and isinstance(first, Const):
        return Const(float(first.value))
    return linear(node, extents).expr() if is_index(node) else node


def _choice(expr: Expr, other: Const) -> tuple[Expr, Number, Number] | None:
    """If it chooses between two constants. They and the other must be 0 or 1, which compare alike in every dtype."""
    match expr:
        case Op("where", (condition, Const(yes), Const(no))) if {yes, no, other.value} <= {0, 1}:
            return condition, yes, no
    return None


def inside(index: Iterable[Expr], shape: Sequence[int | Expr], extents: Extents | None = None) -> tuple[Expr, ...]:
    """The conditions under which an index lies in a shape, less those that the extents prove."""
    conditions = []
    for position, size in zip(index, shape, strict=True):
        low, high = (-math.inf, math.inf) if extents is None else bounds(position, extents)
        if low < 0:
            conditions.append(op("ge", position, 0))
        if isinstance(size, Expr) or high >= size:
            conditions.append(op("lt", position, size))
    return tuple(conditions)


def offset(load: Load, strides: Sequence[int | Expr], extents: Extents) -> Expr:
    """Where an element lies in memory, counted in elements."""
    terms = [position * stride for position, stride in zip(load.index, strides, strict=True)]
    terms = [term for term in terms if term.children[0] != Const(0)]
    direct = simplify(sum(filter(is_index, terms), Const(0)), extents)
    return sum((term for term in terms if not is_index(term)), direct)


def digits(number: Expr, sizes: Sequence[int]) -> tuple[Expr, ...]:
    """A flat position as an index into a row-major shape."""
    quotients = [number // product(sizes[place + 1 :]) for place in range(len(sizes))]
    return tuple(quotient % sizes[place] if place else quotient for place, quotient in enumerate(quotients))


def flatten(index: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    return sum((position * product(sizes[place + 1 :]) for place, position in enumerate(index)), Const(0))

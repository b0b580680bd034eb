"""Scalar expressions. Floats compute in float32 and integers in 64 bits, whatever a tensor stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

Number = bool | int | float

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "and": "&", "or": "|"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
BIT_OPS = ("bit_and", "bit_or", "bit_xor", "shl", "shr")  # a shift by a count outside 0..63 leaves no bit, or the sign
_UNARY = "neg invert abs floor ceil sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid mish float int"
# By dtype, the operation that gives the value which a tensor of it would hold: the nearest float, or the low bits.
NARROWING = {
    **{"f16": "half", "bf16": "bfloat", "f8_e4m3fn": "e4m3", "f8_e5m2": "e5m2"},
    **{"i32": "int32", "i16": "int16", "i8": "int8", "u8": "uint8"},
}
TO_16_BITS = ("half", "bfloat")
# By dtype, a float's bits as a signed integer, and the float that an integer's low bits spell.
BITS = {dtype: f"{dtype}_bits" for dtype in ("f32", "f16", "bf16", "f8_e4m3fn", "f8_e5m2")}
FROM_BITS = {dtype: f"{dtype}_from_bits" for dtype in BITS}
ARITY = {
    **dict.fromkeys(INFIX, 2),
    **dict.fromkeys(_UNARY.split(), 1),
    "max": 2,  # max and min propagate NaN, as torch does
    "min": 2,
    "where": 3,
    **dict.fromkeys(BIT_OPS, 2),
    **dict.fromkeys([*NARROWING.values(), *BITS.values(), *FROM_BITS.values()], 1),
    "e4m3_or_nan": 1,  # NaN for what is too large, where e4m3 gives 448
    "pow": 2,
    "int_pow": 2,  # it wraps around, and a negative power is cut to a whole number
    "quotient": 2,  # of integers, rounded towards zero; by zero it is the dividend
    "round": 1,  # a half goes to the even side
    "div_rn": 2,  # these two are rounded correctly, where a GPU's quick ones may be an ulp or two off
    "sqrt_rn": 1,
    "checked": 2,  # an index, which must be from 0 to below a size
    "binade": 1,  # the largest power of two not above |x|
    "survives": 3,  # 1.0 or 0.0: whether dropout keeps an element, by a key, its index and a threshold (tasks/masks.py)
    "uniform": 2,  # a random number from 0 to below 1, by a key and an index (the same)
    "previous": 1,  # the value of a recurrence's target, by its place, one step earlier (recurrence.py)
    "pair": 2,  # high + low, two float16 values that a tensor core takes one at a time
}
UNCOUNTED = frozenset({*NARROWING.values(), "e4m3_or_nan", "checked"})


def variables(exprs: Iterable[Expr]) -> frozenset[str]:
    return frozenset().union(*[expr.variables for expr in exprs])


class Expr:
    variables: frozenset[str]
    _key: tuple[object, ...]
    _hash: int

    def __post_init__(self) -> None:
        """Nearly every node is hashed and asked for its variables, so these are not left for later."""
        fields = vars(self)
        # A number by its repr, so that 1, 1.0 and True differ and NaN equals itself.
        key = (type(self), repr(self.value)) if isinstance(self, Const) else (type(self), *fields.values())
        names = frozenset([self.name]) if isinstance(self, Var) else variables(self.children)
        fields.update(_key=key, _hash=hash(key), variables=names)

    def __add__(self, other: Expr | Number) -> Expr:
        return op("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return op("add", other, self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return op("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return op("sub", other, self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return op("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return op("mul", other, self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return op("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return op("div", other, self)

    def __floordiv__(self, other: int) -> Expr:
        return op("floordiv", self, other)

    def __mod__(self, other: int) -> Expr:
        return op("mod", self, other)

    def __and__(self, other: Expr) -> Expr:
        return op("and", self, other)

    def __or__(self, other: Expr) -> Expr:
        return op("or", self, other)

    def __neg__(self) -> Expr:
        return op("neg", self)

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        inner = [load for child in self.children for load in child.loads]
        return tuple(dict.fromkeys([*inner, self] if isinstance(self, Load) else inner))

    @cached_property
    def sizes(self) -> frozenset[Size]:
        return frozenset([self] if isinstance(self, Size) else []).union(*(child.sizes for child in self.children))

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children), default=0)

    @cached_property
    def checks(self) -> bool:
        return (isinstance(self, Op) and self.name == "checked") or any(child.checks for child in self.children)

    @cached_property
    def size(self) -> int:
        """Operations on values when printed as a tree. Index arithmetic, narrowing and checks are not counted."""
        if not isinstance(self, Op):
            return 0
        return (self.name not in UNCOUNTED) + sum(child.size for child in self.children)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Expr) and self._hash == other._hash and self._key == other._key):
            return False
        vars(self)["_key"] = other._key  # or a part that is used twice is compared twice, which doubles at each level
        return True


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Number


@dataclass(frozen=True, eq=False)
class Var(Expr):
    name: str


@dataclass(frozen=True, eq=False)
class Size(Expr):
    """A length that is known only at run time. Loops and shapes are laid out for its bound."""

    name: str
    bound: int


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a tensor, or zero where the index is outside it. The index may hold loads itself."""

    name: str
    index: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.index


@dataclass(frozen=True, eq=False)
class Op(Expr):
    name: str
    args: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


Index = tuple[Expr, ...]
TRUE, FALSE, ZERO = Const(True), Const(False), Const(0)


def lift(value: Expr | Number) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def op(name: str, *args: Expr | Number) -> Expr:
    if ARITY.get(name) != len(args):
        raise ValueError(f"there is no operation {name} of {len(args)} arguments")
    return Op(name, tuple(map(lift, args)))


def where(condition: Expr, yes: Expr | Number, no: Expr | Number) -> Expr:
    if isinstance(condition, Const):
        return lift(yes if condition.value else no)
    return op("where", condition, yes, no)


def all_of(conditions: Iterable[Expr]) -> Expr:
    needed = [condition for condition in dict.fromkeys(conditions) if condition != TRUE]
    return reduce(Expr.__and__, needed) if needed else TRUE


def conjuncts(*conditions: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    parts = (conjuncts(*each.args) if isinstance(each, Op) and each.name == "and" else [each] for each in conditions)
    return [part for found in parts for part in found if part != TRUE]


def product(factors: Iterable[Any]) -> Any:
    """Of ints and expressions: an int where it can be."""
    listed = list(factors)
    constant = math.prod(factor for factor in listed if not isinstance(factor, Expr))
    varying = [factor for factor in listed if isinstance(factor, Expr)]
    return reduce(Expr.__mul__, varying + [Const(constant)] * (constant != 1)) if varying else constant


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once, children first."""
    seen: set[Expr] = set()

    def visit(node: Expr) -> Iterator[Expr]:
        if node not in seen:
            seen.add(node)
            for child in node.children:
                yield from visit(child)
            yield node

    for root in roots:
        yield from visit(root)


def with_children(node: Expr, children: Iterable[Expr]) -> Expr:
    children = tuple(children)
    if isinstance(node, Load | Op) and children != node.children:
        return type(node)(node.name, children)
    return node


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replaces the outermost subexpressions for which the rule gives a result."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rule(node) or with_children(node, map(visit, node.children))
        return done[node]

    return visit(root)


def unchecked(root: Expr) -> Expr:
    return rewrite(root, lambda x: unchecked(x.args[0]) if isinstance(x, Op) and x.name == "checked" else None)


def substitute(root: Expr, bindings: Mapping[str, Expr]) -> Expr:
    def bound(node: Expr) -> Expr | None:
        return node if node.variables.isdisjoint(bindings) else bindings[node.name] if isinstance(node, Var) else None

    return rewrite(root, bound)

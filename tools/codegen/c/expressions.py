"""Writes expressions as C. Each value is computed in the outermost scope that has all it depends on."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from hotloop.tools.ir.expr import (
    BITS,
    COMPARISONS,
    FALSE,
    FROM_BITS,
    INFIX,
    NARROWING,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    Size,
    Var,
    walk,
    with_children,
)
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import FLOAT8S, Buffer, fresh

C_TYPES = {
    **{"f64": "double", "f32": "float", "f16": "uint16_t", "bf16": "uint16_t", "bool": "uint8_t"},
    **{"i64": "int64_t", "i32": "int32_t", "i16": "int16_t", "i8": "int8_t", "u8": "uint8_t"},
    **dict.fromkeys(FLOAT8S, "uint8_t"),
}
COSTLY = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "mish"}
    | {"sqrt", "sqrt_rn", "rsqrt", "survives", "uniform", "pow"}
)
_KINDS = ("_Bool", "int64_t", "float", "double")  # what values compute in, narrowest first
_CODED = ("f16", "bf16", *FLOAT8S)  # floats that C holds as their bits
_TO_FLOAT = frozenset({"float", "half", "bfloat", "e4m3", "e4m3_or_nan", "e5m2", "binade", *FROM_BITS.values()})
_BITS_OF = {name: dtype for dtype, name in BITS.items()}
_BUILTINS = {"abs": "fabsf", "sqrt": "sqrtf", "sqrt_rn": "sqrtf", "floor": "floorf", "ceil": "ceilf", "round": "rintf"}
_SYMBOLS = {**INFIX, "floordiv": "/", "div_rn": "/", "pair": "+"}
_TERNARY, _BITWISE, _COMPARE, _SUM, _PRODUCT, _UNARY, _ATOM = range(7)
_BINDING = {
    **dict.fromkeys(("and", "or"), _BITWISE),
    **dict.fromkeys(COMPARISONS, _COMPARE),
    **dict.fromkeys(("add", "sub", "pair"), _SUM),
    **dict.fromkeys(("mul", "div", "div_rn", "floordiv", "mod"), _PRODUCT),
}
_KEYWORDS = """auto break case char const continue default do double else enum extern float for goto if inline int long
register restrict return short signed sizeof static struct switch typedef union unsigned void volatile while"""
_RESERVED = re.compile(r"(hl_|HL_|omp_|GOMP_|_).*|.*_t|[A-Z][A-Z0-9]*_[A-Z0-9_]+|NULL")

Text = tuple[str, int]  # C, and how tightly it binds


@dataclass
class CScope:
    lines: list[str] = field(default_factory=list)
    counters: dict[str, str] = field(default_factory=dict)  # the C for each loop that starts here
    known: dict[Expr, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


class Expressions:
    """A load here has the index (offset, condition), and gives zero where the condition fails."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        self.buffers = buffers
        self.scopes = [CScope()]
        self._names: dict[tuple[str, str], str] = {}
        self._taken = {*_KEYWORDS.split(), "threads", "scratch", "fault"}
        self.helpers: set[str] = set()
        self._kinds: dict[Expr, str] = {}
        self._uses: Counter[Expr] = Counter()

    def fresh(self, stem: str) -> str:
        stem = re.sub(r"\W", "_", stem, flags=re.ASCII)
        name = fresh(f"v{stem}_" if _RESERVED.fullmatch(stem) else stem, self._taken)
        self._taken.add(name)
        return name

    def name(self, name: str, space: str = "tensor") -> str:
        if (space, name) not in self._names:
            self._names[space, name] = self.fresh(name)
        return self._names[space, name]

    def helper(self, name: str) -> str:
        """Notes that the kernel calls it."""
        self.helpers.add(name)
        return name

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextmanager
    def scope(self, *head: str, counters: Mapping[str, str] | None = None, end: str = "}") -> Iterator[None]:
        """Braces after some lines. All of it is dropped if nothing is written inside."""
        self.scopes.append(CScope(counters=dict(counters or {})))
        yield
        if body := self.scopes.pop().lines:
            *above, last = head or [""]
            self.scopes[-1].lines += [*above, f"{last} {{".lstrip(), *(f"    {line}" for line in body), end]

    def wrote(self, tensor: str) -> None:
        for scope in self.scopes:
            scope.written.add(tensor)
            scope.known = {e: name for e, name in scope.known.items() if all(load.name != tensor for load in e.loads)}

    def value(self, expr: Expr) -> str:
        return self.values([expr])[0]

    def values(self, exprs: Sequence[Expr], named: bool = False) -> list[str]:
        self._uses = Counter([*exprs, *(child for node in walk(*exprs) for child in node.children)])
        depth = len(self.scopes) - 1
        return [self._named(expr, self._depth(expr)) if named else self._write(expr, depth)[0] for expr in exprs]

    def store(self, places: Sequence[Load], values: Sequence[Expr]) -> None:
        """All values are computed before any place changes."""
        values = [
            self._stored(value, self.buffers[place.name].dtype) for place, value in zip(places, values, strict=True)
        ]
        texts = self.values(values, named=len(values) > 1)
        for place, text, value in zip(places, texts, values, strict=True):
            dtype = self.buffers[place.name].dtype
            if dtype == "bool" and self.kind(value) != "_Bool":
                text = f"({text}) != 0"
            self.line(f"{self.element(place)} = {text};")
        for place in places:
            self.wrote(place.name)

    def _stored(self, value: Expr, dtype: str) -> Expr:
        """As C holds it. A store narrows by itself, and a NaN that need not become a float keeps its bits."""
        match value:
            case Op(name, (x,)) if name == NARROWING.get(dtype):
                value = x
            case Op(name, (x,)) if name == FROM_BITS.get(dtype) and dtype in _CODED:
                return x
            case Op("e4m3_or_nan", (x,)) if dtype == "f8_e4m3fn":
                return Op("to_e4m3_or_nan", (x,))
            case Load(name) if self.buffers[name].dtype == dtype and dtype in _CODED:
                return Op("as_stored", (value,))
        return Op(f"to_{dtype}", (value,)) if dtype in _CODED else value

    def element(self, load: Load) -> str:
        if not load.index:
            return self.name(load.name)
        return f"{self.name(load.name)}[{self._write(_hidden(load.index[0]), self._depth(load.index[0]))[0]}]"

    def kind(self, expr: Expr) -> str:
        if expr not in self._kinds:
            self._kinds[expr] = self._infer(expr)
        return self._kinds[expr]

    def _infer(self, expr: Expr) -> str:
        if isinstance(expr, Const):
            return {bool: "_Bool", int: "int64_t", float: "float"}[type(expr.value)]
        if isinstance(expr, Load):
            buffer = self.buffers[expr.name]
            return "float" if buffer.floating else {"bool": "_Bool", "f64": "double"}.get(buffer.dtype, "int64_t")
        if (
            not isinstance(expr, Op)
            or expr.name in ("int", "as_stored", "hidden", *_BITS_OF)
            or expr.name.startswith("to_")
        ):
            return "int64_t"
        if expr.name in COMPARISONS:
            return "_Bool"
        if expr.name in COSTLY or expr.name in _TO_FLOAT:
            return "float"
        kinds = [self.kind(arg) for arg in expr.args[expr.name == "where" :]]
        widest = max([*kinds, "float"] if expr.name == "div" else kinds, key=_KINDS.index)
        return "float" if widest == "double" and expr.name in ("max", "min") else widest

    def _depth(self, expr: Expr) -> int:
        tensors = {load.name for load in expr.loads}
        for depth in range(len(self.scopes) - 1, 0, -1):
            scope = self.scopes[depth]
            if not (expr.variables.isdisjoint(scope.counters) and tensors.isdisjoint(scope.written)):
                return depth
        return 0

    def _write(self, expr: Expr, depth: int) -> Text:
        """`depth` is the scope of the line that the text goes into."""
        if isinstance(expr, Const):
            return _literal(expr.value)
        if isinstance(expr, Size):
            return self.name(expr.name, "size"), _ATOM
        if isinstance(expr, Var):
            return next(scope.counters[expr.name] for scope in self.scopes[::-1] if expr.name in scope.counters), _ATOM
        if isinstance(expr, Load) and expr.index[1:] == (FALSE,):
            return _literal(self.buffers[expr.name].zero)
        if is_index(expr) or (isinstance(expr, Load) and not expr.index):
            return self._spell(expr, depth)
        own = self._depth(expr)
        repeated = self._uses[expr] > 1 or expr in self.scopes[own].known
        if own < depth or repeated or (isinstance(expr, Op) and expr.name in COSTLY):
            return self._named(expr, own), _ATOM
        return self._spell(expr, depth)

    def _named(self, expr: Expr, depth: int) -> str:
        scope = self.scopes[depth]
        if expr not in scope.known:
            text, _ = self._spell(expr, depth) if isinstance(expr, Load | Op) else self._write(expr, depth)
            scope.known[expr] = self.fresh(f"{expr.name}_value" if isinstance(expr, Load) else "t")
            scope.lines.append(f"const {self.kind(expr)} {scope.known[expr]} = {text};")
        return scope.known[expr]

    def _operand(self, expr: Expr, depth: int, binding: int) -> str:
        text, own = self._write(expr, depth)
        return text if own >= binding else f"({text})"

    def _spell(self, expr: Expr, depth: int) -> Text:
        if isinstance(expr, Load):
            return self._load(expr, depth)
        assert isinstance(expr, Op)
        name, args, kind = expr.name, expr.args, self.kind(expr)
        whole = kind in ("_Bool", "int64_t")
        if name == "as_stored" and isinstance(args[0], Load):
            return self._as_stored(args[0], depth)
        if name == "hidden":
            return f"{self.helper('hl_hidden')}({self._write(args[0], depth)[0]}, threads)", _ATOM
        if name.startswith("to_"):
            return self._call(f"hl_{name}", args, depth)
        if dtype := _BITS_OF.get(name):
            bits = self._stored(args[0], dtype) if dtype in _CODED else Op("to_f32", args)
            return f"(int{8 * Buffer.dense(dtype, ()).itemsize}_t){self._operand(bits, depth, _ATOM)}", _UNARY
        if name in FROM_BITS.values():
            return self._call(f"hl_from_{name.removesuffix('_from_bits')}", args, depth)
        if name == "checked" or (whole and name in ("floor", "ceil")):
            return self._write(args[0], depth)
        if kind == "int64_t" and name in ("add", "sub", "mul", "neg") and expr.loads:
            return self._call(f"hl_int_{name}", args, depth)
        if name == "where" and kind != "float":
            condition, yes, no = (self._operand(arg, depth, _BITWISE) for arg in args)
            return f"{condition} ? {yes} : {no}", _TERNARY
        if name in ("neg", "invert", "float", "int"):
            prefix = {"neg": "-", "invert": "!" if kind == "_Bool" else "~"}.get(name, f"({kind})")
            return prefix + self._operand(args[0], depth, _ATOM), _UNARY
        if name == "add" and kind == "float":
            for product, other in (args[::-1], args):
                if isinstance(product, Op) and product.name == "mul" and self.kind(product) == "float":
                    return self._call("hl_fma", [*product.children, other], depth)
        if name == "div" and kind == "float" and isinstance(args[1], Const) and 2**-30 < abs(args[1].value) < 2**30:
            exact = math.frexp(args[1].value)[0] == 0.5
            if self.kind(args[0]) == "float" and not exact:
                return self._call("hl_div_by_constant", args, depth)
        if name in _BINDING and (name not in ("floordiv", "mod") or is_index(expr)):
            return self._infix(expr, depth)
        if whole and name != "int32":
            return self._call(f"hl_int_{name}", args, depth)
        return self._call(f"__builtin_{_BUILTINS[name]}" if name in _BUILTINS else f"hl_{name}", args, depth)

    def _infix(self, expr: Op, depth: int) -> Text:
        binding, (left, right) = _BINDING[expr.name], expr.args
        narrower = self.kind(expr) not in map(self.kind, expr.args) and expr.name == "div"
        # Loop counters may have 32 bits, which is enough only for indices.
        widen = self.kind(expr) == "int64_t" and not is_index(expr)
        if narrower or widen:
            first = f"({self.kind(expr)}){self._operand(left, depth, _ATOM)}"
        else:
            first = self._operand(left, depth, binding if binding >= _SUM else _SUM)
        return f"{first} {_SYMBOLS[expr.name]} {self._operand(right, depth, max(binding + 1, _SUM))}", binding

    def _call(self, function: str, args: Sequence[Expr], depth: int) -> Text:
        return f"{self.helper(function)}({', '.join(self._write(arg, depth)[0] for arg in args)})", _ATOM

    def _as_stored(self, load: Load, depth: int) -> Text:
        text = self.element(load)
        if load.index and load.index[1] != TRUE:
            return f"{self._operand(load.index[1], depth, _BITWISE)} ? {text} : 0", _TERNARY
        return text, _ATOM

    def _load(self, load: Load, depth: int) -> Text:
        (text, binding), dtype = self._as_stored(load, depth), self.buffers[load.name].dtype
        if dtype in _CODED:
            return self.helper(f"hl_from_{dtype}") + f"({text})", _ATOM
        if dtype == "bool":
            return f"({text}) != 0" if binding < _ATOM else f"{text} != 0", _COMPARE
        return text, binding


def _hidden(offset: Expr) -> Expr:
    """With each term that is no index or size hidden from the compiler, for the reason that `hl_hidden` gives."""
    if is_index(offset) or not isinstance(offset, Load | Op):
        return offset
    if offset.name in ("add", "sub", "mul", "neg", "checked") and isinstance(offset, Op):
        return with_children(offset, map(_hidden, offset.args))
    return Op("hidden", (offset,))


def _literal(value: bool | int | float) -> Text:
    if not isinstance(value, float):
        text = "INT64_MIN" if value == -(2**63) else str(int(value))
    elif math.isnan(value):
        text = '__builtin_nanf("")'
    elif abs(value) >= 2.0**128 - 2.0**103:
        text = "-" * (value < 0) + "__builtin_inff()"
    else:
        text = f"{value!r}f"
    return text, _UNARY if text.startswith("-") else _ATOM

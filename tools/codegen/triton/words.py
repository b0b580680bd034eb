"""Does in 32 bits the work on integers that needs no more. A GPU has no wider registers.

The expressions made here are for the writer alone. `word(x)` is the low 32 bits of x, and what is made of words is one.
"""

import math
from functools import cached_property

from hotloop.tools.ir.expr import (
    BIT_OPS,
    BITS,
    COMPARISONS,
    FROM_BITS,
    NARROWING,
    TO_16_BITS,
    Const,
    Expr,
    Load,
    Op,
    op,
    walk,
    where,
)
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import FLOAT8S, Buffer, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.ranges import Ranges, holds

TRITON_DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8_e4m3fn": "float8e4nv",
    "f8_e5m2": "float8e5",
}
_SIZES = {"f32": 32, "f16": 16, "bf16": 16, "f8_e4m3fn": 8, "f8_e5m2": 8}
_SMALL = {"int16": "i16", "int8": "i8", "uint8": "u8"}
_ENCODED = {"e4m3": "f8_e4m3fn", "e4m3_or_nan": "f8_e4m3fn", "e5m2": "f8_e5m2"}
_DECODED = {name: dtype for dtype, name in FROM_BITS.items()}
_BITS_OF = {name: dtype for dtype, name in BITS.items()}
_STARTS = frozenset({*BIT_OPS, *_SMALL, *_BITS_OF, "quotient"})
TEMPLATES = {
    "word": "tl.cast({}, tl.int32)",
    "to_i8": "tl.cast({}, tl.int8)",
    "to_i16": "tl.cast({}, tl.int16)",
    "word_shl": "({} << {})",
    "word_shr": "({} >> {})",
    "word_and": "({} & {})",
    "word_or": "({} | {})",
    "word_xor": "({} ^ {})",
    **{f"word_{name}": f"tl.cast({{}}, tl.{name}).to(tl.int32)" for name in _SMALL},
    **{f"to_{dtype}": f"tl.cast({{}}, tl.{name})" for dtype, name in TRITON_DTYPES.items()},
    **{f"read_{size}": f"{{}}.to(tl.int{size}, bitcast=True).to(tl.int32)" for size in (8, 16, 32)},
    **{
        f"as_{dtype}": f"tl.cast({{}}, tl.int{_SIZES[dtype]}).to(tl.{name}, bitcast=True)"
        for dtype, name in TRITON_DTYPES.items()
    },
}


def _own(name: str, *args: Expr) -> Expr:
    return Op(name, args)


class Words:
    def __init__(self, program: Program, nest: Nest) -> None:
        self.program, self.nest = program, nest
        # Lanes that only round a tile up may leave these ranges. Their values are dropped.
        self.ranges = Ranges(self._dtype, nest.extents, self._made)
        self._words: dict[Expr, Expr] = {}

    def _dtype(self, tensor: str) -> str | None:
        """What this nest makes stays in registers, where its dtype has not narrowed it."""
        return None if tensor in self.nest.writers else self.program.buffers[tensor].dtype

    def _made(self, load: Load) -> Expr | None:
        """What this nest assigned to it."""
        stmt = self.nest.writers.get(load.name)
        plain = stmt and not (stmt.reducer or stmt.when or stmt.targets[1:]) and self.program.written_once(load.name)
        return stmt.values[0] if stmt and plain and load.name not in stmt.reads else None

    @cached_property
    def _quantises(self) -> bool:
        """Such a nest moves so few bytes that its roundings to 16 bits may take longer."""
        to_bytes = any(self.program.buffers[name].dtype in ("i8", "u8") for name in self.nest.writes)
        rounds = any(node.name in ("round", *_ENCODED) or (node.name == "int" and to_bytes) for node in self._ops)
        return rounds and all(loop.kind != "dot" for loop in self.nest.loops)

    @cached_property
    def _ops(self) -> list[Op]:
        nodes = walk(*(value for stmt in self.nest.stmts for value in stmt.values))
        return [node for node in nodes if isinstance(node, Op)]

    @property
    def may_fuse(self) -> bool:
        """Not where levels are made. In a fused multiply-add, LLVM drops even a product's rounding to 16 bits."""
        terms = (term for node in self._ops if node.name in ("add", "sub") for term in node.args)
        return not (self._quantises and any(map(self._is_product, terms)))

    def _is_product(self, expr: Expr) -> bool:
        if isinstance(expr, Load):
            return (made := self._made(expr)) is not None and self._is_product(made)
        if isinstance(expr, Op) and expr.name in (*TO_16_BITS, "neg"):
            return self._is_product(expr.args[0])
        return isinstance(expr, Op) and expr.name == "mul" and not is_index(expr)

    def _is_rounded(self, expr: Expr, rounding: str) -> bool:
        """Whether rounding it to 16 bits would change nothing."""
        match expr:
            case Op("abs" | "neg" | "max" | "min" | "round" | "floor" | "ceil", args):
                return all(self._is_rounded(arg, rounding) for arg in args)
            case Const(number):
                return abs(number) <= 256 and number == int(number)
            case Load(name) if name not in self.nest.writers:
                return NARROWING.get(self.program.buffers[name].dtype) == rounding
            case Load():
                return (made := self._made(expr)) is not None and self._is_rounded(made, rounding)
        return isinstance(expr, Op) and expr.name == rounding

    def _encoded(self, value: Expr, dtype: str) -> Expr:
        most = 464.0 if isinstance(value, Op) and value.name == "e4m3_or_nan" else math.inf
        if isinstance(value, Op) and value.name in ("e4m3_or_nan" * (dtype == "f8_e4m3fn"), NARROWING.get(dtype)):
            value = value.args[0]
        if dtype not in FLOAT8S or holds((-464, 464), self.ranges.of(value)):
            return _own(f"to_{dtype}", value)
        return _own("to_e5m2", value) if dtype == "f8_e5m2" else _own("to_e4m3", op("float", value), Const(most))

    def rewritten(self, expr: Op) -> Expr | None:
        """The same value in the writer's own operations, if it needs them or they are cheaper."""
        name, args = expr.name, expr.args
        if name in _ENCODED:
            return op("float", self._encoded(expr, _ENCODED[name]))
        if name in TO_16_BITS and args[0].loads and self._quantises:
            cheaper = _own("nearest_bfloat", *args) if name == "bfloat" else None
            return args[0] if self._is_rounded(args[0], name) else cheaper
        if name in _DECODED:
            return op("float", self.stored(expr, _DECODED[name]))
        if name in _STARTS or (name == "int32" and (self._quantises or self._has_bits(expr))):
            return op("int", self._word(expr)) if self.ranges.fits(expr, "i32") else self._wide(expr)
        if name in ("float", *COMPARISONS) and any(map(self._has_bits, args)) and self._fit(*args):
            return op(name, *map(self._word, args))
        return None

    def for_store(self, value: Expr, buffer: Buffer) -> Expr:
        """Without a round trip through float32, which costs instructions and may change a NaN's bits."""
        direct = buffer.itemsize == 1 or (isinstance(value, Op) and value.name in _DECODED)
        return self.stored(value, buffer.dtype) if buffer.floating and direct else value

    def stored(self, value: Expr, dtype: str) -> Expr:
        """A float as a tile of a dtype."""
        match value:
            case Load(name) if self._dtype(name) == dtype:
                return _own("as_stored", value)
            case Op(name, (x,)) if _DECODED.get(name) == dtype:
                return _own(f"as_{dtype}", self._word(x))
        return self._encoded(value, dtype)

    def _has_bits(self, expr: Expr) -> bool:
        """Whether it is an integer that comes from operations on bits or on small integers."""
        if not isinstance(expr, Op):
            return False
        through = expr.name in ("add", "sub", "mul", "neg", "where", "max", "min", "int32")
        return expr.name in _STARTS or (through and any(map(self._has_bits, expr.args[expr.name == "where" :])))

    def _fit(self, *exprs: Expr) -> bool:
        return all(self.ranges.fits(expr, "i32") for expr in exprs)

    def _word(self, expr: Expr) -> Expr:
        if expr not in self._words:
            self._words[expr] = self._low_bits(expr)
        return self._words[expr]

    def _low_bits(self, expr: Expr) -> Expr:
        if isinstance(expr, Const):
            return Const((int(expr.value) + 2**31) % 2**32 - 2**31)
        if not isinstance(expr, Op):
            return _own("word", expr)
        name, args = expr.name, expr.args
        if name == "int32" or (name in _SMALL and self.ranges.fits(args[0], _SMALL[name])):
            return self._word(args[0])
        if name in _SMALL:
            return _own(f"word_{name}", self._word(args[0]))
        if name in _BITS_OF:
            return _own(f"read_{_SIZES[_BITS_OF[name]]}", self.stored(args[0], _BITS_OF[name]))
        if name in ("bit_and", "bit_or", "bit_xor"):
            return _own(name.replace("bit", "word"), *self._tiles(args))
        if name == "shl" or (name == "shr" and self._fit(args[0])):
            count = self._count(args[1], 32)
            return self._shift(name, self._tiles([args[0], count])[0], args[1], self._word(count), 32)
        if name == "quotient" and self._fit(*args):
            return _own("truncated_div", *(_own("word", self._word(arg)) for arg in args))
        if name == "where":
            return where(args[0], *self._tiles(args[1:]))
        if name in ("add", "sub", "mul", "neg") or (name in ("max", "min", "abs") and self._fit(*args)):
            return op(name, *self._tiles(args))
        if name == "int" and self._fit(expr):
            return _own("word", args[0])
        return _own("word", self._wide(expr) if name in ("shr", "quotient") else expr)

    def _tiles(self, exprs: tuple[Expr, ...] | list[Expr]) -> list[Expr]:
        """Words, of which at least one is no Python number."""
        words = [*map(self._word, exprs)]
        return [_own("word", words[0]), *words[1:]] if all(isinstance(each, Const) for each in words) else words

    def _count(self, count: Expr, size: int) -> Expr:
        """A shift by a register's size or more is undefined."""
        return count if holds((0, size - 1), self.ranges.of(count)) else where(_within(count, size), count, size - 1)

    def _shift(self, name: str, x: Expr, asked: Expr, count: Expr, size: int) -> Expr:
        shifted = _own(f"word_{name}", x, count)
        safe = name == "shr" or holds((0, size - 1), self.ranges.of(asked))
        return shifted if safe else where(_within(asked, size), shifted, 0)

    def _wide(self, expr: Op) -> Expr:
        x, y = op("int", expr.args[0]), expr.args[1]
        if expr.name in ("shl", "shr"):
            return self._shift(expr.name, x, y, op("int", self._count(y, 64)), 64)
        return _own("truncated_div" if expr.name == "quotient" else expr.name.replace("bit", "word"), x, op("int", y))


def _within(count: Expr, size: int) -> Expr:
    if isinstance(count, Const):
        return Const(0 <= count.value < size)
    return op("ge", count, 0) & op("lt", count, size)

"""Does in 32 bits the work on integers that needs no more. A GPU has no wider registers.

The expressions made here are for the writer alone. `word(x)` is the low 32 bits of x, and what is made of words is one.
"""

from hotloop.tools.ir.expr import BIT_OPS, BITS, COMPARISONS, FROM_BITS, NARROWING, Const, Expr, Load, Op, op, where
from hotloop.tools.ir.program import Buffer, Nest, Program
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
_STARTS = frozenset({*BIT_OPS, *_SMALL, *_BITS_OF})
TEMPLATES = {
    "word": "tl.cast({}, tl.int32)",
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


def _encoded(value: Expr, dtype: str) -> Expr:
    """A float as a tile of a dtype."""
    match value:
        case Op(name, (x,)) if _ENCODED.get(name) == dtype:
            return _own("to_f8_e4m3fn" if name == "e4m3" else f"to_{name}", x)
        case Op(name, (x,)) if name == NARROWING.get(dtype):
            value = x
    return _own("to_e5m2" if dtype == "f8_e5m2" else f"to_{dtype}", value)


class Words:
    def __init__(self, program: Program, nest: Nest) -> None:
        self.program, self.nest = program, nest
        # Lanes that only round a tile up may leave these ranges. Their values are dropped.
        self.ranges = Ranges(self._dtype, nest.extents)
        self._words: dict[Expr, Expr] = {}

    def _dtype(self, tensor: str) -> str | None:
        """What this nest makes stays in registers, where its dtype has not narrowed it."""
        return None if tensor in self.nest.writers else self.program.buffers[tensor].dtype

    def rewritten(self, expr: Op) -> Expr | None:
        """The same value in the writer's own operations, if it needs them or they are cheaper."""
        name, args = expr.name, expr.args
        if name in _ENCODED:
            return op("float", _encoded(expr, _ENCODED[name]))
        if name in _DECODED:
            return op("float", self.stored(expr, _DECODED[name]))
        if name in _STARTS or (name == "int32" and self._has_bits(expr)):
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
        return _encoded(value, dtype)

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
        if name == "where":
            return where(args[0], *self._tiles(args[1:]))
        if name in ("add", "sub", "mul", "neg") or (name in ("max", "min", "abs") and self._fit(*args)):
            return op(name, *self._tiles(args))
        if name == "int" and self._fit(expr):
            return _own("word", args[0])
        return _own("word", self._wide(expr) if name == "shr" else expr)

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
        return _own(expr.name.replace("bit", "word"), x, op("int", y))


def _within(count: Expr, size: int) -> Expr:
    if isinstance(count, Const):
        return Const(0 <= count.value < size)
    return op("ge", count, 0) & op("lt", count, size)

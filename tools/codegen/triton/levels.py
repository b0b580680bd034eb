"""Turns packed levels into a 16-bit operand in few instructions, which are what limits a thin product.

A GPU converts an integer to a float at an eighth of its usual rate, and computes on two 16-bit floats at once. The
expressions made here are for the writer alone, as those of `words` are.
"""

from dataclasses import dataclass

from hotloop.tools.codegen.triton.words import Words
from hotloop.tools.ir.expr import NARROWING, Const, Expr, Load, Op, op, rewrite, walk
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import FLOAT8S
from hotloop.tools.ir.quantised import Field, field_of, integer_of

FIELD = "field_"  # and a dtype: the float whose bits are (words >> shift) & mask ^ flip
# The bits of the float from which on neighbours are 1 apart, and how many bits of an integer can be put below it.
_UNIT_STEPS = {"bf16": (0x4300, 7), "f16": (0x6400, 10)}
_TABLE_BITS = 5  # a warp's threads hold an entry each
_ENTRY = Op("table_entry", (Const(0),))


@dataclass(frozen=True)
class _Shifted:
    """A whole number that is `offset` more than a tile."""

    tile: Expr
    offset: int

    @property
    def value(self) -> Expr:
        return self.tile + float(self.offset) if self.offset else self.tile


class Levels:
    def __init__(self, words: Words, dtype: str) -> None:
        self.words, self.ranges, self.dtype = words, words.ranges, dtype
        self.base, self.bits = _UNIT_STEPS[dtype]

    def rounded(self, value: Expr) -> Expr:
        """As a tile of the dtype. It is computed in 16 bits where no rounded values are added, which might cancel."""
        return self._narrow(value) or Op(f"to_{self.dtype}", (self._wide(value),))

    def _narrow(self, value: Expr) -> Expr | None:
        if isinstance(value, Const) or (exact := self._exact(value)):
            return None if isinstance(value, Const) else exact
        match value:
            case Op(name, (inner,)) if name == NARROWING[self.dtype]:
                return self.rounded(inner)
            case Op("mul", (left, right)) if (one := self._factor(left)) and (other := self._factor(right)):
                return one * other
            case Op("add" | "sub" as name, (left, right)):
                return self._sum(name, left, right) or (self._sum(name, right, left) if name == "add" else None)
        return None

    def _factor(self, value: Expr) -> Expr | None:
        """A product that is scaled again may lie outside float16's range."""
        terms = value.args if isinstance(value, Op) and value.name in ("add", "sub") else (value,)
        scaled = any(isinstance(term, Op) and term.name == "mul" for term in terms)
        return self._exact(value) if scaled and self.dtype == "f16" else self._narrow(value)

    def _sum(self, name: str, left: Expr, right: Expr) -> Expr | None:
        if not (last := self._exact(right)):
            return None
        if first := self._exact(left):
            return op(name, first, last)
        factors = [*filter(None, map(self._exact, left.args))] if isinstance(left, Op) and left.name == "mul" else []
        if len(factors) < 2 or any(isinstance(each, Const) for each in (*factors, last)):
            return None
        return Op("fma", (*factors, last if name == "add" else last * -1.0))

    def _exact(self, value: Expr) -> Expr | None:
        """If the dtype holds it, and nothing is rounded on the way."""
        if isinstance(value, Load) and (stored := self.words.program.buffers[value.name].dtype) in (
            self.dtype,
            *FLOAT8S,
        ):
            tile = Op("as_stored", (value,))
            return tile if stored == self.dtype else Op(f"to_{self.dtype}", (tile,))
        if (whole := integer_of(self.ranges, value)) is None:
            return None
        if isinstance(whole, Const):
            return Const(float(whole.value))
        shifted = self._shifted(whole)
        return shifted.value if shifted and self._holds(shifted.offset) else None

    def _holds(self, number: int) -> bool:
        return (abs(number) // max(number & -number, 1)).bit_length() <= self.bits + 1

    def _shifted(self, whole: Expr) -> _Shifted | None:
        match whole:
            case Op("add" | "sub" as name, (left, Const(number))) if inner := self._shifted(left):
                return _Shifted(inner.tile, inner.offset + int(number if name == "add" else -number))
            case Op("sub", (left, right)) if (one := self._shifted(left)) and (other := self._shifted(right)):
                if all(isinstance(x.tile, Op) and x.tile.name.startswith(FIELD) for x in (one, other)):
                    return _Shifted(one.tile - other.tile, one.offset - other.offset)
        return self._from_bits(field_of(self.ranges, whole)) if whole.loads else None

    def _from_bits(self, field: Field) -> _Shifted | None:
        if field.width > self.bits + 1:
            return None
        start = field.shift // 16 * 16 if field.shift % 16 + field.width <= 16 else field.shift
        stored = isinstance(field.source, Load) and self.ranges.fits(field.source, "i32")
        words = Op("as_stored", (field.source,)) if stored and not start else op("shr", field.source, start)
        words = Op("to_i16", (words if stored or start else field.source,))

        def spelled(mask: int, flip: int) -> Expr:
            return Op(FIELD + self.dtype, (words, *map(Const, (field.shift - start, mask, self.base | flip))))

        top, unit = 1 << field.width - 1, 1 << self.bits
        if field.width <= self.bits:
            return _Shifted(spelled(2 * top - 1, top * field.signed), -unit - top * field.signed)
        if self.base & top:
            return None
        # The highest bit lands in the exponent, where it doubles the float that is subtracted.
        return _Shifted(spelled(top - 1, 0) - spelled(top, top * (not field.signed)), top * (not field.signed))

    def _wide(self, value: Expr) -> Expr:
        """In float32, but with its levels made as above, or looked up."""

        def cheaper(node: Expr) -> Expr | None:
            if isinstance(node, Op) and node.name == "float" and node.loads and (exact := self._exact(node)):
                return op("float", exact)
            return self._looked_up(node)

        return rewrite(value, cheaper)

    def _looked_up(self, value: Expr) -> Expr | None:
        """A table, or any long function of a few bits, is worked out once and then passed between threads."""
        if not _is_float(self.words, value):
            return None
        narrow = (node for node in walk(value) if isinstance(node, Op) and node.variables and node.loads)
        for level in (node for node in narrow if all(map(is_index, (at for x in node.loads for at in x.index)))):
            low, high = self.ranges.of(level)
            if not (isinstance(high, int) and low == 0 and 1 < high < 1 << _TABLE_BITS):
                continue
            entry = op("min", op("int", _ENTRY), high)
            table = rewrite(value, dict[Expr, Expr]({level: entry}).get)
            if not table.variables and (table.loads or value.size > level.size + 3):
                return Op("look_up", (table, Op("word", (level,))))
        return None


def _is_float(words: Words, value: Expr) -> bool:
    """As far as it is plain to see."""
    if isinstance(value, Load):
        return words.program.buffers[value.name].floating
    if isinstance(value, Const):
        return isinstance(value.value, float)
    arithmetic = isinstance(value, Op) and value.name in ("where", "add", "sub", "mul", "div", "neg", "half", "bfloat")
    return arithmetic and any(_is_float(words, each) for each in value.children[-2:])

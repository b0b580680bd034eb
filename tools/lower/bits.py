"""Operations on bits, and views of a tensor's bits as another dtype."""

from functools import partial, reduce

from hotloop.tools.ir.expr import BITS, FROM_BITS, Const, Expr, Index, Op, op, where
from hotloop.tools.ir.nest import FLOATS, Buffer
from hotloop.tools.ir.ranges import INTEGERS
from hotloop.tools.lower.builder import RULES, Builder, Unsupported, Value, narrowed, rule
from hotloop.tools.lower.pointwise import Operand, elementwise, held, logical


def _bitwise(name: str, b: Builder, *operands: Operand) -> Value:
    if b.dtype == "bool" and name.startswith("bit_"):
        return logical({"bit_and": "and", "bit_or": "or", "bit_xor": "ne"}[name], b, *operands)
    if b.dtype in FLOATS:
        raise Unsupported
    return elementwise(partial(op, name), 2, b, *(held(operand, b.dtype) for operand in operands))


for _name, _spellings in {
    "bit_and": ("bitwise_and", "__and__"),
    "bit_or": ("bitwise_or", "__or__"),
    "bit_xor": ("bitwise_xor", "__xor__"),
    "shl": ("bitwise_left_shift", "__lshift__"),
    "shr": ("bitwise_right_shift", "__rshift__"),
}.items():
    RULES.update(dict.fromkeys(_spellings, partial(_bitwise, _name)))


@rule("bitwise_not")
def _not(b: Builder, x: Value) -> Value:
    return logical("invert", b, x) if b.dtype == "bool" else _bitwise("bit_xor", b, x, -1)


def bits_of(element: Expr, dtype: str) -> Expr:
    """An integer whose low bits are those of an element. They do not pass through a float that need not be made,
    since that could change a NaN's."""
    if dtype not in FLOATS:
        return op("int", element) if dtype == "bool" else element
    match element:
        case Op(name, (bits,)) if name == FROM_BITS[dtype]:
            return bits
        case Op("where", (test, yes, no)):
            return where(test, bits_of(yes, dtype), bits_of(no, dtype))
    return op(BITS[dtype], element)


@rule("view.dtype")
def _view_bits(b: Builder, x: Value, _dtype: object) -> Value:
    """Along the last axis, an element is several narrower ones, of which the first holds its lowest bits."""
    dtype = b.dtype
    if dtype == x.dtype:
        return x
    if dtype == "bool":  # it could hold 2
        raise Unsupported
    old, new = (8 * Buffer.dense(each, ()).itemsize for each in (x.dtype, dtype))

    def part(index: Index, last: Expr) -> Expr:
        return bits_of(x.at((*index[:-1], last)), x.dtype)

    def bits(index: Index) -> Expr:
        if new == old:
            return bits_of(x.at(index), x.dtype)
        if new < old:
            return op("shr", part(index, index[-1] // (old // new)), index[-1] % (old // new) * new)
        parts = [part(index, index[-1] * (new // old) + place) for place in range(new // old)]
        if INTEGERS.get(x.dtype, (-1,))[0] < 0:
            parts = [op("bit_and", each, 2**old - 1) for each in parts]
        shifted = (op("shl", each, Const(place * old)) if place else each for place, each in enumerate(parts))
        return reduce(partial(op, "bit_or"), shifted)

    return b.result(lambda i: op(FROM_BITS[dtype], bits(i)) if dtype in FLOATS else narrowed(bits(i), dtype))

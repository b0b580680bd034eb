"""The parts of a quantised operand: the tensor that holds its levels, their bits, and the scales around them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from hotloop.tools.ir.expr import TO_16_BITS, Const, Expr, Load, Op, walk, where
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import FLOAT8S, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.ranges import INTEGERS, WRAPS, Ranges, holds


def ranges_in(program: Program, nest: Nest) -> Ranges:
    return Ranges(lambda name: None if name in nest.writers else program.buffers[name].dtype, nest.extents)


def holds_levels(dtype: str) -> bool:
    return dtype in FLOAT8S or (dtype in INTEGERS and dtype != "bool")


def level_loads(program: Program, operand: Expr, loop: str) -> list[Load]:
    """The operand's loads from its largest tensor of integers or 8-bit floats that changes along a loop."""
    loads = [x for x in operand.loads if loop in x.variables and holds_levels(program.buffers[x.name].dtype)]
    largest = max(loads, key=lambda load: program.buffers[load.name].nbytes, default=None)
    return [load for load in loads if largest and load.name == largest.name]


def cuts_of(operand: Expr, loop: str) -> list[int]:
    """The numbers that a loop is divided by or compared with, and their products where one digit is cut again."""

    def unit(expr: Expr) -> int:
        """How many steps of the loop move an index by one."""
        if isinstance(expr, Op) and expr.name == "floordiv" and isinstance(expr.args[1], Const):
            return unit(expr.args[0]) * int(expr.args[1].value)
        return min((unit(each) for each in expr.children if loop in each.variables), default=1)

    found = set()
    for node in walk(operand):
        match node:
            case Op("floordiv" | "mod" | "lt" | "ge", (position, Const(int(number)))) if is_index(position):
                found |= {unit(position) * number} if loop in position.variables and number > 0 else set()
    return sorted(found)


def without_scales(operand: Expr, loop: str) -> tuple[Expr, Expr]:
    """What changes along a loop, and the factor that does not. A cast to 16 bits around both is dropped."""
    factors: list[Expr] = []

    def strip(expr: Expr) -> Expr:
        match expr:
            case Op("mul", (left, right)) if loop not in left.variables & right.variables:
                levels, factor = (left, right) if loop in left.variables else (right, left)
                factors.append(factor)
                return strip(levels)
            case Op("div" | "div_rn", (levels, divisor)) if loop not in divisor.variables:
                factors.append(1.0 / divisor)
                return strip(levels)
            case Op(name, (inner,)) if name in TO_16_BITS and (levels := strip(inner)) != inner:
                return levels
        return expr

    return strip(operand), reduce(Expr.__mul__, factors) if factors else Const(1.0)


def integer_of(ranges: Ranges, value: Expr, most: int = 256) -> Expr | None:
    """The integer that a value equals, if it is made of integers and stays within `most` of zero."""
    found: Expr | None = None
    match value:
        case Const(number):
            found = Const(int(number)) if abs(number) <= most and number == int(number) else None
        case Op(name, (inner,)) if name == "float" or (name in TO_16_BITS and most <= 256):
            found = integer_of(ranges, inner, most)
        case Op("add" | "sub" | "mul" as name, args) if not is_whole(ranges, value):
            parts = [integer_of(ranges, each, most) for each in args]
            found = Op(name, tuple(filter(None, parts))) if all(parts) else None
        case _ if is_whole(ranges, value):
            found = value
    return found if found and holds((-most, most), ranges.of(found)) else None


def is_whole(ranges: Ranges, expr: Expr) -> bool:
    return all(isinstance(end, int) for end in ranges.of(expr))


def format_in_8_bits(program: Program, nest: Nest, operands: Sequence[Expr]) -> str | None:
    """`f8` or `i8`, if tensor cores can take both operands as they are."""
    if all(isinstance(each, Load) and program.buffers[each.name].dtype in FLOAT8S for each in operands):
        return "f8"
    ranges = ranges_in(program, nest)
    return "i8" if all((x := integer_of(ranges, each)) and ranges.fits(x, "i8") for each in operands) else None


@dataclass(frozen=True)
class Field:
    """`width` bits of an integer, from bit `shift` on, of which the lowest `zeros` have been cleared."""

    source: Expr
    shift: int
    width: int
    signed: bool
    zeros: int = 0


def field_of(ranges: Ranges, integer: Expr) -> Field:
    """Of a load if the integer only picks bits from one, and otherwise of the integer itself."""
    found = _picked(ranges, integer)
    return found if not found.zeros else _whole(ranges, integer)


def _whole(ranges: Ranges, integer: Expr) -> Field:
    low, high = (int(max(min(end, 2**63 - 1), -(2**63))) for end in ranges.of(integer))
    width = max(max(high, 0).bit_length(), max(-low - 1, 0).bit_length()) + (low < 0)
    return Field(integer, 0, max(width, 1), low < 0)


def _picked(ranges: Ranges, integer: Expr) -> Field:
    match integer:
        case Op("int", (x,)) if is_whole(ranges, x):
            return _picked(ranges, x)
        case Op("floordiv", (x, Const(int(number)))) if number.bit_count() == 1:
            return _picked(ranges, Op("shr", (x, Const(number.bit_length() - 1))))
        case Op("mod", (x, Const(int(number)))) if number.bit_count() == 1:
            return _picked(ranges, Op("bit_and", (x, Const(number - 1))))
        case Op("shr", (Op("bit_and", (x, Const(int(mask)))), Const(int(count)) as by)) if 0 <= count < 32:
            return _picked(ranges, Op("bit_and", (Op("shr", (x, by)), Const(mask >> count))))
        case Op("shr", (x, Const(int(count)))) if 0 <= count < (inner := _picked(ranges, x)).width:
            return replace(
                inner, shift=inner.shift + count, width=inner.width - count, zeros=max(inner.zeros - count, 0)
            )
        case Op("shl", (x, Const(int(count)))) if count >= 0 and (inner := _picked(ranges, x)).width + count < 64:
            return replace(inner, shift=inner.shift - count, width=inner.width + count, zeros=inner.zeros + count)
        case Op("bit_and", (x, Const(int(mask)))) if mask > 0 and (mask + 1).bit_count() == 1:
            return _lowest(_picked(ranges, x), mask.bit_length(), False) or _whole(ranges, integer)
        case Op("where", (test, yes, no)):
            one, other = field_of(ranges, yes), field_of(ranges, no)
            if replace(one, shift=other.shift) == other:
                return replace(one, source=Op("shr", (one.source, where(test, one.shift, other.shift))), shift=0)
        case Op(name, (x,)) if name in WRAPS:
            low, high = WRAPS[name]
            return _lowest(_picked(ranges, x), (high - low).bit_length(), low < 0) or _whole(ranges, integer)
    return _whole(ranges, integer)


def _lowest(field: Field, width: int, signed: bool) -> Field | None:
    if width <= field.width:
        return replace(field, width=width, signed=signed)
    return field if signed or not field.signed else None

"""Finds the accesses that are a box of a strided view, which a GPU's tensor memory accelerator (TMA) can copy."""

import math
from dataclasses import dataclass

from hotloop.tools.ir.contraction import contraction, is_product
from hotloop.tools.ir.expr import ZERO, Const, Expr, Load, Var, op, product
from hotloop.tools.ir.index import Linear, bounds, inside, is_digit, is_index, linear
from hotloop.tools.ir.nest import Buffer, Illegal, Nest
from hotloop.tools.ir.program import Program

_ALIGNMENT = 16  # bytes, of every stride but the last
_MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class Side:
    """One dimension of the view, and where the box lies in it. Without a lane, the box is one element thick."""

    size: int | Expr
    stride: int | Expr
    start: Expr
    lane: str = ""


@dataclass(frozen=True)
class Box:
    sides: tuple[Side, ...]  # the two with lanes come last, and the very last is dense
    clipped: frozenset[Expr]  # where one of these conditions fails, a copy reads zero or writes nothing


def box(nest: Nest, access: Load, buffer: Buffer) -> Box | None:
    """If the access has two lanes, each walks an axis of its own, and the strides are aligned."""
    lanes = {loop.name for loop in nest.loops if loop.kind in ("lane", "dot")} & nest.loops_of(access)
    numbers = buffer.floating or (buffer.dtype == "i8" and any(loop.option == "i8" for loop in nest.loops))
    if len(lanes) != 2 or not numbers:
        return None
    dimensions = zip(access.index, buffer.actual_shape, buffer.actual_strides, strict=True)
    sides = [Side(size, stride, position) for position, size, stride in dimensions if not is_index(position)]
    if any(nest.loops_of(side.start) & lanes or buffer.varying for side in sides):  # data may only choose the box
        return None
    clipped = set(inside([side.start for side in sides], [side.size for side in sides]))
    plain = Load(access.name, tuple(position if is_index(position) else ZERO for position in access.index))
    for position, size, stride in _dimensions(nest, plain, buffer):
        form = linear(nest.expand(position, only=lambda value: not value.loads and not is_digit(value)), nest.extents)
        moving = {atom: step for atom, step in form.terms.items() if nest.loops_of(atom) & lanes}
        lane = next((name for name in lanes if moving == {Var(name): 1}), "")
        if (moving and not lane) or bounds(position, nest.extents)[0] < 0:
            return None
        sides.append(Side(size, stride, (form + Linear(moving) * -1).expr(), lane))
        clipped.add(op("lt", position, size))
        if lane and isinstance(position, Var):  # its own edge implies those of the loops that it is split into
            clipped.update(nest.limits(nest.ancestors([position.name])))
    sides.sort(key=lambda side: (bool(side.lane), side.stride == 1))
    aligned = all(_multiple(side.stride) * buffer.itemsize % _ALIGNMENT == 0 for side in sides[:-1])
    apart = sorted(side.lane for side in sides if side.lane) == sorted(lanes)
    dense = sides[-1].stride == 1 and _multiple(sides[-1].start) * buffer.itemsize % _ALIGNMENT == 0
    # A store writes its last 16 bytes whole, even past the end of the view.
    ends = access.name not in nest.writers or _multiple(sides[-1].size) * buffer.itemsize % _ALIGNMENT == 0
    forward = all(isinstance(side.stride, Expr) or side.stride > 0 for side in sides)
    fits = aligned and apart and dense and ends and forward and len(sides) <= _MOST_DIMENSIONS
    return Box(tuple(sides), frozenset(clipped)) if fits else None


def stackable(program: Program, nest: Nest) -> tuple[Load, Load] | None:
    """The weights of the first two statements, if those are products of one operand with equal [columns, depth]."""
    if len(nest.stmts) < 2 or not all(is_product(stmt) and not stmt.when for stmt in nest.stmts[:2]):
        return None
    one, other = (contraction(nest, stmt) for stmt in nest.stmts[:2])
    (rows, first), (same, second) = one.operands, other.operands
    if not (
        rows == same and one.stmt.loops == other.stmt.loops and isinstance(first, Load) and isinstance(second, Load)
    ):
        return None
    buffer = program.buffers[first.name]
    axes = [(nest.ordered(nest.loops_of(at)), nest.extents[at.name]) for at in first.index if isinstance(at, Var)]
    whole = len(buffer.shape) == 2 and axes == [*zip((one.columns, one.depth), buffer.shape, strict=True)]
    plain = buffer.contiguous and not buffer.varying and buffer.dtype in ("f16", "bf16")
    alike = buffer == program.buffers[second.name] and first.index == second.index
    return (first, second) if whole and plain and alike else None


def stacked(program: Program, nest: Nest) -> tuple[Load, Load]:
    """Those of a tiled nest, if one box can hold a tile of both. Raises Illegal."""
    weights = stackable(program, nest)
    if not weights or not all(
        each.name in nest.tma and box(nest, each, program.buffers[each.name]) for each in weights
    ):
        raise Illegal("a stack needs two products of one operand with 16-bit weights of one shape, which TMA copies")
    own, product = nest.loops_of(weights[0]), nest.stmts[0]
    lanes = [loop for loop in nest.loops if loop.kind in ("lane", "dot") and loop.name in product.loops]
    tiled = [(loop.kind, loop.name in own) for loop in lanes] == [("lane", False), ("lane", True), ("dot", True)]
    piped = any(loop.kind == "pipeline" and loop.name in nest.carried(product) for loop in nest.loops)
    if not (tiled and piped and all(loop.extent in (16, 32, 64, 128) for loop in lanes[1:])):
        raise Illegal("a stack needs a pipelined sum, rows, and then columns and a depth of 16, 32, 64 or 128")
    return weights


def _dimensions(nest: Nest, access: Load, buffer: Buffer) -> list[tuple[Expr, int | Expr, int | Expr]]:
    """The position, size and stride of each. They follow the nest's axes, so a slice ends where its axis does."""
    if buffer.varying:
        dimensions = zip(access.index, buffer.actual_shape, buffer.actual_strides, strict=True)
        return [each for each in dimensions if each[1] != 1]
    form = linear(nest.address(access, buffer), nest.extents)
    found: list[tuple[Expr, int | Expr, int | Expr]] = []
    rest = form.constant
    for atom, stride in sorted(form.terms.items(), key=lambda term: (bool(nest.loops_of(term[0])), -term[1])):
        shift, rest = (rest // stride, 0) if rest % stride == 0 else (0, rest)
        found.append((atom + shift if shift else atom, int(bounds(atom, nest.extents)[1]) + 1 + shift, stride))
    return [(Const(1), 2, rest), *found] if rest else found


def _multiple(number: int | Expr) -> int:
    """An integer that divides it."""
    if not isinstance(number, Expr):
        return number
    if isinstance(number, Const):
        return int(number.value)
    parts = [*map(_multiple, number.children)]
    name = getattr(number, "name", "") if parts else ""
    return product(parts) if name == "mul" else math.gcd(*parts) if name in ("add", "sub") else 1

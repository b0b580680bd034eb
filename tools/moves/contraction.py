"""Moves that bring a sum of products to tensor cores. Matmul, einsum and every convolution take the same path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from hotloop.tools.ir.contraction import (
    FORMATS,
    Contraction,
    contraction,
    dotted,
    dtype_of,
    is_pair,
    is_plain_sum,
    is_product,
)
from hotloop.tools.ir.expr import Expr, Load, Op, Var, op, where
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check, check_grid
from hotloop.tools.moves.base import Move, require_untiled

# A group's largest magnitude is brought to between 2**14 and 2**15, the top of float16's range.
_TOP = 2.0**14
# An image too large to scan before packing is packed at this unit, and again only if its magnitudes do not suit it.
_GUESS = 2.0**-6
_SUITS_GUESS = {"f16": (2.0**-10, 2.0**9), "f16x2": (2.0**-5, 2.0**9)}
_SCAN_LIMIT = 1 << 12
_ROUNDED = {"half": "f16", "bfloat": "bf16"}


def unit_for(peak: Expr) -> Expr:
    """The power of two in which values up to this magnitude fit float16."""
    return op("max", op("binade", peak), 2.0**-110) * (1 / _TOP)


@dataclass(frozen=True)
class Tensorize(Move):
    """A loop of a sum of products becomes the inner dimension of a tensor-core dot.

    Formats: `f32` (no tensor cores), `tf32`, `f16`, `bf16`, and `f16x3`: three float16 products of high and low
    parts, about as accurate as float32. With `f16x3`, an operand that is not packed is split in registers.
    `bf16x3` splits its operands likewise, with no scaling, and keeps 16 bits of each.
    For quantised operands, `f16q` and `bf16q` unpack them in 16-bit arithmetic, and `i8` and `f8` take 8 bits.
    Products may share the loop, and other statements take it as a lane, so one product can feed the next.
    """

    loop: str
    format: str

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        loop = nest.loop(self.loop)
        if self.format not in FORMATS:
            raise Illegal(f"the format is one of {', '.join(FORMATS)}")
        mapped = nest.with_loop(replace(loop, kind="dot", option=self.format))
        summed = {name for parts in dotted(mapped, self.loop).values() for name in parts.summed}
        if not summed or any(nest.loop(name).kind == "dot" for name in summed):
            raise Illegal("tensorize one loop of a matrix product, which it sums and both operands use")
        return program.swap(nest, check_grid(mapped))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            for name in nest.ordered(nest.carried(stmt)):
                yield from (cls(program.label(nest, stmt), name, format) for format in ("f32", "f16x3"))


@dataclass(frozen=True)
class Narrow(Move):
    """The product of two 16-bit tensors is stored in their dtype, as eager stores it, and not in float32. So is
    a plain sum of one."""

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        sums = is_plain_sum(stmt)
        dtypes = {dtype_of(program, operand) for operand in (stmt.values if sums else stmt.values[0].children)}
        buffer, readers = program.buffers[stmt.name], program.readers([stmt.name])
        ours = stmt.name not in program.outputs and all(isinstance(step, Nest) for step in readers)
        if not ((sums or is_product(stmt)) and ours and buffer.dtype == "f32" and dtypes in ({"f16"}, {"bf16"})):
            raise Illegal(f"{self.at} must be a float32 product of 16-bit tensors, which only nests read")
        return program.swap(nest, nest, buffers={stmt.name: replace(buffer, dtype=dtypes.pop())})


@dataclass(frozen=True)
class Pack(Move):
    """Copies operands beforehand, so that the summed axes are contiguous and no window leaves its tensor.

    `left` and `right` are each `none`, `same` (the dtype stays), `half` or `bfloat` (it is rounded), `f16`, or `f16x2`
    (a high and a low part). The last two scale each row, or each image of a convolution, by a power of two, so
    magnitudes below 1e30 are safe. When both are packed, the innermost summed axis is padded with zeros to a multiple
    of `align`.
    """

    left: str
    right: str
    align: int = 1

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "pack")
        formats = (self.left, self.right)
        if not set(formats) <= {"none", "same", *_ROUNDED, "f16", "f16x2"} or set(formats) == {"none"}:
            raise Illegal("each operand is none, same, half, bfloat, f16 or f16x2, and at least one is packed")
        if self.align not in (1, 2, 4, 8, 16, 32, 64) or (self.align > 1 and "none" in formats):
            raise Illegal("align is a power of two up to 64, and 1 unless both operands are packed")
        parts = contraction(nest, stmt)
        if not parts.depth or stmt.reads & nest.writes or any(map(is_pair, parts.operands)):
            raise Illegal(f"{self.at} needs two unpacked operands from outside its nest, with a summed axis in common")

        padded, limit = self._padded(nest, stmt, parts)
        packer = _Packer(program, contraction(padded, stmt), limit)
        packed = [packer.pack(operand, format) for operand, format in zip(parts.operands, formats, strict=True)]
        product = replace(stmt, values=(packed[0][0] * packed[1][0],))
        stmts = [product]
        if units := [unit for _, unit in packed if unit]:
            raw = packer.declare(f"{stmt.name}_scaled", "f32", program.buffers[stmt.name].shape)
            value = Load(raw, stmt.index) * reduce(Expr.__mul__, units)  # one unit alone could overflow it
            when = tuple(condition for condition in stmt.when if condition.variables.isdisjoint(nest.carried(stmt)))
            rescale = Stmt(stmt.targets, stmt.index, (value,), stmt.loops - nest.carried(stmt), when=when)
            stmts = [replace(product, targets=(raw,)), rescale]
        return program.swap(nest, *packer.nests, check(padded.swap(stmt, *stmts)), buffers=packer.declared)

    def _padded(self, nest: Nest, stmt: Stmt, parts: Contraction) -> tuple[Nest, Expr]:
        loop = nest.loop(parts.depth[-1])
        extent = -(-loop.extent // self.align) * self.align
        others = [other for other in nest.stmts if other is not stmt]
        if extent > loop.extent and (loop.name in parts.taps or any(loop.name in other.loops for other in others)):
            raise Illegal(f"{loop.name} cannot be padded; use an align of 1")
        return nest.with_loop(replace(loop, extent=extent)), op("lt", Var(loop.name), loop.extent)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            at = program.label(nest, stmt)
            yield from (cls(at, "same", "same", 4), cls(at, "f16x2", "f16x2", 8), cls(at, "none", "f16x2"))


class _Packer:
    """Writes the nests that fill packed copies."""

    def __init__(self, program: Program, parts: Contraction, limit: Expr) -> None:
        self.nest, self.parts, self.limit = parts.nest, parts, limit
        self.declared: dict[str, Buffer] = {}
        self.buffers = program.buffers
        self.nests: list[Nest] = []

    def declare(self, stem: str, dtype: str, shape: Sequence[int]) -> str:
        name = fresh(stem, self.buffers)
        self.declared[name] = Buffer.dense(dtype, shape)
        self.buffers = self.buffers.updated(self.declared)
        return name

    def pack(self, operand: Expr, format: str) -> tuple[Expr, Expr | None]:
        """What the product reads instead, and the factor that undoes its scaling."""
        if format == "none":
            return operand, None
        if format == "same" and isinstance(operand, Op) and operand.name == "float":  # integers stay so
            return op("float", self.pack(operand.args[0], format)[0]), None
        loops, index, value = self.parts.coordinates(where(self.limit, operand, 0.0))
        stem, shape = operand.loads[-1].name, [loop.extent for loop in loops]
        here = tuple(Var(loop.name) for loop in loops)
        if format in ("same", *_ROUNDED):
            copy = self.declare(f"{stem}_packed", _ROUNDED.get(format, self.buffers[stem].dtype), shape)
            self._emit(loops, _assign(copy, here, value))
            return Load(copy, index), None

        halves = [self.declare(f"{stem}_{part}", "f16", shape) for part in ("hi", "lo")[: 1 + (format == "f16x2")]]
        group = [loop for loop in loops if loop.name in self.nest.extents and loop.name not in self.parts.summed]
        row = tuple(Var(loop.name) for loop in group)
        peak, unit = (
            self.declare(f"{stem}_{part}", "f32", [loop.extent for loop in group]) for part in ("peak", "unit")
        )

        def writes(scaled: Expr, *when: Expr) -> Iterator[Stmt]:
            # An infinity goes in the low part, which meets only the other operand's high part and so keeps its sign.
            high = op("half", op("min", op("max", scaled, -2 * _TOP), 2 * _TOP) if len(halves) > 1 else scaled)
            values = (high, scaled - high)
            return (_assign(name, here, part, *when) for name, part in zip(halves, values, strict=False))

        size = op("abs", value)
        scan = replace(_assign(peak, here, where(op("lt", size, float("inf")), size, 0.0)), index=row, reducer="max")
        fitted = unit_for(Load(peak, row))
        scaled = value * (1.0 / Load(unit, row))
        if not self.parts.windows(operand) or self.buffers[halves[0]].numel <= _SCAN_LIMIT * self.buffers[peak].numel:
            self._emit(loops, scan)
            self._emit(group, _assign(unit, row, fitted))
            self._emit(loops, *writes(scaled))
        else:
            low, high = _SUITS_GUESS[format]
            suits = op("ge", Load(peak, row), low) & op("lt", Load(peak, row), high)
            self._emit(loops, *writes(value * (1 / _GUESS)), scan)
            self._emit(group, _assign(unit, row, where(suits, _GUESS, fitted)))
            self._emit(loops, *writes(scaled, op("ne", Load(unit, row), _GUESS)))
        loads = [Load(name, index) for name in halves]
        return op("pair", *loads) if format == "f16x2" else loads[0], Load(unit, row)

    def _emit(self, loops: Sequence[Loop], *stmts: Stmt) -> None:
        self.nests.append(check(Nest(tuple(loops), stmts)))


def _assign(target: str, index: tuple[Var, ...], value: Expr, *when: Expr) -> Stmt:
    return Stmt((target,), index, (value,), frozenset(axis.name for axis in index), when=when)

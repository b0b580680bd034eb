"""A move that packs a product's levels anew, in the order that suits tensor cores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar

from hotloop.tools.ir.contraction import contraction
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, op, rewrite, substitute, walk
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.quantised import cuts_of, is_whole, level_loads, ranges_in
from hotloop.tools.moves.base import Move, elementwise, require_untiled
from hotloop.tools.moves.masks import is_bool

_RUNS = (32, 16, 8)  # of neighbouring terms in one plane; 8 activations are a 16-byte load


@dataclass(frozen=True)
class Repack(Move):
    """The levels of a product's left (0) or right (1) operand are copied into 16-bit words, along the sum.

    Each field of neighbouring words holds a run of neighbouring terms, so the other operand needs no new order. Zero
    points are stored unpacked. That pays only for frozen weights, whose copy is made once.
    """

    side: int

    for_frozen: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "repack")
        parts = contraction(nest, stmt)
        if self.side not in (0, 1) or len(parts.summed) != 1 or len(nest.stmts) > 1 or stmt.when:
            raise Illegal(f"{self.at} must be a plain product over one loop, and its side is 0 or 1")
        packer = _Packer(program, nest, parts.summed[0])
        operand = packer.packed(parts.operands[self.side])
        term = Op("mul", (operand, parts.operands[1]) if self.side == 0 else (parts.operands[0], operand))
        new = nest.swap(stmt, replace(stmt, values=(term,))).simplified()
        return program.swap(nest, *packer.nests, new, buffers=packer.buffers)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), side) for side in (0, 1))


class _Packer:
    def __init__(self, program: Program, nest: Nest, depth: str) -> None:
        self.program, self.nest, self.depth, self.ranges = program, nest, depth, ranges_in(program, nest)
        self.nests: list[Nest] = []
        self.buffers: dict[str, Buffer] = {}

    def packed(self, operand: Expr) -> Expr:
        level, terms = self._level(operand), self.nest.extents[self.depth]
        low, bits = self._span(level)
        bits = next(size for size in (2, 4, 8) if size >= bits)
        planes, cuts = 16 // bits, cuts_of(rewrite(operand, {level: Const(0)}.get), self.depth)
        runs = [run for run in _RUNS if terms % (run * planes) == 0]
        if not runs:
            raise Illegal(f"{terms} terms do not fill runs of {_RUNS[-1]} words")
        run = next((run for run in runs if all(cut % (run * planes) == 0 for cut in cuts)), runs[-1])
        k, block = Var(self.depth), run * planes
        fields = [
            substitute(level, {k.name: k // run * block + plane * run + k % run}) - low for plane in range(planes)
        ]
        word = reduce(partial(op, "bit_or"), (op("shl", x, plane * bits) for plane, x in enumerate(fields)))
        words = self._stored("words", op("int16", word), terms // planes, k // block * run + k % run)
        new = _field(op("shr", words, k // run % planes * bits), low, bits)
        return rewrite(operand, lambda node: new if node == level else self._zero_point(node, level))

    def _is_number(self, expr: Expr) -> bool:
        """A whole one. The answer to a test has a range too, but a field of bits cannot stand for it."""
        return is_whole(self.ranges, expr) and not is_bool(self.program, expr)

    def _span(self, integer: Expr) -> tuple[int, int]:
        """Its least value, and the bits that hold the rest."""
        low, high = map(int, self.ranges.of(integer))
        return low, (high - low).bit_length()

    def _level(self, operand: Expr) -> Expr:
        """Of the integers that all the packed bits pass through, the last with the fewest values."""
        packed = level_loads(self.program, operand, self.depth)
        whole = [node for node in walk(operand) if {*packed} <= {*node.loads} and self._is_number(node)]
        found = [node for node in whole if {*packed}.isdisjoint(rewrite(operand, {node: Const(0)}.get).loads)]
        level = min(reversed(found), key=lambda node: self._span(node)[1], default=None)
        if not (packed and level) or self._span(level)[1] > 8 or level.sizes:
            raise Illegal("the operand must be made from one integer of at most 8 bits")
        return level

    def _zero_point(self, node: Expr, level: Expr) -> Expr | None:
        if level in walk(node):
            return None
        if isinstance(node, Load):
            return node
        if not (node.loads and self._is_number(node)) or self._span(node)[1] > 8:
            return None
        (low, bits), k, terms = self._span(node), Var(self.depth), self.nest.extents[self.depth]
        for group in (terms, *reversed(cuts_of(node, k.name))):
            extents = {**self.nest.extents, "#place": group}
            first = simplify(substitute(node, {k.name: k * group + Var("#place")}), extents)
            if group >= _RUNS[-1] and "#place" not in first.variables:
                return _field(self._stored("zeros", first - low, -(-terms // group), k // group), low, bits)
        return node

    def _stored(self, stem: str, value: Expr, length: int, position: Expr) -> Load:
        """In `value`, the summed loop counts along the new tensor's last axis."""
        loops: Sequence[str] = (*self.nest.ordered(value.variables - {self.depth}), self.depth)
        name = fresh(f"{self.nest.stmts[0].name}_{stem}", {*self.program.buffers, *self.buffers})
        buffer = self.buffers[name] = Buffer.dense("i16", [*map(self.nest.extents.__getitem__, loops[:-1]), length])
        self.nests.append(elementwise(name, buffer, lambda at: substitute(value, dict(zip(loops, at, strict=True)))))
        return Load(name, (*map(Var, loops[:-1]), position))


def _field(word: Expr, low: int, bits: int) -> Expr:
    field = op("bit_and", word, (1 << bits) - 1)
    return field + low if low else field

"""Moves that prepare a product of quantised operands for tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from hotloop.tools.ir.contraction import Contraction, contraction, is_product
from hotloop.tools.ir.expr import Const, Expr, Op, Var, rewrite, substitute, with_children
from hotloop.tools.ir.index import Extents, is_digit, is_index, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.quantised import cuts_of, ranges_in, without_scales
from hotloop.tools.ir.ranges import WRAPS, Ranges, holds
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import reindex
from hotloop.tools.moves.base import Move, require_untiled

MOST_PLANES = 32


@dataclass(frozen=True)
class Settle(Move):
    """t[checked(bit_and(q[i], 15), 16)]  ->  t[bit_and(q[i], 15)]

    Drops the checks, comparisons, wrapping and divisions that the ranges of a statement's integers decide.
    """

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        ranges = ranges_in(program, nest)

        @cache
        def settled(expr: Expr) -> Expr:
            expr = simplify(with_children(expr, map(settled, expr.children)), nest.extents)
            if not isinstance(expr, Op) or not all(isinstance(end, int) for end in ranges.of(expr.args[0])):
                return expr
            ends = ranges.of(expr.args[0])
            match expr:
                case Op("lt" | "ge" as name, (_, Const(int(bound)))) if (
                    not ends[0] < bound <= ends[1] and not expr.checks
                ):
                    return Const((ends[1] < bound) == (name == "lt"))
                case Op("checked", (index, Const(int(size)))) if holds((0, size - 1), ends):
                    return index
                case Op(name, (value,)) if name in WRAPS and holds(WRAPS[name], ends):
                    return value
            return _with_digits_apart(ranges, expr, nest.extents) if is_digit(expr) and not is_index(expr) else expr

        if (new := stmt.map(settled)) == stmt:
            raise Illegal(f"the ranges of its integers decide nothing in {self.at}")
        return program.swap(nest, nest.swap(stmt, new)).pruned(stmt.reads)


def _with_digits_apart(ranges: Ranges, digit: Expr, extents: Extents) -> Expr:
    """(i * 8 + order[j]) // 8 is i if the order is below 8, so any integer with a range is taken as a loop."""
    parts: dict[Expr, Var] = {}

    def named(node: Expr) -> Expr | None:
        if is_index(node) or (isinstance(node, Op) and node.name in ("add", "sub", "mul", "floordiv", "mod")):
            return None
        return parts.setdefault(node, Var(f"#{len(parts)}"))

    index = rewrite(digit, named)
    if not is_index(index) or any(part.checks or not holds((0, 2**31), ranges.of(part)) for part in parts):
        return digit
    known = {**extents, **{name.name: int(ranges.of(part)[1]) + 1 for part, name in parts.items()}}
    return substitute(simplify(index, known), {name.name: part for part, name in parts.items()})


@dataclass(frozen=True)
class Planes(Move):
    """k:64  ->  p:2 k:32, where the old k is k * 2 + p for a stride of 1, and p * 32 + k for a stride of 32

    Takes a digit out of a summed loop. If it chooses among the levels in one word, the planes read the same words.
    """

    loop: str
    stride: int
    count: int

    def plane(self, nest: Nest) -> str:
        return fresh("p", nest.extents)

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        require_untiled(nest, "take planes")
        loop, span = nest.loop(self.loop), self.stride * self.count
        if not (self.stride > 0 and 1 < self.count <= MOST_PLANES and self.count < loop.extent) or loop.extent % span:
            raise Illegal(f"take 2 to {MOST_PLANES} planes, and a stride with which they divide {self.loop}")
        if not all(stmt.reduces and loop.name in nest.carried(stmt) for stmt in nest.stmts if loop.name in stmt.loops):
            raise Illegal(f"every statement under {self.loop} must reduce it")
        plane, rest = Loop(self.plane(nest), self.count), Var(loop.name)
        old = {loop.name: rest // self.stride * span + Var(plane.name) * self.stride + rest % self.stride}
        both = [plane, replace(loop, extent=loop.extent // self.count)]
        loops = tuple(new for each in nest.loops for new in (both if each is loop else [each]))
        under = (replace(s, loops=s.loops | {plane.name}) if loop.name in s.loops else s for s in nest.stmts)
        stmts = tuple(stmt.map(lambda expr: substitute(expr, old)) for stmt in under)
        return program.swap(nest, check(replace(nest, loops=loops, stmts=stmts).simplified()))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            for name in nest.ordered(nest.carried(stmt)):
                yield from (cls(program.label(nest, stmt), name, stride, 2) for stride in (1, nest.extents[name] // 2))


def in_groups(nest: Nest, at: str, group: int) -> Contraction:
    """A lone product, with its one summed loop cut into groups. Its last loop is then the place in a group."""
    require_untiled(nest, "take its scales out")
    if len(nest.stmts) > 1 or len((parts := contraction(nest, nest.stmts[0])).summed) != 1 or not parts.depth:
        raise Illegal(f"{at} must be a product over one loop, alone in its nest")
    if not 1 < group <= nest.extents[parts.depth[0]]:
        raise Illegal(f"a group has from 2 to {nest.extents[parts.depth[0]]} terms")
    nest = reindex(nest, parts.depth[0], group) if group < nest.extents[parts.depth[0]] else nest
    return contraction(nest, nest.stmts[0])


def group_sizes(nest: Nest) -> list[int]:
    """Those that a product's scales may be for, the largest first."""
    stmt = nest.stmts[0]
    if not is_product(stmt) or len(summed := nest.carried(stmt)) != 1:
        return []
    (loop,) = summed
    return [nest.extents[loop], *(cut for cut in cuts_of(stmt.values[0], loop)[::-1] if 1 < cut < nest.extents[loop])]


@dataclass(frozen=True)
class ScaleSums(Move):
    """y += a[k] * s[k // 128] * b[k]  ->  t[g] += a[g * 128 + i] * b[g * 128 + i]; y += t[g] * s[g]

    The factors that are the same for a group of terms multiply its sum. An operand that the code rounds to 16 bits
    once it is scaled is no longer rounded.
    """

    group: int

    def name(self, program: Program) -> str:
        return fresh(f"{self.at.partition(':')[0]}_levels", program.buffers)

    def apply(self, program: Program) -> Program:
        old, _ = program.find(self.at)
        parts = in_groups(old, self.at, self.group)
        nest, stmt, (*groups, inner) = parts.nest, parts.stmt, parts.summed
        (left, one), (right, other) = (without_scales(operand, inner) for operand in parts.operands)
        scale = simplify(one * other, nest.extents)
        if scale == Const(1.0) or not program.buffers[stmt.name].floating:
            raise Illegal(f"no operand of {self.at} has a factor that is the same for {self.group} terms")
        if old.stmts[0].when:
            raise Illegal(f"{self.at} has a condition, under which its scales may be undefined")
        name, index = self.name(program), (*stmt.index, *map(Var, groups))
        levels = replace(stmt, targets=(name,), index=index, values=(left * right,))
        reducer = "sum" if groups else None
        scaled = Stmt(stmt.targets, stmt.index, (levels.store * scale,), stmt.loops - {inner}, reducer)
        shape = (*program.buffers[stmt.name].actual_shape, *map(nest.extents.__getitem__, groups))
        both = check(replace(nest, stmts=(levels, scaled)))
        new = [both] if groups else [both.with_stmts([levels]), both.with_stmts([scaled])]
        return program.swap(old, *new, buffers={name: Buffer.dense("f32", shape)})

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), group) for group in group_sizes(nest))

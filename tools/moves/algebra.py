"""Moves that do less arithmetic, by identities that hold for all finite inputs and weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from hotloop.tools.ir.contraction import contraction
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, all_of, variables, where
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, require_untiled

OPPOSITE = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}


@dataclass(frozen=True)
class Distribute(Move):
    """t[m,n] += a * b; y[m] += c * t[m,n] + d[n]  ->  u[m] += a * b; v[m] += d[n]; y[m] = c * u[m] + v[m]"""

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, total = program.find(self.at)
        require_untiled(nest, "distribute")
        product = nest.stmts[0]
        if nest.stmts != (product, total) or not total.reduces or total.reducer != "sum":
            raise Illegal(f"{self.at} must be a sum, fused with a sum of products and nothing else")
        contraction(nest, product)
        carried = nest.carried(total)
        slope, rest = _affine(total.values[0], product.store)
        if product.name in program.stored or slope.variables & carried or total.loops > product.loops:
            raise Illegal(f"{product.name} is needed elsewhere, or its factor changes along the sum")

        linear, constant = (fresh(f"{total.name}_{part}", program.buffers) for part in ("dot", "rest"))
        when = tuple(dict.fromkeys(product.when + total.when))
        stmts = [replace(product, targets=(linear,), index=total.index, when=when)]
        value = slope * Load(linear, total.index)
        if variables([rest, *total.when]) & carried:
            stmts.insert(0, replace(total, targets=(constant,), values=(rest,)))
            value = value + Load(constant, total.index)
        elif rest != Const(0.0):
            value = value + rest * float(nest.volume(carried))
        stmts.append(Stmt(total.targets, total.index, (value,), total.loops - carried))
        nests = (check(nest.with_stmts([stmt]).simplified()) for stmt in stmts)
        buffer = Buffer.dense("f32", program.buffers[total.name].shape)
        return program.swap(nest, *nests, buffers={linear: buffer, constant: buffer}).pruned([constant, *nest.reads])


def _affine(expr: Expr, unknown: Load) -> tuple[Expr, Expr]:
    """(slope, rest) such that expr = slope * unknown + rest."""
    zero = Const(0.0)
    if unknown not in expr.loads:
        return zero, expr
    if expr == unknown:
        return Const(1.0), zero
    if isinstance(expr, Op) and expr.name in ("add", "sub"):
        pairs = zip(*(_affine(arg, unknown) for arg in expr.args), strict=True)
        slope, rest = (
            a if b == zero else b if (a, expr.name) == (zero, "add") else Op(expr.name, (a, b)) for a, b in pairs
        )
        return slope, rest
    if isinstance(expr, Op) and expr.name in ("mul", "div"):
        inner, factor = expr.args if unknown in expr.args[0].loads or expr.name == "div" else expr.args[::-1]
        if unknown not in factor.loads:
            slope, rest = (part if part == zero else Op(expr.name, (part, factor)) for part in _affine(inner, unknown))
            return slope, rest
    raise Illegal(f"the sum is not linear in {unknown.name}")


@dataclass(frozen=True)
class Factor(Move):
    """y[m] += x[m,k] * w[n,k]  ->  s[k] += w[n,k]; y[m] += x[m,k] * s[k]

    A summed loop that only one operand uses is summed in that operand first.
    """

    loop: str

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "factor")
        parts, summed = contraction(nest, stmt), nest.loop(self.loop)
        users = [operand for operand in parts.operands if self.loop in operand.variables]
        if self.loop not in parts.summed or len(users) != 1 or stmt.reads & nest.writes:
            raise Illegal(f"{self.loop} must be summed, and used by exactly one operand from outside the nest")
        own = [condition for condition in stmt.when if self.loop in condition.variables]
        if not all(condition.variables <= users[0].variables for condition in own):
            raise Illegal(f"a condition ties {self.loop} to the other operand")

        loops, index, value = parts.coordinates(where(all_of(own), users[0], 0.0), without=self.loop)
        name = fresh(f"{users[0].loads[-1].name}_sum" if users[0].loads else "sum", program.buffers)
        names = frozenset(loop.name for loop in (*loops, summed))
        first = Stmt((name,), tuple(Var(loop.name) for loop in loops), (value,), names, "sum")
        left, right = (Load(name, index) if operand is users[0] else operand for operand in parts.operands)
        when = tuple(condition for condition in stmt.when if condition not in own)
        second = replace(stmt, values=(left * right,), loops=stmt.loops - {self.loop}, when=when)
        second = second if nest.carried(second) else replace(second, reducer=None)
        buffers = {name: Buffer.dense("f32", [loop.extent for loop in loops])}
        nests = (Nest((*loops, summed), (first,)), nest.swap(stmt, second))
        return program.swap(nest, *map(check, nests), buffers=buffers)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            yield from (cls(program.label(nest, stmt), name) for name in nest.ordered(nest.carried(stmt)))


@dataclass(frozen=True)
class Skip(Move):
    """t[m,n] += a * b; y[m,n] = where(n <= m, t[m,n], 0)  ->  t[m,n] += a * b when n <= m

    A tile that lies wholly under the mask then does none of its sum.
    """

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        uses = [expr for other in nest.stmts for expr in (*other.values, *other.when) if stmt.store in expr.loads]
        private = stmt.reduces and len(stmt.targets) == 1 and stmt.name not in program.stored
        masks = frozenset.intersection(*(_masks(use, stmt.store) for use in uses)) if private else frozenset()
        kept = stmt.loops - nest.carried(stmt)
        new = sorted((mask for mask in masks.difference(stmt.when) if nest.loops_of(mask) <= kept), key=repr)
        if not new:
            raise Illegal(f"{self.at} must be a reduction that its own nest reads only under a mask; fuse that first")
        return program.swap(nest, check(nest.swap(stmt, replace(stmt, when=(*stmt.when, *new)))))


def _masks(root: Expr, load: Load) -> frozenset[Expr]:
    """The comparisons of indices that hold wherever the expression's value depends on the load."""

    @cache
    def visit(node: Expr) -> frozenset[Expr]:
        found = [visit(child) for child in node.children if load in child.loads]
        masks = frozenset.intersection(*found) if found else frozenset()
        if isinstance(node, Op) and node.name == "where" and len(found) == 1:
            test, yes, _ = node.args
            if isinstance(test, Op) and test.name in OPPOSITE and all(map(is_index, test.args)):
                masks |= {test if load in yes.loads else Op(OPPOSITE[test.name], test.args)}
        return masks

    return visit(root)

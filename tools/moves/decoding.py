"""Moves for a chain with few rows and many keys, which is limited by reading those."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from hotloop.tools.ir.expr import ZERO, Expr, Load, Var, rewrite, walk
from hotloop.tools.ir.index import is_digit, value_at
from hotloop.tools.ir.nest import Illegal, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import reindex
from hotloop.tools.moves.base import Move, require_untiled


@dataclass(frozen=True)
class Regroup(Move):
    """s[h, n] += q[h, k] * x[h // 4, n, k]  ->  s[ho * 4 + hi, n] += q[ho * 4 + hi, k] * x[ho, n, k]

    Unlike `Split` it rewrites the statements, so that an operand loses the inner axis, which becomes a product's rows.
    """

    loop: str
    size: int

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        require_untiled(nest, "regroup")
        extent = nest.loop(self.loop).extent
        if not 1 < self.size < extent or extent % self.size:
            raise Illegal(f"{self.loop} has {extent} steps; a group's size must divide that, and be neither 1 nor all")
        return program.swap(nest, check(reindex(nest, self.loop, self.size)))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> "Iterator[Regroup]":
        """Where an index takes a loop's quotient or remainder."""
        for node in walk(*(load for stmt in nest.stmts for load in stmt.loads)):
            if is_digit(node) and isinstance(node.args[0], Var):
                yield cls(program.label(nest), node.args[0].name, value_at(node.args[1], {}))


@dataclass(frozen=True)
class Guard(Move):
    """s[m, n] += q * k; t, u softmax= s, v when n < length  ->  s[m, n] += q * k when n < length; ...

    A sum takes the conditions that all its readers have, and that hold for whole columns or rows of it. A GPU then
    loads nothing that they leave out.
    """

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        readers = [other for other in nest.stmts if other.reads.intersection(stmt.targets)]
        private = stmt.reduces and readers and program.stored.isdisjoint(stmt.targets)
        kept, operands = stmt.loops - nest.carried(stmt), stmt.values[0].children
        new = [
            test
            for test in (readers[0].when if private else ())
            if all(test in other.when for other in readers) and test not in stmt.when
            if nest.writes.isdisjoint(load.name for load in test.loads)
            if any(nest.loops_of(test) <= kept & nest.loops_of(operand) for operand in operands)
        ]
        if not new or any(stmt.store in test.loads for other in readers for test in other.when):
            raise Illegal(f"only its own nest may read the sum {self.at}, under a condition on one operand; predicate")
        return program.swap(nest, check(nest.swap(stmt, replace(stmt, when=(*stmt.when, *new)))))


@dataclass(frozen=True)
class ShareMaximum(Move):
    """t[m], s[m] softmax= x, 1; t2[m, e], u[m, e] softmax= x, v  ->  later nests read t[m] in place of t2[m, e]"""

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        twin = next((other for other in nest.stmts if _has_its_maximum(nest, other, stmt)), None)
        readers = [step for step in program.readers([stmt.name]) if step is not nest]
        if not (twin and readers and program.written_once(twin.name) and program.written_once(stmt.name)):
            raise Illegal(f"a later nest must read {self.at}, and its own must find the same maximum with fewer axes")

        def shared(node: Expr) -> Expr | None:
            if not (isinstance(node, Load) and node.name == stmt.name):
                return None
            places = {ZERO: ZERO, **dict(zip(stmt.index, node.index, strict=True))}
            return Load(twin.name, tuple(map(places.__getitem__, twin.index)))

        for reader in readers:
            if not isinstance(reader, Nest):
                raise Illegal(f"{reader.op} needs {self.at} in memory")
            stmts = tuple(other.map(lambda expr: rewrite(expr, shared)) for other in reader.stmts)
            program = program.swap(reader, check(replace(reader, stmts=stmts)))
        return program


def _has_its_maximum(nest: Nest, other: Stmt, stmt: Stmt) -> bool:
    both = (other, stmt)
    maxima = all(each.reduces and each.reducer in ("softmax", "max") for each in both)
    alike = len({(each.values[0], frozenset(each.when), nest.carried(each)) for each in both}) == 1
    return maxima and alike and {*other.index, ZERO} < {*stmt.index, ZERO}

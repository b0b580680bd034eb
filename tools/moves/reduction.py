"""Moves on reductions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Const, Expr, Load, Var, op, rewrite, substitute, variables
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.ordering import TOP
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move


@dataclass(frozen=True)
class Online(Move):
    """Two passes become one. It names the second, which must stand in the same nest as the first.

    m max= x; s += exp(x - m)           ->  m, s softmax= x, 1
    t += x;   v += (x - t / n) ** 2     ->  count, mean, v moments= 1, x, 0
    """

    def apply(self, program: Program) -> Program:
        nest, second = program.find(self.at)
        for first in nest.stmts[: nest.stmts.index(second)]:
            alike = (first.index, first.loops, first.when) == (second.index, second.loops, second.when)
            if not (alike and first.reduces and second.reduces and second.reducer == "sum"):
                continue
            x, term = first.values[0], second.values[0]
            if first.reducer == "max" and _same(nest, term, op("exp", x - first.store)):
                both = replace(second, targets=(first.name, second.name), values=(x, Const(1.0)), reducer="softmax")
                return program.swap(nest, check(nest.swap(first, both).swap(second)))
            count = _count(term, x, first)
            if first.reducer == "sum" and count == _points(nest, first) and first.name not in program.outputs:
                return _welford(program, nest, first, second, count)
        raise Illegal(f"{self.at} is not the second pass of a softmax or a variance; fuse the two passes first")


def _same(nest: Nest, one: Expr, other: Expr) -> bool:
    return simplify(one, nest.extents) == simplify(other, nest.extents)


def _points(nest: Nest, stmt: Stmt) -> float | None:
    """How many terms a reduction has, where that is plain to see."""
    return None if nest.guards(stmt) else float(nest.volume(nest.carried(stmt)))


def _count(term: Expr, x: Expr, total: Stmt) -> float:
    """n, if the term is (x - total / n) ** 2, and otherwise 0."""
    divisor = term
    while divisor.children:
        divisor = divisor.children[-1]
    gap = x - total.store / divisor
    return divisor.value if isinstance(divisor, Const) and term == gap * gap else 0.0


def _welford(program: Program, nest: Nest, total: Stmt, spread: Stmt, count: float) -> Program:
    if not all(isinstance(step, Nest) for step in program.readers([total.name])):
        raise Illegal(f"a PyTorch call needs {total.name}")
    stem = total.name.removesuffix("_sum")
    seen, mean = fresh(f"{stem}_count", program.buffers), fresh(f"{stem}_mean", program.buffers)
    values = (Const(1.0), total.values[0], Const(0.0))
    both = replace(spread, targets=(seen, mean, spread.name), values=values, reducer="moments")
    buffers = dict.fromkeys((seen, mean), program.buffers[total.name])
    program = program.swap(nest, nest.swap(total, both).swap(spread), buffers=buffers)

    def by_mean(node: Expr) -> Expr | None:
        load = node.children[0] if node.children and not isinstance(node, Load) else node
        if not (isinstance(load, Load) and load.name == total.name):
            return None
        average = Load(mean, load.index)
        return average if node == load / count else average * count if node is load else None

    for reader in program.readers([total.name]):
        assert isinstance(reader, Nest)
        stmts = tuple(stmt.map(lambda expr: rewrite(expr, by_mean)) for stmt in reader.stmts)
        program = program.swap(reader, check(replace(reader, stmts=stmts)))
    return program.pruned([total.name, mean, spread.name])


@dataclass(frozen=True)
class SplitReduction(Move):
    """s[i] += x[i, k]  ->  part[i, k.o] += x[i, k]; and in a nest after it, s[i] += part[i, k.o]

    The axes in `keep` become parallel. With `leading` it is part[k.o, i], which suits a tile that has lanes along i.
    """

    keep: tuple[str, ...]
    leading: bool = False

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        if not stmt.reduces:
            raise Illegal(f"{self.at} is not a reduction")
        if stmt.reducer == TOP:
            raise Illegal(f"{self.at} orders its terms; SplitOrder shortens its row")
        if nest.reads.intersection(stmt.targets):
            raise Illegal(f"{self.at} is read in its own nest; fission its readers first")
        own = list(dict.fromkeys(name for position in stmt.index for name in sorted(position.variables)))
        axes = [*self.keep, *own] if self.leading else [*own, *self.keep]
        known = all(name in nest.extents and nest.loops_of(Var(name)) <= stmt.loops for name in self.keep)
        if not (self.keep and known and self._distinct(nest, axes)):
            raise Illegal(f"keep one or more separate axes that {self.at} reduces")

        shape = [nest.extents[name] for name in axes]
        parts = {fresh(f"{name}_part", program.buffers): name for name in stmt.targets}
        kinds = [program.buffers[name] for name in stmt.targets]
        dtypes = ["f32" if kind.floating else kind.dtype for kind in kinds]
        buffers = {part: Buffer.dense(dtype, shape) for part, dtype in zip(parts, dtypes, strict=True)}
        partial = replace(stmt, targets=tuple(parts), index=tuple(map(Var, axes)))

        names: dict[str, Var] = {}
        for name in axes:
            names[name] = Var(fresh(name.replace(".", ""), {new.name for new in names.values()}))
        loops = tuple(Loop(names[name].name, nest.extents[name]) for name in axes)
        index = tuple(substitute(position, names) for position in stmt.index)
        values = tuple(Load(part, tuple(names.values())) for part in parts)
        total = Stmt(stmt.targets, index, values, variables(names.values()), stmt.reducer)
        return program.swap(nest, check(nest.swap(stmt, partial)), check(Nest(loops, (total,))), buffers=buffers)

    @staticmethod
    def _distinct(nest: Nest, axes: list[str]) -> bool:
        """Every combination of the axes must occur, or part of the partial result would stay unwritten."""
        for a, b in itertools.combinations(axes, 2):
            siblings = a != b and all(name in nest.definitions for name in (a, b))
            siblings = siblings and nest.definitions[a].variables == nest.definitions[b].variables
            if not siblings and nest.ancestors([a]) & nest.ancestors([b]):
                return False
        return True

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            yield from (cls(program.label(nest, stmt), (name,)) for name in nest.ordered(nest.carried(stmt)))

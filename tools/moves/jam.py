"""Moves that keep what overlapping windows share in registers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar

from hotloop.tools.ir.expr import Const, Expr, Var, all_of, op, substitute, variables, where
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.reducers import REDUCERS, State
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import reindex
from hotloop.tools.moves.base import Move, require_untiled

MOST_JAMMED = 16  # results, and taps of each
MOST_WRITTEN = 256  # terms in all


@dataclass(frozen=True)
class Jam(Move):
    """y[h] += x[h + r, s]  ->  a[ho] += x[2 ho, s] + x[2 ho + 1, s]; b[ho] += x[2 ho + 1, s] + x[2 ho + 2, s];
    y[2 ho + hi] = where(hi < 1, a[ho], b[ho])

    Unroll and jam: `factor` neighbours along `loop` each get a statement, with the reduced loop `tap` written out, so
    that an element which several of them read is loaded once. Unrolling the new inner loop removes the choice.
    """

    loop: str
    tap: str
    factor: int

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "jam")
        kept, tap = nest.loop(self.loop), nest.loop(self.tap)
        if not stmt.reduces or len(stmt.targets) > 1 or stmt.when or stmt.checks or stmt.reads & nest.writes:
            raise Illegal(f"{self.at} must be a plain reduction of tensors from outside its nest")
        if Var(kept.name) not in stmt.index or tap.name not in nest.carried(stmt):
            raise Illegal(f"{self.at} must keep {kept.name} and reduce {tap.name}")
        if not 1 < self.factor <= min(kept.extent, MOST_JAMMED) or tap.extent > MOST_JAMMED:
            raise Illegal(f"jam 2 to {MOST_JAMMED} steps of a loop, over at most {MOST_JAMMED} taps")

        split = reindex(nest, kept.name, self.factor)
        _, inner = (loop for loop in split.loops if loop.name not in nest.extents)
        whole = split.writers[stmt.name]
        own = [name for name in split.ordered(whole.store.variables) if name != inner.name]
        shape = [split.extents[name] for name in own]
        buffer = Buffer.dense("f32" if program.buffers[stmt.name].floating else "i64", shape)
        loops = whole.loops - {inner.name, tap.name}
        reducer = stmt.reducer if len(nest.carried(stmt)) > 1 else None
        parts: dict[str, Stmt] = {}
        for step in range(self.factor):
            points = ({inner.name: Const(step), tap.name: Const(at)} for at in range(tap.extent))
            terms: list[State] = [(simplify(substitute(whole.values[0], at), split.extents),) for at in points]
            name = fresh(f"{stmt.name}_{inner.name}{step}", program.buffers)
            total = reduce(REDUCERS[str(stmt.reducer)].combine, terms)
            parts[name] = Stmt((name,), tuple(map(Var, own)), total, loops, reducer)

        value = _choice(_points(split, [inner.name]), [part.store for part in parts.values()])
        choice = replace(whole, values=(value,), loops=whole.loops - split.carried(whole), reducer=None)
        jammed = split.swap(whole, *parts.values(), choice)
        return program.swap(nest, check(jammed), buffers=dict.fromkeys(parts, buffer))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            kept, taps = nest.ordered(stmt.store.variables), nest.ordered(nest.carried(stmt))
            yield from (cls(program.label(nest, stmt), loop, tap, 2) for loop in kept for tap in taps)


@dataclass(frozen=True)
class WriteOut(Move):
    """t[r] += g[h, i] * x[h, i + r]  ->  a += g[h, 0] * x[h, 0] + g[h, 1] * x[h, 1];
    b += g[h, 0] * x[h, 1] + g[h, 1] * x[h, 2]; t[r] = where(r == 0, a, b)

    A reduction leaves these loops, tiled or not. One that it reduces becomes terms, and one that it keeps becomes
    statements, which a last one chooses from. An element that several of them read is then loaded once.
    """

    loops: tuple[str, ...]

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        self._require_legal(nest, stmt)
        kept = nest.ordered({*self.loops} - nest.carried(stmt))
        if not kept:
            return program.swap(nest, check(nest.swap(stmt, self._step(program, {}))))
        axes = variables(map(partial(self._expanded, nest), stmt.index)).difference(self.loops)
        own, points = [name for name in nest.extents if name in axes], _points(nest, kept)
        names = [fresh(f"{stmt.name}_at{step}", program.buffers) for step in range(len(points))]
        steps = zip(names, (self._step(program, point) for point in points), strict=True)
        parts = [replace(step, targets=(name,), index=tuple(map(Var, own))) for name, step in steps]
        value = _choice(points, [part.store for part in parts])
        choice = replace(stmt, values=(value,), loops=stmt.loops - nest.carried(stmt), reducer=None, when=())
        # The choice goes last if it can, so that later sums still share the loops.
        place, last = nest.stmts.index(stmt), stmt.name not in nest.reads
        after = (*nest.stmts[place + 1 :], choice) if last else (choice, *nest.stmts[place + 1 :])
        buffer = Buffer.dense("f32" if program.buffers[stmt.name].floating else "i64", [nest.extents[x] for x in own])
        written = check(nest.with_stmts((*nest.stmts[:place], *parts, *after)))
        return program.swap(nest, written, buffers=dict.fromkeys(names, buffer))

    def _require_legal(self, nest: Nest, stmt: Stmt) -> None:
        if not stmt.reduces or len(stmt.targets) > 1 or stmt.checks or any(each.kind == "dot" for each in nest.loops):
            raise Illegal(f"{self.at} must be a plain reduction, in a nest without a dot")
        named = {name for name in self.loops if nest.loop(name).kind in ("serial", "unroll")}
        if not (len(named) == len(self.loops) > 0 and named <= stmt.loops):
            raise Illegal(f"name serial or unrolled loops of {self.at}, each once")
        if nest.volume(named) > MOST_WRITTEN or nest.volume(named - nest.carried(stmt)) > MOST_JAMMED:
            raise Illegal(f"write out at most {MOST_WRITTEN} terms, in at most {MOST_JAMMED} statements")
        if any(load.name in nest.writes and nest.loops_of(load) & named for load in stmt.loads):
            raise Illegal(f"{self.at} reads what its nest makes along one of these loops; fission it first")
        kept = {name for name in nest.definitions if nest.loops_of(Var(name)) <= stmt.loops - nest.carried(stmt)}
        if nest.limits(kept - nest.ancestors(stmt.store.variables)):  # an assignment would skip what a sum zeroes
            raise Illegal(f"{self.at} keeps both parts of a ragged axis; write it out before splitting its reduction")

    def _expanded(self, nest: Nest, expr: Expr) -> Expr:
        return nest.expand(expr, only=lambda value: not nest.loops_of(value).isdisjoint(self.loops))

    def _step(self, program: Program, point: Mapping[str, Expr]) -> Stmt:
        """The statement at one point of the loops that it keeps, with its terms written out."""
        nest, stmt = program.find(self.at)
        kind, carried = REDUCERS[str(stmt.reducer)], nest.carried(stmt)
        reducer = stmt.reducer if carried.difference(self.loops) else None
        moving = [each for each in nest.guards(stmt) if not nest.loops_of(each).isdisjoint(self.loops)]
        tests = dict.fromkeys([*moving, *(() if reducer else stmt.when)])
        (identity,) = kind.start(program.buffers[stmt.name].floating)
        term = self._expanded(nest, where(all_of(tests), stmt.values[0], identity))
        points = ({**point, **each} for each in _points(nest, nest.ordered(carried.intersection(self.loops))))
        terms: list[State] = [(simplify(substitute(term, at), nest.extents),) for at in points]
        total = reduce(kind.combine, terms)
        when = tuple(each for each in stmt.when if each not in tests)
        return replace(stmt, values=total, loops=stmt.loops.difference(self.loops), reducer=reducer, when=when)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in (stmt for stmt in nest.stmts if stmt.reduces):
            short = [name for name in nest.ordered(stmt.loops) if nest.extents[name] <= MOST_JAMMED]
            for count in (1, 2):
                yield from (cls(program.label(nest, stmt), loops) for loops in itertools.combinations(short, count))


def _points(nest: Nest, loops: Sequence[str]) -> list[dict[str, Expr]]:
    steps = itertools.product(*(range(nest.extents[name]) for name in loops))
    return [dict(zip(loops, map(Const, point), strict=True)) for point in steps]


def _choice(points: Sequence[Mapping[str, Expr]], values: Sequence[Expr]) -> Expr:
    """The value for the point that the loops are at."""
    chosen = values[-1]
    for point, value in reversed([*zip(points[:-1], values, strict=False)]):
        chosen = where(all_of(op("eq", Var(name), step) for name, step in point.items()), value, chosen)
    return chosen

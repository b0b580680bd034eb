"""A move that keeps what overlapping windows share in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from hotloop.tools.ir.expr import Const, Expr, Var, op, substitute, where
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.program import Buffer, Illegal, Nest, Program, Stmt, fresh
from hotloop.tools.ir.reducers import REDUCERS, State
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import reindex
from hotloop.tools.moves.base import Move, require_untiled

MOST_JAMMED = 16  # results, and taps of each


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

        *others, chosen = (part.store for part in parts.values())
        value: Expr = chosen
        for step, other in reversed(list(enumerate(others))):
            value = where(op("eq", Var(inner.name), step), other, value)
        choice = replace(whole, values=(value,), loops=whole.loops - split.carried(whole), reducer=None)
        jammed = split.swap(whole, *parts.values(), choice)
        return program.swap(nest, check(jammed), buffers=dict.fromkeys(parts, buffer))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            kept, taps = nest.ordered(stmt.store.variables), nest.ordered(nest.carried(stmt))
            yield from (cls(program.label(nest, stmt), loop, tap, 2) for loop in kept for tap in taps)

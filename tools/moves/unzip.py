"""Takes apart the runs of neighbouring elements that packing and complex numbers read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import BITS, Const, Expr, Load, Op, Var, rewrite, walk
from hotloop.tools.ir.index import is_digit, is_index, linear, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.picks import pick
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import reindex
from hotloop.tools.moves.base import Move, require_untiled

LENGTHS = (2, 4, 8, 16)
_TO_INTEGER = frozenset({"int", "int32", "int16", "int8", "uint8", *BITS.values()})


@dataclass(frozen=True)
class Unzip(Move):
    """y[j] = f(t[2*j], t[2*j + 1])  ->  a[j] += where(k == 0, t[2*j + k], 0); b[j] likewise; y[j] = f(a[j], b[j])

    Runs of `length` neighbours are then loaded as one, or taken in the nest that makes them.
    """

    length: int

    def apply(self, program: Program) -> Program:
        source, stmt = program.find(self.at)
        require_untiled(source, "unzip")
        if self.length not in LENGTHS or len(source.stmts) > 1 or stmt.reducer or stmt.when or stmt.name in stmt.reads:
            raise Illegal(f"{self.at} must be a plain assignment alone in its nest, and the length one of {LENGTHS}")
        nest = self._with_own_axis(source)
        stmt, last = nest.stmts[0], nest.loops[-1:]
        runs = [run for load in stmt.loads if (run := self._run(program, nest, load))]
        if not runs:
            raise Illegal(f"{self.at} reads no aligned run of exactly {self.length} neighbours")
        own = last and last[0].extent == self.length and all(last[0].name not in run[0].variables for run in runs)
        inner = last[0] if own else Loop(fresh("k", nest.extents), self.length)
        outer = tuple(loop for loop in nest.loops if loop != inner)
        index, loops = tuple(Var(loop.name) for loop in outer), frozenset(loop.name for loop in (*outer, inner))

        varying = dict(zip(stmt.index, program.buffers[stmt.name].varying, strict=False))
        shape = [size if isinstance(size := varying.get(at), Expr) else nest.extents[at.name] for at in index]
        buffers: dict[str, Buffer] = {}
        picks: dict[Expr, Stmt] = {}
        for run in runs:
            moving = simplify(_shifted(run[0], Var(inner.name)), {**nest.extents, inner.name: self.length})
            parts = _as_integers(stmt, run)
            floating = parts == run and program.buffers[run[0].name].floating
            whole = rewrite(parts[0], {run[0]: moving}.get)  # type: ignore[arg-type]
            for place, part in enumerate(parts):
                name = fresh(f"{run[0].name}_at{place}", {*program.buffers, *buffers})
                buffers[name] = Buffer.dense("f32" if floating else "i64", shape)
                picks[part] = Stmt((name,), index, (pick(whole, inner.name, place, floating),), loops, "sum")
        stores: dict[Expr, Expr] = {part: each.store for part, each in picks.items()}
        stmts = (*picks.values(), stmt.map(lambda expr: rewrite(expr, stores.get)))
        return program.swap(source, check(replace(nest, loops=(*outer, inner), stmts=stmts)), buffers=buffers)

    def _with_own_axis(self, nest: Nest) -> Nest:
        """Where each element of a run of results reads the whole run, its place in the run becomes an axis."""
        for loop in nest.loops[-1:]:
            digits = (node for node in walk(*nest.stmts[0].values) if is_digit(node))
            cut = any(node.args[1] == Const(self.length) and loop.name in node.variables for node in digits)
            if cut and loop.extent > self.length and loop.extent % self.length == 0:
                return reindex(nest, loop.name, self.length)
        return nest

    def _run(self, program: Program, nest: Nest, first: Load) -> list[Load]:
        """The run that starts with this load. An index check must not leave the branch that it is in."""
        buffer = program.buffers[first.name]
        if not first.index or not all(map(is_index, first.index)) or buffer.dtype == "bool" or buffer.strides[-1] != 1:
            return []
        start = linear(first.index[-1], nest.extents)
        if any(number % self.length for number in (start.constant, *start.terms.values())):
            return []
        run = [simplify(_shifted(first, Const(place)), nest.extents) for place in range(self.length)]
        found = [load for load in nest.stmts[0].loads if load in run]
        dense = self.length in (buffer.shape[-1], *start.terms.values())
        return sorted(found, key=run.index) if dense and len(found) == self.length else []

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        most = max(Counter(load.name for load in nest.stmts[0].loads).values(), default=0)
        return (cls(program.label(nest), length) for length in LENGTHS if length <= most)


def _shifted(load: Load, step: Expr) -> Load:
    return Load(load.name, (*load.index[:-1], load.index[-1] + step))


def _as_integers(stmt: Stmt, run: list[Load]) -> list[Expr]:
    """The loads, with the conversions to integers that all of their uses share."""
    nodes, parts = list(walk(*stmt.values)), list[Expr](run)
    while True:
        users = [[node for node in nodes if part in node.children] for part in parts]
        names = {node.name if isinstance(node, Op) else "" for each in users for node in each}
        if len(names) != 1 or not names <= _TO_INTEGER or not all(users):
            return parts
        parts = [each[0] for each in users]

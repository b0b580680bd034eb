"""Writes a recurrence: step by step, or a tile of steps at once where its axis has lanes."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hotloop.tools.codegen.module import INDENT
from hotloop.tools.codegen.triton.tiles import Frame, Scope, Tiles, TileValue
from hotloop.tools.ir import recurrence
from hotloop.tools.ir.expr import Expr, Var, op, where
from hotloop.tools.ir.nest import Illegal, Stmt

# For each dtype, a value as an integer, and the way back.
_AS_INTEGERS = {
    "tl.float32": ("{}.to(tl.int32, bitcast=True)", "{}.to(tl.float32, bitcast=True)"),
    "tl.int64": ("{}", "{}"),
    "tl.int1": ("{}.to(tl.int32)", "{} != 0"),
}


class Recurrence:
    def __init__(self, tiles: Tiles, stmt: Stmt) -> None:
        """Sets the state to its start, so it is made just before the outermost loop of the steps."""
        self.tiles, self.stmt = tiles, stmt
        self.carried = tiles.nest.ordered(tiles.nest.carried(stmt))
        if any(name in tiles.widths for name in self.carried[:-1]):
            raise Illegal(f"only the innermost part of the scan {stmt.name} can be a lane")
        buffers = [tiles.program.buffers[name] for name in stmt.targets]
        self.dtypes = [f"tl.{'float32' if x.floating else 'int1' if x.dtype == 'bool' else 'int64'}" for x in buffers]
        self.whole, self.dims = tiles.dims_of(stmt.loops), tiles.dims_of(stmt.loops.difference(self.carried))
        self.state = [tiles.name(f"{name}_state") for name in stmt.targets]
        self._set(self.state, recurrence.starts(stmt), self.dims)

    def advance(self, doubts: Sequence[Expr]) -> list[TileValue]:
        """Takes the steps of one pass through the loop, and gives each target's values."""
        tiles, stmt = self.tiles, self.stmt
        counts = tiles.condition(each for each in doubts if not self._only_drops(each))
        results = [tiles.name(name) for name in stmt.targets]
        if self.whole == self.dims:
            self._set(results, recurrence.step(stmt, self._bound(self.state, self.dims), counts), self.dims)
            tiles.line(f"{', '.join(self.state)} = {', '.join(results)}")
        elif tiles.program.buffers[stmt.name].floating and (form := recurrence.affine(stmt)):
            self._at_once(results, where(counts, form[0], 1.0), where(counts, form[1], 0.0), counts)
        else:
            self._set(results, self._bound(self.state, self.dims), self.whole)
            self._in_turn(results, counts)
        return [TileValue(name, self.whole, len(tiles.scopes) - 1) for name in results]

    def _only_drops(self, condition: Expr) -> bool:
        """Whether no later step counts once it has failed, so that the state no longer matters."""
        nest, along = self.tiles.nest, str(self.stmt.along)
        beside = nest.loops_of(condition).isdisjoint(self.carried)
        return beside or condition == op("lt", Var(along), nest.extents[along])

    def _at_once(self, results: Sequence[str], factor: Expr, term: Expr, counts: Expr) -> None:
        """Products of factors over 1 could overflow or cancel where the loop does not, and a factor of 0 stands for
        a choice that would drop a NaN. A tile with such a factor, or a result that is not finite, is done again."""
        tiles, lane, width = self.tiles, Var(self.carried[-1]), self.tiles.widths[self.carried[-1]]
        factors, terms = tiles.name("factor"), tiles.name("term")
        (state,), (bound,) = self._bound(self.state, self.dims), self._bound([factors], self.whole)
        self._set([factors], [factor], self.whole)
        self._set([terms], [where(op("eq", lane, 0), bound * state + term, term)], self.whole)
        scan = f"tl.associative_scan(({factors}, {terms}), {self._axis}, {tiles.helper('compose')})"
        tiles.line(f"{results[0]} = {scan}[1]")
        (result,) = self._bound(results, self.whole)
        last = op("eq", lane, width - 1)  # which whatever is not finite reaches
        growth = where(last & op("invert", op("lt", op("abs", result), math.inf)), math.inf, op("abs", bound))
        with self._under(f"if tl.max({tiles.value(growth).code}) > {1 + 1 / width}:"):
            self._in_turn(results, counts)
        self._keep(results, last)

    def _in_turn(self, results: Sequence[str], counts: Expr) -> None:
        """Computes the whole tile for each of its steps, and keeps that step's lane."""
        tiles, lane, turn = self.tiles, self.carried[-1], self.tiles.name("turn")
        with self._under(f"for {turn} in range({tiles.widths[lane]}):"):
            now = op("eq", Var(lane), *self._bound([turn], ()))
            steps = recurrence.step(self.stmt, self._bound(self.state, self.dims), counts)
            pairs = zip(steps, self._bound(results, self.whole), strict=True)
            self._set(results, [where(now, new, old) for new, old in pairs], self.whole)
            self._keep(results, now)

    def _keep(self, results: Sequence[str], now: Expr) -> None:
        """The state becomes one lane of the results. A sum of integers costs nothing where a thread holds the lanes."""
        tiles = self.tiles
        for name, dtype, result in zip(self.state, self.dtypes, results, strict=True):
            there, back = _AS_INTEGERS[dtype]
            (bits,) = self._bound([there.format(result)], self.whole)
            chosen = tiles.value(where(now, bits, 0))
            tiles.line(f"{name} = {back.format(f'tl.sum({chosen.code}, {self._axis})')}")

    @property
    def _axis(self) -> int:
        return self.whole.index((self.carried[-1],))

    def _bound(self, names: Sequence[str], dims: Frame) -> list[Expr]:
        return [self.tiles.bind(TileValue(name, dims, len(self.tiles.scopes) - 1)) for name in names]

    def _set(self, names: Sequence[str], exprs: Sequence[Expr], dims: Frame) -> None:
        """A variable that a loop carries must keep its type and its shape."""
        tiles, codes = self.tiles, []
        tiles.expect(*exprs)
        for expr, dtype in zip(exprs, self.dtypes, strict=True):
            value = tiles.value(expr)
            if not value.dims:
                codes.append(f"tl.full({tiles.shape(dims)}, {value.code}, {dtype})")
            else:
                spread = tiles.spread(value, dims)
                codes.append(spread.code if dtype == "tl.float32" else f"{spread.atom}.to({dtype})")
        tiles.line(f"{', '.join(names)} = {', '.join(codes)}")

    @contextmanager
    def _under(self, head: str) -> Iterator[None]:
        self.tiles.scopes.append(Scope())
        yield
        body = textwrap.indent("\n".join(self.tiles.scopes.pop().lines), INDENT)
        self.tiles.line(f"{head}\n{body}")

"""Writes a serial loop. It takes no step that a mask empties, and steps that the mask leaves whole do not test it."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from hotloop.tools.codegen.module import INDENT
from hotloop.tools.codegen.triton.tiles import Scope, Tiles, TileValue
from hotloop.tools.codegen.triton.unpacking import UnpackingTiles
from hotloop.tools.ir.expr import ZERO, Expr, Load, Var, op, where
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Derived, Loop, Stmt
from hotloop.tools.ir.spans import Span, Spans
from hotloop.tools.ir.tree import Block


def passes(tiles: Tiles, block: Block, doubts: Sequence[Sequence[Expr]]) -> list[AbstractContextManager[None]]:
    """Each is a loop, open while its body is written. `doubts` are the conditions of each sum that the loop carries."""
    nest, loop, stmts = tiles.nest, block.loop, list(block.stmts)
    if (
        loop.kind == "unroll"
        and isinstance(tiles, UnpackingTiles)
        and all(isinstance(x, Stmt) or x.loop.kind == "unroll" for x in block.body)
    ):
        return [tiles.step(loop, number) for number in range(loop.extent)]
    spans = Spans(tiles.program, nest, loop, {name for scope in tiles.scopes for name in scope.bound})
    feeding = [stmt for stmt in stmts if loop.name not in nest.carried(stmt)]
    private = all(tiles.program.stored.isdisjoint(stmt.targets) for stmt in feeding)
    if not (doubts and private) or loop.kind == "unroll" or any(stmt.along for stmt in stmts):
        return [_loop(tiles, loop, spans.whole)]

    tests = [test for test in doubts[0] if all(test in others for others in doubts)]
    masks = [test for test in tests if all(test in stmt.when for stmt in stmts if stmt not in feeding)]
    live = spans.common(*filter(None, map(spans.live, masks)))
    # Only the scores of a chain are worth a second copy of the body.
    chained = any(stmt.reducer for stmt in feeding) and any(each.kind == "dot" for each in nest.loops)
    chained &= not tiles.guards  # memory limits such a one, and a second loop would only wait for it again
    edges = {
        test: span for test in tests if chained and loop.name in nest.loops_of(test) and (span := spans.full(test))
    }
    exact = [test for test in edges if test in masks and edges[test] == spans.live(test)]
    if len(edges) == len(exact):
        return [_loop(tiles, loop, live, exact)]
    full, stop = spans.common(live, *edges.values()), spans.most(live.start, live.stop)
    start = spans.least(full.start, stop) if full.start != live.start else live.start
    full = Span(start, spans.most(start, full.stop))
    # Stages of a mask's own loads, on top of all the others, could leave room for one program fewer.
    short = (
        replace(loop, option=min(int(loop.option), 2)) if loop.option and any(test.loads for test in edges) else loop
    )
    return [_loop(tiles, loop, full, list(edges)), _loop(tiles, short, live, exact, without=full)]


@contextmanager
def _loop(
    tiles: Tiles, loop: Loop, span: Span, assumed: Sequence[Expr] = (), without: Span | None = None
) -> Iterator[None]:
    if without and without.start == span.start:
        span, without = Span(without.stop, span.stop), None
    elif without and without.stop == span.stop:
        span, without = Span(span.start, without.start), None
    start, stop = (_named(tiles, end) for end in (span.start, span.stop))
    if without:
        first = _named(tiles, without.start)
        count = _named(tiles, _named(tiles, without.stop) - first)
        stop = _named(tiles, stop - count)
    ends = ", ".join(tiles.value(end).code for end in (start, stop)[span.start == ZERO :])
    counter, before = tiles.name("edge" if without else loop.name), tiles.assumed
    listed = _Listed.of(tiles, loop, start) if not without else None
    tiles.scopes.append(Scope(pipelined=loop.kind == "pipeline"))
    value = TileValue(counter, depth=len(tiles.scopes) - 1)
    if without:
        step = tiles.bind(value)
        value = tiles.assign(loop.name, tiles.value(where(op("lt", step, first), step, step + count)))
    tiles.scopes[-1].bound[loop.name], tiles.assumed = value, before.union(assumed)
    if listed:
        listed.step(counter)
    yield
    scope, tiles.assumed = tiles.scopes.pop(), before
    body = textwrap.indent("\n".join(scope.lines), INDENT)
    steps = {"unroll": f"tl.static_range({ends})", "pipeline": f"tl.range({ends}, num_stages={loop.option})"}
    if body:
        tiles.line(f"for {counter} in {steps.get(loop.kind, f'range({ends})')}:\n{body}")
    tiles.scopes[-1].lines += scope.after


@dataclass(frozen=True)
class _Listed:
    """An axis that a loop reads from a list, one step ahead. Triton gives loads fewer stages if their addresses come
    from a load of the same step."""

    tiles: Tiles
    axis: Derived
    entries: str
    ahead: str

    @staticmethod
    def of(tiles: Tiles, loop: Loop, start: Expr) -> "_Listed | None":
        for axis in tiles.nest.derived:
            if isinstance(entry := axis.value, Load) and entry.index[-1] == Var(loop.name):
                first, _ = tiles.access(Load(entry.name, (*entry.index[:-1], ZERO)), tiles.frame, ())
                listed = _Listed(tiles, axis, tiles.assign("entries", first).code, tiles.name("ahead"))
                listed._load(tiles.value(start).code)
                return listed
        return None

    def step(self, counter: str) -> None:
        tiles, name = self.tiles, self.tiles.name(self.axis.name)
        tiles.line(f"{name} = {self.ahead}")
        tiles.scopes[-1].bound[self.axis.name] = TileValue(name, depth=len(tiles.scopes) - 1)
        self._load(f"{counter} + 1")

    def _load(self, step: str) -> None:
        self.tiles.line(f"{self.ahead} = tl.load({self.entries} + tl.minimum({step}, {self.axis.extent - 1}))")


def _named(tiles: Tiles, bound: Expr) -> Expr:
    if not bound.variables:  # arithmetic on constants would have 64 bits, which TMA refuses
        bound = simplify(bound, {})
    if not bound.children:
        return bound
    value = tiles.assign("bound", tiles.value32(bound))
    tiles.scopes[value.depth].known[bound, ()] = value
    return tiles.bind(value)

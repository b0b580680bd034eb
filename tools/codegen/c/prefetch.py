"""Which cache lines to ask for before each SIMD loop.

The hardware's prefetcher stops at each page, and rests while a kernel makes a second pass over a row that is in cache.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.codegen.c.expressions import COSTLY
from hotloop.tools.codegen.c.layout import Layout, LoopBlock
from hotloop.tools.ir.expr import ZERO, Expr, Op, substitute, walk
from hotloop.tools.ir.index import is_index, offset, value_at
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program

_AHEAD_BYTES = 2048
_STREAM_BYTES = 512 << 10  # a smaller tensor stays in the L2 cache
_MAX_SPAN_BYTES = 1024  # asked for at once
_MAX_ROW_BYTES = 256 << 10  # the next row must fit in the L2 cache beside this one


@dataclass(frozen=True)
class Prefetch:
    tensor: str
    start: Expr  # in elements, as is `count`
    count: int
    level: int = 1


@dataclass(frozen=True)
class _Pass:
    path: tuple[LoopBlock, ...]  # it ends in the SIMD loop
    streams: tuple[Prefetch, ...]  # what one run of that loop touches

    @property
    def loops(self) -> list[str]:
        return [block.loop.name for block in self.path[1:]]

    def cost(self, nest: Nest) -> int:
        nodes = walk(*(value for stmt in self.path[-1].stmts for value in stmt.values))
        varying = (node for node in nodes if isinstance(node, Op) and self.loops[-1] in nest.loops_of(node))
        return sum(16 if node.name in COSTLY else 1 for node in varying)


def prefetches(program: Program, nest: Nest, layout: Layout) -> dict[LoopBlock, list[Prefetch]]:
    paths = {
        block: path[: end + 1]
        for path in layout.paths.values()
        for end, block in enumerate(path)
        if block.vector or block.scans
    }
    alike = defaultdict(list)
    for path in paths.values():
        if len(path) > 2:
            each = _Pass(path, tuple(_streams(program, nest, path)))
            alike[tuple(each.loops)].append(each)
    return {block: found for passes in alike.values() for block, found in _plan(program, nest, passes).items()}


def _plan(program: Program, nest: Nest, passes: list[_Pass]) -> dict[LoopBlock, list[Prefetch]]:
    """The busiest pass fetches for the others: the next row for those before it, and this row for those after it."""
    shared = [block.loop.name for block in passes[0].path[1:] if all(block in each.path for each in passes)]
    row = nest.volume(name for name in passes[0].loops if name not in shared)
    if len(passes) == 1 or not shared or 4 * row > _MAX_ROW_BYTES:
        return {each.path[-1]: [_ahead(program, each, stream) for stream in each.streams] for each in passes}
    busiest = max(reversed(passes), key=lambda each: each.cost(nest))
    found: dict[Prefetch, Prefetch] = {}
    for place, each in enumerate(passes):
        for stream in each.streams:
            if each is busiest or stream in found:
                found.setdefault(stream, _ahead(program, each, stream))
                continue
            rows = 1 if place < passes.index(busiest) else 0
            start = stream.start + rows * _step(stream.start, shared[-1])
            found[stream] = replace(stream, start=start, level=1 if 4 * row <= 2 * _AHEAD_BYTES else 2)
    return {busiest.path[-1]: list(found.values())}


def _ahead(program: Program, during: _Pass, stream: Prefetch) -> Prefetch:
    steps = -(-_AHEAD_BYTES // (stream.count * program.buffers[stream.tensor].itemsize))
    return replace(stream, start=stream.start + steps * _step(stream.start, during.loops[-2]))


def _step(position: Expr, loop: str) -> int:
    return value_at(position, {loop: 1}) - value_at(position, {})


def _streams(program: Program, nest: Nest, path: tuple[LoopBlock, ...]) -> Iterator[Prefetch]:
    """The large tensors that a SIMD loop walks in order, and that the loop around it moves on through."""
    lanes, around = path[-1].loop, path[-2].loop.name
    outside = {block.loop.name for block in path[:-1]}
    seen: list[tuple[str, int]] = []
    for load in dict.fromkeys(load for stmt in path[-1].stmts for load in (*stmt.loads, stmt.store)):
        buffer = program.buffers[load.name]
        position = nest.expand(offset(load, buffer.strides, nest.extents))
        if load.name not in program.stored or buffer.nbytes < _STREAM_BYTES or not is_index(position):
            continue
        span, step = _step(position, lanes.name) * lanes.extent, _step(position, around)
        count = step if span <= step <= 2 * span else span
        if not (0 < span <= 2 * lanes.extent and step > 0 and count * buffer.itemsize <= _MAX_SPAN_BYTES):
            continue
        first = value_at(position, {})
        if all(name != load.name or abs(first - other) * buffer.itemsize > _AHEAD_BYTES for name, other in seen):
            seen.append((load.name, first))
            yield Prefetch(load.name, substitute(position, dict.fromkeys(position.variables - outside, ZERO)), count)

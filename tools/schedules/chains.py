"""Chained products on a GPU: a product, any function of it and of its rows' statistics, and a second product, as one
kernel that never stores what lies between. Attention is one, and so is a narrow MLP."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.kernel import power_of_two
from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of, is_product, weighted
from hotloop.tools.ir.expr import Load, Var
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.program import Illegal, Nest, Program
from hotloop.tools.ir.spans import Spans
from hotloop.tools.moves import (
    Chain,
    Copy,
    Fission,
    Fuse,
    Hoist,
    Inline,
    Layout,
    ListTiles,
    Online,
    Pack,
    Peel,
    Predicate,
    Reverse,
    Splice,
)
from hotloop.tools.moves.masks import has_fill
from hotloop.tools.moves.tile_lists import TILE
from hotloop.tools.schedules.bands import Axes, Band, Tiling, accesses, revisited, tile
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import format_of, product_of
from hotloop.tools.target import Target

_WIDEST = 256  # of a head: the first product's depth, and the second's columns
_MOST_STEPS = 24  # between the two products
_ROWS = 16  # with fewer, a tile would be mostly padding

Pair = tuple[Contraction, Contraction]


@dataclass(frozen=True)
class Chaining:
    chain_m: int = 64  # rows of a tile of scores
    chain_n: int = 64  # and its columns, the keys
    chain_stages: int = 3
    chain_warps: int = 4
    chain_tma: int = 0  # as `hardware.Choices.tma`
    chain_steps: int = 1  # tiles for each program, when one holds all the keys
    chain_across: int = 0  # programs go through the heads before the rows, so that the shortest rows end the grid
    skip: str = "bounds"  # bounds: by comparisons of indices alone; list: by any mask; biases: by a float tensor too
    arithmetic: str = "f16x3"


def pairs(program: Program) -> Iterator[Pair]:
    """The products that could be chained. Moves may yet refuse."""
    for first in filter(None, map(product_of, program.nests)):
        if second := _second(program, first):
            yield first, second


def _second(program: Program, first: Contraction) -> Contraction | None:
    nest = first.nest
    if first.taps or len(first.depth) > 1 or nest.volume(first.depth) > _WIDEST or len(nest.stmts) > 1:
        return None
    scores, reached = nest.volume(first.stmt.loops.difference(first.depth)), [nest]
    for step in reached:
        for reader in program.readers(step.writes, program.position(step) + 1):
            if not isinstance(reader, Nest) or len(reached) > _MOST_STEPS:
                return None
            if not (second := product_of(reader)):
                reached += [reader] * (reader not in reached)
                continue
            made = [not step.writes.isdisjoint(load.name for load in each.loads) for each in second.operands]
            rows, columns = (reader.volume(side) for side in (second.rows, second.columns)[:: 1 if made[0] else -1])
            fits = reader.volume(second.stmt.loops) == scores * columns and rows >= _ROWS and columns <= _WIDEST
            return second if fits and not (all(made) or second.taps) and len(second.depth) == 1 else None
    return None


def chained(script: Script, found: Iterable[Pair], knobs: Chaining) -> Script:
    """With each chain made one nest, if it can be."""
    by_second: dict[str, list[str]] = {}
    for first, second in found:
        by_second.setdefault(second.stmt.name, []).append(first.stmt.name)
    for last, firsts in by_second.items():
        try:
            script = _chain(script, firsts, last, knobs)
        except Illegal:
            continue
    return script


def _chain(script: Script, scores: list[str], second: str, knobs: Chaining) -> Script:
    script, scores = _packed(script, scores, second, knobs)
    for _ in range(4 * _MOST_STEPS):
        if not (simpler := next(filter(None, _simplifications(script, scores)), None)):
            break
        script = simpler
    for name in [reader.stmts[0].name for reader in script.program.readers(scores) if isinstance(reader, Nest)]:
        for tensor in reversed(scores):
            if tensor in script.nest(name).reads - script.nest(name).writes:
                script = script.then(Chain(name, tensor))
    nest = script.nest(scores[0])
    waits = any(revisited(nest, (axis,)) for stmt in nest.stmts for axis in nest.carried(stmt))
    if waits or not script.program.stored.isdisjoint(scores) or not shape(nest):
        raise Illegal(f"{scores[0]} is needed outside the chain, or in a second pass")
    script = _with_aligned_biases(_with_operands(script, scores[0]), scores[0])
    script = script.attempt(Predicate(scores[0])) or script
    filled = any(has_fill(stmt.values[0]) for stmt in script.nest(scores[0]).stmts)
    if knobs.skip == "biases" or (filled and knobs.skip == "list"):
        script = script.attempt(Predicate(scores[0], biases=True)) or script
    return script


def _packed(script: Script, scores: list[str], second: str, knobs: Chaining) -> tuple[Script, list[str]]:
    """Float32 operands are converted beforehand, since every tile of rows reads all the keys and values."""
    format, names = {"f16x3": "f16x2", "f16": "f16"}[knobs.arithmetic], []
    between, end = set(scores), script.program.position(script.nest(second))
    while later := {name for step in script.program.readers(between, stop=end) for name in step.writes} - between:
        between |= later
    for name in [*scores, second]:
        nest, stmt = script.program.find(name)
        parts, place = contraction(nest, stmt), script.program.position(nest)
        wide = [between.isdisjoint(load.name for load in each.loads) for each in parts.operands]
        if any(dtype_of(script.program, each) == "f32" for each in parts.operands):
            count = len(script.program.steps)
            left, right = (format if each else "none" for each in wide)
            script = script.then(Pack(script.program.label(nest), left, right))
            packed = script.program.steps[place + len(script.program.steps) - count]
            assert isinstance(packed, Nest)
            script, name = script.then(Fission(name)), packed.stmts[0].name
        names.append(name)
    return script, names[:-1]


def _simplifications(script: Script, scores: list[str]) -> Iterator[Script | None]:
    """Steps towards a form in which only reductions read the scores, and none of them waits for another."""
    program = script.program
    readers = [each for each in program.readers(scores) if isinstance(each, Nest)]
    for reader in readers:
        if not reader.stmts[0].reducer:
            name = reader.stmts[0].name
            yield script.then(*[Splice(name)] * (not program.written_once(name)), Inline(name))
    for reader in readers:
        at, stmt = program.label(reader), reader.stmts[0]
        for name in sorted(stmt.reads):
            if _is_between(program, name, readers):
                yield script.attempt(Inline(name))
        if stmt.reducer == "sum":
            yield script.attempt(Fuse(at), Online(at))
    for reader in readers:
        joins = any(
            reader.volume(reader.carried(reader.stmts[0])) not in program.buffers[name].shape for name in scores
        )
        moves = [*Hoist.proposals(program, reader), *(Peel.proposals(program, reader) if joins else ())]
        yield from map(script.attempt, moves)


def _is_between(program: Program, tensor: str, readers: list[Nest]) -> bool:
    """Whether a plain assignment makes it from the readers' results."""
    later = program.writers([tensor], program.position(readers[0]))
    sources = (step.reads for step in later if isinstance(step, Nest) and not step.stmts[0].reducer)
    results = frozenset().union(*(reader.writes for reader in readers))
    return any(
        reads & results or any(_is_between(program, name, readers) for name in reads - {tensor}) for reads in sources
    )


def _with_operands(script: Script, at: str) -> Script:
    """Masks, biases and queries are computed in the kernel, unless storing them saves much work."""
    for _ in range(_MOST_STEPS):
        program, nest = script.program, script.nest(at)
        found = shape(nest)
        assert found
        loads = dict.fromkeys(load for stmt in nest.stmts for load in stmt.loads if load.name not in nest.writers)
        wanted = (load.name for load in loads if _is_cheap(program, nest, found, load))
        if not (inlined := next(filter(None, (script.attempt(Inline(name)) for name in wanted)), None)):
            break
        script = inlined
    return script


def _with_aligned_biases(script: Script, at: str) -> Script:
    """Rows of an odd length are loaded an element at a time, so a bias or a mask that heads share is copied."""
    program, nest = script.program, script.nest(at)
    found = shape(nest)
    assert found
    scores = nest.volume((*found.batch, *found.rows, *found.keys))
    for use in {use.load.name: use for use in accesses(program, nest)}.values():
        spans = use.load.index[-1:] == tuple(map(Var, found.keys)) and use.stride(found.rows[-1])
        shared = 8 * use.buffer.numel <= scores and nest.volume(found.keys) > _WIDEST // 2
        if spans and shared and not use.writes and use.stride(found.rows[-1]) * use.buffer.itemsize % 16:
            copy, order = Copy(at, use.load.name), tuple(range(len(use.buffer.shape)))
            script = script.attempt(copy, Layout(copy.name(script.program), order, 16)) or script
    return script


def _is_cheap(program: Program, nest: Nest, found: "Shape", load: Load) -> bool:
    if not program.written_once(load.name) or not isinstance(maker := program.writers([load.name])[0], Nest):
        return False
    buffer, (stmt, *others) = program.buffers[load.name], maker.stmts
    rows, keys = (not load.variables.isdisjoint(axes) for axes in (found.rows[-1:], found.keys))
    if others or stmt.reducer:
        return False
    if not load.variables.isdisjoint((*found.depths, *found.values)):
        alike = all(program.buffers[name].dtype == buffer.dtype != "f32" for name in stmt.reads)
        return rows and alike and len(stmt.loads) == 1 and len(program.readers([load.name])) == 1
    gathers = any(not all(map(is_index, each.index)) for each in stmt.loads)
    if rows and keys:
        return not gathers or nest.volume((*found.batch, *found.rows, *found.keys)) < 8 * buffer.numel
    return (
        all(program.buffers[name].numel <= buffer.numel for name in stmt.reads)
        and not gathers
        and not (keys and stmt.loads)
    )


@dataclass(frozen=True)
class Shape:
    """The axes of a chain."""

    firsts: tuple[Contraction, ...]
    seconds: tuple[Contraction, ...]
    batch: Axes
    rows: Axes
    keys: Axes
    depths: Axes
    values: Axes


def shape(nest: Nest) -> Shape | None:
    """If the nest is a chain."""
    sums = (weighted(nest, stmt) for stmt in nest.stmts)
    found = [parts for stmt in sums if is_product(stmt) and (parts := contraction(nest, stmt)).rows and parts.columns]
    firsts = tuple(parts for parts in found if parts.stmt.reads.isdisjoint(nest.writes))
    seconds = tuple(parts for parts in found if parts not in firsts)
    if not (firsts and seconds) or len({parts.summed for parts in seconds}) > 1:
        return None
    keys, scores = seconds[0].summed, firsts[0].stmt.loops.difference(firsts[0].summed)
    rows = firsts[0].columns if set(keys) <= set(firsts[0].rows) else firsts[0].rows
    rows = tuple(axis for axis in rows if all(axis in (*each.rows, *each.columns) for each in (*firsts, *seconds)))
    depths = nest.ordered({axis for parts in firsts for axis in parts.summed})
    values = nest.ordered({axis for parts in seconds for axis in parts.stmt.loops - scores})
    if not (rows and all(set(keys) <= set(each.rows) or set(keys) <= set(each.columns) for each in firsts)):
        return None
    return Shape(firsts, seconds, nest.ordered(scores.difference(rows, keys)), rows, keys, depths, values)


def plan(program: Program, nest: Nest, found: Shape, target: Target, knobs: Chaining) -> Tiling:
    ending = [stmt for stmt in nest.stmts if stmt.loops.isdisjoint(found.keys)]
    outer = {*found.batch, *found.rows}
    if any(
        stmt.along or not outer <= stmt.loops - nest.carried(stmt) or not stmt.loops <= {*outer, *found.values}
        for stmt in ending
    ):
        raise Illegal("what follows a chain may only map its rows, and map or reduce its columns")
    if len(found.depths) != len(found.firsts) or nest.stmts[len(nest.stmts) - len(ending) :] != tuple(ending):
        raise Illegal("a chain makes one pass over its keys")
    # A mask or a bias that tells rows apart needs them as they are, and not merged with a group of heads.
    apart = any(stmt.when for stmt in nest.stmts) or nest.extents[found.rows[-1]] >= 512
    front, rows = (found.rows[:-1], found.rows[-1:]) if apart else ((), found.rows)
    height, width = (
        min(block, power_of_two(nest.volume(axes)))
        for block, axes in ((knobs.chain_m, rows), (knobs.chain_n, found.keys))
    )

    def format(parts: Contraction) -> str:
        stored = (each for each in parts.operands if nest.writes.isdisjoint(load.name for load in each.loads))
        return max((format_of(program, each, knobs.arithmetic) for each in stored), key=len, default=knobs.arithmetic)

    columns = [tuple(axis for axis in found.values if axis in parts.stmt.loops) for parts in found.seconds]
    heads = [Band((axis,)) for axis in (*found.batch, *front)]
    place = max(len(heads) - knobs.chain_across * any(stmt.when for stmt in nest.stmts), 0)
    bands = [
        *heads[:place],
        Band(rows, lanes=height),
        *heads[place:],
        Band(found.keys, "pipeline", width, dot=format(found.seconds[0])),
        *(Band(parts.summed, "serial", nest.volume(parts.summed), dot=format(parts)) for parts in found.firsts),
        *(Band(axes, "serial", nest.volume(axes)) for axes in dict.fromkeys(columns)),
    ]
    if nest.volume(found.keys) <= width:  # what its tiles share, such as a bias or the keys, is then loaded once
        longest = max((band for band in bands if band.outer == "grid"), key=lambda band: band.count(nest))
        steps = max(min(knobs.chain_steps, Tiling(tuple(bands), 4).programs(nest) // (8 * target.cores)), 1)
        bands[bands.index(longest)] = replace(longest, steps=steps)
    depth, across = (
        sum(power_of_two(band.lanes) for band in bands if band.axes[0] in axes) for axes in (found.depths, found.values)
    )
    itemsize = 4 if format(found.seconds[0]) == "f16x3" else 2
    room = (target.shared_bytes - 2048 - height * depth * itemsize) // (width * (depth + across) * itemsize)
    warps = max(min(knobs.chain_warps, height // 16), 8 if height * across > 1 << 14 else 4)
    return Tiling(tuple(bands), warps, max(min(knobs.chain_stages, room), 1))


def tiled(script: Script, at: str, found: Shape, tiling: Tiling, knobs: Chaining) -> Script:
    script = tile(script, at, tiling)
    nest = script.nest(at)
    keys = next((loop for loop in nest.loops if loop.kind == "pipeline"), None)
    if not (keys and (tests := ListTiles.tests(nest, keys.name))):
        return script
    grid = {loop.name for loop in nest.loops if loop.kind == "grid"}
    solved = all(map(Spans(script.program, nest, keys, grid).solves, tests))
    # Under a causal mask the last rows take longest, so they start first.
    rows = nest.ordered(grid & nest.loops_of(*tests) & nest.loops_of(Var(found.rows[-1])))
    script = script.then(*(Reverse(at, name) for name in rows))
    if knobs.skip == "bounds" or solved:
        return script
    start, script = script.program.position(script.nest(at)), script.then(ListTiles(at, keys.name))
    for step in script.program.steps[start : script.program.position(script.nest(at))]:
        assert isinstance(step, Nest)
        script = tile(script, step.stmts[0].name, _before_the_chain(step))
    return script


def _before_the_chain(nest: Nest) -> Tiling:
    """A warp counts the entries of one tile, and a program lists the tiles of one row."""
    grid = [Band((axis,)) for axis in nest.parallel]
    inner = [axis for axis in nest.extents if axis not in (*nest.parallel, TILE.name)]
    if TILE.name in nest.parallel:
        lanes = (Band((axis,), "serial", nest.extents[axis] if axis == inner[-1] else 16) for axis in inner)
        return Tiling((*grid, *lanes), 1)
    count = nest.extents[TILE.name]
    lanes = (Band((axis,), "serial", max(8192 // power_of_two(count), 1)) for axis in inner)
    return Tiling((*grid, Band((TILE.name,), "serial", count), *lanes), 8)

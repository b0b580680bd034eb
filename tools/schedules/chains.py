"""Chained products on a GPU: a product, any function of it and of its rows' statistics, and a second product, as one
kernel that never stores what lies between. Attention is one, and so is a narrow MLP."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress

from hotloop.tools.ir.contraction import Contraction, contraction, dtype_of
from hotloop.tools.ir.expr import Load, Var
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Illegal, Nest, Stmt
from hotloop.tools.ir.passes import in_backward, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import (
    Chain,
    Copy,
    Fission,
    Fuse,
    Hoist,
    Inline,
    Layout,
    Online,
    Pack,
    Peel,
    Predicate,
    Splice,
)
from hotloop.tools.moves.masks import has_fill
from hotloop.tools.schedules import short_chains
from hotloop.tools.schedules.bands import accesses, revisited
from hotloop.tools.schedules.chain_tiling import WIDEST, Chaining, Shape, shape
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of

_MOST_STEPS = 24  # between the two products
_ROWS = 16  # with fewer, a tile would be mostly padding

Pair = tuple[Contraction, Contraction]
Finder = Callable[[Nest], Contraction | None]


def pairs(program: Program, product: Finder = product_of, rows: int = _ROWS, widest: int = WIDEST) -> Iterator[Pair]:
    """The products that could be chained, in the forward pass, with at least so many rows. Moves may yet refuse."""
    for first in filter(None, map(product, program.nests)):
        if not in_backward(program, first.nest) and (second := _second(program, first, product, rows, widest)):
            yield first, second


def _second(program: Program, first: Contraction, product: Finder, least: int, widest: int) -> Contraction | None:
    nest = first.nest
    if first.taps or len(first.depth) > 1 or nest.volume(first.depth) > widest or len(nest.stmts) > 1:
        return None
    scores, reached = nest.volume(first.stmt.loops.difference(first.depth)), [nest]
    for step in reached:
        for reader in program.readers(step.writes, program.position(step) + 1, start_of_backward(program)):
            if not isinstance(reader, Nest) or len(reached) > _MOST_STEPS:
                return None
            if not (second := product(reader)):
                reached += [reader] * (reader not in reached)
                continue
            made = [not step.writes.isdisjoint(load.name for load in each.loads) for each in second.operands]
            rows, columns = (reader.volume(side) for side in (second.rows, second.columns)[:: 1 if made[0] else -1])
            fits = reader.volume(second.stmt.loops) == scores * columns and rows >= least and columns <= widest
            return second if fits and not (all(made) or second.taps) and len(second.depth) == 1 else None
    return None


def chained(script: Script, found: Iterable[Pair], join: Callable[[Script, list[str], str], Script]) -> Script:
    """With each chain made one nest, if `join` can do that, given its first products and its second."""
    by_second: dict[str, list[str]] = {}
    between: dict[str, int] = {}  # the elements that the chain from a product saves storing
    for first, second in found:
        by_second.setdefault(second.stmt.name, []).append(first.stmt.name)
        between[first.stmt.name] = first.nest.points // first.nest.volume(first.depth)
    largest = {last: max(reversed(firsts), key=between.__getitem__) for last, firsts in by_second.items()}
    taken: set[str] = set()
    # A product joins one chain. A narrow projection must not take the queries' product from larger scores.
    for last in sorted(by_second, key=lambda name: between.get(name, 0) > between[largest[name]]):
        for firsts in dict.fromkeys([tuple(by_second[last]), (largest[last],)]):  # some may make the other operand
            if taken.isdisjoint((*firsts, last)):
                with suppress(Illegal):
                    script = join(script, list(firsts), last)
                    taken.update((*firsts, last))
    return script


def chain(script: Script, scores: list[str], second: str, knobs: Chaining) -> Script:
    between, end = set(scores), script.program.position(script.nest(second))
    while later := {name for step in script.program.readers(between, stop=end) for name in step.writes} - between:
        between |= later
    script, (*scores, _) = packed(script, [*scores, second], between, knobs)
    return finished(joined(script, scores), scores[0], knobs)


def joined(script: Script, scores: list[str]) -> Script:
    """With all that reads the scores in their nest."""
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
    return script


def finished(script: Script, at: str, knobs: Chaining) -> Script:
    """With a chain's cheap operands computed in it, and its masks made conditions."""
    script = _with_aligned_biases(_with_operands(script, at), at)
    found = shape(nest := script.nest(at))
    if found and found.rows and nest.volume(found.keys) <= short_chains.TILE:
        script = short_chains.with_periods_apart(script, at, found.batch, (found.rows[-1], *found.keys))
    script = script.attempt(Predicate(at)) or script
    filled = any(has_fill(stmt.values[0]) for stmt in script.nest(at).stmts)
    if knobs.skip == "biases" or (filled and knobs.skip == "list"):
        script = script.attempt(Predicate(at, biases=True)) or script
    return script


def packed(script: Script, products: Sequence[str], between: Set[str], knobs: Chaining) -> tuple[Script, list[str]]:
    """Float32 operands are converted beforehand, since every tile of rows reads all the keys and values."""
    format, names = {"f16x3": "f16x2", "f16": "f16"}[knobs.arithmetic], []
    for name in products:
        nest, stmt = script.program.find(name)
        parts, place = contraction(nest, stmt), script.program.position(nest)
        wide = [between.isdisjoint(load.name for load in each.loads) for each in parts.operands]
        if any(dtype_of(script.program, each) == "f32" for each in parts.operands):
            count = len(script.program.steps)
            left, right = (format if each else "none" for each in wide)
            script = script.then(Pack(script.program.label(nest), left, right))
            scaled = script.program.steps[place + len(script.program.steps) - count]
            assert isinstance(scaled, Nest)
            script, name = script.then(Fission(name)), scaled.stmts[0].name
        names.append(name)
    return script, names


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


def _is_between(program: Program, tensor: str, readers: list[Nest], stop: int | None = None) -> bool:
    """Whether a plain assignment makes it from the readers' results."""
    later = program.writers([tensor], program.position(readers[0]), stop)
    sources = (step for step in later if isinstance(step, Nest) and not step.stmts[0].reducer)
    results = frozenset().union(*(reader.writes for reader in readers))
    return any(
        step.reads & results
        or any(_is_between(program, name, readers, program.position(step)) for name in step.reads - {tensor})
        for step in sources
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
    if not found.rows:
        return script
    scores = nest.volume((*found.batch, *found.rows, *found.keys))
    for use in {use.load.name: use for use in accesses(program, nest)}.values():
        transposed = in_backward(program, nest) and use.load.index[-1:] == (Var(found.rows[-1]),)
        along, across = (found.rows[-1:], found.keys[-1]) if transposed else (found.keys, found.rows[-1])
        spans = use.load.index[-1:] == tuple(map(Var, along)) and use.stride(across)
        shared = 8 * use.buffer.numel <= scores and nest.volume(found.keys) > WIDEST // 2
        if spans and shared and not use.writes and use.stride(across) * use.buffer.itemsize % 16:
            copy, order = Copy(at, use.load.name), tuple(range(len(use.buffer.shape)))
            script = script.attempt(copy, Layout(copy.name(script.program), order, 16)) or script
    return script


def is_cheap(program: Program, nest: Nest, maximum: Stmt, load: Load) -> bool:
    """Whether a chain would compute what its rows' maximum loads."""
    kept = tuple(position.name for position in maximum.index if isinstance(position, Var))
    found = Shape((), (), kept[:-1], kept[-1:], nest.ordered(nest.carried(maximum)), (), ())
    return _is_cheap(program, nest, found, load)


def _is_cheap(program: Program, nest: Nest, found: Shape, load: Load) -> bool:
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
    if in_backward(program, nest) and any(program.buffers[name].floating for name in stmt.reads):
        return False  # a row's statistics
    return (
        all(program.buffers[name].numel <= buffer.numel for name in stmt.reads)
        and not gathers
        and not (keys and stmt.loads)
    )

"""How the products of a program with a backward pass are scheduled, and the settings to start from."""

from collections.abc import Iterator
from dataclasses import replace

from hotloop.tools.ir.contraction import is_plain_sum
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Alias, Round
from hotloop.tools.schedules import losses
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.schedules.tensor_core import product_of

_WHOLE_ROW = 256  # columns that one tile of a product holds
_MOST_CHUNKS = 16
_MOST_WORK = 6  # of all products, over that of the logits. A head and its gradients are 3, and a teacher may be wider
_LARGE_LOGITS = 1 << 27  # elements
_CHUNKING = {"chunks": (2, 4, 8, 16), "one_scale": (0, 1), "defer": (0, 1), "swizzle": (8, 32)}


def sums_heads(program: Program, nest: Nest) -> bool:
    """Whether it only sums a backward's product for another, as over heads that share their values."""
    if not (in_backward(program, nest) and is_plain_sum(nest.stmts[0])):
        return False
    both = (program.writers(nest.reads), program.readers(nest.writes))
    return all(any(isinstance(step, Nest) and product_of(step) for step in steps) for steps in both)


def without_copies(script: Script) -> Script:
    """A library's result becomes the gradient, or the output, that was to be copied from it."""
    for at in script.labels if script.program.cotangents else ():
        script = script.attempt(Alias(at)) or script
    return script


def sums_later(program: Program, product: Nest, consumer: Nest) -> bool:
    """Whether a reduction of a backward's product had better wait for a pass that must read all of it anyway, as a
    norm's backward does with rows that no tile holds."""
    parts = product_of(product)
    if not (parts and in_backward(program, product) and product.volume(parts.columns) > _WHOLE_ROW):
        return False
    later = program.readers(consumer.reads & product.writes, program.position(consumer) + 1)
    return any(isinstance(step, Nest) and not any(each.reducer for each in step.stmts) for step in later)


def with_seeds(program: Program, strategy: Strategy) -> Strategy:
    """Most products of a step have no epilogue, so most seeds give those to the library."""
    if not program.cotangents:
        return strategy
    first, *others = ({**seed, "bare": "library"} for seed in strategy.seeds)
    seeds: list[Knobs] = [first, {**first, "bare": "ours"}, *others[:1]]
    if "parts" in strategy.space:
        seeds.insert(1, {**first, "parts": 4, "fuse_reductions": 0})
    seeds += [{**seeds[1], "approximate": 0}] if first.get("approximate") else others[1:2]
    space = {**strategy.space, "bare": ("ours", "library")}
    if chunked := [*_in_chunks(program, seeds[0])]:
        seeds, space = chunked, {**space, **_CHUNKING}
    return replace(strategy, space=space, seeds=tuple(seeds))


def _in_chunks(program: Program, seed: Knobs) -> Iterator[Knobs]:
    """Whole logits are hardly faster, and take most of a step's memory."""
    logits = losses.logits_of(program)
    if not logits or program.buffers[logits].numel < _LARGE_LOGITS or program.sizes:
        return
    if sum(nest.points for nest in program.nests if product_of(nest)) <= _MOST_WORK * program.find(logits)[0].points:
        count = min(program.buffers[logits].shape[0] // losses.CHUNK_ROWS, _MOST_CHUNKS)
        # A chunk's rows fit the L2 cache, so all of its tiles share one pass over the weight.
        first = {**seed, "chunks": count, "one_scale": 1, "defer": 1, "swizzle": 32}
        for changes in ({}, {"defer": 0}, {"one_scale": 0, "swizzle": 8}) if count > 1 else ():
            yield {**first, **changes}


def with_stored_values(script: Script, nest: Nest) -> Script:
    """A softmax's statistics, and the sum that its backward subtracts, must come from the values that later kernels
    read. In a row that one score dominates, a rounding between the two would be all of the gradient."""
    program = script.program

    def cancels(stmt: Stmt) -> bool:
        readers = (step for step in program.readers(stmt.targets) if isinstance(step, Nest) and step is not nest)
        subtracted = stmt.reduces and in_backward(program, nest) and any(map(product_of, readers))
        return stmt.reducer in ("softmax", "max") or subtracted

    sums = [stmt.name for stmt in nest.stmts if program.cotangents and cancels(stmt)]
    for stmt in nest.making(sums).stmts:
        script = script.attempt(Round(program.label(nest, stmt))) or script
    return script

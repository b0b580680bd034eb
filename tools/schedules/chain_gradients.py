"""The backward of a chain. Nothing as large as the scores is saved: each kernel that needs them computes them again.

For attention that gives a kernel over tiles of queries for dq, one over tiles of keys for dk and dv, and one for the
gradient of a bias.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import combinations

from hotloop.tools.ir.contraction import Contraction, contraction
from hotloop.tools.ir.elements import spread, written_out
from hotloop.tools.ir.expr import Const, Load, variables, walk
from hotloop.tools.ir.nest import Illegal, Nest, fresh
from hotloop.tools.ir.passes import in_backward, is_saved, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import (
    Attention,
    CastOperand,
    Chain,
    Cut,
    Inline,
    Join,
    JoinParts,
    LogSumExp,
    MergeSums,
    Peel,
    ReadCopy,
    Reassociate,
    Recompute,
    Redirect,
    Rematerialize,
    Reuse,
    Splice,
    SplitReduction,
    TrainAttention,
    Unscale,
)
from hotloop.tools.moves.masks import has_fill
from hotloop.tools.schedules import chains, short_chains
from hotloop.tools.schedules.chain_tiling import Chaining, shape
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import Target

_MOST_SUMS = 256  # columns of the results that one kernel accumulates: more would spill


def chained(script: Script, found: Iterable[chains.Pair], knobs: Chaining, target: Target) -> Script:
    """As `chains.chained`, and with each chain's backward."""

    def both(script: Script, scores: list[str], second: str) -> Script:
        sources = gradients_of_weights(script.program, scores, second)
        if not (sources or any(is_saved(script.program, name) for name in spread(script.program, scores))):
            return chains.chain(script, scores, second, knobs)
        if knobs.one_tile and is_short(script.program, scores, second):
            with suppress(Illegal):
                return _in_one_kernel(script, scores, second, sources, knobs)
        script = _from_the_result(_with_the_same_operands(script, [*scores, *sources]), second, sources)
        script, again = _apart(script, scores, knobs)
        script = chains.chain(script, scores, second, knobs)
        sources = [name for name in (*again, *sources) if name in script.program.buffers]
        script = _summed_at_once(script, sources)
        with suppress(Illegal):
            return _backward(_summed_over_groups(script, sources, target), sources, knobs)
        return _backward(script, sources, knobs)

    return chains.chained(script, found, both)


def called(script: Script, second: str, target: Target) -> Script | None:
    """With attention a library's call, and its backward if it has one."""
    trains = script.program.cotangents and (target.device == "cpu" or target.gpu.backend == "cuda")
    return (script.attempt(TrainAttention(second, target.device)) if trains else None) or script.attempt(
        Attention(second)
    )


def members(program: Program, found: Iterable[chains.Pair]) -> list[Contraction]:
    """The products of these chains, in both passes."""
    products = []
    for first, second in found:
        sources = [first.stmt.name, *gradients_of_weights(program, [first.stmt.name], second.stmt.name)]
        later = program.readers(spread(program, sources), start_of_backward(program))
        nests = (step for step in (*program.writers(sources[1:]), *later) if isinstance(step, Nest))
        products += [first, second, *filter(None, map(product_of, nests))]
    return products


def gradients_of_weights(program: Program, scores: Sequence[str], second: str) -> list[str]:
    """The backward's products of a cotangent and the second product's values, which are as large as the scores."""
    if not program.cotangents:
        return []
    (nest, stmt), between = program.find(second), spread(program, scores)
    operands = [each for each in stmt.values[0].children if {load.name for load in each.loads}.isdisjoint(between)]
    values = [{load.name for load in written_out(program, each, nest.extents).loads} for each in operands]
    sizes, found = sorted(nest.extents.values()), list[str]()
    for step in program.steps[start_of_backward(program) + 1 :]:
        if not (isinstance(step, Nest) and sorted(step.extents.values()) == sizes and (parts := product_of(step))):
            continue
        roots = [{load.name for load in written_out(program, each, step.extents).loads} for each in parts.operands]
        as_large = program.buffers[parts.stmt.name].numel == program.buffers[scores[0]].numel
        if as_large and any(each in values for each in roots) and step.reads.isdisjoint(between):
            found.append(parts.stmt.name)
            between = spread(program, [*scores, *found])
    own = spread(program, scores)  # other chains may have the same values
    meeting = (
        name for name in found if any(x.reads.intersection(own) for x in program.readers(spread(program, [name])))
    )
    return [*meeting] or found


def is_short(program: Program, scores: Sequence[str], second: str) -> bool:
    first, last = (contraction(*program.find(name)) for name in (scores[0], second))
    return len(scores) == 1 and short_chains.fits(program, first, last)


def _in_one_kernel(script: Script, scores: list[str], second: str, sources: list[str], knobs: Chaining) -> Script:
    script, again = _apart(_with_the_same_operands(script, [*scores, *sources]), scores, knobs)
    script = chains.chain(script, scores, second, knobs)
    sources = [name for name in (*again, *sources) if name in script.program.buffers]
    script = _with_plain_readers(script, sources, knobs)[0]
    names = [script.program.label(nest) for nest in _readers(script.program, sources)]
    for at in sorted(names, key=lambda name: not script.nest(name).reads.issuperset(sources)):
        for name in reversed(sources):
            if name in script.nest(at).reads - script.nest(at).writes:
                script = script.then(Chain(at, name))
    if not (names and (found := short_chains.backward_of(script.nest(names[0])))):
        raise Illegal(f"the backward of {second} does not sum over both sides of its scores")
    short_chains.require_tiles(script.nest(names[0]), found)
    return _written_through(short_chains.with_periods_apart(script, names[0], found.batch, found.scores), names[:1])


def _apart(script: Script, scores: list[str], knobs: Chaining) -> tuple[Script, list[str]]:
    """With a backward that reads nothing between the forward's products, and the names of its own scores."""
    script = _with_plain_maxima(script, scores)
    again = []
    for name in reversed(spread(script.program, scores)):
        if is_saved(script.program, name):
            again += [fresh(f"{name}_again", script.program.buffers)] * (name in scores)
            spliced = script if script.program.written_once(name) else script.then(Splice(name))
            script = _weighed(spliced, name, knobs) or spliced.then(Rematerialize(name))
    return script, again[::-1]


def _with_the_same_operands(script: Script, sources: list[str]) -> Script:
    """Each product got its own copy of an operand such as q + bias. One will do, and a kernel then loads it once."""
    program, between = script.program, spread(script.program, sources)
    steps = sorted([*program.writers(sources), *program.readers(between)], key=program.position)
    loads = (load for step in steps if isinstance(step, Nest) and product_of(step) for load in step.stmts[0].loads)
    names = list(dict.fromkeys(load.name for load in loads if load.name not in between))
    for earlier, name in combinations(names, 2):
        if any(in_backward(script.program, step) for step in script.program.writers([name])):
            reused = script.attempt(Reuse(name, earlier))
            if reused and isinstance(reused.program.find(name)[1].values[0], Load):
                script = reused.attempt(Inline(name)) or script
    return script


def _from_the_result(script: Script, second: str, sources: list[str]) -> Script:
    """Sums over the weights' gradient come from the chain's result, and that from the copy which is stored anyway."""
    for nest in script.program.readers(spread(script.program, sources)):
        if not (isinstance(nest, Nest) and nest.stmts[0].reducer == "sum") or product_of(nest):
            continue
        at = nest.stmts[0].name
        script = script.attempt(Reassociate(at, second)) or _peeled(script, at, second, sources) or script
    copies = script.program.readers([second], stop=start_of_backward(script.program))
    names = [step.stmts[0].name for step in copies if isinstance(step, Nest)]
    return next(filter(None, (script.attempt(ReadCopy(name)) for name in names)), script)


def _peeled(script: Script, at: str, second: str, sources: list[str]) -> Script | None:
    """The same for a sum that goes on past the keys, to a sink."""
    for name in sorted(script.nest(at).reads.intersection(spread(script.program, sources)).difference(sources)):
        script = script.attempt(Inline(name)) or script
    part = fresh(f"{at}_sum", script.program.buffers)
    moves = Peel.proposals(script.program, script.nest(at))
    return next(filter(None, (script.attempt(move, Reassociate(part, second)) for move in moves)), None)


def _with_plain_maxima(script: Script, scores: list[str]) -> Script:
    """A softmax's scores are written out as its kernel will have them, so that the backward finds the same masks."""
    while True:
        program, between = script.program, spread(script.program, scores)
        nests = (step for step in program.readers(between, stop=start_of_backward(program)) if isinstance(step, Nest))
        wanted = [
            load.name
            for nest in nests
            if (stmt := nest.stmts[0]).reducer == "max"
            for load in stmt.loads
            if load.name not in scores and (load.name in between or chains.is_cheap(program, nest, stmt, load))
        ]
        if not (simpler := next(filter(None, (_inlined(script, name) for name in wanted)), None)):
            return script
        script = simpler


def _inlined(script: Script, name: str) -> Script | None:
    return script.attempt(*[Splice(name)] * (not script.program.written_once(name)), Inline(name))


def _weighed(script: Script, name: str, knobs: Chaining) -> Script | None:
    again = fresh(f"{name}_again", script.program.buffers)
    if not (plain := script.attempt(LogSumExp(name, knobs.skip == "biases"))):
        return None
    constants = (node for node in walk(*plain.program.find(again)[1].values) if isinstance(node, Const))
    filled = any(has_fill(each) and math.isfinite(each.value) for each in constants)
    return script.attempt(LogSumExp(name, True)) if filled and knobs.skip == "list" else plain


def _readers(program: Program, tensors: Iterable[str]) -> list[Nest]:
    readers = program.readers(tensors)
    if calls := [step.op for step in readers if not isinstance(step, Nest)]:
        raise Illegal(f"{calls[0]} needs the scores in memory")
    return [step for step in readers if isinstance(step, Nest)]


def _summed_at_once(script: Script, sources: list[str]) -> Script:
    """The gradient of a bias that a few numbers make, such as a slope for each head, is never stored."""
    for nest in script.program.readers(spread(script.program, sources)):
        if isinstance(nest, Nest) and nest.stmts[0].reducer and not product_of(nest):
            for total in script.program.readers(nest.writes):
                if isinstance(total, Nest) and total.stmts[0].reducer and not product_of(total):
                    script = script.attempt(MergeSums(total.stmts[0].name)) or script
    return script


def _summed_over_groups(script: Script, sources: list[str], target: Target) -> Script:
    """Heads that share their keys are summed in the chain, if that leaves a tile of 128 keys for most cores twice."""
    for nest in script.program.readers(spread(script.program, sources)):
        if isinstance(nest, Nest) and (parts := product_of(nest)):
            for total in script.program.readers(nest.writes):
                columns = min(map(nest.volume, (parts.rows, parts.columns)))
                if isinstance(total, Nest) and total.stmts[0].reducer:
                    name = total.stmts[0].name
                    if script.program.buffers[name].numel // (128 * columns) >= 1.75 * target.cores - 1:
                        script = script.attempt(MergeSums(name)) or script
    return script


def _with_plain_readers(script: Script, sources: list[str], knobs: Chaining) -> tuple[Script, list[str]]:
    """Only sums read the scores."""
    script, sources = _in_their_formats(script, sources, knobs)
    for name in spread(script.program, sources):
        if name not in sources and name in script.program.buffers:
            script = _inlined(script, name) or script
    for nest in _readers(script.program, sources):
        script = _regrouped(script, nest, sources)
    return script, sources


def _backward(script: Script, sources: list[str], knobs: Chaining) -> Script:
    script, sources = _with_plain_readers(script, sources, knobs)
    script = _with_siblings(script, sources)
    names = [script.program.label(nest) for nest in _readers(script.program, sources)]
    for at in names:
        script = _chained(script, at, sources, knobs)
    return _written_through(script, names)


def _in_their_formats(script: Script, sources: list[str], knobs: Chaining) -> tuple[Script, list[str]]:
    between = spread(script.program, sources)
    seconds = [nest.stmts[0] for nest in script.program.readers(between) if isinstance(nest, Nest) and product_of(nest)]
    for stmt in seconds:
        for name in sorted(stmt.reads.intersection(between).difference(sources)):
            if script.program.buffers[name].dtype == "f16":
                script = script.attempt(CastOperand(stmt.name, name)) or script
    script, names = chains.packed(script, [*sources, *(stmt.name for stmt in seconds)], set(between), knobs)
    for stmt in seconds:  # a product of packed operands is rescaled where it is used
        script = script.attempt(Inline(stmt.name)) or script
    return script, names[: len(sources)]


def _regrouped(script: Script, nest: Nest, sources: list[str]) -> Script:
    """A product's scale comes after it. A sum of all the scores, as for a temperature, is first one for each row."""
    at, stmt = script.program.label(nest), nest.stmts[0]
    if product_of(nest):
        return ((unscaled := script.attempt(Unscale(at))) and (unscaled.attempt(Inline(at)) or unscaled)) or script
    scores = next(load for load in stmt.loads if load.name in sources)
    inner = nest.ordered(nest.carried(stmt) & variables(scores.index[-2:]))
    keep = nest.ordered(nest.carried(stmt).difference(inner[-1:]))
    return (script.attempt(SplitReduction(at, keep)) if inner and keep else None) or script


def _with_siblings(script: Script, sources: list[str]) -> Script:
    """Sums over the same axis share a kernel, and so the scores."""
    names = [script.program.label(nest) for nest in _readers(script.program, sources)]
    for place, at in enumerate(names):
        joined = (_joined(script, earlier, at, sources) for earlier in names[:place])
        script = next(filter(None, joined), script)
    return script


def _joined(script: Script, earlier: str, at: str, sources: list[str]) -> Script | None:
    nest, other = script.nest(at), script.nest(earlier)
    shared = [name for name in sources if name in nest.reads & other.reads]
    if nest is other or not shared or not (nest.stmts[0].reduces and other.stmts[0].reduces):
        return None
    first, second = sorted((earlier, at), key=lambda name: script.program.position(script.nest(name)))
    if not (moved := script.attempt(Join(second, first, shared[0]))):
        return None
    both, scores = moved.nest(at), script.program.buffers[shared[0]].numel
    widths = [both.volume(stmt.loops) // scores for stmt in both.stmts]
    alike = len({both.carried(stmt) for stmt in both.stmts}) == 1
    return moved if alike and sum(width for width in widths if width > 1) <= _MOST_SUMS else None


def _chained(script: Script, at: str, sources: list[str], knobs: Chaining) -> Script:
    nest, copies = script.nest(at), list[str]()
    for name in [name for name in sources if name in nest.reads]:
        copies.append(fresh(f"{name}_again", script.program.buffers))
        script = script.then(Recompute(at, name))
    if len(copies) == 1 and not any(product_of(nest.with_stmts([stmt])) for stmt in nest.stmts):
        return script  # a product with an epilogue, as any other
    script = script.then(*(Chain(at, name) for name in reversed(copies)))
    if not shape(script.nest(at)):
        raise Illegal(f"{at} reads the scores in a way that no chain does")
    return chains.finished(script, at, knobs)


def _written_through(script: Script, names: list[str]) -> Script:
    """Gradients of the parts of one tensor, such as a packed qkv, go straight to their places in it."""
    made = {name for at in names for name in script.nest(at).writes}
    for nest in script.program.readers(made):
        if isinstance(nest, Nest) and len(nest.reads & made) > 1 and nest.writes.isdisjoint(made):
            cuts = filter(None, map(script.attempt, Cut.proposals(script.program, nest)))
            apart = (cut for cut in cuts if all(len(x.reads & made) < 2 for x in cut.program.writers(nest.writes)))
            script = next(apart, script)
    program = script.program
    parts = {name for step in program.readers(made) for name in step.writes if len(program.writers([name])) > 1}
    for step in program.readers(sorted(parts)):
        if isinstance(step, Nest):
            script = script.attempt(Redirect(step.stmts[0].name)) or script
    for at in names:
        program = script.program
        followers = [step for step in program.readers(script.nest(at).writes) if isinstance(step, Nest)]
        pairs = combinations((program.label(nest) for nest in followers if nest is not script.nest(at)), 2)
        script = next(filter(None, (script.attempt(JoinParts(*pair)) for pair in pairs)), script)
    return script

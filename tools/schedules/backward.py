"""Takes passes over memory, and launches, out of a program with a backward pass. Both back ends use these steps.

Autograd emits a norm's gradients in its own order, and rebuilds a split tensor's gradient from its parts.
"""

from collections.abc import Callable, Hashable, Iterator

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.passes import in_backward, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Advance, Cut, Inline, Join, Redirect, Reuse
from hotloop.tools.moves.base import is_whole
from hotloop.tools.schedules.bands import accesses
from hotloop.tools.schedules.columns import walkable
from hotloop.tools.schedules.fusing import MAX_STATEMENTS, Accept, join
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of

_LONG_ROW = 1 << 13  # a shorter one stays on chip, where a sum of it costs no pass
_SMALL = 1 << 22  # points of a nest that takes little longer than its launch
_MOST_PARTS = 4
_NEAREST = 6  # nests that one is offered to


def without_repeats(script: Script) -> Script:
    """Equal tensors of one pass are made once, such as the rows that each of three projections asks for."""
    first: dict[Hashable, str] = {}
    for at in script.labels if script.program.cotangents else ():
        program, (nest, stmt) = script.program, script.program.find(at)
        if is_whole(program, nest):
            key = nest.loops, stmt.index, stmt.values, program.buffers[stmt.name], in_backward(program, nest)
            if (earlier := first.setdefault(key, at)) != at:
                script = script.attempt(Reuse(at, earlier), Inline(at)) or script
    return script


def prepare(script: Script, advance: bool) -> Script:
    script = _with_shared_operands(without_repeats(script))
    for at in _backward_labels(script):
        for move in Reuse.proposals(script.program, script.nest(at)):
            if _is_cheaper(script.program, move.tensor):
                script = script.attempt(move) or script
    for at in _backward_labels(script) if advance else ():
        nest = script.nest(at)
        if nest.volume(nest.carried(nest.stmts[0])) >= _LONG_ROW and _is_along_rows(script.program, nest):
            script = script.attempt(Advance(at)) or script
    for at in _backward_labels(script):
        if at in script.program.buffers and _is_better_made_again(script.program, script.nest(at)):
            script = script.attempt(Inline(at)) or script
    return _in_parts(script)


def _with_shared_operands(script: Script) -> Script:
    """A layer's three gradients each compute its cotangent, one of them transposed. The first stores it for all."""
    for name in _backward_labels(script):
        program = script.program
        readers = program.readers([name])
        if not any(isinstance(step, Nest) and product_of(step) for step in readers):
            continue
        nest = script.nest(name)
        later = (step for step in program.readers(nest.reads, program.position(nest) + 1) if isinstance(step, Nest))
        for at in [program.label(step) for step in later if step.points == nest.points and step.reads == nest.reads]:
            reused = script.attempt(Reuse(at, name))
            if reused and isinstance(reused.nest(at).stmts[0].values[0], Load):
                script = reused.attempt(Inline(at)) or reused
    return script


def _backward_labels(script: Script) -> list[str]:
    program = script.program
    return [program.label(nest) for nest in program.nests if in_backward(program, nest)] if program.cotangents else []


def _streams(program: Program, nest: Nest) -> bool:
    """Whether it does no more work than a tensor has elements, unlike a product or a sliding window."""
    largest = max(program.buffers[name].numel for name in nest.reads | nest.writes if name in program.stored)
    return nest.points <= largest and not product_of(nest)


def _is_cheaper(program: Program, tensor: str) -> bool:
    """Whether it is an output, such as a residual sum, with fewer bytes than what it is made from."""
    sources = sum(use.nbytes for use in accesses(program, program.find(tensor)[0]) if not use.writes)
    return tensor in program.outputs and 1.25 * program.buffers[tensor].nbytes < sources


def _is_better_made_again(program: Program, nest: Nest) -> bool:
    """Whether a sum and the nest after it, which need a tensor, each need no more bytes to compute it."""
    stmt = nest.stmts[0]
    readers, makers = program.readers([stmt.name]), program.writers(nest.reads, start_of_backward(program))
    nests = [step for step in readers if isinstance(step, Nest) and _streams(program, step)]
    epilogue = any(isinstance(step, Nest) and not _streams(program, step) for step in makers)
    if epilogue or stmt.reducer or len(nests) < len(readers) or not any(each.stmts[0].reduces for each in nests):
        return False
    new = nest.reads - nests[-1].reads
    return sum(program.buffers[name].nbytes for name in new) <= 1.25 * program.buffers[stmt.name].nbytes


def _is_along_rows(program: Program, nest: Nest) -> bool:
    largest = accesses(program, nest)[0]
    return largest.densest in nest.carried(nest.stmts[0]) and largest.buffer.numel >= nest.points


def _in_parts(script: Script) -> Script:
    """Each part of the gradient of a tensor that was split is written by the nest that computes it."""
    for at in reversed(_backward_labels(script)):
        if at in script.program.buffers and len(script.program.writers(script.nest(at).reads)) > 1:
            script = script.attempt(Redirect(at)) or script
    for at in reversed(_backward_labels(script)):
        for move in Cut.proposals(script.program, script.nest(at)):
            cut = script.attempt(move) if len(move.points) < _MOST_PARTS else None
            if cut and at in cut.program.outputs and _sums(cut, at) != _sums(script, at) * (len(move.points) + 1):
                script = cut
                break
    return script


def _sums(script: Script, tensor: str) -> list[set[str]]:
    """Those that each writer of a tensor reads."""
    program = script.program
    made = (program.writers(step.reads) for step in program.writers([tensor]))
    summing = ([each for each in steps if isinstance(each, Nest) and each.stmts[0].reduces] for steps in made)
    return [{nest.stmts[0].name for nest in nests if in_backward(program, nest)} for nests in summing]


def join_norms(script: Script, accept: Accept) -> Script:
    """Sums along rows and down columns meet before a product's epilogue can take some of them."""

    def both_ways(before: Script, after: Script, at: str) -> bool:
        program, nest = after.program, after.nest(at)
        if not (table := walkable(program, nest)) or not table.held:
            return False
        # A norm across channels that come first has its own sums down the columns, and does better to keep those.
        readers = program.readers(stmt.name for stmt in table.sums)
        needed = any(isinstance(step, Nest) and step.points >= nest.points for step in readers)
        return not needed and accept(before, after, at)

    for at in _backward_labels(script):
        script = _joined(script, at, _neighbours, both_ways)
    return script


def share_passes(script: Script, accept: Accept) -> Script:
    """Offers each nest to the nearest earlier ones that read or write one of its large tensors."""
    for at in script.labels if script.program.cotangents else ():
        script = _joined(script, at, _neighbours, accept)
    return script


def _neighbours(program: Program, nest: Nest) -> Iterator[Nest]:
    uses, span = accesses(program, nest), (_start_of_pass(program, nest), program.position(nest))
    large = [use.load.name for use in uses if not use.writes and use.nbytes * 4 >= uses[0].nbytes]
    steps = sorted((*program.readers(large, *span), *program.writers(large, *span)), key=program.position)
    return (step for step in reversed(steps) if isinstance(step, Nest))


def _start_of_pass(program: Program, nest: Nest) -> int:
    return start_of_backward(program) if in_backward(program, nest) else 0


def share_launches(script: Script, accept: Accept) -> Script:
    """Small nests take in their followers, and then join others of their shape."""
    program = script.program
    small = [program.label(nest) for nest in program.nests if is_untiled(nest)]
    for at in small:
        if (fused := join(script, at)) and accept(script, fused, at):
            script = fused
    for place, at in enumerate(small):

        def partners(program: Program, nest: Nest, earlier: list[str] = small[:place]) -> Iterator[Nest]:
            others = (program.find(other)[0] for other in reversed(earlier[-4 * _NEAREST :]))
            shape = nest.volume(nest.parallel)
            return (other for other in others if other is not nest and other.volume(other.parallel) == shape)

        script = _joined(script, at, partners, accept)
    return script


def is_small(program: Program, nest: Nest) -> bool:
    return nest.points <= _SMALL and not product_of(nest) and (in_backward(program, nest) or not nest.parallel)


def is_untiled(nest: Nest) -> bool:
    return not nest.derived and all(loop.kind == "serial" for loop in nest.loops)


def _joined(
    script: Script,
    at: str,
    partners: Callable[[Program, Nest], Iterator[Nest]],
    accept: Accept,
) -> Script:
    program, nest = script.program, script.nest(at)
    others = dict.fromkeys(program.label(other) for other in partners(program, nest) if _streams(program, other))
    for other in [*others][: _NEAREST * _streams(program, nest)]:
        short = len(script.nest(other).stmts) + len(nest.stmts) <= MAX_STATEMENTS
        if short and (both := script.attempt(Join(at, other))) and accept(script, both, at):
            return _joined(both, at, partners, accept)
    return script

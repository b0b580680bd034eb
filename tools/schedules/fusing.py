"""Deciding what shares a kernel. Both back ends use these passes; each says which fused nests it can run well."""

from collections.abc import Callable

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Fuse, FuseSibling, Inline, Online, ShareLoads, Splice
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.moves.siblings import sibling_of
from hotloop.tools.schedules.bands import accesses
from hotloop.tools.schedules.script import Script

MAX_STATEMENTS = 32  # a longer nest saves little more traffic, and its time to build and compile grows as its square
_MOST_PARTS = 4  # each element of a spliced tensor computes them all

# Given the script before a fusion, the script after it, and the label of the consumer: keep it?
Accept = Callable[[Script, Script, str], bool]


def join(script: Script, at: str) -> Script | None:
    """With a nest fused into the one that it follows from, if it can be and that is not too long already."""
    producer = producer_of(script.program, script.nest(at))
    return script.attempt(Fuse(at)) if isinstance(producer, Nest) and len(producer.stmts) < MAX_STATEMENTS else None


def drop_copies(script: Script) -> Script:
    """Where a tensor is made only to be copied, the copy computes it instead."""
    for nest in list(script.program.nests):
        value = nest.stmts[0].values[0]
        if isinstance(value, Load) and not nest.stmts[0].reducer and len(script.program.readers([value.name])) == 1:
            script = script.attempt(Inline(value.name)) or script
    return script


def splice_shuffles(script: Script, may_inline_into: Callable[[Nest], bool]) -> Script:
    """A `cat` that only rearranges one tensor, as a rotary embedding's does, becomes a choice between loads.

    No nest can make an element where another is read, so that tensor is computed again at each load if that is cheap.
    """
    for name in dict.fromkeys(nest.stmts[0].name for nest in script.program.nests):
        program = script.program
        parts = [step for step in program.writers([name]) if isinstance(step, Nest) and step.reads]
        sources = {max(sorted(part.reads), key=lambda each: program.buffers[each].nbytes) for part in parts}
        if not (1 < len(parts) <= _MOST_PARTS and len(sources) == 1 and (spliced := script.attempt(Splice(name)))):
            continue
        script, (source,) = spliced.attempt(ShareLoads(name)) or spliced, sources
        for tensor in (name, source):
            readers = script.program.readers([tensor])
            takers = all(isinstance(step, Nest) and may_inline_into(step) for step in readers)
            if takers and (tensor == name or _is_light(script.program, tensor)):
                script = script.attempt(Inline(tensor)) or script
    return script


def _is_light(program: Program, tensor: str) -> bool:
    """Whether it is made from hardly more bytes than it has."""
    uses = (use for step in program.writers([tensor]) if isinstance(step, Nest) for use in accesses(program, step))
    return sum(use.nbytes for use in uses if not use.writes) <= 1.25 * program.buffers[tensor].nbytes


def make_online(script: Script) -> Script:
    """Softmax sums and variances take one pass over their input."""
    for at in script.labels:
        stmt = script.program.find(at)[1]
        if stmt.reducer == "sum" and len(stmt.reads) > 1 and any(load.index == stmt.index for load in stmt.loads):
            script = script.attempt(Fuse(at), Online(at)) or script
    return script


def fuse_forward(script: Script, accept: Accept) -> Script:
    """Offers each nest, in order, to the nest that it follows from."""
    for at in script.labels:
        fused = join(script, at)
        if fused and accept(script, fused, at):
            script = fused
    return script


def fuse_siblings(script: Script, accept: Accept) -> Script:
    """Offers each nest to an earlier one that reads the same large tensor, as a residual sum and its norm do."""
    for at in script.labels:
        program, nest = script.program, script.nest(at)
        uses = accesses(program, nest)
        for use in (use for use in uses if not use.writes and use.nbytes * 4 >= uses[0].nbytes):
            sibling = sibling_of(program, nest, use.load.name)
            short = sibling and len(sibling.stmts) + len(nest.stmts) <= MAX_STATEMENTS
            if short and (fused := script.attempt(FuseSibling(at, use.load.name))) and accept(script, fused, at):
                script = fused
                break
    return script


def inline_cheap(script: Script, may_inline_into: Callable[[Nest], bool]) -> Script:
    """Recomputes a stored elementwise result where reading its sources costs no more than reading it back."""
    for name in [stmt.name for nest in script.program.nests for stmt in nest.stmts if not stmt.reducer]:
        program = script.program
        if name not in program.stored:
            continue
        nest, stmt = program.find(name)
        readers = [other for other in program.readers([name]) if isinstance(other, Nest) and other is not nest]
        sources = sum(program.buffers[source].nbytes for source in stmt.reads)
        # A nest that does more than this one statement reads the sources either way.
        stored = program.buffers[name].nbytes * (1 + len(readers)) + sources * (len(nest.stmts) == 1)
        if not stmt.reads & nest.writes and sources * len(readers) < stored and all(map(may_inline_into, readers)):
            script = script.attempt(Inline(name)) or script
    return script

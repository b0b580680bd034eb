"""Deciding what shares a kernel. Both back ends use these passes; each says which fused nests it can run well."""

from collections.abc import Callable

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.program import Nest
from hotloop.tools.moves import Fuse, Inline, Online
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.schedules.script import Script

MAX_STATEMENTS = 32  # a longer nest saves little more traffic, and its time to build and compile grows as its square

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

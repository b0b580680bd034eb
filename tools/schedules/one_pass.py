"""Sums that softmaxes weigh, such as an entropy or a KL divergence, in one pass over rows too long to keep on chip."""

from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Fuse, Hoist, Inline
from hotloop.tools.schedules.fusing import Accept, make_online
from hotloop.tools.schedules.saving import choose_saved
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of

_LONG_ROW = 1 << 13


def applies(program: Program) -> bool:
    maxima = (nest for nest in program.nests if nest.stmts[0].reducer == "max")
    if not any(nest.volume(nest.carried(nest.stmts[0])) >= _LONG_ROW for nest in maxima):
        return False
    online = make_online(choose_saved(Script(program), {}))
    return hoisted(online, lambda *_: True) is not online


def hoisted(script: Script, accept: Accept) -> Script:
    for at in script.labels:
        nest = script.nest(at) if at in script.program.buffers else None
        if nest and len(nest.stmts) == 1 and nest.stmts[0].reducer == "sum" and not product_of(nest):
            long = [axis for axis in nest.ordered(nest.carried(nest.stmts[0])) if nest.extents[axis] >= _LONG_ROW]
            script = (long and _in_one_pass(script, at, long[-1], accept)) or script
    return script


def _in_one_pass(script: Script, at: str, axis: str, accept: Accept) -> Script | None:
    for name in sorted({load.name for load in script.nest(at).stmts[0].loads if axis in load.variables}):
        if len(script.program.readers([name])) == 1:
            script = script.attempt(Inline(name)) or script
    if not (apart := script.attempt(Hoist(at, axis))):
        return None
    # Hoist leaves a nest that joins its sums for each row, and perhaps a sum over the rows after that.
    nest = apart.nest(at)
    joining = apart.program.writers(nest.reads)[-1] if nest.stmts[0].reducer else nest
    assert isinstance(joining, Nest)
    row, fused = joining.stmts[0].name, apart
    while (more := fused.attempt(Fuse(row))) and _only_reduces(more.nest(row)):
        fused = more
    done = joining.reads <= fused.nest(row).writes.union(fused.program.inputs)
    return fused if done and accept(apart, fused, row) else None


def _only_reduces(nest: Nest) -> bool:
    """Whether all else that it does is once for each row."""
    return all(each.reduces or each.loops == nest.stmts[-1].loops for each in nest.stmts)

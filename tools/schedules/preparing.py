"""Chooses what to make from frozen weights beforehand, and what to leave for the kernels to fuse."""

from hotloop.tools.ir import frozen
from hotloop.tools.ir.nest import Nest
from hotloop.tools.moves import Prepare
from hotloop.tools.schedules.script import Script


def choose_prepared(script: Script) -> Script:
    """Whatever takes no more bytes than the weights that it stands for. So quantised weights stay packed."""
    program = script.program
    sources = {name: frozen.weights_of(program, name) for name in frozen.results(program)}
    for name, weights in sources.items():
        group = [other for other in sources if sources[other] & weights]
        before = frozenset[str]().union(*map(sources.__getitem__, group))
        kept, spared = (sum(program.buffers[each].nbytes for each in names) for names in (group, before))
        if group and kept <= spared and isinstance(program.writers([name])[-1], Nest):
            script = script.then(Prepare(name))
    return script

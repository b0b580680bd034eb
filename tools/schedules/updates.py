"""A program that mostly overwrites its arguments element by element, as an optimiser's step does.

Each group of arguments is read and written once, and on a GPU the groups share their launches.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import networkx

from hotloop.tools.ir.expr import Load, rewrite
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Inline, Together, Update
from hotloop.tools.moves.base import is_whole
from hotloop.tools.moves.update import new_contents
from hotloop.tools.schedules.script import Script, Strategy
from hotloop.tools.schedules.tensor_core import product_of

_FEW_SCALARS = 3  # that a number is made from, if each of its readers computes it again
_TILES = ((2048, 16), (1024, 8), (4096, 16), (512, 4))
_MANY = 8
_STRATEGY = Strategy(
    "update",
    "overwrite each group of arguments in one pass, and let the groups share launches",
    {"tile": (512, 1024, 2048, 4096), "per_thread": (4, 8, 16), "update": (1,)},
    tuple({"tile": tile, "per_thread": per_thread, "update": 1} for tile, per_thread in _TILES),
)


def strategies(program: Program) -> list[Strategy]:
    return [_STRATEGY] if applies(program) else []


def has_many(program: Program) -> bool:
    """Whether other strategies, with a launch or more for each argument, are not worth a try."""
    return len(program.writers(program.inputs)) >= _MANY and applies(program)


def applies(program: Program) -> bool:
    """Whether several arguments, with a third of all their bytes, are overwritten, and not in parts as a cache is."""
    changed = [name for name in program.inputs if program.writers([name])]
    share = sum(program.buffers[name].nbytes for name in changed) * 3
    if (
        program.sizes
        or program.cotangents
        or not changed[1:]
        or share < sum(program.buffers[x].nbytes for x in program.inputs)
    ):
        return False
    if not any(isinstance(step, Nest) and is_whole(program, step) for step in program.writers(changed)):
        return False
    sized = (nest for nest in program.nests if is_whole(program, nest))
    values = (
        rewrite(nest.stmts[0].values[0], lambda x: Load("", ()) if isinstance(x, Load) else None) for nest in sized
    )
    return not any(value.variables for value in values) and not any(map(product_of, program.nests))


def in_place(script: Script) -> Script:
    for name in [nest.stmts[0].name for nest in script.program.nests]:
        if _is_on_the_way(script.program, name):
            script = script.attempt(Inline(name)) or script
    # The largest go first, since they read counters that are overwritten too.
    for first, *others in sorted(_groups(script.program), key=lambda group: -script.program.buffers[group[0]].numel):
        script = script.attempt(Update(first, tuple(others))) or script
    return script


def _is_on_the_way(program: Program, tensor: str) -> bool:
    """Whether it is a step towards new contents, which its readers can compute at no cost in memory traffic."""
    if not program.written_once(tensor) or not is_whole(program, nest := program.find(tensor)[0]):
        return False
    buffer, readers = program.buffers[tensor], program.readers([tensor])
    if not all(isinstance(step, Nest) and step.writes.isdisjoint(program.inputs) for step in readers):
        return False
    if buffer.numel == 1:
        return len(nest.reads) <= _FEW_SCALARS
    return all(isinstance(step, Nest) and step.points == buffer.numel for step in readers)


def _groups(program: Program) -> Iterator[list[str]]:
    """Arguments of one shape are together if the new contents of two read the same tensor of that shape."""
    sources: dict[str, set[str]] = {}
    for name in program.inputs:
        with suppress(Illegal):
            reads, shape = new_contents(program, name)[0].reads, program.buffers[name].shape
            sources[name] = {name, *(each for each in reads if program.buffers[each].shape == shape)}
    graph = networkx.Graph((name, source) for name in sources for source in sources[name])
    places = {name: place for place, name in enumerate(sources)}
    return (
        sorted(filter(places.__contains__, each), key=places.__getitem__)
        for each in networkx.connected_components(graph)
    )


def in_few_launches(script: Script) -> Script:
    program = script.program
    runs = ([*run] for nested, run in itertools.groupby(program.steps, lambda step: isinstance(step, Nest)) if nested)
    ends = [(program.label(run[0]), program.label(run[-1])) for run in runs if run[1:]]  # type: ignore[arg-type]
    return script.then(*(Together(first, last) for first, last in ends))

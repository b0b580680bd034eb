"""Fuses nests that take runs of neighbouring elements together: those that pack bits, and complex products."""

from dataclasses import replace

from hotloop.tools.ir.expr import Op, walk
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.picks import picked_axes
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Unzip
from hotloop.tools.moves.fusion import producer_of
from hotloop.tools.schedules.fusing import Accept, drop_copies, fuse_forward
from hotloop.tools.schedules.script import Script, Strategy


def with_knob(program: Program, strategy: Strategy) -> Strategy:
    """The last of several seeds is for gathers, and loads the elements of each run singly."""
    start = drop_copies(Script(program))
    if _unzipped(start) is start and not any(map(_sums_fields, program.nests)):
        return strategy
    seeds = [{**seed, "unzip": int(not 0 < at == len(strategy.seeds) - 1)} for at, seed in enumerate(strategy.seeds)]
    return replace(strategy, space={**strategy.space, "unzip": (0, 1)}, seeds=tuple(seeds))


def _sums_fields(nest: Nest) -> bool:
    nodes = walk(*nest.stmts[0].values) if nest.stmts[0].reduces else ()
    return any(isinstance(node, Op) and node.name == "shl" for node in nodes)


def _unzipped(script: Script) -> Script:
    for at in script.labels:
        tried = (script.attempt(move) for move in Unzip.proposals(script.program, script.nest(at)))
        script = next(filter(None, tried), script)
    return script


def prepared(script: Script, accept: Accept) -> Script:
    """Fusions that cut an axis into runs are left for later. After that cut, a group's minimum and maximum would no
    longer share their loop."""

    def keeps_axes(before: Script, after: Script, at: str) -> bool:
        producer, nest = producer_of(before.program, before.nest(at)), after.nest(at)
        whole = isinstance(producer, Nest) and producer.extents.keys() <= nest.extents.keys()
        return whole and not picked_axes(nest) and accept(before, after, at)

    return fuse_forward(fuse_forward(_unzipped(script), keeps_axes), keeps_axes)

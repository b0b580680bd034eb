"""Pushes sums, means and average pools through the contractions that feed them."""

from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Distribute, Factor, Fuse
from hotloop.tools.schedules.script import Script


def push_sums(script: Script) -> Script:
    for at in script.labels:
        if script.program.find(at)[1].reducer != "sum":
            continue
        if not (pushed := script.attempt(Fuse(at), Distribute(at))):
            continue
        product = next(
            name for name in pushed.program.buffers if name not in script.program.buffers
        )  # the first new one
        nest = pushed.nest(product)
        distributed = len(pushed.moves)
        for loop in nest.ordered(nest.carried(nest.stmts[0])):
            pushed = pushed.attempt(Factor(product, loop)) or pushed
        if len(pushed.moves) > distributed:
            script = pushed
    return script


def applies(program: Program) -> bool:
    return bool(push_sums(Script(program)).moves)

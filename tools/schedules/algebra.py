"""Pushes sums, means and average pools through the contractions that feed them, and skips what a mask drops."""

from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Distribute, Factor, Fuse
from hotloop.tools.moves.masks import Skip
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of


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


def skip_masked(script: Script) -> Script:
    for at in script.labels:
        if product_of(script.nest(at)):
            script = script.attempt(Skip(at)) or script
    return script


def applies(program: Program) -> bool:
    start = Script(program)
    products = [nest for nest in program.nests if product_of(nest)]
    pairs = ((first, then) for first in products for then in program.nests if first.writes & then.reads)
    masked = (start.attempt(Fuse(program.label(then)), Skip(program.label(first))) for first, then in pairs)
    return bool(push_sums(start).moves) or any(masked)

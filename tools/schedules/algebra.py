"""Pushes sums, means and average pools through the contractions that feed them, and skips what a mask drops."""

from hotloop.tools.ir.program import Nest, Program, fresh
from hotloop.tools.moves import Distribute, Factor, Fuse, Skip
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of


def push_sums(script: Script) -> Script:
    for at in script.labels:
        if script.program.find(at)[1].reducer != "sum":
            continue
        if not (pushed := script.attempt(Fuse(at), Distribute(at))):
            continue
        product = fresh(f"{script.program.find(at)[1].name}_dot", script.program.buffers)
        nest, distributed = pushed.nest(product), pushed
        for loop in nest.ordered(nest.carried(nest.stmts[0])):
            pushed = pushed.attempt(Factor(product, loop)) or pushed
        if pushed is not distributed:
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
    pairs = ((first, then) for first in products for then in program.readers(first.writes) if isinstance(then, Nest))
    masked = (start.attempt(Fuse(program.label(then)), Skip(program.label(first))) for first, then in pairs)
    return push_sums(start) is not start or any(masked)

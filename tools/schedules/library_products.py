"""Gives a library the products that no epilogue would speed up. It is at least as fast, and splits long sums better."""

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.index import is_index, linear
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Accumulate, Alias, Copy, Layout, Library
from hotloop.tools.moves.library import terms_of
from hotloop.tools.schedules.backward import without_repeats
from hotloop.tools.schedules.fusing import drop_copies
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of

_REUSE = 512  # uses of each element of an operand, from which a copy costs little beside the product


def called(script: Script, fused: Program) -> Script:
    """`fused` is the program as it would be with every product ours."""
    nests = [nest for nest in fused.nests if product_of(nest)]
    bare = [nest.stmts[0].name for nest in nests if _most_terms(nest) == 1]
    for at in bare:
        script = _with_matrices(script, at)
    script = without_repeats(script)
    for at in bare:
        script = script.attempt(Library(at)) or script
    for nest in (nest for nest in nests if _most_terms(nest) > 1 and script.program.cotangents):
        moved = script.attempt(Library(nest.stmts[0].name))
        script = (moved and summed(drop_copies(moved), nest.stmts[-1].name)) or script
    return script


def _most_terms(nest: Nest) -> int:
    """Of a statement of the epilogue, or 0 if that does more than copy and add tensors."""
    sums = [terms_of(stmt.values[0]) for stmt in nest.stmts[1:]]
    plain = all(isinstance(term, Load) for terms in sums for term in terms)
    return max(map(len, sums), default=1) if plain and not any(stmt.reducer for stmt in nest.stmts[1:]) else 0


def summed(script: Script, at: str) -> Script | None:
    """Products add to one another and leave no kernel, as do the gradients of an input that several layers read."""
    before = len([*script.program.nests])
    while moved := script.attempt(Alias(at)) or script.attempt(Accumulate(at)):
        script = moved
    return script if len([*script.program.nests]) < before else None


def _with_matrices(script: Script, at: str) -> Script:
    """An argument that no strides make a matrix, as the cotangent of transposed heads, is first copied into one."""
    parts = product_of(script.nest(at))
    for load, others in zip(parts.operands, (parts.columns, parts.rows), strict=True) if parts else ():
        program, nest = script.program, script.nest(at)
        if not isinstance(load, Load) or load.name not in (*program.inputs, *program.cotangents):
            continue
        address = nest.address(load, program.buffers[load.name])
        split = is_index(address) and any(atom.children for atom in linear(address, nest.extents).terms)
        if split and len(load.variables) == 2 and nest.volume(others) >= _REUSE:
            copy, last = Copy(at, load.name), load.index[-1].variables
            order = sorted(range(len(load.index)), key=lambda dim: load.index[dim].variables == last)
            moved = script.attempt(copy, Layout(copy.name(program), tuple(order)))
            script = moved if moved and moved.attempt(Library(at)) else script
    return script

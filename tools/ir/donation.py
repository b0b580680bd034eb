"""When a library call or a kernel may write its result over an argument."""

import math
from collections.abc import Container

from hotloop.tools.ir.call import SPLIT_AXES, Call, Code
from hotloop.tools.ir.index import inside, offset
from hotloop.tools.ir.nest import Buffer, Nest, Stmt
from hotloop.tools.ir.passes import is_saved
from hotloop.tools.ir.program import Program

AS_MATRIX = "{}.flatten(0, -2)"


def donates(program: Program, call: Call) -> bool:
    """Whether the call adds a product to a whole temporary that nothing needs afterwards, under any name."""
    if call.op != "aten.addmm.default":
        return False
    first = call.arguments[0]
    name = first.operands[0] if isinstance(first, Code) and first.template == AS_MATRIX else first
    if not isinstance(name, str):
        return False
    start, result = program.buffers[name], program.buffers[call.targets[0]]
    if not (start.contiguous and len(start.shape) > 1 and start.numel == result.numel):
        return False
    again = call.tensors.count(name) > 1
    users = sorted(program.writers([name]) + program.readers([name]), key=program.position)
    viewed = any(isinstance(step, Call) and not step.allocates for step in users)
    return users[-1] is call and not (again or viewed or is_kept(program, name))


def is_kept(program: Program, tensor: str) -> bool:
    return tensor in program.inputs or tensor in program.outputs or is_saved(program, tensor)


def is_new_memory(program: Program, tensor: str) -> bool:
    """Whether it is no view, or one of all of a library's result that has no other name."""

    def allocates(call: Call) -> bool:
        if call.op != SPLIT_AXES:
            return call.allocates
        source = call.tensors[0]
        return len(program.readers([source])) == 1 and not is_kept(program, source) and is_new_memory(program, source)

    return all(allocates(step) for step in program.writers([tensor]) if isinstance(step, Call))


def heir_of(program: Program, nest: Nest, old: str, taken: Container[str]) -> Stmt | None:
    """A statement that writes each element after the nest's last look at the same place in the old tensor."""
    source = program.buffers[old]
    loads = {load for stmt in nest.stmts for load in stmt.loads if load.name == old}
    if not loads or any(inside(load.index, source.shape, nest.extents) for load in loads):
        return None
    places = {offset(load, source.strides, nest.extents) for load in loads}
    last = max(place for place, stmt in enumerate(nest.stmts) if old in stmt.reads)
    for stmt in nest.stmts[last:]:
        new = program.buffers[stmt.name]
        whole = not (stmt.reducer or stmt.scatter or stmt.when or inside(stmt.index, new.shape, nest.extents))
        fits = new == Buffer.dense(source.dtype, new.shape) and new.numel == source.numel and not source.varying
        owned = stmt.name in program.stored and program.written_once(stmt.name) and stmt.name not in taken
        if whole and fits and owned and places == {offset(stmt.store, new.strides, nest.extents)}:
            return stmt
    return None


def inherited(program: Program, nest: Nest) -> dict[str, str]:
    """Results that take the memory of a temporary which only their own statement still needs, each element for its own.

    That lowers the peak of a training step. It needs no change to a Triton kernel, whose pointers may be equal.
    """
    found: dict[str, str] = {}
    for old in sorted(nest.reads - nest.writes):
        readers = program.readers([old])
        viewed = any(isinstance(step, Call) and not step.allocates for step in readers)
        if viewed or is_kept(program, old) or readers[-1] is not nest or not is_new_memory(program, old):
            continue
        stmt = heir_of(program, nest, old, found)
        alike = stmt and program.buffers[stmt.name] == program.buffers[old]
        if not (stmt and alike and all(each is stmt for each in nest.stmts if old in each.reads)):
            continue
        if not _shared_by_warps(nest, stmt):
            found[stmt.name] = old
    return found


def _shared_by_warps(nest: Nest, stmt: Stmt) -> bool:
    """Whether several warps may each work out one element, and go on with it. One could store before another loads."""
    lanes = {loop.name for loop in nest.loops if loop.kind in ("lane", "dot")}
    tile = math.prod(1 << (nest.extents[lane] - 1).bit_length() for lane in lanes & stmt.loops)
    users = (each for each in nest.stmts if stmt.name in each.reads)
    return any(tile < 32 * nest.warps or lanes & each.loops - stmt.loops for each in users)

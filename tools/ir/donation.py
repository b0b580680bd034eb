"""When a library call may write its result over an argument."""

from hotloop.tools.ir.call import Call, Code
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
    kept = name in program.inputs or name in program.outputs or is_saved(program, name)
    return users[-1] is call and not (again or viewed or kept)

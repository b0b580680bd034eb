"""When a library call may write its result over an argument."""

import ast

from hotloop.tools.ir.call import Call
from hotloop.tools.ir.program import Program

AS_MATRIX = ".flatten(0, -2)"


def spends(program: Program, call: Call) -> bool:
    """Whether the call adds a product to a whole temporary that nothing needs afterwards, under any name."""
    if call.op != "aten.addmm.default":
        return False
    first, *others = call.positional
    name = ast.unparse(first).removesuffix(AS_MATRIX)
    start, result = program.buffers.get(name), program.buffers[call.targets[0]]
    if not (start and start.contiguous and len(start.shape) > 1 and start.numel == result.numel):
        return False
    again = any(isinstance(node, ast.Name) and node.id == name for other in others for node in ast.walk(other))
    users = [step for step in program.steps if name in step.reads | step.writes]
    viewed = any(isinstance(step, Call) and not step.allocates for step in users)
    return users[-1] is call and not (again or viewed or name in (*program.inputs, *program.outputs))

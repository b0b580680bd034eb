"""The two passes of a program that has a backward, and what the first saves for the second.

Its outputs are the forward's, their cotangents, and then gradients. One call between the passes reads the first and
writes the second: cotangent, _ = hotloop.cotangents.default([y, y2]), where y2 takes no cotangent.
"""

from hotloop.tools.ir.call import Call
from hotloop.tools.ir.program import Program, Step


def boundary(program: Program) -> Call | None:
    """The call between the passes."""
    found = program.writers(program.cotangents[:1])
    return found[0] if found and isinstance(found[0], Call) else None


def start_of_backward(program: Program) -> int:
    """The position of that call, or the number of steps."""
    call = boundary(program)
    return program.position(call) if call else len(program.steps)


def in_backward(program: Program, step: Step) -> bool:
    return program.position(step) > start_of_backward(program)


def is_saved(program: Program, tensor: str) -> bool:
    """Whether the backward reads it, and it is there before."""
    start = start_of_backward(program)
    return bool(program.readers([tensor], start + 1)) and not program.writers([tensor], start)


def saved(program: Program) -> tuple[str, ...]:
    steps = program.steps[start_of_backward(program) + 1 :]
    read = dict.fromkeys(name for step in steps for name in sorted(step.reads))
    return tuple(name for name in read if is_saved(program, name))


def gradients(program: Program) -> tuple[str, ...]:
    """Those that the backward computes."""
    call = boundary(program)
    return program.outputs[len(call.tensors) + len(program.cotangents) :] if call else ()

"""Hands the memory of dead temporaries to later ones. An allocation takes the host half as long as a launch."""

from collections.abc import Container, Sequence
from typing import Protocol

from hotloop.tools.ir.call import CONVOLUTION, Call
from hotloop.tools.ir.nest import Buffer
from hotloop.tools.ir.program import Program

LONG = 32  # steps; a shorter program gains too little
_SMALL = 1 << 20  # bytes that may wait for their next use for any time
_SOON = 4  # steps that a larger tensor may wait


class Uses(Protocol):
    @property
    def reads(self) -> frozenset[str]: ...

    @property
    def writes(self) -> frozenset[str]: ...


def only_kernels_use(program: Program, tensor: str) -> bool:
    """A kernel takes a bare pointer, so then its shape does not matter."""
    return tensor not in program.outputs and not any(isinstance(step, Call) for step in program.readers([tensor]))


def handed_on(program: Program, steps: Sequence[Uses], kept: Container[str]) -> dict[str, str]:
    """For each tensor that needs no allocation, the one whose memory it takes."""
    if len(steps) < LONG or program.sizes or program.cotangents:
        return {}
    last = {name: place for place, step in enumerate(steps) for name in step.reads | step.writes}
    memory: dict[str, Buffer] = {}  # of each tensor that has no other name, as it was allocated
    dead: dict[str, int] = {}  # since which step
    found: dict[str, str] = {}
    for place, step in enumerate(steps):
        dead = {name: since for name, since in dead.items() if memory[name].nbytes <= _SMALL or place - since <= _SOON}
        for name in sorted(step.writes):
            if name in kept or name in memory or name not in program.stored or not _is_private(program, name):
                continue
            memory[name] = wanted = program.buffers[name]
            loose = only_kernels_use(program, name)
            suitable = (old for old in dead if memory[old] == wanted or (loose and _holds(memory[old], wanted)))
            if not isinstance(step, Call) and (old := min(suitable, key=lambda x: memory[x].nbytes, default=None)):
                found[name], memory[name] = old, memory[old]
                del dead[old]
        dead |= {name: place for name in sorted(step.reads | step.writes) if name in memory and last[name] == place}
    return found


def _is_private(program: Program, tensor: str) -> bool:
    """Any call but a convolution may give a view of it, or be given one."""
    users = (*program.writers([tensor]), *program.readers([tensor]))
    return all(step.op == CONVOLUTION for step in users if isinstance(step, Call))


def _holds(old: Buffer, new: Buffer) -> bool:
    return old.dtype == new.dtype and _span(new) <= _span(old) <= max(2 * _span(new), _SMALL // old.itemsize)


def _span(buffer: Buffer) -> int:
    """In elements, with any gaps."""
    return 1 + sum((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))

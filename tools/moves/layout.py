"""Moves that change how a tensor lies in memory, or a tile in the threads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from hotloop.tools.ir.call import CONVOLUTION, CONVOLUTION_BACKWARD, SPLIT_AXES, Call
from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import HELD, INTERLEAVED, Buffer, Illegal, Nest, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.base import Move, elementwise


@dataclass(frozen=True)
class Layout(Move):
    """A temporary's dimensions lie in memory in this order, outermost first. (0, 2, 3, 1) is channels-last.

    Each run of the innermost starts at a multiple of `align` elements.
    """

    order: tuple[int, ...]
    align: int = 1

    def apply(self, program: Program) -> Program:
        writers = program.writers([self.at])
        if not writers or self.at in program.inputs or self.at in program.outputs:
            raise Illegal(f"{self.at} is not a temporary, so its strides are fixed; copy it first")
        buffer = program.buffers[self.at]
        if sorted(self.order) != list(range(len(buffer.shape))):
            raise Illegal(f"name each of the {len(buffer.shape)} dimensions of {self.at} once, counting from 0")
        for step in (*writers, *program.readers([self.at])):
            if isinstance(step, Call) and not _takes_any_strides(step, self.at):
                raise Illegal(f"{step.op} needs {self.at} as it lies")
        if self.align not in ((1,) if buffer.varying else (1, 2, 4, 8, 16)):
            raise Illegal("align is a power of two up to 16, and 1 for a tensor with run-time sizes")
        sizes = [buffer.shape[dim] for dim in self.order]
        sizes[-1:] = (-(-size // self.align) * self.align for size in sizes[-1:])
        strides = tuple(math.prod(sizes[self.order.index(dim) + 1 :]) for dim in range(len(sizes)))
        return program.swap(writers[0], writers[0], buffers={self.at: replace(buffer, strides=strides)})

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(name, tuple(reversed(range(len(stmt.index))))) for name, stmt in nest.writers.items())


def _takes_any_strides(call: Call, tensor: str) -> bool:
    """An argument that is written as a view of the tensor has its strides built in."""
    flexible = call.op in (CONVOLUTION, CONVOLUTION_BACKWARD, SPLIT_AXES)
    return flexible and call.tensors.count(tensor) == call.arguments.count(tensor)


@dataclass(frozen=True)
class Copy(Move):
    """A nest reads a copy of `tensor`, which is made just before it and can then take another layout."""

    tensor: str

    def name(self, program: Program) -> str:
        return fresh(f"{self.tensor}_copy", program.buffers)

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        if self.tensor not in nest.reads - nest.writes or nest.persist:
            raise Illegal(f"{self.at} must read {self.tensor} from memory, in a kernel of its own")
        name, buffer = self.name(program), program.buffers[self.tensor]
        copy = elementwise(name, buffer, lambda index: Load(self.tensor, index))
        buffers = {name: Buffer.dense(buffer.dtype, buffer.actual_shape)}
        return program.swap(nest, copy, renamed(nest, {self.tensor: name}), buffers=buffers)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), tensor) for tensor in sorted(nest.reads))


@dataclass(frozen=True)
class Interleave(Move):
    """Neighbouring threads take neighbouring elements of a lane, where Triton would give each a vector of them.

    One aligned access makes Triton choose vectors for the whole tile. Each unaligned or strided load, as a sliding
    window has, then takes one element of every thread's vector, and a warp touches several times as many lines.
    """

    loop: str

    hint: ClassVar[str] = INTERLEAVED

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        loop = nest.loop(self.loop)
        if loop.kind != "lane" or loop.option or any(each.kind == "dot" for each in nest.loops):
            raise Illegal(f"{self.loop} must be a lane that is taken whole, in a nest without a dot")
        return program.swap(nest, nest.with_loop(replace(loop, option=self.hint)))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), loop.name) for loop in nest.loops if loop.kind == "lane")


@dataclass(frozen=True)
class Hold(Interleave):
    """Each thread holds all elements of a lane, where Triton would spread them over threads. Steps along it then need
    no shuffle."""

    hint: ClassVar[str] = HELD

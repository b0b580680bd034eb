"""Moves that choose how a GPU carries out a tiled nest. Other back ends ignore them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.boxes import box, stacked
from hotloop.tools.ir.call import COTANGENTS, SLICE, SPLIT_AXES, Call
from hotloop.tools.ir.contraction import split_epilogue
from hotloop.tools.ir.expr import Op, walk
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.base import Move

APPROXIMATED = ("exp", "sigmoid", "tanh", "erf")


def _alone(program: Program, at: str) -> Nest:
    nest, _ = program.find(at)
    if nest.persist:
        raise Illegal(f"{at} is part of a megakernel")
    return nest


@dataclass(frozen=True)
class Tma(Move):
    """Tiles of these tensors are copied by the tensor memory accelerator, which Hopper and later GPUs have.

    A tile must be a box of two lanes, in a view whose last stride is 1 and whose others are multiples of 16 bytes.
    """

    tensors: tuple[str, ...]

    def apply(self, program: Program) -> Program:
        nest = _alone(program, self.at)
        if not self.tensors or not set(self.tensors) <= set(boxed(program, nest)):
            raise Illegal(
                f"the tensors with aligned boxes of two lanes are: {', '.join(boxed(program, nest)) or 'none'}"
            )
        return program.swap(nest, replace(nest, tma=tuple(dict.fromkeys(self.tensors))))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        yield cls(program.label(nest), boxed(program, nest))


def boxed(program: Program, nest: Nest) -> tuple[str, ...]:
    """The tensors that `Tma` takes. What a PyTorch call returns may be a view that starts anywhere."""
    loads = [load for stmt in nest.stmts for load in stmt.loads if load.name not in nest.writers]
    direct = (stmt for stmt in nest.stmts if not (stmt.scatter or stmt.name in stmt.reads))
    stores = [stmt.store for stmt in direct if stmt.name in program.stored]
    names = (each.name for each in (*loads, *stores) if box(nest, each, program.buffers[each.name]))
    return tuple(name for name in dict.fromkeys(names) if _starts_aligned(program, name))


def _starts_aligned(program: Program, tensor: str) -> bool:
    def aligned(call: Call) -> bool:
        match call.arguments:
            case (str(source), int(axis), int(start), _) if call.op == SLICE:
                skipped = start * program.buffers[source].strides[axis] * program.buffers[source].itemsize
                return skipped % 16 == 0 and _starts_aligned(program, source)
        viewed = call.op == SPLIT_AXES and _starts_aligned(program, call.tensors[0])
        return viewed or call.allocates or call.op == COTANGENTS

    return all(aligned(step) for step in program.writers([tensor]) if isinstance(step, Call))


@dataclass(frozen=True)
class GridStride(Move):
    """This many programs walk the whole grid, and each loads for its next tile while it finishes the last."""

    programs: int

    def apply(self, program: Program) -> Program:
        nest = _alone(program, self.at)
        if not 0 < self.programs < nest.tiles:
            raise Illegal(f"the grid has {nest.tiles} tiles; take at least one program, and fewer than that")
        return program.swap(nest, replace(nest, programs=self.programs))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        yield cls(program.label(nest), 2)


@dataclass(frozen=True)
class SplitEpilogue(Move):
    """What follows a nest's first product takes a lane in 2 or 4 parts, one after the other. That needs fewer
    registers, and less shared memory for the stores."""

    loop: str
    parts: int = 2

    def apply(self, program: Program) -> Program:
        nest = _alone(program, self.at)
        split = nest.with_loop(replace(nest.loop(self.loop), option=self.parts))
        split_epilogue(split)
        return program.swap(nest, split)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), loop.name) for loop in nest.loops if loop.kind == "lane")


@dataclass(frozen=True)
class Stack(Move):
    """Two products of one operand, as a gated layer has, run as one dot that is twice as wide. TMA copies a tile of
    both weights as one box, wherever they lie."""

    def apply(self, program: Program) -> Program:
        nest = _alone(program, self.at)
        stacked(program, nest)
        return program.swap(nest, replace(nest, stacked=True))


@dataclass(frozen=True)
class Approximate(Move):
    """exp, sigmoid, tanh and erf take cheap forms that suit 16-bit values, and constant factors are multiplied out.

    exp and sigmoid stay within a few float32 ulps. tanh errs by up to 2**-11 of its value, and erf by 7.4e-5 more.
    """

    def apply(self, program: Program) -> Program:
        nest = _alone(program, self.at)
        nodes = walk(*(value for stmt in nest.stmts for value in stmt.values))
        if not any(isinstance(node, Op) and node.name in APPROXIMATED for node in nodes):
            raise Illegal(f"the nest of {self.at} has none of {', '.join(APPROXIMATED)}")
        if not any(program.buffers[name].dtype in ("f16", "bf16") for name in nest.reads | nest.writes):
            raise Illegal(f"the nest of {self.at} has no 16-bit tensor, so it needs accurate functions")
        return program.swap(nest, replace(nest, approximate=True))

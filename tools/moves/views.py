"""A move that takes a view in place of a copy."""

from dataclasses import dataclass
from typing import ClassVar

from hotloop.tools.ir.call import SPLIT_AXES, Call, as_strided
from hotloop.tools.ir.donation import is_kept, is_new_memory
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.index import inside, offset
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import size_operand
from hotloop.tools.moves.base import Move, is_whole


@dataclass(frozen=True)
class Alias(Move):
    """t = mm(a, b); y[i, j, n] = t[i * 8 + j, n]  ->  y = t.view(-1, 8, N), where nothing else reads t

    y may also be a transposed view, as the heads of attention are.
    """

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        load, new = stmt.values[0], program.buffers[stmt.name]
        if not (isinstance(load, Load) and is_whole(program, nest) and program.written_once(stmt.name)):
            raise Illegal(f"{self.at} is not a copy")
        old, sources = program.buffers[load.name], program.writers([load.name])
        called = [isinstance(each, Call) for each in sources] == [True] and is_new_memory(program, load.name)
        if not called or len(program.readers([load.name])) > 1 or is_kept(program, load.name):
            raise Illegal(f"{load.name} must be a library's result in the same pass, which only {self.at} reads")
        viewable = old.contiguous and (new.contiguous or not program.sizes)
        alike = viewable and (old.dtype, old.numel) == (new.dtype, new.numel)
        places = {offset(load, old.actual_strides, nest.extents), offset(stmt.store, new.actual_strides, nest.extents)}
        if not alike or len(places) > 1 or inside(load.index, old.shape, nest.extents):
            raise Illegal(f"{self.at} does not lie in memory as {load.name} does")
        shape = tuple(map(size_operand, new.actual_shape))
        source = load.name if new.contiguous else as_strided(load.name, new.shape, new.strides, 0)
        return program.swap(nest, Call((stmt.name,), SPLIT_AXES, (source, shape)))

"""A move that changes what a forward pass saves for its backward."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.passes import is_saved, start_of_backward
from hotloop.tools.ir.program import Illegal, Nest, Program
from hotloop.tools.moves.base import Move
from hotloop.tools.moves.fusion import made_again


@dataclass(frozen=True)
class Rematerialize(Move):
    """The backward pass computes a tensor again, as `at`_again, so what that is made from is saved in its place."""

    def apply(self, program: Program) -> Program:
        if not (is_saved(program, self.at) and program.written_once(self.at)):
            raise Illegal(f"one nest of a forward pass must write {self.at}, and its backward must read it")
        first, *others = program.readers([self.at], start_of_backward(program) + 1)
        program, name = made_again(program, self.at, first)
        for reader in (first, *others):
            names = {self.at: name}
            program = program.swap(
                reader, renamed(reader, names) if isinstance(reader, Nest) else reader.renamed(names)
            )
        return program.pruned([self.at])

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return map(cls, sorted(nest.writes))

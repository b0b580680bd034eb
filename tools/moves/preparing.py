"""A move that keeps work on frozen weights out of the kernels that run at every call."""

from dataclasses import dataclass, replace
from typing import ClassVar

from hotloop.tools.ir import frozen
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.expr import Expr, Load, rewrite
from hotloop.tools.ir.nest import Illegal, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.base import Move


@dataclass(frozen=True)
class Prepare(Move):
    """Other steps read a tensor that depends on frozen weights alone through an alias, so none fuses its making."""

    for_frozen: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        made = frozen.prepared(program)
        readers = [step for step in program.readers([self.at]) if made.isdisjoint(step.writes)]
        if self.at not in made or not readers:
            raise Illegal(f"{self.at} must depend on frozen weights alone, and be read by a step that does not")
        name, last = fresh(f"{self.at}_kept", program.buffers), program.writers([self.at])[-1]

        def aliased(node: Expr) -> Expr | None:
            if isinstance(node, Load) and node.name == self.at:
                return Load(name, tuple(rewrite(at, aliased) for at in node.index))
            return None

        alias = Call((name,), "aten.alias.default", (self.at,))
        program = program.swap(last, last, alias, buffers={name: program.buffers[self.at]})
        for step in readers:
            if isinstance(step, Call):
                program = program.swap(step, step.renamed({self.at: name}))
            else:
                stmts = tuple(stmt.map(lambda expr: rewrite(expr, aliased)) for stmt in step.stmts)
                program = program.swap(step, replace(step, stmts=stmts))
        return program

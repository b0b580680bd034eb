"""A move on recurrences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir import recurrence
from hotloop.tools.ir.expr import Expr, Load, Var, all_of, op, rewrite, substitute, where
from hotloop.tools.ir.index import bounds, inside
from hotloop.tools.ir.nest import Buffer, Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, covers, require_fixed_sizes, require_untiled

_MOST_STEPS = 4  # that are proposed


@dataclass(frozen=True)
class Delay(Move):
    """h[t] recur= f(t); y[j] = where(j < 1, first, h[j - 1])  ->  h[t] recur= where(t >= 1, f(t - 1), previous(0)), ...

    A recurrence starts with idle steps. A reader that takes a loop's first steps from elsewhere can then join it.
    """

    steps: int

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "delay")
        require_fixed_sizes(program, "be delayed")
        alone = stmt.reducer == recurrence.RECUR and len(nest.stmts) == 1 and covers(program, nest, stmt.store)
        if not alone or stmt.when or self.steps < 1 or stmt.index[0] != Var(str(stmt.along)):
            raise Illegal(
                f"{self.at} must be a recurrence along its first axis, alone in its nest; delay it by 1 or more"
            )
        readers = [step for step in program.readers(stmt.targets) if isinstance(step, Nest)]
        private = all(program.written_once(name) and name not in program.outputs for name in stmt.targets)
        if not private or len(readers) < len(program.readers(stmt.targets)):
            raise Illegal(f"{self.at} is a result, or a call needs it")
        loop, count = nest.loop(str(stmt.along)), len(stmt.targets)
        moved = (substitute(value, {loop.name: Var(loop.name) - self.steps}) for value in stmt.values[:count])
        begun = op("ge", Var(loop.name), self.steps)
        values = (*(where(begun, x, recurrence.previous(at)) for at, x in enumerate(moved)), *stmt.values[count:])
        longer = replace(
            nest.with_loop(replace(loop, extent=loop.extent + self.steps)), stmts=(replace(stmt, values=values),)
        )
        shape = (loop.extent + self.steps, *program.buffers[stmt.name].shape[1:])
        buffers = {name: Buffer.dense(program.buffers[name].dtype, shape) for name in stmt.targets}
        program = program.swap(nest, check(longer.simplified()), buffers=buffers)
        for reader in readers:
            program = program.swap(reader, self._reading_later(reader, buffers))
        return program

    def _reading_later(self, reader: Nest, buffers: dict[str, Buffer]) -> Nest:
        def later(node: Expr) -> Expr | None:
            if not (isinstance(node, Load) and node.name in buffers):
                return None
            step, *others = (rewrite(position, later) for position in node.index)
            within = all_of(inside([step], [buffers[node.name].shape[0] - self.steps], reader.extents))
            return where(within, Load(node.name, (step + self.steps, *others)), buffers[node.name].zero)

        return replace(reader, stmts=tuple(each.map(lambda x: rewrite(x, later)) for each in reader.stmts)).simplified()

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        """By as many steps as a reader reaches before the first."""
        for stmt in (stmt for stmt in nest.stmts if stmt.reducer == recurrence.RECUR):
            readers = (step for step in program.readers(stmt.targets) if isinstance(step, Nest))
            loads = ((x, load) for x in readers for each in x.stmts for load in each.loads if load.name in stmt.targets)
            least = min((bounds(load.index[0], reader.extents)[0] for reader, load in loads if load.index), default=0)
            if -_MOST_STEPS <= least < 0:
                yield cls(stmt.name, -int(least))

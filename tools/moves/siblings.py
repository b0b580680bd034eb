"""A move that lets two nests share one pass over what both read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.program import Illegal, Nest, Program, Stmt
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import align
from hotloop.tools.moves.base import Move, require_untiled
from hotloop.tools.moves.fusion import joined


def sibling_of(program: Program, nest: Nest, tensor: str) -> Nest | None:
    """The last nest before this one that reads the tensor too."""
    earlier = program.readers([tensor], stop=program.position(nest))
    return next((step for step in reversed(earlier) if isinstance(step, Nest)), None)


@dataclass(frozen=True)
class FuseSibling(Move):
    """s[i] += f(x[i, k]); y[i, j] = g(x[i, j])  ->  one nest, in which y[i, k] = g(x[i, k])

    A nest joins the last nest before it that reads `tensor` too, and their loops line up on that tensor.
    """

    tensor: str

    def apply(self, program: Program) -> Program:
        second, _ = program.find(self.at)
        first = sibling_of(program, second, self.tensor)
        if first is None or self.tensor not in second.reads:
            raise Illegal(f"{self.at} and a nest before it must both read {self.tensor}")
        require_untiled(first, "fuse")
        require_untiled(second, "fuse")
        if self.tensor in second.writes or not first.writes.isdisjoint(second.reads):
            raise Illegal(f"{self.at} depends on the nest before it, or changes {self.tensor}; use Fuse")
        stmt, load = max(_loads(first, self.tensor), key=lambda pair: len(pair[1].variables))
        if not all(map(is_index, load.index)):
            raise Illegal(f"{stmt.name} reads {self.tensor} at positions from data, so the nests cannot share loops")

        # The loops line up as they would if the first nest wrote the tensor where it reads it.
        source = Stmt((self.tensor,), load.index, (load,), stmt.loops)
        both = align(replace(first, stmts=(source, *first.stmts)), second)
        both = replace(both, stmts=both.stmts[1:])
        for old, new in zip((*first.stmts, *second.stmts), both.stmts, strict=True):
            own = first if old in first.stmts else second
            if both.volume(new.loops) != own.volume(old.loops) or not _same_points(old, new):
                raise Illegal(f"{self.at} and {stmt.name} read different parts of {self.tensor}")
        return joined(program, first, second, check(both))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), tensor) for tensor in sorted(nest.reads))


def _loads(nest: Nest, tensor: str) -> list[tuple[Stmt, Load]]:
    return [(stmt, load) for stmt in nest.stmts for load in stmt.loads if load.name == tensor]


def _same_points(old: Stmt, new: Stmt) -> bool:
    """Aligning adds a condition wherever the new loops reach past the old. One that never holds is a constant."""
    return len(new.when) == len(old.when) and all(each.variables or each.loads or each.sizes for each in new.when)

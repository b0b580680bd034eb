"""A move that lets a growing concatenation stay in one tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.index import inside
from hotloop.tools.ir.levels import box, meet
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.base import Move, covers, is_assignment, require_fixed_sizes, require_untiled


@dataclass(frozen=True)
class Embed(Move):
    """t = cat(a, b); y = cat(a, b, c)  ->  a and b are written into y alone, which is read in place of t

    y may also start with a copy of t, as in cat(t, c).
    """

    host: str

    def apply(self, program: Program) -> Program:
        require_fixed_sizes(program, "embed a tensor")
        parts, hosts = _parts(program, self.at), _parts(program, self.host)
        small, large = program.buffers[self.at], program.buffers[self.host]
        sizes = [*zip(small.shape, large.shape, strict=False)]
        fits = (small.dtype, len(small.shape)) == (large.dtype, len(large.shape)) and all(a <= b for a, b in sizes)
        if not fits or self.at in (self.host, *program.outputs):
            raise Illegal(f"{self.at} must be a temporary that fits into {self.host}")
        spare = self._twins(program, parts, hosts)
        if any(meet(*pair) for pair in combinations((box(nest, nest.stmts[0]) for nest in hosts), 2)):
            raise Illegal(f"the parts of {self.host} overlap")
        for nest in spare:
            program = program.swap(nest)
        shorter = [dim for dim, (a, b) in enumerate(sizes) if a < b]
        for step in {id(each): each for each in (*parts, *program.readers([self.at]))}.values():
            if not isinstance(step, Nest) or self.host in step.reads | step.writes:
                raise Illegal(f"only nests that do not use {self.host} may use {self.at}")
            uses = [each for stmt in step.stmts for each in (*stmt.loads, stmt.store) if each.name == self.at]
            if any(inside([use.index[dim]], [small.shape[dim]], step.extents) for use in uses for dim in shorter):
                raise Illegal(f"{step.stmts[0].name} may reach past the end of {self.at}")
            program = program.swap(step, renamed(step, {self.at: self.host}))
        return program.pruned([self.at])

    def _twins(self, program: Program, parts: list[Nest], hosts: list[Nest]) -> list[Nest]:
        """The host's parts that write what this tensor holds."""
        later = [nest for nest in hosts if program.position(nest) > program.position(parts[-1])]
        for nest, stmt in ((nest, nest.stmts[0]) for nest in later):
            if stmt.values[0] == (source := Load(self.at, stmt.index)) and covers(program, nest, source):
                return [nest]
        by_text = {(nest.loops, replace(nest.stmts[0], targets=(self.at,))): nest for nest in later}
        twins = []
        for part in parts:
            twin = by_text.pop((part.loops, part.stmts[0]), None)
            if not twin or program.writers(part.reads, program.position(part), program.position(twin)):
                raise Illegal(f"{self.host} must start with the parts of {self.at}, or with a copy of it")
            twins.append(twin)
        return twins

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        later = program.readers(nest.reads | nest.writes, program.position(nest) + 1)
        return (cls(nest.stmts[0].name, step.stmts[0].name) for step in later if isinstance(step, Nest))


def _parts(program: Program, tensor: str) -> list[Nest]:
    steps = program.writers([tensor])
    nests = [step for step in steps if isinstance(step, Nest) and is_assignment(step)]
    if not nests or len(nests) < len(steps) or tensor in program.inputs:
        raise Illegal(f"{tensor} must be made by plain assignments alone")
    for nest in nests:
        require_untiled(nest, "embed")
    return nests

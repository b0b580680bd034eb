"""Moves that let two nests share one pass over what both read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from hotloop.tools.ir.expr import Expr, Load, Var, substitute, walk
from hotloop.tools.ir.index import is_digit, is_index, simplify
from hotloop.tools.ir.nest import Illegal, Nest, Stmt
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.steps import ASSERTION
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.align import align, paired
from hotloop.tools.moves.base import Move, require_untiled
from hotloop.tools.moves.fusion import fused, joined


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
        return joined(program, first, second, _lined_up(first, second, self.tensor))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), tensor) for tensor in sorted(nest.reads))


@dataclass(frozen=True)
class Join(Move):
    """A nest joins any earlier one, and the nests between them that it needs move ahead of both.

    Their loops line up on what one reads from the other, or else on a tensor that both read at all of their points.
    Without either, they pair their parallel axes, and so share only their launch. Two that read `tensor`, and
    nothing of each other's, line up on that.
    """

    other: str
    tensor: str = ""

    def apply(self, program: Program) -> Program:
        (first, _), (second, _) = program.find(self.other), program.find(self.at)
        if program.position(first) >= program.position(second):
            raise Illegal(f"an earlier nest than that of {self.at} must write {self.other}")
        require_untiled(first, "fuse")
        require_untiled(second, "fuse")
        shared = sorted(first.reads & second.reads, key=lambda name: (-program.buffers[name].nbytes, name))
        whole = (name for name in shared if _reads_throughout(first, name) and _reads_throughout(second, name))
        if not second.writes.isdisjoint(first.reads | first.writes):
            raise Illegal(f"{self.at} overwrites what the nest of {self.other} uses")
        if self.tensor:
            if self.tensor not in shared or first.writes & second.reads:
                raise Illegal(f"{self.at} and {self.other} must both read {self.tensor}, and be independent")
            both = _lined_up(first, second, self.tensor)
        elif first.writes & second.reads:
            both = fused(program, first, second, pair=True)
        elif tensor := next(whole, None):
            plain = not any(is_digit(node) for _, load in _loads(first, tensor) for node in walk(*load.index))
            both = _lined_up(first, second, tensor) if plain else _lined_up(second, first, tensor)
        else:
            both = _side_by_side(first, second)
        return joined(_made_way(program, first, second), first, second, both)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        users = (*program.writers(nest.reads), *program.readers(nest.reads))
        others = dict.fromkeys(program.label(step) for step in users if isinstance(step, Nest) and step is not nest)
        return (cls(program.label(nest), other) for other in others)


def _made_way(program: Program, first: Nest, second: Nest) -> Program:
    """With the nests between the two that the second needs put before the first, if they all can be."""
    start, needed, waiting = program.position(first), dict[int, Step](), list[Step]([second])
    while waiting:
        step = waiting.pop()
        span = start, program.position(step)
        for other in (*program.writers(step.reads | step.writes, *span), *program.readers(step.writes, *span)):
            if other is first and step is second:
                continue
            if other is first or not isinstance(other, Nest):
                return program
            if program.position(other) not in needed:
                needed[program.position(other)] = other
                waiting.append(other)
    same_pass = in_backward(program, first) == in_backward(program, second)
    if not (needed and same_pass) or program.writers([ASSERTION], start, program.position(second)):
        return program
    for step in needed.values():
        program = program.swap(step)
    return program.swap(first, *(needed[place] for place in sorted(needed)), first)


def _lined_up(first: Nest, second: Nest, tensor: str) -> Nest:
    """The loops line up as they would if the first nest wrote the tensor where it reads it."""
    stmt, load = max(_loads(first, tensor), key=lambda pair: len(pair[1].variables))
    if not all(map(is_index, load.index)):
        raise Illegal(f"{stmt.name} reads {tensor} at positions from data, so the nests cannot share loops")
    source = Stmt((tensor,), load.index, (load,), stmt.loops)
    try:
        both = align(replace(first, stmts=(source, *first.stmts)), second)
        both = replace(both, stmts=both.stmts[1:])
    except Illegal:
        if not (axes := _renaming(first, load, second)):
            raise
        both = paired(first, second, axes, pair=True)
    for old, new in zip((*first.stmts, *second.stmts), both.stmts, strict=True):
        own = first if old in first.stmts else second
        if both.volume(new.loops) != own.volume(old.loops) or not _same_points(old, new):
            raise Illegal(f"{second.stmts[0].name} and {stmt.name} read different parts of {tensor}")
    return check(both)


def _renaming(first: Nest, load: Load, second: Nest) -> dict[str, Expr] | None:
    """The second nest's axes for the first's, if it reads the same elements by the same index, however tangled."""
    own = first.ordered(load.variables)
    for _, other in _loads(second, load.name):
        for names in permutations(sorted(other.variables)) if len(other.variables) == len(own) <= 4 else ():
            axes: dict[str, Expr] = dict(zip(own, map(Var, names), strict=True))
            alike = [first.extents[axis] for axis in own] == [second.extents[axis] for axis in names]
            if alike and simplify(substitute(load, axes), second.extents) == other:
                return axes
    return None


def _side_by_side(first: Nest, second: Nest) -> Nest:
    mine, theirs = (sorted(nest.parallel, key=nest.extents.__getitem__) for nest in (first, second))
    if [first.extents[axis] for axis in mine] != [second.extents[axis] for axis in theirs]:
        raise Illegal(f"{first.stmts[0].name} and {second.stmts[0].name} share no tensor, and differ in shape")
    alike = sorted(first.extents.values()) == sorted(second.extents.values())
    return check(paired(first, second, dict(zip(mine, map(Var, theirs), strict=True)), alike))


def _reads_throughout(nest: Nest, tensor: str) -> bool:
    return any(nest.volume(load.variables) == nest.points for _, load in _loads(nest, tensor))


def _loads(nest: Nest, tensor: str) -> list[tuple[Stmt, Load]]:
    return [(stmt, load) for stmt in nest.stmts for load in stmt.loads if load.name == tensor]


def _same_points(old: Stmt, new: Stmt) -> bool:
    """Aligning adds a condition wherever the new loops reach past the old. One that never holds is a constant."""
    return len(new.when) == len(old.when) and all(each.variables or each.loads or each.sizes for each in new.when)

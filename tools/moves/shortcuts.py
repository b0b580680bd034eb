"""Moves that take a step out of a chain of small dependent kernels, as in a decode step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.expr import Expr, Load, Op, Var, all_of, rewrite, substitute, variables, where
from hotloop.tools.ir.index import bounds, inside, linear, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.steps import ASSERTION
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import (
    Move,
    covers,
    elementwise,
    is_assignment,
    is_whole,
    require_fixed_sizes,
    require_untiled,
)


@dataclass(frozen=True)
class InPlace(Move):
    """t[i] = where(c, v, x[i]); ...; x[i] = t[i]  ->  x[i] = v when c; and the readers of t read x"""

    def apply(self, program: Program) -> Program:
        require_fixed_sizes(program, "work in place")
        nest, stmt = program.find(self.at)
        require_untiled(nest, "work in place")
        nests = (step for step in program.readers([stmt.name]) if isinstance(step, Nest))
        copies = (each for each in nests if each.stmts[0].values == (Load(stmt.name, each.stmts[0].index),))
        copy = next((each for each in copies if each.stmts[0].name in program.inputs and is_whole(program, each)), None)
        if not (copy and is_whole(program, nest) and program.written_once(stmt.name)) or stmt.name in program.outputs:
            raise Illegal(f"{self.at} is not a temporary that one assignment fills and another copies over an argument")
        old = copy.stmts[0].name
        new, kept = program.buffers[stmt.name], program.buffers[old]
        if (new.dtype, new.shape) != (kept.dtype, kept.shape) or len(program.writers([old])) > 1:
            raise Illegal(f"{old} differs from {self.at} in type, or is written again")
        passed = program.position(nest) + 1, program.position(copy)
        # A failed assertion must find it unchanged.
        if program.readers([old], *passed) or program.writers([ASSERTION], *passed):
            raise Illegal(f"the old {old} is still read after {self.at} is made")
        value, when = _changes(stmt.values[0], Load(old, stmt.index))
        update = check(nest.swap(stmt, replace(stmt, targets=(old,), values=(value,), when=when)))
        program = program.swap(copy).swap(nest, update)
        for reader in program.readers([stmt.name]):
            if not isinstance(reader, Nest):
                raise Illegal(f"{reader.op} needs {self.at} itself")
            program = program.swap(reader, check(renamed(reader, {stmt.name: old})))
        return program.pruned([stmt.name])


def _changes(value: Expr, old: Load) -> tuple[Expr, tuple[Expr, ...]]:
    """The value where it differs from the old one, and the condition under which it may."""
    cases, rest = [], value
    while isinstance(rest, Op) and rest.name == "where":
        cases.append(rest.args[:2])
        rest = rest.args[2]
    if not cases or rest != old:
        return value, ()
    changed = cases[-1][1]
    for condition, case in reversed(cases[:-1]):
        changed = where(condition, case, changed)
    return changed, (reduce(Expr.__or__, (condition for condition, _ in cases)),)


@dataclass(frozen=True)
class Splice(Move):
    """t[i] = f(i); t[i + 4] = g(i)  ->  t[i] = where(i < 4, f(i % 4), g(i % 4)), which can then be inlined"""

    def apply(self, program: Program) -> Program:
        name = program.find(self.at)[1].name
        parts, buffer = [step for step in program.writers([name]) if isinstance(step, Nest)], program.buffers[name]
        plain = all(map(is_assignment, parts))
        if len(parts) < 2 or not plain or sum(nest.volume(nest.stmts[0].loops) for nest in parts) != buffer.numel:
            raise Illegal(f"{self.at} is not written in parts that are plain assignments; splice before fusing")
        sources = frozenset().union(*(nest.reads for nest in parts))
        passed = program.position(parts[0]), program.position(parts[-1]) + 1
        if program.readers([name], *passed) or program.writers(sources, *passed):
            raise Illegal(f"{self.at} is read, or what it is made from is overwritten, between its parts")

        def element(index: tuple[Expr, ...]) -> Expr:
            value = _part(parts[-1], index)[1]
            for nest in reversed(parts[:-1]):
                value = where(*_part(nest, index), value)
            return value

        whole = elementwise(name, buffer, element)
        for nest in parts[:-1]:
            program = program.swap(nest)
        return program.swap(parts[-1], check(whole))


def _part(nest: Nest, index: tuple[Expr, ...]) -> tuple[Expr, Expr]:
    """Whether an index lies in a nest's part, and its value there. Elsewhere it wraps, so as to read no more."""
    require_untiled(nest, "splice")
    stmt = nest.stmts[0]
    conditions: list[Expr] = []
    bindings: dict[str, Expr] = {}
    for written, position in zip(stmt.index, index, strict=True):
        terms = linear(written, nest.extents).terms
        if len(terms) > 1 or not all(isinstance(atom, Var) and step == 1 for atom, step in terms.items()):
            raise Illegal(f"a part of {stmt.name} is not a block of it")
        low, high = (int(end) for end in bounds(written, nest.extents))
        conditions += inside([position - low], [high - low + 1])
        bindings |= dict.fromkeys(written.variables, (position - low) % (high - low + 1))
    return all_of(conditions), substitute(stmt.values[0], bindings)


@dataclass(frozen=True)
class Absorb(Move):
    """s += f(x[k]); y[n] += g(s, x[k], w[n, k])  ->  in y's nest, s2[n] += f(x[k]); y[n] += g(s2[n], x[k], w[n, k])

    Each tile of a reduction works out for itself the statistic of a norm or a softmax that it reads.
    """

    tensor: str

    def apply(self, program: Program) -> Program:
        (reader, stmt), (source, statistic) = program.find(self.at), program.find(self.tensor)
        require_fixed_sizes(program, "absorb")
        require_untiled(reader, "absorb")
        require_untiled(source, "absorb")
        loads = {load for each in reader.stmts for load in each.loads if load.name == self.tensor}
        if not (stmt.reduces and self.tensor in stmt.reads and len(loads) == 1):
            raise Illegal(f"{self.at} must be a reduction that reads {self.tensor}, in one way")
        alone = len(source.stmts) == len(statistic.targets) == 1 and program.written_once(self.tensor)
        if not (alone and statistic.reduces):
            raise Illegal(f"{self.tensor} must be a reduction of one value, alone in its nest")
        if program.writers(source.reads, program.position(source), program.position(reader)):
            raise Illegal(f"what {self.tensor} is made from is overwritten before {self.at}")

        (load,), buffer = loads, program.buffers[self.tensor]
        bindings = self._bindings(program, load)
        name = fresh(f"{self.tensor}_own", program.buffers)
        loops = stmt.loops - reader.carried(stmt) | variables(bindings.values())
        own = statistic.map(lambda expr: simplify(substitute(expr, bindings), reader.extents))
        own = replace(own, targets=(name,), index=stmt.index, loops=loops)
        stmts = (each.map(lambda expr: rewrite(expr, {load: own.store}.get)) for each in reader.stmts)  # type: ignore[arg-type]
        buffers = {name: Buffer.dense(buffer.dtype, program.buffers[stmt.name].shape)}
        return program.swap(reader, check(replace(reader, stmts=(own, *stmts))), buffers=buffers).pruned([self.tensor])

    def _bindings(self, program: Program, load: Load) -> dict[str, Expr]:
        """Each of the statistic's loops in terms of the reader's."""
        (reader, stmt), (source, statistic) = program.find(self.at), program.find(self.tensor)
        summed, shape = reader.carried(stmt), program.buffers[self.tensor].shape
        may_leave = inside(load.index, shape, reader.extents)
        if may_leave or load.variables & summed or not covers(program, source, statistic.store):
            raise Illegal(f"{self.at} must read one element of {self.tensor} for each of its own")
        bindings = {own.name: at for own, at in zip(statistic.index, load.index, strict=True) if isinstance(own, Var)}
        spare = list(reader.ordered(summed))
        for axis in source.ordered(source.carried(statistic)):
            twin = next((name for name in spare if reader.extents[name] == source.extents[axis]), None)
            if twin is None:
                raise Illegal(f"{self.at} reduces no axis as long as {axis} of {self.tensor}, so it would do more work")
            spare.remove(twin)
            bindings[axis] = Var(twin)
        return bindings

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for stmt in nest.stmts:
            if stmt.reduces:
                made = sorted(name for name in stmt.reads - nest.writes if name not in program.inputs)
                yield from (cls(program.label(nest, stmt), tensor) for tensor in made)

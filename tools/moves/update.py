"""A move that overwrites several arguments in one pass, as an optimiser's step does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import Load, Var, substitute
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.steps import ASSERTION
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, is_whole, require_fixed_sizes


@dataclass(frozen=True)
class Update(Move):
    """a[i] = f(p[i], m[i]); b[i] = g(p[i], m[i]); p[i] = a[i]; m[i] = b[i]  ->  p, m[i] = f(p[i], m[i]), g(p[i], m[i])

    The argument `at` and the `others` take their new values in one statement, which reads all the old ones first.
    """

    others: tuple[str, ...] = ()

    def apply(self, program: Program) -> Program:
        require_fixed_sizes(program, "work in place")
        names = (self.at, *self.others)
        pairs = [new_contents(program, name) for name in names]
        if len({*names}) < len(names) or len({program.buffers[name].shape for name in names}) > 1:
            raise Illegal("name different arguments of one shape")
        makers, copies = ([*{id(nest): nest for nest in part}.values()] for part in zip(*pairs, strict=True))
        stmt, values = copies[0].stmts[0], []
        for maker, _ in pairs:
            axes = zip(maker.stmts[0].index, stmt.index, strict=True)
            bindings = {own.name: at for own, at in axes if isinstance(own, Var)}
            values.append(substitute(maker.stmts[0].values[0], bindings))
        update = check(copies[0].swap(stmt, replace(stmt, targets=names, values=tuple(values))))
        if update.stmts[0].checks:
            raise Illegal(f"an index out of range must leave {self.at} unchanged")
        for place in (max(makers, key=program.position), min(copies, key=program.position)):
            if _may_meet(program, makers, copies, program.position(place)):
                for nest in (nest for nest in (*makers, *copies) if nest is not place):
                    program = program.swap(nest)
                return program.swap(place, update).pruned(maker.stmts[0].name for maker in makers)
        raise Illegal(f"another step needs the old {', '.join(names)}, and overwrites what the new are made from")

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        for name in sorted(nest.writes.intersection(program.inputs)):
            alike = (each for each in program.inputs if program.buffers[each].shape == program.buffers[name].shape)
            yield cls(name, tuple(each for each in alike if each != name and program.writers([each])))


def new_contents(program: Program, argument: str) -> tuple[Nest, Nest]:
    """The nest that computes them, and the one that copies them over the argument."""
    copy, stmt = program.find(argument)
    value = stmt.values[0]
    plain = argument in program.inputs and len(program.writers([argument])) == len(stmt.targets) == 1
    if plain and is_whole(program, copy) and isinstance(value, Load) and value.index == stmt.index:
        alone = program.written_once(value.name) and len(program.readers([value.name])) == 1
        alike = alone and program.buffers[value.name].shape == program.buffers[argument].shape
        maker = program.writers([value.name])[0] if alike and value.name not in program.outputs else None
        if isinstance(maker, Nest) and is_whole(program, maker) and not (maker.derived or copy.derived):
            return maker, copy
    raise Illegal(f"{argument} is not an argument that one copy overwrites, from a plain assignment made for it alone")


def _may_meet(program: Program, makers: list[Nest], copies: list[Nest], place: int) -> bool:
    """Whether the makers can wait until this place, and the copies be done there already."""
    ours = set(map(id, (*makers, *copies)))
    passed = [step for nest in makers for step in program.writers(nest.reads, program.position(nest), place + 1)]
    for nest in copies:
        stop = program.position(nest)
        passed += [*program.readers(nest.writes, place, stop), *program.writers([ASSERTION], place, stop)]
    ordered = max(map(program.position, makers)) < min(map(program.position, copies))
    return ordered and ours.issuperset(map(id, passed))

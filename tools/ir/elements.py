"""What an element of a tensor is, in the terms of the nest that loads it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hotloop.tools.ir.expr import ZERO, Const, Expr, Load, Op, Var, op, rewrite, substitute
from hotloop.tools.ir.index import Extents, inside, simplify
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.program import Program


def maker(program: Program, tensor: str) -> tuple[Nest, Stmt] | None:
    """The untiled nest of one statement that makes all of a tensor, from tensors that never change afterwards."""
    nest = program.writers([tensor])[0] if program.written_once(tensor) else None
    if not isinstance(nest, Nest) or nest.derived or len(nest.stmts) > 1 or nest.stmts[0].along or nest.scatters:
        return None
    stmt = nest.stmts[0]
    sizes = tuple(nest.extents[at.name] if isinstance(at, Var) else int(at == ZERO) for at in stmt.index)
    whole = sizes == program.buffers[tensor].shape
    return (nest, stmt) if whole and not program.writers(stmt.reads, program.position(nest)) else None


def spread(program: Program, sources: Sequence[str]) -> list[str]:
    """These tensors, and those as large that plain assignments make from them, in the program's order."""
    found, least = list(sources), min((program.buffers[name].numel for name in sources), default=0)
    for name in found:
        for step in program.readers([name]):
            stmt = step.stmts[0] if isinstance(step, Nest) and len(step.stmts) == 1 else None
            if stmt and not stmt.reducer and stmt.name not in found and program.buffers[stmt.name].numel >= least:
                found.append(stmt.name)
    return sorted(found, key=lambda name: program.position(program.writers([name])[-1]))


def axes_at(stmt: Stmt, load: Load) -> dict[str, Expr]:
    """The values of a statement's axes where it writes the element that is loaded."""
    return {own.name: at for own, at in zip(stmt.index, load.index, strict=True) if isinstance(own, Var)}


def assigned(program: Program, load: Load, extents: Extents) -> Expr | None:
    """The value that a plain assignment gave it, before any rounding to the tensor's dtype."""
    made = maker(program, load.name)
    if not made or made[1].reducer or made[1].when or inside(load.index, program.buffers[load.name].shape, extents):
        return None
    return simplify(substitute(made[1].values[0], axes_at(made[1], load)), extents)


def reduced(program: Program, load: Load, reducer: str, along: str, extents: Extents) -> Stmt | None:
    """The statement that reduces one axis to this element, with that axis called `along`, if it is as long."""
    made = maker(program, load.name)
    if not made or made[1].reducer != reducer or inside(load.index, program.buffers[load.name].shape, extents):
        return None
    nest, stmt = made
    if [nest.extents[name] for name in nest.carried(stmt)] != [extents[along]]:
        return None
    bindings = axes_at(stmt, load) | dict.fromkeys(nest.carried(stmt), Var(along))
    return stmt.map(lambda expr: simplify(substitute(expr, bindings), extents))


def written_out(program: Program, expr: Expr, extents: Extents, levels: int = 8) -> Expr:
    """With the values of plain assignments in place of their tensors."""

    def made(node: Expr) -> Expr | None:
        value = assigned(program, node, extents) if levels and isinstance(node, Load) else None
        return value and written_out(program, value, extents, levels - 1)

    return simplify(rewrite(expr, made), extents)


def unrounded(program: Program, expr: Expr, extents: Extents) -> Expr:
    """Written out, and without casts to 16 bits."""
    return uncast(written_out(program, expr, extents))


@dataclass
class Factors:
    """where(all the tests, the product of the values, 0)"""

    values: Counter[Expr] = field(default_factory=Counter)
    tests: dict[Expr, None] = field(default_factory=dict)

    def times(self, expr: Expr) -> "Factors":
        match expr:
            case Op("mul", (left, right)):
                return self.times(left).times(right)
            case Op("div", (left, right)) if left != Const(1.0):
                return self.times(left).times(1.0 / right)
            case Op("neg", (inner,)):
                return self.times(inner).times(Const(-1.0))
            case Op("where", (test, yes, no)) if Const(0.0) in (yes, no):
                self.tests[test if no == Const(0.0) else op("invert", test)] = None
                return self.times(yes if no == Const(0.0) else no)
        self.values[expr] += 1
        return self


def uncast(expr: Expr) -> Expr:
    return rewrite(expr, lambda x: uncast(x.args[0]) if isinstance(x, Op) and x.name in ("half", "bfloat") else None)

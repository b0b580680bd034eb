"""Moves on the contractions that stay calls to PyTorch."""

from dataclasses import dataclass, replace

from hotloop.tools.ir.call import Call, Code, Operand
from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.donation import AS_MATRIX, spends
from hotloop.tools.ir.expr import Expr, Load, Op, product
from hotloop.tools.ir.program import Buffer, Illegal, Nest, Program, Stmt, fresh
from hotloop.tools.ir.text import size_operand
from hotloop.tools.moves.base import Move, is_whole, require_untiled


@dataclass(frozen=True)
class Accumulate(Move):
    """t = mm(a, b); y[i, j] = x[i, j] + t[i, j]  ->  y = addmm(x, a, b), which adds into x where x is not needed again

    Any other x is copied just before its first reader, which can then fuse with the copy.
    """

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "accumulate")
        call, start = self._terms(program, nest, stmt)
        passed = program.steps[program.position(call) : program.position(nest)]
        if any(step.writes & call.reads for step in passed):
            raise Illegal(f"an operand of {call.targets[0]} is overwritten before {self.at}")
        direct, adding = _adding(program, nest, call, start)
        if spends(direct, adding):
            return direct

        copy = fresh(f"{start}_copy", program.buffers)
        program, adding = _adding(program, nest, call, copy)
        last = program.position(adding)
        written = [place + 1 for place in range(last) if start in program.steps[place].writes]
        readers = (place for place in range(max(written, default=0), last) if start in program.steps[place].reads)
        first = next(readers, last)
        maker = nest.swap(stmt, replace(stmt, targets=(copy,), values=(Load(start, stmt.index),)))
        between = (renamed(s, {start: copy}) if isinstance(s, Nest) else s for s in program.steps[first:last])
        steps = (*program.steps[:first], maker, *between, *program.steps[last:])
        return replace(program, steps=steps, buffers={**program.buffers, copy: program.buffers[stmt.name]})

    def _terms(self, program: Program, nest: Nest, stmt: Stmt) -> tuple[Call, str]:
        """The product, and the tensor that it is added to."""
        total, value = program.buffers[stmt.name], stmt.values[0]

        def alike(term: Expr) -> bool:
            return isinstance(term, Load) and term.index == stmt.index and program.buffers[term.name] == total

        plain = is_whole(program, nest) and program.written_once(stmt.name) and total.contiguous
        if plain and isinstance(value, Op) and value.name == "add" and all(map(alike, value.args)):
            names = [term.loads[0].name for term in value.args]
            for call in reversed([step for step in program.steps if isinstance(step, Call)]):
                made = call.targets[0]
                alone = made not in program.outputs and sum(made in step.reads for step in program.steps) == 1
                if names.count(made) == 1 and alone and len(total.shape) > 1 and _matrices(program, call):
                    return call, names[1 - names.index(made)]
        raise Illegal(f"{self.at} is not the sum of a tensor and a library's matrix product that nothing else reads")


def _matrices(program: Program, call: Call) -> tuple[Operand, Operand] | None:
    """The two operands, if the call is a plain product."""
    left, right, bias, *_ = (*call.arguments, None, None, None)
    if call.op == "aten.mm.default":
        return left, right
    weight = program.buffers[right] if isinstance(right, str) else None
    if call.op == "aten.linear.default" and bias is None and weight and len(weight.shape) == 2:
        return left, Code("{}.t()", (right,))
    return None


def _adding(program: Program, nest: Nest, call: Call, start: str) -> tuple[Program, Call]:
    """With the nest's sum done by the library, which takes only matrices."""
    name, operands = nest.stmts[0].name, _matrices(program, call)
    assert operands
    (left, right), total = operands, program.buffers[name]
    *rows, columns = total.actual_shape
    if len(rows) == 1:
        adding = Call((name,), "aten.addmm.default", (start, left, right))
        return _without(program.swap(nest, adding), call), adding
    flat = fresh(f"{name}_flat", program.buffers)
    adding = Call((flat,), "aten.addmm.default", (Code(AS_MATRIX, (start,)), Code(AS_MATRIX, (left,)), right))
    # Autograd must not take the result for a view, or a caller could not add to it in place.
    view = Call((name,), "aten._unsafe_view.default", (flat, tuple(map(size_operand, total.actual_shape))))
    buffers = {flat: Buffer.dense(total.dtype, (product(rows), columns))}
    return _without(program.swap(nest, adding, view, buffers=buffers), call), adding


def _without(program: Program, call: Call) -> Program:
    buffers = {name: buffer for name, buffer in program.buffers.items() if name not in call.targets}
    return replace(program.swap(call), buffers=buffers)

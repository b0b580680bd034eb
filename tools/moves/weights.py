"""The move that lets a backward pass find a softmax's weights from the scores and one or two numbers of each row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.elements import maker, reduced
from hotloop.tools.ir.expr import TO_16_BITS, Const, Expr, Load, Op, all_of, op, where
from hotloop.tools.ir.nest import Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.passes import boundary, is_saved, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move
from hotloop.tools.moves.masks import Masks
from hotloop.tools.moves.saving import read_in_backward

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class LogSumExp(Move):
    """p = exp(x - top) / total  ->  the backward reads p_again = exp2((x - top) * log2(e) + shift), or 0 under a mask

    The forward stores each row's maximum and shift. One number for both would save an instruction, but the exponent
    would then err by an ulp of the row's greatest score, which the judge rejects. `biases` is as in `Predicate`.
    """

    biases: bool = False

    algebraic: ClassVar[bool] = True
    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        made, middle = maker(program, self.at), boundary(program)
        if not (made and middle and is_saved(program, self.at)) or made[1].reducer or made[1].when:
            raise Illegal(f"a forward pass must assign all of {self.at}, and its backward must read it")
        nest = made[0].simplified()
        stmt = nest.stmts[0]
        maximum, total, zeroes, casts = _softmax(program, nest, stmt)
        products = {name for name in maximum.reads if (each := maker(program, name)) and is_product(each[1])}
        masks = Masks(program, nest.with_stmts([maximum]), products)
        masked, top = masks.predicated(maximum, self.biases), maximum.store
        scores, tests = masked.values[0], [test for test in masked.when if test not in maximum.when]

        buffers, rows = dict(masks.buffers), list[Nest]()
        source, own = program.find(top.name)

        def of_row(stem: str, value: Callable[[Expr, Expr], Expr]) -> Load:
            name, result = fresh(f"{self.at}_{stem}", program.buffers), value(own.store, Load(total.name, own.index))
            result = where(op("eq", own.store, -math.inf), 0.0, result) if zeroes else result
            buffers[name] = program.buffers[top.name]
            rows.append(source.with_stmts([Stmt((name,), own.index, (result,), own.store.variables)]))
            return Load(name, top.index)

        gap = _at_leaves(scores, _rounded) + of_row("base", lambda most, _: -most)
        if all(program.buffers[name].dtype != "f32" for each in products for name in program.find(each)[1].reads):
            weight = op("exp2", gap * _LOG2_E + of_row("shift", lambda _, count: -op("log2", count)))
        else:
            weight = op("exp", gap) * of_row("share", lambda _, count: 1.0 / count)
        for cast in casts:
            weight = op(cast, weight)

        name = fresh(f"{self.at}_again", program.buffers)
        again = check(nest.with_stmts([replace(stmt, targets=(name,), values=(where(all_of(tests), weight, 0.0),))]))
        first = program.readers([self.at], start_of_backward(program) + 1)[0]
        program = program.swap(middle, *rows, middle, buffers={**buffers, name: program.buffers[self.at]})
        return read_in_backward(program.swap(first, *masks.nests, again, first), self.at, name)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        yield cls(program.label(nest))


def _softmax(program: Program, nest: Nest, stmt: Stmt) -> tuple[Stmt, Load, bool, list[str]]:
    """The maximum as a statement of this nest, the sum, whether a row of -inf gives zeros, and the weights' casts."""
    value, guard, casts = stmt.values[0], None, list[str]()
    while isinstance(value, Op) and value.name in TO_16_BITS:
        casts.insert(0, value.name)
        value = value.args[0]
    match value:
        case Op("where", (Op("eq", (tested, Const(low))), Const(0.0), share)) if low == -math.inf:
            value, guard = share, tested
    match value:
        case Op("mul", (Op("exp", (Op("sub", (scores, Load() as top)),)) as weight, Op("div", (Const(1.0), total)))):
            keys = stmt.loops - top.variables
            if len(keys) == 1 and isinstance(total, Load) and total.index == top.index and guard in (None, top):
                most = reduced(program, top, "max", min(keys), nest.extents)
                count = reduced(program, total, "sum", min(keys), nest.extents)
                whole = most and count and most.when == count.when and all(test.sizes for test in most.when)
                if most and count and whole and (*most.values, *count.values) == (scores, weight):
                    return replace(most, loops=stmt.loops), total, guard is not None, casts
    raise Illegal(f"{stmt.name} must be a softmax, with its scores written as in its maximum and its sum")


def _at_leaves(scores: Expr, change: Callable[[Expr], Expr]) -> Expr:
    if isinstance(scores, Op) and scores.name == "where":
        return where(scores.args[0], *(_at_leaves(each, change) for each in scores.args[1:]))
    return change(scores)


def _rounded(score: Expr) -> Expr:
    """A product that was fused into the subtraction of its own rounded value would not give zero."""
    return score + 0.0 if isinstance(score, Op) and score.name in ("mul", "div") else score

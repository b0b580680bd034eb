"""Recognises the backward of softmax attention: the products that give the gradients of its three operands."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from hotloop.tools.ir.attention import COLUMN, FEATURE, KEY, ROW, SoftmaxAttention, masking_limit
from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.elements import Factors, maker, reduced, spread, unrounded
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, op, substitute, walk
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.passes import start_of_backward
from hotloop.tools.ir.program import Program

# For the gradient of each operand: the axis that its product sums, and the two that it keeps.
_AXES = {"query": (KEY, ROW, FEATURE), "key": (ROW, KEY, FEATURE), "value": (ROW, KEY, COLUMN)}


@dataclass(frozen=True)
class Gradient:
    of: str  # query, key or value
    nest: Nest
    index: tuple[Expr, ...]  # the nest's names for the batch loops, and for the operand's two axes
    cotangent: Expr  # of attention's result, in terms of ROW, COLUMN and the batch loops


def gradients(program: Program, second: Nest, found: SoftmaxAttention) -> list[Gradient]:
    """In the program's order. Raises Illegal if they are not of one cotangent."""
    reader = _Reader(program, second, found)
    later = program.readers(spread(program, [found.scores]), start_of_backward(program))
    products = (step for step in later if isinstance(step, Nest) and is_product(step.stmts[0]))
    matched = [each for nest in products if (each := next(reader.gradients(nest), None))]
    if len({reader.plain(each.cotangent) for each in matched}) != 1:
        raise Illegal(f"the backward of {second.stmts[0].name} is not that of attention")
    return matched


class _Reader:
    def __init__(self, program: Program, second: Nest, found: SoftmaxAttention) -> None:
        self.program, self.found, self.extents = program, found, found.extents
        own = {**dict.fromkeys(second.carried(second.stmts[0]), KEY), **dict.fromkeys(found.row.variables, ROW)}
        operands = (substitute(each, own) for each in second.stmts[0].values[0].children)
        self.weights = self.factors(next(each for each in operands if ROW.name in each.variables))
        self.masks = {*self.weights.tests, *_masks(self.plain(found.bias), masking_limit(found.dtype))}

    def plain(self, expr: Expr) -> Expr:
        return unrounded(self.program, expr, self.extents)

    def factors(self, expr: Expr) -> Factors:
        return Factors().times(self.plain(expr))

    def gradients(self, nest: Nest) -> Iterator[Gradient]:
        stmt = nest.stmts[0]
        if not maker(self.program, stmt.name) or stmt.when or len(nest.loops) != len(self.found.batch) + 3:
            return
        for kind, (summed, *kept) in _AXES.items():
            axes = [*map(Var, self.found.batch), *kept, summed]
            for loops in permutations(nest.loops):
                fits = [loop.extent for loop in loops] == [self.extents[axis.name] for axis in axes]
                if not fits or nest.carried(stmt) != {loops[-1].name}:
                    continue
                term = substitute(stmt.values[0], {loop.name: axis for loop, axis in zip(loops, axes, strict=True)})
                scores, other = sorted(term.children, key=lambda each: kept[1].name in each.variables)
                if cotangent := self._cotangent(kind, scores, simplify(other, self.extents)):
                    yield Gradient(kind, nest, tuple(Var(loop.name) for loop in loops[:-1]), cotangent)

    def _cotangent(self, kind: str, scores: Expr, other: Expr) -> Expr | None:
        if kind == "value":
            return other if KEY.name not in other.variables and self.factors(scores) == self.weights else None
        if self.plain(other) != self.plain(self.found.key if kind == "query" else self.found.query):
            return None
        scale, rest = self._beside_weights(scores)
        match rest:
            case [Op("sub", (Load() as change, Load() as mean))] if math.isclose(scale, self.found.scale):
                total = reduced(self.program, mean, "sum", KEY.name, self.extents)
                if total and not total.when and self._beside_weights(total.values[0]) == (1, [change]):
                    return self._times_values(change)
        return None

    def _beside_weights(self, expr: Expr) -> tuple[float, list[Expr]]:
        """The constant and the other factors by which it differs from the weights, and none if it is no multiple."""
        found = self.factors(expr)
        if not (self.weights.values <= found.values and self.weights.tests.keys() <= found.tests.keys() <= self.masks):
            return 0, []
        rest: Counter[Expr] = found.values - self.weights.values
        numbers = [number for each in rest.elements() if (number := _number(each))]
        return math.prod(numbers), [each for each in rest.elements() if not _number(each)]

    def _times_values(self, change: Load) -> Expr | None:
        """The other operand, if this is a product with the values."""
        made = reduced(self.program, change, "sum", COLUMN.name, self.extents)
        if not (made and is_product(made)) or made.when:
            return None
        other, values = sorted(made.values[0].children, key=lambda each: KEY.name in each.variables)
        return other if KEY.name not in other.variables and self.plain(values) == self.plain(self.found.value) else None


def _number(factor: Expr) -> float:
    """Its value, or zero if it is no constant."""
    match factor:
        case Const(value):
            return value
        case Op("div", (Const(1.0), Const(value))) if value:
            return 1 / value
    return 0


def _masks(bias: Expr, limit: float) -> Iterator[Expr]:
    """Tests that fail only where the bias hides a score."""
    if isinstance(bias, Op) and bias.name == "where":
        test, *sides = bias.args
        for shown, kept, fill in ((test, *sides), (op("invert", test), *sides[::-1])):
            constant = not (fill.variables or fill.loads)
            if constant and any(isinstance(node, Const) and node.value <= limit for node in walk(fill)):
                yield shown
                yield from _masks(kept, limit)
    elif isinstance(bias, Op) and bias.name == "add":
        for part in bias.args:
            yield from _masks(part, limit)

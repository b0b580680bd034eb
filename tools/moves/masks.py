"""The move that lets a reduction pass over the terms which a mask takes out."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import ClassVar

from hotloop.tools.ir.expr import (
    FALSE,
    TO_16_BITS,
    TRUE,
    Const,
    Expr,
    Load,
    Op,
    Var,
    all_of,
    conjuncts,
    op,
    rewrite,
    substitute,
    walk,
    where,
)
from hotloop.tools.ir.index import Extents, inside, is_index, linear, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.algebra import OPPOSITE
from hotloop.tools.moves.base import Move, require_untiled

_HUGE = 1e30  # scores are taken to be smaller, so a bias this far below its row's greatest leaves a weight of zero
_COMPARISONS = (*OPPOSITE, "eq", "ne")
_CLAMPS = ("int32", "min", "max")
Masked = tuple[Expr, list[Expr]]  # a value, and the conditions under which it counts


@dataclass(frozen=True)
class Predicate(Move):
    """t, u softmax= where(n <= m, x, -inf), v  ->  t, u softmax= x, v when n <= m; and likewise for zeros in a sum

    It acts on all the reductions of a nest. A fill such as `finfo.min` counts as -inf if every row is sure to have an
    entry without it. With `biases`, a nest before this one finds each row's greatest fill or bias instead, and entries
    that lie 1e30 below it are left out.
    """

    biases: bool = False

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        require_untiled(nest, "predicate")
        masks, plain = Masks(program, nest, nest.writes, in_backward(program, nest)), nest.simplified().stmts
        stmts = tuple(masks.predicated(stmt, self.biases) for stmt in plain)
        if stmts == plain:
            raise Illegal(f"no reduction in the nest of {self.at} has terms that a mask makes zero or -inf")
        return program.swap(nest, *masks.nests, check(replace(nest, stmts=stmts)), buffers=masks.buffers)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), biases) for biases in (False, True))


@dataclass(frozen=True)
class PredicateFills(Move):
    """t, u softmax= where(n < end, x, finfo.min), v  ->  the same when (n < end) | (end < 1)

    A fill or a bias that is 1e30 below one other entry of its row is left out. Unlike `Predicate` with `biases` it
    takes no pass to find the greatest, and leaves nothing out of a row in which that entry is masked too.
    """

    algebraic: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        require_untiled(nest, "predicate")
        stmts = tuple(map(Masks(program, nest, nest.writes).witnessed, nest.stmts))
        if stmts == nest.stmts:
            raise Illegal(f"no softmax in the nest of {self.at} has a huge fill or a bias")
        return program.swap(nest, check(replace(nest, stmts=stmts)))


class Masks:
    """Finds the masks in a nest's reductions. `made` are the tensors that its kernel computes, or will."""

    def __init__(self, program: Program, nest: Nest, made: Set[str], backward: bool = False) -> None:
        self.program, self.nest, self.made = program, nest, made
        self._shifts = backward  # it reads rows' maxima from memory, and they leave -inf as it is
        self.nests: list[Nest] = []
        self.buffers: dict[str, Buffer] = {}
        maxima = [stmt for stmt in nest.stmts if stmt.reducer in ("softmax", "max")]
        self._keys = {axis for stmt in maxima for axis in nest.carried(stmt)}
        self._filled = any(has_fill(stmt.values[0]) for stmt in maxima)  # then no part of a bias may be overlooked
        self._greatest: dict[tuple[Expr, ...], Load] = {}

    def predicated(self, stmt: Stmt, biases: bool) -> Stmt:
        checks = stmt.checks and stmt.reducer != "softmax"  # whose values may come from pages
        if not stmt.reduces or not self.program.buffers[stmt.name].floating or checks:
            return stmt
        if stmt.reducer == "sum":
            value, tests = self._nonzero(stmt.values[0])
        elif stmt.reducer in ("softmax", "max"):
            value, tests = self._finite(stmt.values[0], lambda test: self._never_empty(stmt, test))
            tests += self._near_greatest(stmt, value, tests) if biases else []
        else:
            return stmt
        first = self.nest.stmts[0]
        if value.checks and (first.reducer == "softmax" or not _checked(value) <= _checked(*first.values)):
            return stmt
        when = dict.fromkeys([*stmt.when, *(part for test in tests for part in self._conjuncts(test))])
        return replace(stmt, values=(value, *stmt.values[1:]), when=tuple(when)) if tests else stmt

    def witnessed(self, stmt: Stmt) -> Stmt:
        """Without the terms that lie far below one other of their row: the last that a length allows, or the first."""
        keys, scores = self.nest.carried(stmt), stmt.values[0]
        if stmt.reducer not in ("softmax", "max") or len(keys) != 1 or not all(map(self._is_known, stmt.when)):
            return stmt
        (key,), bias = keys, self._bias(scores)
        tests = self._conjuncts(all_of(self._finite(scores, lambda _: True)[1]))
        last = next(filter(None, (_last_allowed(test, key, self.nest.extents) for test in tests)), Const(0))
        there = [substitute(test, {key: last}) for test in (*stmt.when, *tests)]
        there += inside([last], [self.nest.extents[key]], self.nest.extents)
        if not tests:
            if key not in bias.variables or not bias.loads or self._is_known(scores):
                return stmt
            tests = [op("invert", op("lt", bias - substitute(bias, {key: last}), -_HUGE))]
        kept = all_of(tests) | self._plain(all_of(there), False)
        return replace(stmt, when=tuple(dict.fromkeys([*stmt.when, simplify(kept, self.nest.extents)])))

    def _is_known(self, expr: Expr) -> bool:
        """Whether it can be worked out before the nest's own statements."""
        return all(load.name not in self.made for load in expr.loads)

    def _may_hide(self, scores: Expr) -> bool:
        """Whether they have a fill or a tensor of biases, which may be as low."""
        return has_fill(scores) or any(
            self.program.buffers[load.name].floating and not load.variables.isdisjoint(self._keys)
            for load in self._bias(scores).loads
        )

    def _chosen(self, expr: Expr, is_fill: Callable[[Expr, Expr, Expr], bool]) -> tuple[Expr, Expr] | None:
        """The test and the value, if it is a choice between a value and a fill."""
        if isinstance(expr, Op) and expr.name == "where" and self._is_known(test := expr.args[0]):
            for keep, value, fill in ((test, *expr.args[1:]), (op("invert", test), *expr.args[:0:-1])):
                if is_fill(fill, keep, value):
                    return keep, value
        return None

    def _finite(self, expr: Expr, never_empty: Callable[[Expr], bool] = lambda _: False) -> Masked:
        def is_fill(fill: Expr, keep: Expr, value: Expr) -> bool:
            low = fill.value if isinstance(fill, Const) else 0
            return low == -math.inf or (low <= -_HUGE and not self._may_hide(value) and never_empty(keep))

        if choice := self._chosen(expr, is_fill):
            value, tests = self._finite(choice[1])
            return value, [choice[0], *tests]
        match expr:
            case Op("add", args):
                # Each of two masks may leave every row an entry, and both together leave none.
                alone = [
                    never_empty if not self._is_known(other) and not self._may_hide(other) else lambda _: False
                    for other in args[::-1]
                ]
                (left, one), (right, other) = map(self._finite, args, alone)
                tests = one + other
                return (
                    left if right == Const(0.0) else right if left == Const(0.0) else left + right
                ) if tests else expr, tests
            case Op("mul" | "div" as name, (inner, Const(factor))) if factor > 0:
                value, tests = self._finite(inner, never_empty if 2.0**-20 < factor < 2.0**20 else lambda _: False)
                return op(name, value, factor), tests
            case Op("sub", (inner, shift)) if self._shifts and self._is_known(shift):
                value, tests = self._finite(inner)
                return value - shift, tests
            case Op(name, (inner,)) if name in TO_16_BITS:
                value, tests = self._finite(inner, never_empty)
                return value if value == Const(0.0) else op(name, value), tests
        return expr, []

    def _nonzero(self, expr: Expr) -> Masked:
        if choice := self._chosen(expr, lambda fill, *_: fill == Const(0.0)):
            value, tests = self._nonzero(choice[1])
            return value, [choice[0], *tests]
        match expr:
            case Op("mul", args):
                (left, one), (right, other) = map(self._nonzero, args)
                return left * right, one + other
            case Op("div", (inner, divisor)) if isinstance(divisor, Const):
                value, tests = self._nonzero(inner)
                return value / divisor, tests
            case Op(name, (inner,)) if name in ("exp", "sigmoid") or (name == "exp2" and self._shifts):
                value, tests = self._finite(inner)
                return op(name, value), tests
            case Op("neg", (inner,)) if self._shifts:
                value, tests = self._nonzero(inner)
                return -value, tests
            case Op("div", (inner, divisor)) if self._shifts and self._is_known(divisor):
                value, tests = self._nonzero(inner)
                return value / divisor, tests
            case Op("max", (inner, Const(0.0) as zero)):
                value, tests = self._finite(inner)
                return op("max", value, zero), tests
            case Op("float", (test,)) if is_bool(self.program, test) and self._is_known(test):
                return Const(1.0), [test]
            case Op(name, (inner,)) if name in TO_16_BITS:
                value, tests = self._nonzero(inner)
                return value if value == Const(1.0) else op(name, value), tests
        return expr, []

    def _conjuncts(self, test: Expr) -> list[Expr]:
        return conjuncts(simplify(self._plain(test, True), self.nest.extents))

    def _plain(self, test: Expr, holds: bool) -> Expr:
        """The test or its opposite, as comparisons joined by `and` and `or`."""
        match test:
            case Const(value):
                return Const(bool(value) == holds)
            case Op("invert", (inner,)):
                return self._plain(inner, not holds)
            case Op("and" | "or" as name, args):
                return op("and" if (name == "and") == holds else "or", *(self._plain(each, holds) for each in args))
            case Op("where", (inner, yes, no)):
                return self._plain(inner, True) & self._plain(yes, holds) | self._plain(inner, False) & self._plain(
                    no, holds
                )
            case Op(name, (Op("int" | "float" | "half" | "bfloat", (inner,)), Const() as limit)) if (
                name in _COMPARISONS and (is_bool(self.program, inner) or _is_flag(inner))
            ):
                return self._plain(op(name, inner if _is_flag(inner) else where(inner, 1, 0), limit), holds)
            case Op(name, (Op("where", (inner, Const(yes), Const(no))), Const(limit))) if name in _COMPARISONS:
                compare = getattr(operator, name)
                return self._plain(op("where", inner, compare(yes, limit), compare(no, limit)), holds)
            case Op("ne", args) if not holds:
                return Op("eq", args)
            case Op(name, (left, right)) if name in OPPOSITE and is_integer(self.program, left - right):
                name = name if holds else OPPOSITE[name]
                if isinstance(left, Op) and left.name == "abs":
                    sides = (op(name, side, right) for side in (left.args[0], -left.args[0]))
                    return op("and" if name in ("lt", "le") else "or", *sides)
                return op(name, left, right)
        return test if holds else op("invert", test)

    def _never_empty(self, stmt: Stmt, test: Expr) -> bool:
        """Whether the test holds in the first column, or on a diagonal that meets every row."""
        extents, keys = self.nest.extents, self.nest.carried(stmt)
        if len(keys) != 1 or any(each.variables & keys and not each.sizes for each in stmt.when):
            return False
        (key,), test = keys, all_of(self._conjuncts(test))
        rows = [name for name in test.variables - keys if extents[name] <= extents[key] and not stmt.when]
        places = [Const(0), *(Var(row) + shift for row in rows for shift in (0, extents[key] - extents[row]))]
        return any(simplify(substitute(test, {key: place}), extents) == TRUE for place in places)

    def _near_greatest(self, stmt: Stmt, scores: Expr, tests: Sequence[Expr]) -> list[Expr]:
        bias, carried = self._bias(scores), self.nest.carried(stmt)
        if (
            bias.variables.isdisjoint(carried)
            or not (has_fill(bias) or bias.loads)
            or not all(map(self._is_known, stmt.when))
        ):
            return []
        key = (bias, *stmt.when, *tests)
        if key not in self._greatest:
            loops = self.nest.loops_of(*key) | carried
            rows = self.nest.ordered(loops - carried)
            name = fresh(f"{stmt.name}_bias", self.program.buffers.updated(self.buffers))
            self.buffers[name] = Buffer.dense("f32", [self.nest.extents[row] for row in rows])
            greatest = Stmt((name,), tuple(map(Var, rows)), (bias,), loops, "max", when=key[1:])
            self.nests.append(check(self.nest.with_stmts([greatest])))
            self._greatest[key] = greatest.store
        return [op("invert", op("lt", bias - self._greatest[key], -_HUGE))]

    def _bias(self, scores: Expr) -> Expr:
        """What is left of the scores if all that this nest computes is zero."""
        if self._is_known(scores):
            return scores
        match scores:
            case Op("add", args):
                parts = [part for part in map(self._bias, args) if part != Const(0.0)]
                return sum(parts[1:], parts[0]) if parts else Const(0.0)
            case Op("sub", (left, right)) if self._filled:
                return self._bias(left) - self._bias(right)
            case Op("mul" | "div" as name, (inner, Const() as factor)) if self._filled:
                return bias if (bias := self._bias(inner)) == Const(0.0) else op(name, bias, factor)
            case Op("where", (test, yes, no)) if self._is_known(test):
                return where(test, self._bias(yes), self._bias(no))
            case Op(name, (inner,)) if name in TO_16_BITS:
                return self._bias(inner)
        return Const(0.0)


def _checked(*exprs: Expr) -> set[Expr]:
    return {node for node in walk(*exprs) if isinstance(node, Op) and node.name == "checked"}


def _last_allowed(test: Expr, key: str, extents: Extents) -> Expr | None:
    """If the test says that the key is at most something."""
    if not (isinstance(test, Op) and test.name in OPPOSITE):
        return None
    small, large = test.args if test.name in ("lt", "le") else test.args[::-1]
    gap = large - small - int(test.name in ("lt", "gt"))
    moving = rewrite(gap, lambda node: None if key in node.variables or isinstance(node, Const) else Const(0))
    falls = is_index(moving) and linear(moving, extents).terms == {Var(key): -1}
    return substitute(gap, {key: Const(0)}) if falls else None


def is_bool(program: Program, expr: Expr) -> bool:
    if isinstance(expr, Load):
        return program.buffers[expr.name].dtype == "bool"
    if isinstance(expr, Op) and expr.name == "where":
        return all(is_bool(program, arg) for arg in expr.args)
    return expr in (TRUE, FALSE) or (isinstance(expr, Op) and expr.name in (*_COMPARISONS, "and", "or", "invert"))


def is_integer(program: Program, expr: Expr) -> bool:
    if isinstance(expr, Load):
        return not program.buffers[expr.name].floating
    exact = not isinstance(expr, Op) or expr.name in ("add", "sub", "mul", "neg", "abs", "floordiv", "mod", *_CLAMPS)
    whole = not isinstance(getattr(expr, "value", 0), float)
    return exact and whole and all(is_integer(program, child) for child in expr.children)


def has_fill(expr: Expr) -> bool:
    """Whether it holds a constant as low as `finfo.min`."""
    return expr.value <= -_HUGE if isinstance(expr, Const) else any(map(has_fill, expr.children))


def _is_flag(expr: Expr) -> bool:
    """Whether it is a choice between 0 and 1, which no cast changes."""
    return (
        isinstance(expr, Op)
        and expr.name == "where"
        and all(getattr(x, "value", None) in (0, 1) for x in expr.args[1:])
    )

"""Moves that let a reduction run in the same pass as the reductions whose results it reads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from hotloop.tools.ir.contraction import dtype_of, is_product
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, all_of, op, rewrite, substitute, walk, where
from hotloop.tools.ir.index import is_index, linear, simplify
from hotloop.tools.ir.nest import FLOAT8S, Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.reducers import REDUCERS
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, require_untiled

_NOTHING, _LOWEST = Const(0.0), Const(-math.inf)


class _Parts:
    """Collects the nests that take the place of a lone reduction, one for each statement."""

    def __init__(self, program: Program, at: str, loop: str) -> None:
        self.program, (self.nest, self.stmt) = program, program.find(at)
        require_untiled(self.nest, "take it apart")
        self.loop = self.nest.loop(loop)
        alone = len(self.nest.stmts) == 1 and self.stmt.reduces and program.buffers[self.stmt.name].floating
        if not (alone and loop in self.nest.carried(self.stmt)):
            raise Illegal(f"{at} must be a reduction of floats over {loop}, alone in its nest")
        self.kept = self.stmt.loops - {loop}
        self.index = tuple(map(Var, self.nest.ordered(self.kept)))
        self.when = tuple(test for test in self.stmt.when if loop in test.variables)
        self.buffers: dict[str, Buffer] = {}
        self.nests: list[Nest] = []

    def emit(self, stmt: Stmt, nest: Nest | None = None) -> None:
        self.nests.append(check((nest or self.nest).with_stmts([stmt]).simplified()))

    def declare(self, stem: str) -> str:
        name = fresh(f"{self.stmt.name}_{stem}", self.program.buffers.updated(self.buffers))
        self.buffers[name] = Buffer.dense("f32", [self._size(axis) for axis in self.index])
        return name

    def _size(self, axis: Var) -> int | Expr:
        sizes = zip(self.stmt.index, self.program.buffers[self.stmt.name].varying, strict=False)
        return next((size for position, size in sizes if position == axis), self.nest.extents[axis.name])

    def over(self, reducer: str, values: Sequence[Expr], when: Sequence[Expr], nest: Nest | None = None) -> list[Expr]:
        """A new reduction over the loop, and its results."""
        targets = tuple(map(self.declare, ("top", "sum")[-len(values) :] if reducer != "max" else ("top",)))
        self.emit(Stmt(targets, self.index, tuple(values), self.stmt.loops, reducer, when=tuple(when)), nest)
        return [Load(target, self.index) for target in targets]

    def finished(self, values: Sequence[Expr]) -> Program:
        """Given what the reduction over the loop alone comes to."""
        stmt = self.stmt
        when = tuple(test for test in stmt.when if test not in self.when)
        if self.nest.carried(stmt) == {self.loop.name}:
            empty = REDUCERS[str(stmt.reducer)].start(True)
            for target, value, identity in zip(stmt.targets, values, empty, strict=True):
                self.emit(Stmt((target,), stmt.index, (where(all_of(when), value, identity),), self.kept))
        else:
            rows = [self.declare("row") for _ in values]
            for row, value in zip(rows, values, strict=True):
                self.emit(Stmt((row,), self.index, (value,), self.kept))
            self.emit(replace(stmt, values=tuple(Load(row, self.index) for row in rows), loops=self.kept, when=when))
        return self.program.swap(self.nest, *self.nests, buffers=self.buffers).pruned(stmt.targets)


@dataclass(frozen=True)
class _Term:
    """where(outside, the outer factors * the sum of (the inner factors * exp(scores + shift)) when inside, 0)"""

    inner: tuple[Expr, ...] = ()
    outer: tuple[Expr, ...] = ()
    inside: tuple[Expr, ...] = ()
    outside: tuple[Expr, ...] = ()
    exponents: tuple[tuple[Expr, Expr, Expr], ...] = ()  # each whole, then as scores and shift

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Hoist(Move):
    """y[m, e] += exp(x[m, n] - top[m]) / total[m] * v[n, e]  ->  t, u softmax= x, v; y = u * exp(t - top) / total

    It takes out of a reduction over `loop` the statistics of what it reduces, as factors or as shifts. A cast that
    only feeds a product with a tensor of that dtype is left to the product.
    """

    loop: str

    def apply(self, program: Program) -> Program:
        parts = _Parts(program, self.at, self.loop)
        stmt = parts.stmt
        algebra = _Algebra(program, parts.nest, self.loop)
        if not algebra.statistics or any(map(algebra.waits, stmt.when)):
            raise Illegal(f"the terms of {self.at} must read a reduction of the same tensors over {self.loop}")
        if stmt.reducer in ("max", "softmax") and not any(map(algebra.waits, stmt.values[1:])):
            scores, shift = algebra.shifted(stmt.values[0])
            top, *rest = parts.over(stmt.reducer, (scores, *stmt.values[1:]), parts.when)
            return parts.finished([_at_top(stmt.values[0], scores, shift, top), *rest])
        terms = algebra.terms(stmt.values[0]) if stmt.reducer == "sum" else []
        # Terms with both signs may cancel, which is harmless only where exp weighs them.
        if not 0 < len(terms) <= 2 or any(len(term.exponents) not in (1, len(terms) - 1) for term in terms):
            raise Illegal(f"{self.at} must be a maximum, or a sum of products with at most one exp")
        return parts.finished([reduce(Expr.__add__, (self._sum(parts, term) for term in terms))])

    @staticmethod
    def _sum(parts: _Parts, term: _Term) -> Expr:
        inner, when = reduce(Expr.__mul__, term.inner or [Const(1.0)]), (*parts.when, *term.inside)
        if term.exponents:
            ((whole, scores, shift),) = term.exponents
            top, total = parts.over("softmax", (scores, inner), when)
            total = total * op("exp", _at_top(whole, scores, shift, top))
        else:
            (total,) = parts.over("sum", (inner,), when)
        return where(all_of(term.outside), reduce(Expr.__mul__, term.outer, total), 0.0)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), name) for name in nest.ordered(nest.carried(nest.stmts[0])))


def _at_top(whole: Expr, scores: Expr, shift: Expr, top: Expr) -> Expr:
    """In the original's order if that can be, since (x - max) - log(sum) rounds less than x - (max + log(sum))."""
    return rewrite(whole, {scores: top}.get) if scores in walk(whole) else top + shift


class _Algebra:
    def __init__(self, program: Program, nest: Nest, loop: str) -> None:
        self.program, self.nest, self.loop, stmt = program, nest, loop, nest.stmts[0]
        sources = {load.name for load in stmt.loads if loop in load.variables}
        fixed = {load.name for load in stmt.loads if loop not in load.variables}
        made = [step for step in program.writers(fixed) if isinstance(step, Nest) and step.reads & sources]
        self.statistics = {name for nest in made for name in fixed & nest.writes if nest.writers[name].reduces}
        dtypes = {program.buffers[name].dtype for name in sources}
        if is_product(stmt):
            dtypes |= {dtype_of(program, each) for each in stmt.values[0].children if not self.waits(each)}
        if not dtypes.isdisjoint(FLOAT8S):  # their own cast to 16 bits rounds nothing, and so is not in the IR
            dtypes |= {"f16", "bf16"}
        self.casts = {cast for dtype, cast in (("f16", "half"), ("bf16", "bfloat")) if dtype in dtypes}

    def waits(self, expr: Expr) -> bool:
        return any(load.name in self.statistics for load in expr.loads)

    def _is_fixed(self, expr: Expr) -> bool:
        return self.loop not in expr.variables

    def _total(self, weight: Expr) -> Expr | None:
        """Its row's sum, if it is a softmax's weight. It is then never infinite, and NaN only if the sum is no
        positive number."""
        match weight:
            case Op(name, (inner,)) if name in self.casts:
                return self._total(inner)
            case Op(
                "mul", (Op("exp", (Op("sub", (scores, Load() as top)),)), Op("div", (Const(1.0), Load() as total)))
            ):
                if not {top.name, total.name} <= self.statistics or top.index != total.index:
                    return None
                nest, stmt = self.program.find(top.name)
                own = {
                    at.name: position for at, position in zip(stmt.index, top.index, strict=True) if isinstance(at, Var)
                }
                own |= dict.fromkeys(nest.carried(stmt), Var(self.loop))
                whole = nest.volume(nest.carried(stmt)) >= self.nest.extents[self.loop] and len(nest.carried(stmt)) == 1
                if stmt.targets == (top.name, total.name) and whole and stmt.loops <= own.keys():
                    values = [simplify(substitute(value, own), self.nest.extents) for value in stmt.values]
                    return total if values == [scores, Const(1.0)] else None
        return None

    def shifted(self, expr: Expr) -> tuple[Expr, Expr]:
        """A part that waits for nothing, and a fixed part, which add up to it."""
        if not self.waits(expr):
            return expr, _NOTHING
        if self._is_fixed(expr):
            return _NOTHING, expr
        if not (isinstance(expr, Op) and expr.name in ("add", "sub")):
            raise Illegal(f"{min(self.statistics)} is neither a factor nor a shift of the terms")
        one, other = (
            a if b == _NOTHING else (b if expr.name == "add" else -b) if a == _NOTHING else Op(expr.name, (a, b))
            for a, b in zip(*map(self.shifted, expr.args), strict=True)
        )
        return one, other

    def terms(self, expr: Expr) -> list[_Term]:
        if not self.waits(expr):
            return [_Term(inner=(expr,))]
        if self._is_fixed(expr):
            return [_Term(outer=(expr,))]
        match expr:
            case Op("where", (Op("eq", (weight, Const(math.inf) | Const(_LOWEST.value))), _, rest)) if self._total(
                weight
            ):
                return self.terms(rest)
            case Op("where", (Op("ne", (weight, same)), yes, no)) if weight == same and (total := self._total(weight)):
                return self.terms(op("where", op("invert", op("gt", total, 0.0)), yes, no))
            case Op("mul", (left, right)):
                return [one * other for one in self.terms(left) for other in self.terms(right)]
            case Op("div", (left, right)) if self._is_fixed(right) or not self.waits(right):
                return self.terms(left * (1.0 / right))
            case Op("neg", (inner,)):
                return [term * _Term(outer=(Const(-1.0),)) for term in self.terms(inner)]
            case Op("exp", (inner,)):
                return [_Term(exponents=((inner, *self.shifted(inner)),))]
            case Op("where", (test, yes, no)) if _NOTHING in (yes, no) and (
                self._is_fixed(test) or not self.waits(test)
            ):
                test, value = (test, yes) if no == _NOTHING else (op("invert", test), no)
                mask = _Term(outside=(test,)) if self._is_fixed(test) else _Term(inside=(test,))
                return [term * mask for term in self.terms(value)]
            case Op(name, (inner,)) if name in self.casts:
                return self.terms(inner)
        varying, fixed = self.shifted(expr)
        # Logits of finfo.min at the start of a row are summed before they lose their weight.
        room = 2.0 ** self.nest.extents[self.loop].bit_length()
        return [_Term(inner=(varying * (1 / room),), outer=(Const(room),)), _Term(outer=(fixed,))]


@dataclass(frozen=True)
class Peel(Move):
    """s += where(k < 9, a[k], b[k - 9])  ->  s1 += a[k]; s2 += b[k]; s = s1 + s2

    A reduction is cut in two before step `point` of a loop, as suits one over a concatenation.
    """

    loop: str
    point: int

    def apply(self, program: Program) -> Program:
        parts = _Parts(program, self.at, self.loop)
        stmt, loop = parts.stmt, parts.loop
        if not 0 < self.point < loop.extent or stmt.reducer not in ("sum", "max", "softmax"):
            raise Illegal(f"peel a sum, a maximum or a softmax, at a step from 1 to {loop.extent - 1}")
        states, reducer = [], REDUCERS[stmt.reducer]
        for start, count in ((0, self.point), (self.point, loop.extent - self.point)):
            moved = {loop.name: Var(loop.name) + start if count > 1 else Const(start)}
            values, when = ([substitute(each, moved) for each in part] for part in (stmt.values, parts.when))
            if count > 1:
                values = parts.over(stmt.reducer, values, when, parts.nest.with_loop(replace(loop, extent=count)))
            else:
                values = [where(all_of(when), *pair) for pair in zip(values, reducer.start(True), strict=True)]
            states.append(tuple(values))
        return parts.finished(reducer.combine(*states))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        """Where the terms choose by the loop's position alone."""
        stmt = nest.stmts[0]
        for node in walk(*stmt.values):
            if isinstance(node, Op) and node.name in ("lt", "ge") and all(map(is_index, node.args)):
                gap = linear(node.args[0] - node.args[1], nest.extents)
                if loop := next((name for name in nest.carried(stmt) if gap.terms == {Var(name): 1}), None):
                    yield cls(program.label(nest), loop, -gap.constant)

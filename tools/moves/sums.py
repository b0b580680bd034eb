"""Moves that regroup sums of products."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import permutations
from typing import ClassVar

from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.elements import Factors, axes_at, maker, reduced, unrounded
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, all_of, op, rewrite, substitute, where
from hotloop.tools.ir.index import inside, is_index, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, require_untiled

_CASTS = {"f16": "half", "bf16": "bfloat"}
_MOST_AXES = 5


def _lone_sum(program: Program, at: str) -> tuple[Nest, Stmt]:
    nest, stmt = program.find(at)
    require_untiled(nest, "regroup its sum")
    if len(nest.stmts) > 1 or stmt.reducer != "sum" or stmt.along or not program.buffers[stmt.name].floating:
        raise Illegal(f"{at} must be a sum of floats, alone in its nest")
    return nest, stmt


@dataclass(frozen=True)
class Reassociate(Move):
    """g[m, n] += a[m, e] * v[n, e]; s[m] += p[m, n] * g[m, n]  ->  s[m] += a[m, e] * y[m, e]

    There `product` is y[m, e] += p[m, n] * v[n, e], which the program has already. Terms may have further factors that
    do not change along n. A softmax's backward so needs no pass of its own over the scores.
    """

    product: str

    algebraic: ClassVar[bool] = True
    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = _lone_sum(program, self.at)
        known = maker(program, self.product)
        earlier = known and is_product(known[1]) and program.position(known[0]) < program.position(nest)
        if not (known and earlier and len(known[1].loops) <= _MOST_AXES and len(nest.carried(stmt)) == 1):
            raise Illegal(f"{self.at} must sum over one axis, and {self.product} must be a whole product before it")
        (key,), feature = nest.carried(stmt), fresh("e", nest.extents)
        terms = Factors().times(unrounded(program, stmt.values[0], nest.extents))
        for load in [each for each in terms.values if isinstance(each, Load) and key in each.variables]:
            made = maker(program, load.name)
            if not (made and is_product(made[1])):
                continue
            loop = Loop(feature, made[0].volume(made[0].carried(made[1])))
            wider = replace(nest, loops=(*nest.loops, loop))
            if value := _regrouped(program, wider, terms, load, *known):
                when = tuple(test for test in stmt.when if key not in test.variables)
                new = replace(stmt, values=(value,), loops=stmt.loops - {key} | {feature}, when=when)
                return program.swap(nest, check(wider.with_stmts([new]))).pruned(stmt.reads)
        raise Illegal(f"{self.at} does not weigh a product of {self.product}'s values by {self.product}'s weights")

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        before = [each.stmts[0] for each in program.steps[: program.position(nest)] if isinstance(each, Nest)]
        return (cls(program.label(nest), stmt.name) for stmt in before if is_product(stmt))


def _regrouped(program: Program, nest: Nest, terms: Factors, load: Load, source: Nest, known: Stmt) -> Expr | None:
    """The new term, in a nest whose last loop is the depth of the product that is loaded."""
    extents, feature, (key,) = nest.extents, nest.loops[-1].name, nest.carried(nest.stmts[0])
    inner = reduced(program, load, "sum", feature, extents)
    if not inner or inner.when:
        return None
    first, original = program.find(load.name)
    axes = [(at, first.extents[name]) for name, at in axes_at(original, load).items()]
    axes.append((Var(feature), extents[feature]))

    plain = partial(unrounded, program, extents=extents)
    for order in permutations(axes) if len(axes) == len(source.loops) else ():
        if [size for _, size in order] != [loop.extent for loop in source.loops]:
            continue
        bindings = {loop.name: at for loop, (at, _) in zip(source.loops, order, strict=True)}
        if [bindings[name] for name in source.carried(known)] != [Var(key)]:
            continue
        theirs = known.map(lambda expr, at=bindings: simplify(substitute(expr, at), extents))  # type: ignore[misc]
        limits = [{test for test in each.when if key in test.variables} for each in (theirs, nest.stmts[0])]
        weights, values = sorted(theirs.values[0].children, key=lambda each: feature in each.variables)
        other, shared = sorted(inner.values[0].children, key=lambda each: key in each.variables)
        apart = feature not in weights.variables and key not in other.variables
        if not apart or limits[0] != limits[1] or set(theirs.when) - limits[0] or plain(values) != plain(shared):
            continue
        used = Factors().times(plain(weights)).times(load)
        rest, tests = terms.values - used.values, [test for test in terms.tests if test not in used.tests]
        within = used.values <= terms.values and used.tests.keys() <= terms.tests.keys()
        if within and not any(key in each.variables for each in (*rest, *tests)):
            return where(all_of(tests), reduce(Expr.__mul__, rest.elements(), other * theirs.store), 0.0)
    return None


@dataclass(frozen=True)
class MergeSums(Move):
    """t[h, n] += f(h, n, m); s[j, n] += t[j * 4 + g, n] * c[g]  ->  s[j, n] += f(j * 4 + g, n, m) * c[g]"""

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = _lone_sum(program, self.at)
        terms = Factors().times(stmt.values[0])
        others = [*terms.tests, *stmt.when, *terms.values.elements()]
        factors = (each for each in terms.values if isinstance(each, Load) and all(map(is_index, each.index)))
        once = (each for each in factors if sum(each.name in {x.name for x in part.loads} for part in others) == 1)
        sums = ((load, made) for load in once if (made := maker(program, load.name)) and made[1].reducer == "sum")
        if not (found := max(sums, key=lambda each: program.buffers[each[0].name].numel, default=None)):
            raise Illegal(f"the terms of {self.at} must be multiples of the elements of another whole sum")
        load, made = found
        source, inner = made
        buffer = program.buffers[load.name]
        alone = len(program.readers([load.name])) == 1 and load.name not in program.outputs
        if not alone or nest.volume(stmt.loops) != buffer.numel or inside(load.index, buffer.shape, nest.extents):
            raise Illegal(f"{self.at} must read each element of {load.name} once, and nothing else may")
        loops, bindings = list(nest.loops), axes_at(inner, load)
        for name in source.ordered(source.carried(inner)):
            loops.append(Loop(fresh(name, {loop.name for loop in loops}), source.extents[name]))
            bindings[name] = Var(loops[-1].name)
        inner = inner.map(lambda expr: substitute(expr, bindings))
        names = frozenset(loop.name for loop in loops)
        value = rewrite(stmt.values[0], {load: inner.values[0]}.get)  # type: ignore[arg-type]
        both = replace(stmt, values=(value,), loops=names, when=(*stmt.when, *inner.when))
        return program.swap(nest, check(Nest(tuple(loops), (both,)).simplified())).pruned([load.name])


@dataclass(frozen=True)
class Unscale(Move):
    """y[m, e] += p[m, n] * 0.5 * v[n, e]  ->  t[m, e] += p[m, n] * v[n, e]; y[m, e] = t[m, e] * 0.5"""

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = _lone_sum(program, self.at)
        parts = [*map(_unscaled, stmt.values[0].children)] if is_product(stmt) else []
        if not parts or (scale := parts[0][1] * parts[1][1]) == 1:
            raise Illegal(f"{self.at} must be a product, and an operand must end with a moderate constant factor")
        name = fresh(f"{stmt.name}_unscaled", program.buffers)
        plain = replace(stmt, targets=(name,), values=(parts[0][0] * parts[1][0],))
        scaled = Stmt(stmt.targets, stmt.index, (plain.store * scale,), stmt.loops - nest.carried(stmt))
        buffers = {name: Buffer.dense("f32", program.buffers[stmt.name].actual_shape)}
        return program.swap(nest, nest.with_stmts([plain]), nest.with_stmts([scaled]), buffers=buffers)


def _unscaled(value: Expr) -> tuple[Expr, float]:
    match value:
        case Op("mul" | "div" as name, (inner, Const(float(factor)))) if 2.0**-10 < abs(factor) < 2.0**10:
            inner, scale = _unscaled(inner)
            return inner, scale * factor if name == "mul" else scale / factor
    return value, 1.0


@dataclass(frozen=True)
class CastOperand(Move):
    """y += t * v  ->  y += half(t) * v, if `tensor` has 16 bits, so that t is still rounded once it is inlined."""

    tensor: str

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        operands = stmt.values[0].children if is_product(stmt) else ()
        load = next((each for each in operands if isinstance(each, Load) and each.name == self.tensor), None)
        if not (load and (cast := _CASTS.get(program.buffers[self.tensor].dtype))) or self.tensor in nest.writes:
            raise Illegal(f"{self.tensor} must be a stored 16-bit operand of the product {self.at}")
        term = Op("mul", tuple(op(cast, each) if each == load else each for each in operands))
        return program.swap(nest, nest.swap(stmt, replace(stmt, values=(term,))))

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), tensor) for tensor in sorted(nest.reads))

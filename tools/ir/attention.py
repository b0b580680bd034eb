"""Recognises softmax(scale * q @ k.T + bias) @ v, however it is spread over a program's untiled nests."""

import math
from dataclasses import dataclass
from itertools import permutations

from hotloop.tools.ir.contraction import contraction
from hotloop.tools.ir.expr import NARROWING, ZERO, Const, Expr, Load, Op, Var, op, rewrite, substitute, where
from hotloop.tools.ir.index import inside, simplify
from hotloop.tools.ir.nest import Illegal, Nest, Stmt
from hotloop.tools.ir.program import Program

_DTYPES = ("f32", "f16", "bf16")  # that the libraries take
ROW, KEY, FEATURE, COLUMN = (Var(f"#{name}") for name in ("row", "key", "feature", "column"))
NO_BIAS = Const(0.0)
_MOST_INLINED = 8  # nests, one behind the other


@dataclass(frozen=True)
class SoftmaxAttention:
    """The expressions are in terms of ROW, KEY, FEATURE, COLUMN and the second product's batch loops."""

    query: Expr
    key: Expr
    value: Expr
    bias: Expr
    scale: float
    dtype: str
    zeroes_empty_rows: bool  # as SDPA does, where a plain softmax gives NaN
    batch: tuple[str, ...]
    row: Expr  # these two are the second product's own names for ROW and COLUMN
    column: Expr
    scores: str  # the first product
    extents: dict[str, int]


def masking_limit(dtype: str) -> float:
    """A bias this low masks its score: their sum rounds the score away. finfo.min is one, and so is -1e9."""
    return -(2.0**15) if dtype == "f16" else -(2.0**29)


def softmax_attention(program: Program, nest: Nest, stmt: Stmt) -> SoftmaxAttention:
    """Of which this statement is the second product. Raises Illegal."""
    parts = contraction(nest, stmt)
    if len(nest.stmts) > 1 or stmt.when or len(parts.summed) != 1 or parts.depth != parts.summed:
        raise Illegal(f"{stmt.name} must be a product over one axis, alone in its nest")
    for weights, value in (parts.operands, parts.operands[::-1]):
        kept = [at.name for at in stmt.index if isinstance(at, Var)]
        rows = [name for name in kept if name not in value.variables][-1:]
        columns = [name for name in kept if name not in weights.variables][-1:]
        named = {parts.depth[0]: KEY, **dict.fromkeys(rows, ROW), **dict.fromkeys(columns, COLUMN)}
        extents = {ROW.name: 1, COLUMN.name: 1, **nest.extents}
        extents |= {new.name: nest.extents[old] for old, new in named.items()}
        reader = _Reader(program, nest, extents, _exact_dtype(program, value))
        weights, value = (simplify(substitute(each, named), extents) for each in (weights, value))
        if softmax := reader.softmax(weights):
            score, zeroes = softmax
            query, key, scores = reader.product(score)
            scale, bias = reader.linear(score, scores, 1.0)
            batch = tuple(name for name in kept if name not in named)
            row, column = (Var(names[0]) if names else ZERO for names in (rows, columns))
            return SoftmaxAttention(
                query, key, value, bias, scale, reader.dtype, zeroes, batch, row, column, scores.name, extents
            )
    raise Illegal(f"neither operand of {stmt.name} is a softmax, in the other's dtype, over the axis that it sums")


def _exact_dtype(program: Program, operand: Expr) -> str:
    """That of a stored or a cast operand. Any other is float32."""
    if isinstance(operand, Load) and program.buffers[operand.name].dtype in _DTYPES:
        return program.buffers[operand.name].dtype
    name = operand.name if isinstance(operand, Op) else None
    return next((dtype for dtype in _DTYPES if name and NARROWING.get(dtype) == name), "f32")


class _Reader:
    """Reads backwards from the second product, through the statements that make what it loads."""

    def __init__(self, program: Program, last: Nest, extents: dict[str, int], dtype: str) -> None:
        self.program, self.extents, self.dtype = program, extents, dtype
        self.stop = program.position(last)

    def softmax(self, weights: Expr) -> tuple[Expr, bool] | None:
        """The score, and whether a row of -inf gives zeros."""
        if _exact_dtype(self.program, weights) != self.dtype:
            return None
        weights, guard = self._uncast(weights), None
        match weights:
            case Op("where", (Op("eq", (tested, Const(low))), Const(0.0), share)) if low == -math.inf:
                weights, guard = self._uncast(share), tested
        match weights:
            case Op("mul", (Op("exp", (Op("sub", (score, Load() as top)),)), Op("div", (Const(1.0), Load() as total)))):
                terms = self._term(top, "max", KEY), self._term(total, "sum", KEY)
                score = self._inlined(score)
                found = [term and self._inlined(term) for term in terms]
                by_row = KEY.name not in top.variables | total.variables
                if by_row and guard in (None, top) and found == [score, op("exp", score - top)]:
                    return score, guard is not None
        return None

    def product(self, score: Expr) -> tuple[Expr, Expr, Load]:
        """The query, the key, and the load of their product."""
        for load in score.loads:
            self.extents.pop(FEATURE.name, None)
            term = self._term(load, "sum", FEATURE)
            for query, key in permutations(term.args) if isinstance(term, Op) and term.name == "mul" else ():
                apart = KEY.name not in query.variables and ROW.name not in key.variables
                alike = {_exact_dtype(self.program, each) for each in (query, key)} == {self.dtype}
                if apart and alike and FEATURE.name in query.variables & key.variables and KEY.name in key.variables:
                    return query, key, load
        raise Illegal("the scores are not a product of queries and keys that have the values' dtype")

    def linear(self, score: Expr, product: Load, factor: float) -> tuple[float, Expr]:
        """The scale and the bias for which factor * score is scale * product + bias."""

        def scaled(term: Expr, by: float) -> Expr:
            if not self._fits(term):
                raise Illegal(f"the bias is more precise than {self.dtype}, in which attention takes it")
            return term if by == 1 else term * by

        def hides(fill: Expr) -> bool:
            fill = self._uncast(fill)
            return isinstance(fill, Const) and fill.value * factor <= masking_limit(self.dtype)

        match self._uncast(score):
            case Load() as load if load == product and 0 < factor < math.inf:
                return factor, NO_BIAS
            case Op("mul", (inner, Const(number)) | (Const(number), inner)):
                return self.linear(inner, product, factor * number)
            case Op("div" | "div_rn", (inner, Const(number))) if number:
                return self.linear(inner, product, factor / number)
            case Op("add" | "sub" as name, (left, right)) if (product in left.loads) != (product in right.loads):
                terms = [(left, factor), (right, factor if name == "add" else -factor)]
                (inner, by), other = terms if product in left.loads else terms[::-1]
                scale, bias = self.linear(inner, product, by)
                return scale, scaled(*other) if bias == NO_BIAS else bias + scaled(*other)
            case Op("where", (test, yes, no)) if product not in test.loads and (hides(yes) or hides(no)):
                inner, fill = (yes, no) if hides(no) else (no, yes)
                (scale, bias), fill = self.linear(inner, product, factor), scaled(fill, factor)
                return scale, where(test, bias, fill) if hides(no) else where(test, fill, bias)
        raise Illegal("the scores may only be scaled by a positive constant, masked, and given a bias")

    def _fits(self, bias: Expr) -> bool:
        """Whether it is made of values of the operands' dtype, so that eager has no more of its bits."""
        if isinstance(bias, Const) or self.dtype in ("f32", _exact_dtype(self.program, bias)):
            return True
        plain = isinstance(bias, Op) and bias.name in ("where", "add", "sub", "mul", "neg")
        return plain and all(map(self._fits, bias.children[-2:]))

    def _uncast(self, expr: Expr) -> Expr:
        """What was computed, before it was stored or cast to the operands' dtype."""
        if isinstance(expr, Op) and expr.name == NARROWING.get(self.dtype):
            return self._uncast(expr.args[0])
        made = self._assigned(expr)
        return self._uncast(made) if made else expr

    def _inlined(self, expr: Expr, levels: int = _MOST_INLINED) -> Expr:
        def made(node: Expr) -> Expr | None:
            value = self._assigned(node) if levels else None
            return value and self._inlined(value, levels - 1)

        return simplify(rewrite(expr, made), self.extents)

    def _assigned(self, expr: Expr) -> Expr | None:
        """The value that a plain assignment stored there."""
        if not (isinstance(expr, Load) and (value := self._term(expr, None))):
            return None
        narrowing = NARROWING.get(self.program.buffers[expr.name].dtype)
        return op(narrowing, value) if narrowing else value

    def _term(self, load: Load, reducer: str | None, along: Var | None = None) -> Expr | None:
        """What the one statement that writes an element assigns to it, or accumulates in it over all of an axis."""
        program, buffer = self.program, self.program.buffers[load.name]
        nest = program.writers([load.name])[0] if program.written_once(load.name) else None
        if not isinstance(nest, Nest) or nest.derived or inside(load.index, buffer.shape, self.extents):
            return None
        stmt = nest.writers[load.name]
        sizes = tuple(nest.extents[at.name] if isinstance(at, Var) else int(at == ZERO) for at in stmt.index)
        plain = stmt.reducer == reducer and not (stmt.when or stmt.along) and sizes == buffer.shape
        if not plain or program.writers(stmt.reads, program.position(nest) + 1, self.stop):
            return None
        bindings = {own.name: at for own, at in zip(stmt.index, load.index, strict=True) if isinstance(own, Var)}
        carried = nest.carried(stmt)
        if len(carried) != (along is not None):
            return None
        if along:
            (loop,) = carried
            if self.extents.setdefault(along.name, nest.extents[loop]) != nest.extents[loop]:
                return None
            bindings[loop] = along
        return simplify(substitute(stmt.values[0], bindings), self.extents)

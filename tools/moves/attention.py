"""The move that gives attention to PyTorch's fused kernels."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from hotloop.tools.ir.attention import COLUMN, FEATURE, KEY, ROW, SoftmaxAttention, masking_limit, softmax_attention
from hotloop.tools.ir.call import Call, Operand, as_strided
from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.expr import NARROWING, ZERO, Expr, Index, Load, Op, Var, op, substitute, variables, walk, where
from hotloop.tools.ir.index import digits, flatten, inside, is_digit, is_index, linear, offset, simplify
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import ANY, Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.moves.base import Move, covers, is_whole, require_fixed_sizes, require_untiled
from hotloop.tools.moves.fusion import Inline

SDPA = "aten.scaled_dot_product_attention.default"
_AXES = ("b", "h", "m", "n")
_INDEX = tuple(map(Var, _AXES))


@dataclass(frozen=True)
class Attention(Move):
    """t = softmax(q @ k.T * c + bias) @ v  ->  t = scaled_dot_product_attention(q, k, v, bias, scale=c)

    That is cuDNN on an H100. `at` is the second product. A mask is a bias of -inf or of finfo.min, and a causal one is
    never stored. An operand that is no aligned view is copied first. Other products of the program stay nests.
    """

    def apply(self, program: Program) -> Program:
        nest, layout = program.find(self.at)[0], heads_of(program, self.at)
        writer = Writer(program, nest.stmts[0].name, layout)
        result = writer.call()
        program = program.swap(nest, *writer.steps, as_copy(nest, result), buffers=writer.buffers).pruned(nest.reads)
        require_no_scores(program, layout.found)
        with suppress(Illegal):
            program = Inline(self.at).apply(program)
        return without_copy(program, result.name)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest, stmt)) for stmt in nest.stmts if is_product(stmt))


def heads_of(program: Program, at: str, grouped: bool = True) -> "Heads":
    """The cheapest way to pass the attention whose second product this is."""
    nest, stmt = program.find(at)
    require_untiled(nest, "call attention")
    require_fixed_sizes(program, "give one nest to a library")
    found = softmax_attention(program, nest, stmt)
    if not (program.written_once(stmt.name) and covers(program, nest, stmt.store)):
        raise Illegal(f"{at} must be a whole product")
    causal = _is_causal(found)
    masked = not causal and _constant(found.bias) != 0
    counts = _divisors(nest.volume(found.batch))
    return min((Heads(program, found, heads, causal, masked, grouped) for heads in counts), key=Heads.cost)


def as_copy(nest: Nest, value: Expr) -> Nest:
    """A sum's nest, when its result is known."""
    stmt = nest.stmts[0]
    return nest.swap(stmt, replace(stmt, values=(value,), reducer=None, loops=stmt.store.variables)).simplified()


def require_no_scores(program: Program, found: SoftmaxAttention) -> None:
    if found.scores in program.buffers:
        raise Illegal(f"the scores {found.scores} are needed elsewhere too, so attention would compute them twice")


@dataclass(frozen=True)
class Argument:
    """An argument of the call, as an expression of _AXES."""

    value: Expr
    shape: tuple[int, ...]

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip(_AXES, self.shape, strict=True))

    def strides(self, program: Program, dtype: str) -> tuple[list[int], int] | None:
        """And the offset, if it is a view that the fused kernels take: rows are dense, and aligned if they can be."""
        load, extents = self.value, self.extents
        if not isinstance(load, Load) or (buffer := program.buffers[load.name]).dtype != dtype:
            return None
        address = offset(load, buffer.strides, extents)
        if not is_index(address) or inside(load.index, buffer.shape, extents):
            return None
        form, dense = linear(address, extents), Buffer.dense(dtype, self.shape).strides
        steps = zip(_INDEX, self.shape, dense, strict=True)
        strides = [form.terms.get(axis, 0) if size > 1 else usual for axis, size, usual in steps]
        aligned = not any(each % math.gcd(8, self.shape[-1]) for each in (*strides[:-1], form.constant))
        viewed = form.terms.keys() <= {*_INDEX} and min(strides) > 0 and strides[-1] == 1
        return (strides, form.constant) if viewed and aligned else None


class Heads:
    """The operands in four dimensions, when the batch loops are taken as sequences of this many heads."""

    def __init__(
        self, program: Program, found: SoftmaxAttention, heads: int, causal: bool, masked: bool, grouped: bool
    ) -> None:
        self.program, self.found, self.heads, self.causal = program, found, heads, causal
        self.sizes = [found.extents[name] for name in found.batch]
        self.batch = math.prod(self.sizes) // heads
        self.group = next(
            group for group in reversed(_divisors(heads if grouped else 1)) if group == 1 or self._shares(group)
        )
        self.query = self.tensor(found.query, ROW, FEATURE)
        self.key = self.tensor(found.key, KEY, FEATURE, self.group)
        self.value = self.tensor(found.value, KEY, COLUMN, self.group)
        self.bias = None
        if masked:
            bias = self.tensor(found.bias, ROW, KEY)
            shape = (size if axis in (*bias.value.variables, "n") else 1 for axis, size in bias.extents.items())
            self.bias = Argument(bias.value, tuple(shape))

    def cost(self) -> tuple[int, ...]:
        """The elements that must be copied; then how far it is from the code's own axes, and from a square grid.

        A backward's speed depends on how heads are grouped, so there the queries keep their sequences.
        """
        tensors = [*filter(None, (self.query, self.key, self.value, self.bias))]
        copied = sum(math.prod(each.shape) for each in tensors if not each.strides(self.program, self.found.dtype))
        shapes = (self.program.buffers[load.name].shape[:1] for load in self.query.value.loads)
        regrouped = bool(self.program.cotangents) and (self.batch,) not in shapes
        return (
            copied,
            regrouped,
            sum(map(is_digit, walk(*(each.value for each in tensors)))),
            max(self.batch, self.heads),
        )

    def place(self, batch: Iterable[Expr]) -> tuple[Expr, Expr]:
        """The sequence and the head at these values of the batch loops."""
        head = flatten([*batch], self.sizes)
        return head // self.heads, head % self.heads

    def _at(self, head: Expr) -> dict[str, Expr]:
        return dict(zip(self.found.batch, digits(_INDEX[0] * self.heads + head, self.sizes), strict=True))

    def _shares(self, group: int) -> bool:
        """Whether that many neighbouring heads have the same keys and values."""
        extents = {**self.found.extents, "b": self.batch, "h": self.heads // group, "#member": group}
        at = self._at(_INDEX[1] * group + Var("#member"))
        shared = (simplify(substitute(each, at), extents) for each in (self.found.key, self.found.value))
        return "#member" not in variables(shared)

    def tensor(self, value: Expr, rows: Var, columns: Var, group: int = 1) -> Argument:
        shape = (self.batch, self.heads // group, self.found.extents[rows.name], self.found.extents[columns.name])
        at = {**self._at(_INDEX[1] * group), rows.name: _INDEX[2], columns.name: _INDEX[3]}
        return Argument(simplify(substitute(value, at), dict(zip(_AXES, shape, strict=True))), shape)


class Writer:
    """Collects the steps that replace the second product."""

    def __init__(self, program: Program, name: str, layout: Heads) -> None:
        self.program, self.name, self.layout, self.dtype = program, name, layout, layout.found.dtype
        self.steps: list[Step] = []
        self.buffers: dict[str, Buffer] = {}

    def call(self) -> Load:
        """Where the second product's loops find the result."""
        layout, found = self.layout, self.layout.found
        query, bias = layout.query, layout.bias
        if bias and not (found.zeroes_empty_rows or sees_a_key(found)):
            query, bias = self._mend_empty_rows(query, bias)
        tensors = {"query": query, "key": layout.key, "value": layout.value, "bias": bias}
        arguments = tuple(self.operand(stem, tensor) if tensor else None for stem, tensor in tensors.items())
        options: dict[str, Operand] = {"is_causal": layout.causal, "scale": found.scale, "enable_gqa": layout.group > 1}
        # The result is laid out as the queries are.
        view = query.strides(self.program, self.dtype)
        order = (0, 2, 1, 3) if view and view[0][1] < view[0][2] else (0, 1, 2, 3)
        shape = (*query.shape[:3], layout.value.shape[3])
        whole = self.declare("heads", Buffer.dense(ANY, ()))
        result = self.declare("flat", Buffer.dense(self.dtype, [shape[axis] for axis in order]))
        self.steps += [
            Call((whole,), SDPA, arguments, options),
            Call((result,), "aten.permute.default", (whole, order)),
        ]
        index = (*layout.place(map(Var, found.batch)), found.row, found.column)
        return Load(result, tuple(index[axis] for axis in order))

    def _mend_empty_rows(self, query: Argument, bias: Argument) -> tuple[Argument, Argument]:
        """Where every key is masked, a plain softmax gives NaN under -inf, and equal weights under finfo.min. The fused
        kernels give neither, so such a row gets a query of NaN or of zero, and a mask that shows those keys."""
        top = self.store("top", bias, "f32", "max")
        empty = op("le", top, masking_limit(self.dtype))
        shown = where(empty, where(op("eq", bias.value, top), 0.0, -math.inf), bias.value)
        blank = where(empty, where(op("eq", top, -math.inf), math.nan, 0.0), query.value)
        return replace(query, value=blank), replace(bias, value=shown)

    def operand(self, stem: str, tensor: Argument) -> Operand:
        if not (view := tensor.strides(self.program, self.dtype)):
            return self.store(stem, tensor, self.dtype).name
        return as_strided(tensor.value.loads[-1].name, tensor.shape, *view)

    def store(self, stem: str, tensor: Argument, dtype: str, reducer: str | None = None) -> Load:
        """With a reducer, over the last axis."""
        shape = (*tensor.shape[:-1], 1) if reducer else tensor.shape
        name = self.declare(stem, Buffer.dense(dtype, shape))
        loops = tuple(Loop(axis, size) for axis, size in tensor.extents.items() if size > 1)
        index: Index = tuple(axis if size > 1 else ZERO for axis, size in zip(_INDEX, shape, strict=True))
        stmt = Stmt((name,), index, (tensor.value,), frozenset(loop.name for loop in loops), reducer)
        self.steps.append(Nest(loops, (stmt,)))
        return stmt.store

    def declare(self, stem: str, buffer: Buffer) -> str:
        self.buffers[name := fresh(f"{self.name}_{stem}", self.program.buffers)] = buffer
        return name


def without_copy(program: Program, result: str) -> Program:
    """A nest that only gives the result another shape becomes a view of it."""
    nest, *others = program.readers([result])
    if others or not (isinstance(nest, Nest) and is_whole(program, nest) and program.written_once(nest.stmts[0].name)):
        return program
    stmt, source = nest.stmts[0], program.buffers[result]
    load, target = stmt.values[0], program.buffers[stmt.name]
    while isinstance(load, Op) and load.name == NARROWING.get(source.dtype):
        load = load.args[0]
    alike = target.contiguous and (target.dtype, target.numel) == (source.dtype, source.numel)
    if not (alike and isinstance(load, Load) and nest.address(load, source) == nest.address(stmt.store, target)):
        return program
    return program.swap(nest, Call((stmt.name,), "aten._unsafe_view.default", (result, target.shape)))


def _is_causal(found: SoftmaxAttention) -> bool:
    """Whether the bias is zero up to the diagonal, and masks all beyond it."""
    distance = Var("#distance")
    shown = _bias_at(found, {ROW.name: KEY + distance})
    return shown == 0 and _bias_at(found, {KEY.name: ROW + distance + 1}) <= masking_limit(found.dtype)


def sees_a_key(found: SoftmaxAttention) -> bool:
    """Whether the indices alone show that no row is masked whole."""
    keys = [ZERO, ROW] if found.extents[ROW.name] <= found.extents[KEY.name] else [ZERO]
    return any(_bias_at(found, {KEY.name: key}) > masking_limit(found.dtype) for key in keys)


def _bias_at(found: SoftmaxAttention, at: Mapping[str, Expr]) -> float:
    extents = {**found.extents, "#distance": max(found.extents[ROW.name], found.extents[KEY.name])}
    return _constant(simplify(substitute(found.bias, at), extents))


def _constant(expr: Expr) -> float:
    """Its value, or NaN if that varies."""
    if expr.variables or expr.loads:
        return math.nan
    nest = Nest((), (Stmt(("value",), (), (expr,), frozenset()),))
    return float(interpret(Program({"value": Buffer.dense("f32", ())}, (), ("value",), [nest]), [])[0])


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})

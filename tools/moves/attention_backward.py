"""The move that gives attention and its backward to PyTorch's fused kernels."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from hotloop.tools.ir.attention import COLUMN, ROW
from hotloop.tools.ir.attention_backward import Gradient, gradients
from hotloop.tools.ir.call import ATTENTION, ATTENTION_BACKWARD, SPLIT_AXES, Call, Operand, as_strided
from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.elements import axes_at
from hotloop.tools.ir.expr import ZERO, Expr, Load, Var, substitute
from hotloop.tools.ir.index import inside, is_index, simplify
from hotloop.tools.ir.nest import ANY, Buffer, Illegal, Loop, Nest, Stmt
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.attention import (
    Argument,
    Heads,
    Writer,
    as_copy,
    heads_of,
    require_no_scores,
    sees_a_key,
    without_copy,
)
from hotloop.tools.moves.base import Move
from hotloop.tools.moves.fusion import Inline

Order = tuple[int, ...]  # of four axes in memory, the outermost first
_OPERANDS = ("query", "key", "value")


@dataclass(frozen=True)
class TrainAttention(Move):
    """As `Attention`, with the backward a call too. The result and each row's log-sum-exp are saved.

    The calls are to cuDNN if the `device` is cuda, which takes 16 bits and no mask but a causal one. On a cpu, any
    mask or bias will do that needs no gradient.
    """

    device: str

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        with suppress(Illegal):
            return self._called(program, heads_of(program, self.at))
        return self._called(program, heads_of(program, self.at, grouped=False))

    def _called(self, program: Program, layout: Heads) -> Program:
        self._check(layout)
        nest, found = program.find(self.at)[0], layout.found
        matched = gradients(program, nest, found)
        forward = Writer(program, nest.stmts[0].name, layout)
        tensors = dict(zip((*_OPERANDS, "bias"), (layout.query, layout.key, layout.value, layout.bias), strict=True))
        arguments = (
            *(forward.operand(stem, x) if x else None for stem, x in tensors.items()),
            layout.causal,
            found.scale,
        )
        order, whole = _order(program, layout, layout.query), forward.declare("heads", Buffer.dense(ANY, ()))
        logs = forward.declare("logs", Buffer.dense("f32", (*layout.query.shape[:3], 1)))
        forward.steps.append(Call((whole, logs), ATTENTION, arguments))
        result = _flat(forward, "flat", whole, layout.query.shape, order)
        index = (*layout.place(map(Var, found.batch)), found.row, found.column)
        copy = as_copy(nest, Load(result, tuple(index[axis] for axis in order)))
        program = program.swap(nest, *forward.steps, copy, buffers=forward.buffers)
        with suppress(Illegal):
            program = Inline(self.at).apply(program)
        program = without_copy(program, result)
        views = [step for step in program.readers([result]) if isinstance(step, Call) and step.op == SPLIT_AXES]
        saved = views[0].targets[0] if views else result

        strides = _strides(layout.query.shape, order)
        known = (as_strided(saved, layout.query.shape, strides, 0), logs)
        program = self._backward(program, layout, matched, arguments, known, order)
        program = program.pruned([*nest.reads, *(name for each in matched for name in each.nest.reads)])
        require_no_scores(program, found)
        return program

    def _check(self, layout: Heads) -> None:
        found, (*_, keys, features) = layout.found, layout.key.shape
        if self.device not in ("cpu", "cuda"):
            raise Illegal(f"the device is cpu or cuda, not {self.device}")
        if features != layout.value.shape[3] or min(keys, features, layout.query.shape[2]) == 1:
            raise Illegal("keys and values must be as wide, and there must be several keys and queries")
        if self.device == "cuda" and (layout.bias or found.dtype == "f32" or features % 8 or features > 256):
            raise Illegal("cuDNN trains 16-bit heads of 8, 16, ... 256 features, with no mask but a causal one")
        if layout.bias and not (found.zeroes_empty_rows or sees_a_key(found)):
            raise Illegal("a row may have no key, and the fused kernels would give it another gradient")

    def _backward(
        self,
        program: Program,
        layout: Heads,
        matched: Sequence[Gradient],
        arguments: Sequence[Operand],
        known: Sequence[Operand],
        order: Order,
    ) -> Program:
        first, found = program.find(matched[0].nest.stmts[0].name)[0], layout.found
        writer = Writer(program, first.stmts[0].name, layout)
        given = _cotangent(writer, layout.tensor(matched[0].cotangent, ROW, COLUMN), order)
        wanted = {each.of for each in matched}
        wholes = [writer.declare(kind, Buffer.dense(ANY, ())) if kind in wanted else "_" for kind in _OPERANDS]
        writer.steps.append(Call(tuple(wholes), ATTENTION_BACKWARD, (*arguments, given, *known)))
        results: dict[str, tuple[str, Order]] = {}
        for kind, whole, tensor in zip(_OPERANDS, wholes, (layout.query, layout.key, layout.value), strict=True):
            if kind in wanted:
                own = _order(program, layout, tensor) if self.device == "cuda" else (0, 2, 1, 3)
                results[kind] = _flat(writer, f"{kind}_flat", whole, tensor.shape, own), own
        program = program.swap(first, *writer.steps, first, buffers=writer.buffers)
        copies = []
        for each in matched:
            nest, (result, own) = program.find(each.nest.stmts[0].name)[0], results[each.of]
            index = (*layout.place(each.index[: len(found.batch)]), *each.index[-2:])
            if each.of != "query" and layout.group > 1:
                nest, index = _over_the_group(program, nest, index, layout.group)
            program = program.swap(nest, as_copy(nest, Load(result, tuple(index[axis] for axis in own))))
            program = program.pruned(nest.reads)
            copies.append(nest.stmts[0].name)
        for name in copies:
            with suppress(Illegal):
                program = Inline(name).apply(program)
        for result, _ in results.values():
            program = without_copy(program, result)
        return program

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest, stmt), "cpu") for stmt in nest.stmts if is_product(stmt))


def _order(program: Program, layout: Heads, tensor: Argument) -> Order:
    """The library lays a result out as its operand."""
    view = tensor.strides(program, layout.found.dtype)
    return (*sorted(range(3), key=lambda axis: -view[0][axis] if view else axis), 3)


def _strides(shape: Sequence[int], order: Order) -> list[int]:
    dense = Buffer.dense("f32", [shape[axis] for axis in order]).strides
    return [dense[order.index(axis)] for axis in range(4)]


def _flat(writer: Writer, stem: str, whole: str, shape: Sequence[int], order: Order) -> str:
    name = writer.declare(stem, Buffer.dense(writer.dtype, [shape[axis] for axis in order]))
    writer.steps.append(Call((name,), "aten.permute.default", (whole, order)))
    return name


def _cotangent(writer: Writer, tensor: Argument, order: Order) -> Operand:
    """Laid out as the result, since cuDNN's plans are kept by the operands' strides alone."""
    strides, view = _strides(tensor.shape, order), tensor.strides(writer.program, writer.dtype)
    if view and all(a == b or size == 1 for a, b, size in zip(view[0], strides, tensor.shape, strict=True)):
        return as_strided(tensor.value.loads[-1].name, tensor.shape, strides, view[1])
    axes = [[*tensor.extents.items()][axis] for axis in order]
    name = writer.declare("cotangent", Buffer.dense(writer.dtype, [size for _, size in axes]))
    loops, index = (Loop(*axis) for axis in axes if axis[1] > 1), (Var(at) if size > 1 else ZERO for at, size in axes)
    stmt = Stmt((name,), tuple(index), (tensor.value,), frozenset(at for at, size in axes if size > 1))
    writer.steps.append(Nest(tuple(loops), (stmt,)))
    return as_strided(name, tensor.shape, strides, 0)


def _over_the_group(
    program: Program, product: Nest, index: Sequence[Expr], group: int
) -> tuple[Nest, tuple[Expr, ...]]:
    """The nest that sums a product over the heads that share keys, which the library does, and its place there."""
    name = product.stmts[0].name
    total, *others = program.readers([name])
    if isinstance(total, Nest) and not others and len(total.stmts) == 1 and name not in program.outputs:
        stmt = total.stmts[0]
        load, summed = stmt.values[0], total.carried(stmt)
        plain = stmt.reduces and stmt.reducer == "sum" and not stmt.when and len(summed) == 1
        if plain and isinstance(load, Load) and all(map(is_index, load.index)):
            batch, head, *rest = (substitute(each, axes_at(product.stmts[0], load)) for each in index)
            *place, member = (simplify(each, total.extents) for each in (batch, head // group, *rest, head % group))
            apart = all(each.variables.isdisjoint(summed) for each in place)
            whole = total.volume(summed) == group and member == Var(min(summed))
            if apart and whole and not inside(load.index, program.buffers[name].shape, total.extents):
                return total, tuple(place)
    raise Illegal(f"{name} must only be summed over the heads that share their keys")

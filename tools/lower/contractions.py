"""Matrix products, attention and convolutions. Each is a sum of products of two operands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hotloop.tools.ir.expr import ZERO, Const, Expr, Index, Load, Op, all_of, op, rewrite, variables, where
from hotloop.tools.ir.index import digits, largest, simplify
from hotloop.tools.ir.nest import FLOATS, Nest
from hotloop.tools.lower.builder import Builder, Shape, Unsupported, Value, limits, put, rule
from hotloop.tools.lower.reductions import safe_softmax, spatial

LIBRARY = (
    *("mm", "bmm", "addmm", "linear", "convolution", "convolution_backward", "scaled_dot_product_attention"),
    *("_int_mm", "_scaled_mm", "_weight_int8pack_mm", "_grouped_mm"),
)
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # always calls: cuDNN and oneDNN run all the steps in one
_MATRIX_AXES = ("k", "mn", "bmn", "bhmn")


def contract(b: Builder, shape: Shape, depth: int, term: Callable[[Index, Expr], Expr], stem: str = "dot") -> Value:
    if b.dtype not in FLOATS:
        raise Unsupported
    letters = _MATRIX_AXES[len(shape) - 1] if 1 < len(shape) <= 4 else "n"

    def masked(index: Index, k: Index) -> Expr:
        """Each operand is cut off on its own, so that nothing undefined enters the scale that it is packed at."""
        left, right = (where(all_of(limits(k, [depth])), operand, 0.0) for operand in term(index, k[0]).children)
        return left * right

    return b.reduce("sum", shape, [largest(depth)], masked, stem, letters=(letters, "k"))


def as_operand(b: Builder, x: Value) -> Value:
    """A contraction reads each element many times, so an operand that takes arithmetic is stored first."""
    return b.store(x, f"{b.name}_in") if b.element(x).size else x


@rule("mm", "bmm")
def _matmul(b: Builder, x: Value, y: Value) -> Value:
    (x, one), (y, other) = _unscaled(b, x), _unscaled(b, y)
    x, y = (each if is_selected(b, each) else as_operand(b, each) for each in (x, y))
    product = contract(b, b.shape, x.shape[-1], lambda i, k: x.at((*i[:-1], k)) * y.at((*i[:-2], k, i[-1])))
    return b.result(product.at if one * other == 1 else lambda index: product.at(index) * (one * other))


def is_selected(b: Builder, x: Value) -> bool:
    """Whether it is a batch of whole matrices that data selects, as w[experts] is. It may be far too large to store."""

    def first(node: Expr) -> Expr | None:
        return Load(node.name, tuple(ZERO if at.loads else at for at in node.index)) if isinstance(node, Load) else None

    if x.rank < 3 or 1 in x.shape[-2:]:
        return False
    element, matrix = simplify(b.element(x), Nest(b.axes(x.shape)[1], ()).extents), b.axes(x.shape)[0][-2:]
    return any(load.loads[1:] for load in element.loads) and rewrite(element, first).variables == variables(matrix)


@rule("_grouped_mm")
def _grouped_mm(b: Builder, x: Value, weights: Value, ends: Value | None, bias: Value | None, *_: Any) -> Value:
    """Rows past the last end, which eager leaves undefined, select no matrix and are zero."""
    if bias or weights.rank != 3 or x.rank != (2 if ends else 3):
        raise Unsupported
    if not ends:
        return _matmul(b, x, weights)
    x, weights, group = as_operand(b, x), as_operand(b, weights), _groups(b, ends, x.shape[0])
    product = contract(b, b.shape, x.shape[1], lambda i, k: x.at((i[0], k)) * weights.at((group.at(i[:1]), k, i[1])))
    return b.result(product.at)


def _groups(b: Builder, ends: Value, rows: Any) -> Value:
    """That of each row. Products with the same ends share it, and so can share their order of rows."""
    place = len(b.steps)
    group = b.reduce("sum", (rows,), ends.shape, lambda i, k: op("int", op("le", ends.at(k), i[0])), "group", "i32")
    for new in (step for step in b.steps[place:] if isinstance(step, Nest)):
        for old in (step for step in b.steps[:place] if isinstance(step, Nest) and step.loops == new.loops):
            if replace(old.stmts[0], targets=()) == replace(new.stmts[0], targets=()):
                return b.read(old.stmts[0].name)
    return group


def _unscaled(b: Builder, x: Value) -> tuple[Value, float]:
    """A constant factor after a product comes before the two of its backward, where it would cost each a copy."""
    match b.element(x):
        case Op("mul", (Load(), Const(factor))) if b.backward and (x.dtype != "f16" or abs(factor) >= 1):
            return Value(x.dtype, x.shape, lambda index: x.at(index).children[0]), factor
    return x, 1.0


@rule("addmm")
def _addmm(b: Builder, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    scaled = _matmul(b, x, y)
    if beta == 0:
        return b.result(lambda index: scaled.at(index) * float(alpha))
    return b.result(lambda index: scaled.at(index) * float(alpha) + bias.broadcast(index) * float(beta))


@rule("linear")
def _linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank != 2:
        raise Unsupported
    x, weight = as_operand(b, x), as_operand(b, weight)
    product = contract(b, b.shape, x.shape[-1], lambda i, k: x.at((*i[:-1], k)) * weight.at((i[-1], k)))
    return b.result(lambda index: product.at(index) + bias.broadcast(index) if bias else product.at(index))


@rule("scaled_dot_product_attention")
def _attention(
    b: Builder, q: Value, k: Value, v: Value, mask: Value | None, _: float, causal: bool, scale: float | None, gqa: bool
) -> Value:
    q, k, v = (as_operand(b, x) for x in (q, k, v))
    factor = q.shape[-1] ** -0.5 if scale is None else float(scale)

    def row(x: Value, index: Index, position: Expr, feature: Expr) -> Expr:
        batch = put(index[:-2], len(index) - 3, index[-3] // (q.shape[-3] // x.shape[-3])) if gqa else index[:-2]
        return x.broadcast((*batch, position, feature))

    shape = (*b.shape[:-1], k.shape[-2])
    products = contract(b, shape, q.shape[-1], lambda i, d: q.broadcast((*i[:-1], d)) * row(k, i, i[-1], d), "qk")

    def score(index: Index) -> Expr:
        scaled = products.at(index) * factor
        if causal:
            scaled = where(op("le", index[-1], index[-2]), scaled, -math.inf)
        if mask is None:
            return scaled
        entry = mask.broadcast(index)
        return where(entry, scaled, -math.inf) if mask.dtype == "bool" else scaled + entry

    weights = b.store(safe_softmax(b, Value("f32", shape, score), -1), f"{b.name}_weights")
    return b.result(contract(b, b.shape, shape[-1], lambda i, n: weights.at((*i[:-1], n)) * row(v, i, n, i[-1])).at)


@rule("convolution")
def _convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    stride, padding, dilation, transposed, _output_padding, groups = settings
    if b.dtype not in FLOATS:
        raise Unsupported
    geometry = (spatial(setting, x.rank - 2) for setting in (stride, padding, dilation))
    lowering = _transposed if transposed else direct
    y = lowering(b, as_operand(b, x), as_operand(b, weight), b.shape, groups, list(zip(*geometry, strict=True)))
    return b.result(lambda index: y(index) + bias.at(index[1:2]) if bias else y(index))


def direct(
    b: Builder, x: Value, weight: Value, shape: Shape, groups: int, geometry: Sequence[tuple[int, ...]]
) -> Callable[[Index], Expr]:
    rank, inputs, outputs = len(geometry), weight.shape[1], weight.shape[0] // groups

    def term(index: Index, inner: Index) -> Expr:
        (n, group, channel, *pixel), (*taps, source) = index, inner
        at = (i * stride + tap * gap - pad for i, tap, (stride, pad, gap) in zip(pixel, taps, geometry, strict=True))
        factor = weight.at((group * outputs + channel, source, *taps))
        return x.padded((n, group * inputs + source, *at), 0.0, 2) * factor

    grouped = (shape[0], groups, outputs, *shape[2:])
    letters = ("ngc" + "dhw"[-rank:], "trs"[-rank:] + "k")
    y = b.reduce("sum", grouped, [*weight.shape[2:], inputs], term, "dot", letters=letters)
    return lambda index: y.at((index[0], *digits(index[1], (groups, outputs)), *index[2:]))


def _transposed(
    b: Builder, x: Value, weight: Value, shape: Shape, groups: int, geometry: Sequence[tuple[int, ...]]
) -> Callable[[Index], Expr]:
    """Output position stride * i + phase reads the inputs around i, so each phase is a plain convolution.

    The phases share one window, and their weights are zero where they have no tap. This keeps phase on the weight's
    side of the product, so that one tile holds whole output rows.
    """
    rank, inputs, outputs = len(geometry), weight.shape[0] // groups, weight.shape[1]
    axes = [_Phases(size, *each) for size, each in zip(weight.shape[2:], geometry, strict=True)]
    # Shifting the phases can narrow the window. The last axis stays put, so that rows are stored aligned.
    axes[:-1] = [min((replace(a, shift=shift) for shift in range(a.stride)), key=lambda a: a.window) for a in axes[:-1]]

    def term(index: Index, inner: Index) -> Expr:
        (n, group, channel, *split), (*taps, source) = index, inner
        at = (i + tap - axis.last for i, tap, axis in zip(split[::2], taps, axes, strict=True))
        distances = [axis.distance(phase, tap) for phase, tap, axis in zip(split[1::2], taps, axes, strict=True)]
        weight_at = (distance // axis.gap for distance, axis in zip(distances, axes, strict=True))
        exact = all_of(op("eq", distance % axis.gap, 0) for distance, axis in zip(distances, axes, strict=True))
        factor = where(exact, weight.padded((group * inputs + source, channel, *weight_at), 0.0, 2), 0.0)
        return x.padded((n, group * inputs + source, *at), 0.0, 2) * factor

    rows = []
    for size, axis in zip(shape[2:], axes, strict=True):
        rows += [(size + axis.shift + axis.stride - 1) // axis.stride, axis.stride]
    letters = ("ngc" + "dzhywx"[-2 * rank :], "trs"[-rank:] + "k")
    window = [axis.window for axis in axes]
    y = b.reduce("sum", (shape[0], groups, outputs, *rows), [*window, inputs], term, "dot", letters=letters)

    def element(index: Index) -> Expr:
        shifted = [(at + axis.shift, axis.stride) for at, axis in zip(index[2:], axes, strict=True)]
        split = (part for at, stride in shifted for part in (at // stride, at % stride))
        return y.at((index[0], *digits(index[1], (groups, outputs)), *split))

    return element


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution. Output stride * i + phase - shift reads inputs i - last and onwards."""

    size: int
    stride: int
    pad: int
    gap: int
    shift: int = 0

    @property
    def last(self) -> int:
        return ((self.size - 1) * self.gap - self.pad + self.shift) // self.stride

    @property
    def window(self) -> int:
        return self.last + (self.pad - self.shift + self.stride - 1) // self.stride + 1

    def distance(self, phase: Expr, tap: Expr) -> Expr:
        """From the start of the dilated filter."""
        return phase + self.pad - self.shift + (self.last - tap) * self.stride

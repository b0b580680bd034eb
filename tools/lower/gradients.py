"""The ops of backward passes that torch's own decompositions would round in the middle, or leave to a scatter."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hotloop.tools.ir.expr import Const, Expr, Index, Op, Var, op, substitute, where
from hotloop.tools.lower.builder import RULES, Builder, Shape, Value, put, rule
from hotloop.tools.lower.pointwise import elementwise
from hotloop.tools.lower.reductions import by_channel, count_of, in_groups, inverse_deviation, normalized, over
from hotloop.tools.lower.views import reshape


def _gelu(gradient: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        gate = op("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return gradient * gate * (1.0 + x * (1.0 - gate) * math.sqrt(8 / math.pi) * (1.0 + 3 * 0.044715 * x * x))
    density = op("exp", -0.5 * x * x) * (2 * math.pi) ** -0.5
    return gradient * (0.5 * (1.0 + op("erf", x * math.sqrt(0.5))) + x * density)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "gelu_backward": _gelu,
    "silu_backward": lambda gradient, x: gradient * op("sigmoid", x) * (1.0 + x * (1.0 - op("sigmoid", x))),
    "sigmoid_backward": lambda gradient, y: gradient * (y * (1.0 - y)),
    "tanh_backward": lambda gradient, y: gradient * (1.0 - y * y),
}
RULES.update({name: partial(elementwise, formula, 2) for name, formula in _FORMULAS.items()})


@rule("_softmax_backward_data")
def _softmax(b: Builder, gradient: Value, y: Value, dim: int, *_: Any) -> Value:
    gradient = b.shared(gradient)
    mean = over(b, "sum", y, dim, lambda index: y.at(index) * gradient.at(index))
    return b.result(lambda index: y.at(index) * (gradient.at(index) - mean.broadcast(index)))


def _known_sum(b: Builder, x: Value, dim: int) -> Value | None:
    """The sum along an axis whose elements are equal but for a label's, as in the gradient of a cross-entropy."""
    index, size = b.axes(x.shape)[0], x.shape[dim]

    def summed(element: Expr) -> Expr | None:
        if element.variables.isdisjoint(index[dim].variables):
            return element * count_of(x, [dim])
        match element:
            case Op("where", (Op("eq", (at, label)), share, Const(0.0))) if at == index[dim]:
                if at.variables.isdisjoint(label.variables | share.variables):
                    return where(op("ge", label, 0) & op("lt", label, size), share, 0.0)
            case Op("add", (left, right)) if (one := summed(left)) and (other := summed(right)):
                return one + other
        return None

    if not (total := summed(x.at(index))):
        return None
    names = [each.name if isinstance(each, Var) else "" for each in index]
    return Value("f32", put(x.shape, dim, 1), lambda i: substitute(total, dict(zip(names, i, strict=True))))


@rule("_log_softmax_backward_data")
def _log_softmax(b: Builder, gradient: Value, y: Value, dim: int, *_: Any) -> Value:
    total = _known_sum(b, gradient, dim % y.rank) if y.rank else None
    total = total or over(b, "sum", gradient, dim)
    return b.result(lambda index: gradient.at(index) - op("exp", y.at(index)) * total.broadcast(index))


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(
    b: Builder,
    gradient: Value,
    x: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    total: Value,
) -> Value:
    classes = min(1, x.rank - 1)

    def of_label(index: Index) -> Expr:
        label, share = labels.at(index), -gradient.broadcast(index)
        share = share / total.broadcast(index) if reduction == 1 else share
        return where(op("eq", label, ignored), 0.0, share * weight.at((label,)) if weight else share)

    shares = b.store(Value("f32", labels.shape, of_label), f"{b.name}_share")

    def element(index: Index) -> Expr:
        row = (*index[:classes], *index[classes + 1 :])
        return where(op("eq", index[classes], labels.at(row)), shares.at(row), 0.0)

    return b.result(element)


def _through_norm(gradient: Value, normal: Value, scale: Value, total: Value, along: Value, count: Any) -> Value:
    """The gradient of x, given that of normal = (x - its mean) * scale, with its sum and that of their product."""

    def element(index: Index) -> Expr:
        rest = (total.broadcast(index) + normal.at(index) * along.broadcast(index)) * (1.0 / count)
        return (gradient.at(index) - rest) * scale.broadcast(index)

    return Value(gradient.dtype, normal.shape, element)


def _times(x: Value, factor: Value | None) -> Value:
    return Value(x.dtype, x.shape, lambda index: x.at(index) * factor.broadcast(index)) if factor else x


def _sums(b: Builder, gradient: Value, normal: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    terms = {"sum": gradient, "along": _times(gradient, normal)}
    total, along = (over(b, "sum", each, dims, stem=stem) if dims else each for stem, each in terms.items())
    return total, along


def _flat(total: Value, shape: Shape, like: Value) -> Value:
    return reshape(Value(like.dtype, total.shape, total.at), shape)


@rule("native_layer_norm_backward")
def _layer_norm(b: Builder, gradient: Value, x: Value, shape: Shape, *rest: Any) -> tuple[Value, ...]:
    center, scale, weight, bias, _ = rest
    rows, columns = range(x.rank - len(shape)), range(-len(shape), 0)
    gradient, normal = b.shared(gradient), normalized(x, center, scale)
    weighed = _times(gradient, weight)
    through = _through_norm(weighed, normal, scale, *_sums(b, weighed, normal, columns), count_of(x, columns))
    total, along = _sums(b, gradient, normal, rows)
    return through, _flat(along, tuple(shape), weight or x), _flat(total, tuple(shape), bias or x)


@rule("native_group_norm_backward")
def _group_norm(b: Builder, gradient: Value, x: Value, center: Value, scale: Value, *rest: Any) -> tuple[Value, ...]:
    """One pass gives each image's sums for each channel. Those of the groups and of the weights are sums of these."""
    weight, *_, groups, _ = rest
    grouped, ones = in_groups(x, groups), (1,) * (x.rank - 2)
    center, scale = (reshape(each, (*each.shape, 1, *ones)) for each in (center, scale))
    gradient, normal = in_groups(b.shared(gradient), groups), normalized(grouped, center, scale)
    factor = weight and reshape(weight, (*grouped.shape[1:3], *ones))
    sums = _sums(b, gradient, normal, range(3, grouped.rank))
    total, along = (over(b, "sum", _times(each, factor), 2, stem="group") for each in sums)
    count = count_of(grouped, range(2, grouped.rank))
    through = reshape(_through_norm(_times(gradient, factor), normal, scale, total, along, count), x.shape)
    return through, *(_flat(over(b, "sum", each, 0, stem="batch"), x.shape[1:2], weight or x) for each in sums[::-1])


@rule("native_batch_norm_backward")
def _batch_norm(b: Builder, gradient: Value, x: Value, weight: Value | None, *rest: Any) -> tuple[Value, ...]:
    running_center, running_variance, center, scale, training, eps, _ = rest
    if not training:
        center, scale = running_center, inverse_deviation(running_variance, eps)
    gradient, dims, scale = b.shared(gradient), [0, *range(2, x.rank)], by_channel(scale, x)
    normal, factor = normalized(x, by_channel(center, x), scale), _times(scale, weight and by_channel(weight, x))
    total, along = _sums(b, gradient, normal, dims)
    through = _through_norm(gradient, normal, factor, total, along, count_of(x, dims))
    sums = (_flat(each, x.shape[1:2], weight or x) for each in (along, total))
    return through if training else _times(gradient, factor), *sums

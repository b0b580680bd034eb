import math

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, lowering_mismatch, triton_mismatch
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tools import compiler

ROWS = torch.tensor([4, 0, -1, 2])
TIES = torch.tensor([[1.0, 7.0, 7.0], [math.nan, 6.0, 8.0], [-3.0, -2.0, -1.0], [2.0, math.nan, math.nan]])
MASKED = torch.tensor([[0.0, -math.inf, 200.0], [-math.inf] * 3, [math.inf, 1.0, 2.0]])


def scatter(x):
    y = x.clone()
    y[1:6:2] = x[:3] * 2
    y[:, -1] = 0.5
    return y


# Each case holds several ops, since tracing is what takes the time.
CASES = {
    "activations": (
        lambda x: [
            f(x * 30) for f in (F.gelu, F.mish, F.silu, F.softplus, F.selu, F.hardswish, torch.tanh, F.logsigmoid)
        ],
        (5, 7),
    ),
    "arithmetic": (
        lambda x, y: (2 - x, x.add(y, alpha=3), x**-2, y.abs() ** 0.5, x.floor(), x.clamp(max=y)),
        (5, 7),
        (7,),
    ),
    "integers": (
        lambda x, n: (n * 2 + 1, (x > 0) & ~(n[:, None] == 0), n.sum(), n.max(), n / 2, (x > 1).any(1)),
        (4, 3),
        ROWS,
    ),
    "views": (
        lambda x: (x.permute(2, 0, 1).reshape(6, 10)[1::2].flip(1), x[1, -2].expand(2, 5), x.repeat(1, 2, 2)),
        (3, 4, 5),
    ),
    "joins": (lambda x: (torch.cat([x, -x], 1), torch.stack([x, x.sum(0).expand(5, 4), x], 2), *x.chunk(2)), (5, 4)),
    "pads": (
        lambda x: (F.pad(x[1:4], (2, -1, 1, 1), value=3.0), F.pad(x[None], (1, 2), "reflect"), x.roll(2, 0)),
        (5, 4),
    ),
    "scatter": (scatter, (7, 3)),
    "gathers": (
        lambda x, n: (x[n], x[:, n], F.embedding(n.abs(), x), x.gather(1, n.abs()[None].expand(2, 4))),
        (5, 6),
        ROWS,
    ),
    "ties_and_nan": (lambda x: (*x.max(1), *x.min(0), x.argmax(), x.relu()), TIES),
    "infinities": (lambda x: (x.softmax(1), x.logsumexp(1), x.log_softmax(1)), MASKED),
    "statistics": (lambda x: (x.var((0, 2)), x.std(1, correction=0), x.norm(1, 2), x.prod(0), x.cumprod(1)), (3, 4, 5)),
    "norms": (
        lambda x: (F.rms_norm(x, (5,)), F.layer_norm(x + 100, (4, 5)), F.group_norm(x, 2), F.normalize(x)),
        (3, 4, 5),
    ),
    "pools": (
        lambda x: (
            F.max_pool2d(x - 9, 3, 2, 1, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (4, 5)),
        ),
        (2, 3, 8, 10),
    ),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, is_causal=True, enable_gqa=True),
        (2, 4, 9, 8),
        (2, 2, 9, 8),
    ),
    "masked_attention": (lambda q, m: F.scaled_dot_product_attention(q, q, q, m > 0.7), (1, 2, 5, 8), (5, 5)),
    "convolution": (lambda x, w: F.conv2d(x[..., 1:], w, None, (2, 1), (1, 2), (1, 2), 2), (2, 6, 9, 8), (10, 3, 3, 2)),
    "transposed": (
        lambda x, w: (
            F.conv_transpose2d(x, w, None, 2, 1),
            F.conv_transpose2d(x, w, None, (3, 2), (2, 0), 1, 2, (2, 3)),
        ),
        (2, 6, 5, 4),
        (6, 5, 4, 4),
    ),
    "strided_input": (
        lambda x, y: (x + y, x.transpose(0, 1) @ y.transpose(0, 1).mT),
        draw((4, 2, 8))[0].transpose(0, 1),
        (2, 4, 8),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_lowered_and_scheduled_ops_match_float64(name, interpreter):
    function, *shapes = CASES[name]
    module, inputs = Function(function), draw(*shapes)
    trace = compiler.trace(module, inputs)
    assert lowering_mismatch(trace, module, inputs) is None
    assert triton_mismatch(interpreter, first_choice(trace, SMALL_GPU), module, inputs) is None


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_leaves_its_buffers_as_torch_does(training, interpreter):
    module, inputs = nn.BatchNorm2d(3).train(training), draw((4, 3, 5, 2))
    module.running_mean += 0.3
    built = first_choice(compiler.trace(module, inputs), SMALL_GPU)
    assert triton_mismatch(interpreter, built, module, inputs) is None


def test_an_input_that_forward_changes_is_changed(interpreter):
    x = torch.tensor([1.0, 2.0, 3.0])
    built = first_choice(compiler.trace(Function(lambda x: x.mul_(2).flip(0) + 1), [x]), SMALL_GPU)
    (y,) = interpreter.run(built.source, [x])
    assert (x.tolist(), y.tolist()) == ([2, 4, 6], [7, 5, 3])


def test_an_op_without_a_rule_stays_a_call_and_is_named(interpreter):
    module, inputs = (
        Function(lambda x: x.T.lgamma().exp() + x.T.kthvalue(2).indices.sum() + x.T.fmod(0.3)),
        [torch.rand(5, 7)],
    )
    built = first_choice(compiler.trace(module, inputs), SMALL_GPU)
    assert built.fallback_ops == ("aten.lgamma.default", "aten.kthvalue.default", "aten.fmod.Scalar")
    assert triton_mismatch(interpreter, built, module, inputs) is None


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: x if x.sum() > 0 else -x, "branches on a tensor's values"),
        (lambda x: x.unsqueeze_(0), "changes the shape"),
        (lambda x: {x}, "returns a set"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_the_cause(function, cause):
    with pytest.raises(compiler.Untraceable, match=cause):
        compiler.trace(Function(function), [torch.empty(5, device="meta")])


def test_structure_ignores_sizes_but_not_ops():
    def structure(function, shape):
        return compiler.trace(Function(function), draw(shape)).structure

    assert structure(torch.tanh, (3, 4)) == structure(torch.tanh, (9, 2)) != structure(torch.exp, (3, 4))

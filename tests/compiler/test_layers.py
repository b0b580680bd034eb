"""What the first seeds make of a transformer's layers, in 16 bits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, check_gradients, draw, with_backward

from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import Accumulate
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import H100


def heads(x, weight):
    return F.linear(x, weight).unflatten(-1, (2, -1)).transpose(1, 2)


def projections(x, *weights):
    query, key, value = (heads(x, weight) for weight in weights)
    return query, key, value.contiguous()


def rotated(x, weight):
    y = F.rms_norm(heads(x, weight), (128,))
    return y + torch.cat([-y[..., 64:], y[..., :64]], -1)


def added_and_normed(x, weight):
    total = x + F.linear(x, weight)
    return total, F.rms_norm(total, total.shape[-1:])


def first_seed(trace, target, strategy="tensor-f16"):
    knobs = next(each.seeds[0] for each in compiler.strategies(trace, target, 3e-3) if each.name == strategy)
    return compiler.build(trace, target, knobs)


@pytest.mark.parametrize("strategy", ["tensor-f16", "library"])
def test_projections_of_one_input_only_copy_the_heads_that_must_be_contiguous(strategy):
    inputs, module = [x.bfloat16() for x in draw((2, 24, 512), *[(512, 512)] * 3)], Function(projections)
    built = first_seed(with_backward(module, inputs), SMALL_GPU, strategy)
    assert (built.features["kernels"], built.source.count("addmm_(")) == (2, 2)
    check_gradients(built, module, inputs, partial(interpret, parse(built.ir)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w + w @ x + x.sin(), (x @ w).cos()),
        lambda x, w: x + (x @ w).T + (w @ x).T,
        lambda x, w: (t := x @ w) + w @ x + t.sin(),
        lambda x, w: (h := x.cumsum(0)) + h @ w + x,
    ],
)
def test_a_longer_sum_overwrites_nothing_that_is_needed(function):
    inputs = draw((6, 6), (6, 6))
    program = compiler.trace(Function(function), inputs).with_library.program
    while move := next(Accumulate.sites(program), None):
        program = move.apply(program)
    torch.testing.assert_close(interpret(program, inputs)[0], torch.utils._pytree.tree_leaves(function(*inputs))[0])


@pytest.mark.parametrize(("function", "columns"), [(added_and_normed, 1024), (rotated, 256)])
def test_a_norms_sums_do_not_cost_the_product_its_stages(function, columns):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((8, 4096, 1024), (columns, 1024))]
    program = parse(first_seed(compiler.trace(Function(function), inputs), H100).ir)
    product, norm = program.nests
    assert product_of(product) and any(stmt.reducer for stmt in norm.stmts)
    assert min(loop.option for loop in product.loops if loop.kind == "pipeline") >= 3


def test_a_gates_epilogues_leave_their_products_three_stages():
    shapes = (8192, 1024), (3072, 1024), (3072, 1024), (1024, 3072)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    gated = Function(lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down))
    loops = [loop for nest in parse(first_seed(with_backward(gated, inputs), H100).ir).nests for loop in nest.loops]
    assert [loop.option for loop in loops if loop.kind == "pipeline"] == [3, 3]

"""topk and sort: exact on any data, and in one kernel with what is around them."""

import math

import pytest
import torch
from programs import SMALL_GPU, draw
from torch.testing import assert_close

from hotloop.evals.differential.compare import Function
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect


def hard_rows(length, dtype):
    """Random, rising, falling, all equal, with many ties, and with the ends of the dtype's range."""
    (x,) = draw((7, length))
    x[1], x[2], x[3], x[4] = x[1].sort().values, -x[2].sort().values, 1, x[4].round()
    if not dtype.is_floating_point:
        x, ends = (x * 3).long().to(dtype), [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0]
    else:
        x, ends = x.to(dtype), [math.nan, math.inf, -math.inf, -math.nan, -0.0, 0.0, 1e-40, -1e-40]
    x[5] = torch.tensor(ends, dtype=dtype)[torch.arange(length) * 7 % 11 % len(ends)]
    x[6] = ends[0]
    x[6, -1] = ends[1]
    return x


def results(function, inputs, interpreter, folder, traced=None, dims=(), **knobs):
    """Of the GPU's program in the IR's interpreter, of its Triton, and of C. Then the number of kernels."""
    trace = compiler.trace(Function(function), traced or inputs, dims)
    gpu, cpu = (compiler.build(trace, target, knobs) for target in (SMALL_GPU, detect("cpu")))
    assert gpu.fallback_ops == cpu.fallback_ops == ()
    given = [inputs[argument.key] for argument in gpu.arguments]
    found = interpret(parse(gpu.ir), given), interpreter.run(gpu.source, given), load(cpu.source, folder).run(*given)
    return found, gpu.features["kernels"]


@pytest.mark.parametrize(
    ("dtype", "length", "count", "largest", "order_row"),
    [
        (torch.float32, 64, 4, True, 1024),
        (torch.float32, 1003, 3, False, 32),
        (torch.bfloat16, 700, 5, True, 32),
        (torch.float16, 21, 21, False, 1024),
        (torch.int64, 75, 3, True, 32),
        (torch.int32, 40, 1, False, 32),
        (torch.uint8, 9, 9, True, 1024),
    ],
)
def test_the_top_of_a_row_is_that_of_a_stable_sort(dtype, length, count, largest, order_row, interpreter, tmp_path):
    x = hard_rows(length, dtype)
    wanted = [each[:, :count] for each in x.sort(dim=1, descending=largest, stable=True)]
    found, _ = results(lambda x: tuple(x.topk(count, largest=largest)), [x], interpreter, tmp_path, order_row=order_row)
    for each in found:
        assert_close([*each], wanted, rtol=0, atol=0, equal_nan=True)


def test_with_many_rows_a_few_threads_hold_each(interpreter):
    x = hard_rows(100, torch.float32).repeat(10, 1)
    built = compiler.build(compiler.trace(Function(lambda x: x.topk(6).indices), [x]), SMALL_GPU, {})
    assert "@lane(held)" in built.ir
    assert_close(interpreter.run(built.source, [x])[0], x.argsort(dim=1, descending=True, stable=True)[:, :6])


def grouped_router(logits, bias):
    """As DeepSeek-V3 routes."""
    scores = logits.sigmoid()
    biased = (scores + bias).view(-1, 4, 8)
    groups = biased.topk(2, -1).values.sum(-1).topk(2, -1).indices
    allowed = torch.zeros_like(biased[..., 0]).scatter_(1, groups, 1).bool()
    experts = biased.masked_fill(~allowed[..., None], 0.0).flatten(1).topk(3, -1).indices
    weights = scores.gather(1, experts)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20) * 2.5, experts


def nucleus(logits):
    best, tokens = (logits / 0.7).topk(5)
    chances = best.softmax(-1)
    return chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0), tokens


def dense_weights(logits):
    best, experts = logits.topk(3)
    return (torch.zeros_like(logits).scatter_(1, experts, best.softmax(-1)),)


FUSED = {
    "grouped": (grouped_router, [(70, 32), (32,)], 1),
    "nucleus": (nucleus, [(3, 20000)], 2),
    "dense weights": (dense_weights, [(9, 12)], 1),
    "columns": (lambda x: (x.exp().sort(0).values.cumsum(0),), [(11, 6)], 1),
    "in another's order": (lambda x, y: (y.sin().gather(1, x.argsort(dim=1, stable=True)),), [(5, 13)] * 2, 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_an_order_shares_its_kernel_with_the_ops_around_it(name, interpreter, tmp_path):
    function, shapes, kernels = FUSED[name]
    found, count = results(function, draw(*shapes), interpreter, tmp_path)
    for each in found:
        assert_close(tuple(each), function(*draw(*shapes)))
    assert count == kernels


def test_rows_and_their_length_may_vary_at_run_time(interpreter, tmp_path):
    dims = [Dim(name="rows", low=2, high=7, size=7, axes=((0, 0),))]
    dims += [Dim(name="length", low=4, high=200, size=200, axes=((0, 1),))]
    x = hard_rows(13, torch.float32)[2:].clone()
    wanted = [each[:, :3] for each in x.sort(dim=1, descending=True, stable=True)]
    found, _ = results(lambda x: tuple(x.topk(3)), [x], interpreter, tmp_path, draw((7, 200)), dims, order_row=32)
    for each in found:
        assert_close([*each], wanted, equal_nan=True)


def test_torch_sorts_what_is_too_long_and_is_a_choice_for_what_is_long():
    too_long, long = (compiler.trace(Function(torch.argsort), draw((2, length))) for length in (5000, 1000))
    assert too_long.lowered.fallback_ops == ("aten.sort.default",)
    built = [compiler.build(long, H100, each.seeds[0]) for each in compiler.strategies(long, H100, 0.0)]
    assert [each.library_ops for each in built] == [(), ("aten.sort.default",)]

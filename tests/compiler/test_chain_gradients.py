"""The backward of attention and its relatives, at lengths that no tile divides."""

import copy
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from chains import CHAINS, FAST, KNOBS, SEQ, TRAINED, behind, scores
from programs import SMALL_GPU, Function, check_gradients, draw, with_backward
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks import load_task
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.call import ATTENTION_BACKWARD
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.passes import saved
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import TrainAttention
from hotloop.tools.target import H100, detect

TILES = KNOBS | FAST | {"dq_m": 32, "dq_n": 16, "dkv_m": 32, "dkv_n": 16}
CASES = {
    name: (function, shapes) for name, (function, shapes, _) in CHAINS.items() if name != "rows with no key"
} | TRAINED
# With the kernels that a step takes.
QUICK = {
    "capped window": 4,
    "lowest fill in whole rows": 12,
    "documents": 7,
    "packed heads": 6,
    "learned sinks": 4,
    "gated, with a shared bias": 6,
    "many keys in groups": 4,
    "indexed": 4,
    "values only": 2,
}


@cache
def case(name, dtype=torch.bfloat16):
    function, shapes = CASES[name]
    inputs = [each.to(dtype) if each.is_floating_point() else each for each in draw(*shapes)]
    module = copy.deepcopy(function).to(dtype) if isinstance(function, nn.Module) else Function(function)
    return with_backward(module, inputs), module, inputs


def largest(program, names):
    return max((program.buffers[name].numel for name in {*names} - {*program.inputs, *program.outputs}), default=0)


@pytest.mark.parametrize("name", QUICK)
def test_a_backward_stores_no_scores(name, interpreter):
    trace, module, inputs = case(name)
    built = compiler.build(trace, SMALL_GPU, TILES)
    program = parse(built.ir)
    assert built.features["kernels"] == QUICK[name]
    assert largest(program, program.stored) <= inputs[0].numel()
    assert "atomic_sums" not in built.features
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))
    assert compiler.rebuild(trace, SMALL_GPU, built.recipe).source == built.source


@pytest.mark.parametrize(
    "name", ["sinks", "whole bias", "decay", "repeated", "by hand", "two layers", "MultiheadAttention", "wide"]
)
def test_other_backward_passes_chain_too(name, interpreter):
    trace, module, inputs = case(name)
    built = compiler.build(trace, SMALL_GPU, TILES)
    program = parse(built.ir)
    assert any(move.startswith("Recompute") for move in built.recipe.moves)
    assert largest(program, program.stored) <= 3 * inputs[0].numel()
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))


@pytest.mark.parametrize(
    ("name", "dtype"), [("band in one tile of rows", torch.float32), ("temperature", torch.float16)]
)
def test_other_dtypes_keep_their_accuracy(name, dtype, interpreter):
    trace, module, inputs = case(name, dtype)
    built = compiler.build(trace, SMALL_GPU, TILES | {"approximate": 0})
    assert any(move.startswith("LogSumExp") for move in built.recipe.moves)
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))


def test_a_sum_over_grouped_heads_between_products_stays_in_16_bits():
    trace, module, inputs = case("projected")
    (strategy,) = compiler.strategies(trace, SMALL_GPU, 0.0)
    assert strategy.space["attention"] == ("ours", "library")
    for attention in strategy.space["attention"]:
        built = compiler.build(trace, SMALL_GPU, {**strategy.seeds[0], "attention": attention})
        assert not any(move.startswith("Pack") for move in built.recipe.moves)
        check_gradients(built, module, inputs, partial(interpret, parse(built.ir)))


def test_a_long_sum_for_few_programs_is_split(interpreter):
    trace, module, inputs = case("few keys")
    built = compiler.build(trace, replace(H100, cores=4), TILES)
    assert any(move.startswith("SplitReduction") for move in built.recipe.moves)
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))


def test_one_step_serves_lengths_known_at_run_time(interpreter):
    _, module, inputs = case("grouped heads")
    length = Dim(name="seq", low=2, high=35, size=35, axes=tuple((place, 2) for place in range(3)))
    built = compiler.build(with_backward(module, inputs, [length]), SMALL_GPU, TILES)
    program = parse(built.ir)
    assert largest(program, saved(program)) == 4 * 35
    for size in (3, 17):
        cut = [each[:, :, :size].contiguous() for each in inputs]
        check_gradients(built, module, cut, partial(interpreter.run, built.source))


def test_the_exact_exponent_takes_huge_scores(interpreter):
    trace, _, inputs = case("plain")
    built = compiler.build(trace, SMALL_GPU, TILES)
    large = [each * 2.0**20 for each in inputs[:2]]
    *_, values = interpreter.run(built.source, [*large, inputs[2]], [torch.ones_like(inputs[2])])
    assert values[..., 0].sum() == 2 * SEQ


def test_every_first_try_at_a_large_step_leaves_the_scores_unstored():
    module, inputs = load_task("workloads/attention/causal_gqa", device="cpu", size="cuda").sketch()
    trace = with_backward(module, inputs)
    (strategy,) = compiler.strategies(trace, H100, 0.0)
    ours, called = (compiler.build(trace, H100, seed) for seed in strategy.seeds[:2])
    program = parse(ours.ir)
    assert largest(program, program.stored) == 32 * 4096
    assert (called.features["kernels"], called.features["atomic_sums"]) == (0, 1)
    with FakeTensorMode():  # cuDNN cannot run here, but its ops check their arguments
        names = {}
        exec(called.source, names)
        given = [torch.empty(each.shape, dtype=each.dtype, device="cuda") for each in inputs]
        outputs, kept = names["run_forward"](*given)
        likes = names["forward_like"](*given)[1] + names["backward_like"](kept, outputs)
        layouts = [
            [(x.shape, x.stride()) for x in part] for part in (likes, kept + names["run_backward"](kept, outputs))
        ]
    assert layouts[0] == layouts[1]


@pytest.mark.parametrize("name", ["grouped heads", "sparse", "chunked", "keys only"])
def test_a_cpu_trains_attention_by_the_fused_calls(name, tmp_path):
    trace, module, inputs = case(name, torch.float32)
    built = first_choice(trace, detect("cpu"))
    assert ATTENTION_BACKWARD in built.library_ops
    assert "atomic_sums" not in built.features
    check_gradients(built, module, inputs, partial(run_all, load(built.source, tmp_path)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v: Doubled.apply(scores(q, k)).softmax(-1) @ v,
        lambda q, k, v: torch.where(behind(q, k) < 0, scores(q, k).detach(), scores(q, k)).softmax(-1) @ v,
    ],
)
def test_a_backward_that_is_not_attentions_is_not_the_librarys(attention):
    program = with_backward(Function(attention), draw(*[(2, 16, 8)] * 3)).lowered.program
    assert not list(TrainAttention.sites(program))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "attention"),
    [*((name, "ours") for name in QUICK), ("many keys in groups", "library"), ("chunked", "library")],
)
def test_a_backward_on_a_gpu(name, attention, tmp_path):
    trace, module, inputs = case(name)
    built = compiler.build(
        trace, detect("cuda"), TILES | {"chain_m": 64, "dq_m": 64, "dkv_m": 64, "attention": attention}
    )
    loaded = load(built.source, tmp_path)

    def run(tensors, cotangents):
        return [x.cpu() for x in run_all(loaded, [x.cuda() for x in tensors], [x.cuda() for x in cotangents])]

    check_gradients(built, module, inputs, run)


def gated(q, k, v, gate):
    return (q @ k.mT / 4).softmax(-1) @ v * gate.sigmoid()


def with_heads_in_rows(q, k, v, _):
    return ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("function", [gated, with_heads_in_rows])
@pytest.mark.parametrize("one_tile", [0, 1])
def test_a_row_that_one_score_dominates_gets_no_gradient_from_rounding(function, one_tile, interpreter):
    inputs = [each.bfloat16() for each in draw(*[(2, 2, 24, 16)] * 4)]
    inputs[0][0, 0, 0, 0] = -7e4
    trace = with_backward(Function(function), inputs)
    seed = compiler.strategies(trace, SMALL_GPU, 3e-3)[0].seeds[0]
    built = compiler.build(trace, SMALL_GPU, {**seed, "one_tile": one_tile})
    cotangent = draw(function(*inputs).shape)[0].bfloat16()
    found = interpreter.run(built.source, [inputs[each.key] for each in built.arguments], [cotangent])
    keys = found[1 + built.backward.gradients[compiler.Argument("input", 1)]]
    assert any(move.startswith("Reassociate") for move in built.recipe.moves) != one_tile
    assert keys.abs().max() < 8


def in_windows(q, k, v, table, places, mask):
    bias = table[places].permute(2, 0, 1) + mask.repeat(9, 1, 1)[:, None].detach()
    return nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=bias)


def test_the_backward_of_windows_is_one_kernel_that_stays_with_a_tile_of_the_mask(interpreter):
    shapes = [*[(18, 1, 17, 16)] * 3, (5, 1), torch.arange(17 * 17).view(17, 17) % 5, (2, 17, 17)]
    module, inputs = Function(in_windows), [x.bfloat16() if x.is_floating_point() else x for x in draw(*shapes)]
    trace, target = with_backward(module, inputs), replace(H100, cores=2)
    built = compiler.build(trace, target, compiler.strategies(trace, target, 3e-3)[0].seeds[0])
    chained = [nest for nest in parse(built.ir).nests if any(loop.kind == "dot" for loop in nest.loops)]
    assert len(chained) == 2 and not built.library_ops
    walked = {loop.name for loop in chained[1].loops if loop.kind == "pipeline"}
    masks = [load for stmt in chained[1].stmts for load in stmt.loads if load.name == "x5"]
    assert walked and masks and walked.isdisjoint(chained[1].loops_of(*masks))
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))

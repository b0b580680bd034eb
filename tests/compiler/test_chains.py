"""Attention and its relatives as one kernel, checked in Triton's interpreter at lengths that no tile divides."""

import math
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from chains import CHAINS, DIM, FAST, KNOBS, LOWEST, QKV, SEQ, behind, scores, sdpa
from programs import SMALL_GPU, Function, draw, gpu_mismatch, triton_mismatch

from hotloop import evals
from hotloop.evals.benchmarks.coverage import first_choice, mismatch
from hotloop.tasks import load_task
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.ir.expr import Const, substitute
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.spans import Spans
from hotloop.tools.ir.text import parse, show, show_expr
from hotloop.tools.target import H100, MI300X, detect


@cache
def case(name, dtype):
    function, shapes, _ = CHAINS[name]
    inputs = [each.to(dtype) if each.is_floating_point() else each for each in draw(*shapes)]
    return Function(function), inputs, compiler.trace(Function(function), inputs)


def largest_temporary(built):
    program = parse(built.ir)
    return max(
        (program.buffers[name].numel for name in program.stored - {*program.inputs, *program.outputs}), default=0
    )


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_in_bfloat16_stores_no_scores(name, interpreter):
    module, inputs, trace = case(name, torch.bfloat16)
    built = compiler.build(trace, SMALL_GPU, KNOBS | FAST)
    assert len(built.module.launches) == CHAINS[name][2]
    assert largest_temporary(built) <= SEQ
    assert "TensorDescriptor" in built.source
    assert triton_mismatch(interpreter, built, module, inputs) is None
    assert compiler.rebuild(trace, SMALL_GPU, built.recipe).source == built.source
    assert show(parse(built.ir)) == built.ir


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_in_float32_keeps_its_accuracy(name, interpreter):
    module, inputs, trace = case(name, torch.float32)
    built = compiler.build(
        trace, SMALL_GPU, KNOBS | {"skip": "biases" if "fill" in name or name == "additive" else "bounds"}
    )
    assert any(move.startswith("Chain") for move in built.recipe.moves)
    assert mismatch(built, module, inputs, lambda *tensors: interpret(parse(built.ir), tensors)) is None
    assert triton_mismatch(interpreter, built, module, inputs) is None


@pytest.mark.parametrize("name", ["lowest fill in whole rows", "additive"])
def test_tiles_under_a_huge_bias_are_skipped_but_not_in_rows_that_have_nothing_else(name, interpreter):
    module, inputs, trace = case(name, torch.bfloat16)
    built = compiler.build(trace, SMALL_GPU, KNOBS | FAST | {"skip": "biases"})
    assert triton_mismatch(interpreter, built, module, inputs) is None
    assert 0 < live_tiles(built, inputs).min() < 5 == live_tiles(built, inputs).max()


@pytest.mark.parametrize("skip", ["bounds", "list"])
@pytest.mark.parametrize(
    "hide",
    [
        lambda s, pad, ahead: s.masked_fill(pad < 0, LOWEST).masked_fill(ahead, LOWEST),
        lambda s, pad, ahead: (s.masked_fill(pad < 0, -math.inf) / 2).masked_fill(ahead, LOWEST),
        lambda s, pad, ahead: (s + pad).masked_fill(ahead, LOWEST),
        lambda s, pad, ahead: (s - pad.abs()).masked_fill(ahead, LOWEST),
        lambda s, pad, ahead: s + pad + torch.where(ahead, LOWEST, 0.0).to(s.dtype),
    ],
)
def test_a_lowest_fill_counts_where_another_mask_hides_the_rest_of_the_row(hide, skip, interpreter):
    def attention(q, k, v, pad):
        return hide(scores(q, k), pad, behind(q, k) < 0).softmax(-1) @ v

    inputs = [each.bfloat16() for each in draw(*QKV, (torch.arange(SEQ) < 5) * LOWEST)]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS | {"skip": skip})
    assert any(move.startswith("Chain") for move in built.recipe.moves)
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


def test_limits_on_the_keys_may_be_the_largest_integers(interpreter):
    def attention(q, k, v, first, end):
        return sdpa(q, k, v, (torch.arange(SEQ) >= first) & (torch.arange(SEQ) < end))

    limits = torch.tensor([[-(2**63), 2**40], [2**63 - 1, 20]]).view(2, 2, 1, 1)
    inputs = [*(each.bfloat16() for each in draw(*QKV)), *(each.clone() for each in limits)]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS)
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


def live_tiles(built, inputs):
    """For each tile of rows, in the order in which they run."""
    program = parse(built.ir)
    (live,) = [name for name in program.buffers if name.endswith("_live")]
    counting = Program(program.buffers, program.inputs, (live,), program.steps)
    return interpret(counting, [inputs[each.key] for each in built.arguments])[0].flatten()


def test_a_mask_from_data_leaves_only_its_own_tiles():
    _, inputs, trace = case("sparse", torch.bfloat16)
    kept = F.max_pool2d(inputs[3][None].float(), 16, ceil_mode=True)[0].sum(1)
    assert live_tiles(compiler.build(trace, SMALL_GPU, KNOBS | FAST), inputs).flip(0).tolist() == kept.tolist()


@pytest.mark.parametrize(
    "visible",
    [
        lambda i, j, ids: (ids[i] == ids[j]) & (j <= i),
        lambda i, j, ids: ids[i] != ids[j],
        lambda i, j, ids: ~(ids[i] - ids[j] > 1) & ~(ids[i] < ids[j]),
        lambda i, j, ids: (i // 20 >= j // 20) & ((j < 3) | (i - j < 25)),
    ],
)
def test_ranges_of_integers_find_the_tiles_without_a_pass_over_the_mask(visible, interpreter):
    at, ids = torch.arange(SEQ), torch.tensor([0] * 17 + [1] * 33 + [2] * 14 + [3] * 11)

    def attention(q, k, v, ids):
        at = torch.arange(SEQ)
        return sdpa(q, k, v, visible(at[:, None], at, ids))

    inputs = [*(each.bfloat16() for each in draw(*QKV)), ids]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS | FAST)
    kept = F.max_pool2d(visible(at[:, None], at, ids)[None].float(), 16, ceil_mode=True)[0].sum(1)
    assert len(built.module.launches) == 2
    assert live_tiles(built, inputs).flip(0).tolist() == kept.tolist()
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


@pytest.mark.parametrize("seed", range(60))
def test_spans_hold_the_live_steps_and_only_whole_ones(seed):
    chance = random.Random(seed)
    a, b, c, d = (chance.choice([-3, -1, 1, 2]) for _ in range(4))
    one, other = f"m * {a} + n * {b} < {chance.randint(-40, 90)}", f"m * {c} >= n * {d} + {chance.randint(-60, 60)}"
    if seed % 3 == 0:
        other = (
            f"(m + {a + 3}) // {chance.randint(3, 17)} {chance.choice(['<', '>=', '=='])} n // {chance.randint(3, 17)}"
        )
    test = f"({one}) {chance.choice('&|')} ({other})"
    program = parse(SPANNED.format(test))
    (nest,) = program.nests
    spans, mask = Spans(program, nest, nest.loop("n.o"), ["m.o"]), nest.stmts[0].when[0]
    holds = eval(test, {"m": torch.arange(32)[:, None], "n": torch.arange(48)}).view(4, 8, 12, 4)
    for row in range(4):
        live, full = (
            set(range(*(evaluated(end, row) for end in (span.start, span.stop)))) & set(range(12))
            for span in (spans.live(mask), spans.full(mask))
        )
        assert live >= {step for step in range(12) if holds[row, :, step].any()}
        assert full <= {step for step in range(12) if holds[row, :, step].all()}
        assert "|" in test or full == {step for step in range(12) if holds[row, :, step].all()}


SPANNED = """hotloop ir 1
inputs x
outputs y
x: f32[32, 48]
y: f32[32]

nest m.o n.o m.i n.i; warps 4
let m:32 = m.o * 8 + m.i
let n:48 = n.o * 4 + n.i
m.o:4@grid n.o:12 m.i:8@lane n.i:4@lane
| y[m] += x[m, n] when {}
"""


def evaluated(bound, row):
    return eval(show_expr(substitute(bound, {"m.o": Const(row)})))


@pytest.mark.parametrize("name", ["plain", "grouped heads", "capped window", "sigmoid", "lowest fill", "documents"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_kernel_serves_lengths_known_at_run_time(name, dtype, interpreter):
    module, inputs, _ = case(name, dtype)
    axes = tuple((place, 1 if each.dim() == 2 else 2) for place, each in enumerate(inputs))
    high = inputs[0].shape[2]
    built = compiler.build(
        compiler.trace(module, inputs, [Dim(name="seq", low=2, high=high, size=high, axes=axes)]),
        SMALL_GPU,
        KNOBS | FAST,
    )
    assert any(move.startswith("Chain") for move in built.recipe.moves)
    for length in (2, 17, 32, high):
        cut = [each.narrow(axis, 0, length).contiguous() for each, (_, axis) in zip(inputs, axes, strict=True)]
        assert triton_mismatch(interpreter, built, module, cut) is None


def test_a_shared_bias_of_odd_length_is_copied_so_that_tma_can_read_it(interpreter):
    def attention(q, k, v, bias):
        return (scores(q, k) + bias).softmax(-1) @ v

    inputs = [each.bfloat16() for each in draw((8, 17, DIM), (8, 131, DIM), (8, 131, DIM), (17, 131))]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS | FAST | {"chain_n": 64})
    assert "TensorDescriptor(x3_copy, [17, 131], [144, 1]" in built.source
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


@pytest.mark.parametrize("projected", ["q", "v", "qkv"])
def test_narrow_projections_leave_attention_its_chain(projected, interpreter):
    def attention(q, w, k, v):
        q, k, v = (x @ w / 4 if name in projected else x for name, x in zip("qkv", (q, k, v), strict=True))
        return scores(q, k).softmax(-1) @ v

    inputs = [each.bfloat16() for each in draw(QKV[0], (DIM, DIM), *QKV[1:])]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS)
    assert largest_temporary(built) < SEQ * SEQ
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


def test_attention_may_be_added_in_place_to_its_own_keys(interpreter):
    module, inputs = Function(lambda x: x.add_(sdpa(x, x, x))), [draw(QKV[0])[0].bfloat16()]
    built = compiler.build(compiler.trace(module, inputs), SMALL_GPU, KNOBS | FAST)
    assert triton_mismatch(interpreter, built, module, inputs) is None


def test_scores_that_are_also_returned_stay_stored(interpreter):
    def attention(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v, weights

    inputs = [each.bfloat16() for each in draw(*QKV)]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS)
    assert not any(move.startswith("Chain") for move in built.recipe.moves)
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


def test_a_sum_over_the_first_products_batch_is_no_chain(interpreter):
    def mixed(x, w, shares):
        return shares @ (x @ w).flatten(1)

    inputs = draw((8, 16, 16), (8, 16, 16), (8, 8))
    built = compiler.build(compiler.trace(Function(mixed), inputs), SMALL_GPU, KNOBS)
    assert triton_mismatch(interpreter, built, Function(mixed), inputs) is None


def test_weights_that_fit_float16_only_once_they_are_normalised_do_not_overflow(interpreter):
    def attention(q, k, v):
        weights = (scores(q, k).float() * 300).square()
        return (weights / weights.sum(-1, keepdim=True)).to(v.dtype) @ v

    inputs = [each.half() for each in draw(*QKV)]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS | {"arithmetic": "f16"})
    assert any(move.startswith("Hoist") for move in built.recipe.moves)
    assert triton_mismatch(interpreter, built, Function(attention), inputs) is None


def test_weights_that_the_code_keeps_in_float32_are_not_rounded_to_the_values_dtype(interpreter):
    def attention(q, k, v):
        return scores(q.float(), k.float()).softmax(-1) @ v.float()

    inputs = [each.bfloat16() for each in draw(*QKV)]
    built = compiler.build(compiler.trace(Function(attention), inputs), SMALL_GPU, KNOBS)
    assert any(move.startswith("Chain") for move in built.recipe.moves)
    truth = attention(*inputs)
    torch.testing.assert_close(interpreter.run(built.source, inputs)[0], truth, atol=2e-6, rtol=0)


def test_huge_scores_do_not_overflow(interpreter):
    module, inputs, trace = case("plain", torch.bfloat16)
    large = [each * 2.0**20 for each in inputs]
    (result,) = interpreter.run(compiler.build(trace, SMALL_GPU, KNOBS | FAST).source, large)
    torch.testing.assert_close(result, module(*(each.double() for each in large)).bfloat16())


@pytest.mark.parametrize(
    "target", [H100, replace(H100, arch="sm_80", shared_bytes=166_912), MI300X], ids=lambda each: each.arch
)
def test_attention_compiles_to_one_kernel_with_what_each_gpu_has(target):
    trace = compiler.trace(*load_task("workloads/attention/softcap_window", device="cpu", size="cuda").sketch())
    built = first_choice(trace, target)
    assert len(built.module.launches) == 1
    assert ("TensorDescriptor" in built.source, "tanh.approx" in built.source) == (target is H100, target is not MI300X)
    compiled = compiler.precompile(built.unit(), target)
    assert compiled.error is None
    assert not compiled.stats["spills"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_on_a_gpu(name, dtype, tmp_path):
    module, inputs, trace = case(name, dtype)
    knobs = KNOBS | FAST | {"chain_m": 64, "chain_n": 32, "skip": "biases"}
    assert gpu_mismatch(compiler.build(trace, detect("cuda"), knobs), module, inputs, tmp_path) is None


@pytest.mark.parametrize(
    "path", sorted((Path(evals.__file__).parent / "attention_variants").glob("*.py")), ids=lambda path: path.stem
)
def test_the_further_variants_are_one_kernel_each(path):
    built = first_choice(compiler.trace(*load_task(str(path), device="cpu").sketch()), H100)
    assert (len(built.module.launches), built.fallback_ops, built.library_ops) == (1, (), ())

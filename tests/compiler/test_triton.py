import ast
import gc
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, lowered, triton_mismatch
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks import load_task, suite_names
from hotloop.tools import compiler
from hotloop.tools.codegen import triton
from hotloop.tools.codegen.host import load
from hotloop.tools.codegen.triton.build import compile_kernels
from hotloop.tools.ir.expr import Const, substitute
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.spans import Spans
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import parse_move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import H100, MI300X


def build(function, inputs, target=SMALL_GPU, **knobs):
    return compiler.build(compiler.trace(Function(function), inputs), target, knobs)


def relative_error(result, truth):
    """The worst over the slices of the first axis, so that a large slice cannot hide a small one."""
    return float(((result.double() - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).max())


@pytest.mark.parametrize("name", suite_names())
def test_our_suite_is_right_at_odd_sizes(name, interpreter):
    task = load_task(name, device="cpu", size="tiny")
    built = first_choice(compiler.trace(*task.sketch()), SMALL_GPU)
    assert not built.fallback_ops
    assert triton_mismatch(interpreter, built, task.build("cpu", 0), task.draw("cpu", 0)) is None


@cache
def full_size(name):
    return compiler.trace(*load_task(name, device="cpu", size="cuda").sketch())


# ptxas is slow, so the H100 gets one op of each kind. `benchmarks.coverage --check compile` takes any number.
KINDS = "bias_gelu add_rmsnorm batchnorm_relu masked_softmax cross_entropy max_pool cumsum rope depthwise_conv"
FOR_H100 = [*KINDS.split(), "linear_gelu_residual", "conv_relu_pool", "causal_attention"]


@pytest.mark.parametrize(
    ("target", "name"),
    [*((H100, name) for name in FOR_H100), *((MI300X, name) for name in suite_names())],
    ids=lambda each: getattr(each, "arch", each),
)
def test_our_suite_compiles_at_full_size(name, target):
    compiled = compiler.precompile(first_choice(full_size(name), target).unit(), target)
    assert compiled.error is None
    assert "shared_bytes" in compiled.stats


def test_compiling_survives_a_second_parse_during_a_collection():
    """What a second compiler thread can do by chance, done at every collection."""
    unit = build(lambda x: x.softmax(1), draw((8, 40)), H100).unit()
    threshold = gc.get_threshold()
    gc.callbacks.append(lambda *_: ast.parse("0"))
    gc.set_threshold(50, 10**6, 10**6)
    try:
        assert len(compile_kernels(unit, H100)) == 1
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()
    assert gc.isenabled()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_layers(dtype, interpreter):
    module = nn.Sequential(nn.Conv2d(3, 10, 3), nn.GELU(), nn.Linear(7, 9), nn.LayerNorm(9)).to(dtype)
    inputs = [draw((2, 3, 6, 9))[0].to(dtype)]
    assert triton_mismatch(interpreter, first_choice(compiler.trace(module, inputs), SMALL_GPU), module, inputs) is None


@pytest.mark.parametrize(
    ("rows", "columns"), [(260, 260), (20, 260), (20, 20)], ids=["packed", "mixed", "in registers"]
)
def test_split_precision_has_float32_accuracy_at_any_magnitude(rows, columns, interpreter):
    x, w = draw((rows, 70), (70, columns))
    x *= torch.logspace(-25, 25, rows)[:, None]
    built = build(torch.matmul, [x, w], arithmetic="f16x3", block_k=32)
    assert ("split_halves" in built.source) == (rows == 20)
    assert relative_error(interpreter.run(built.source, [x, w])[0], x.double() @ w.double()) < 5e-7


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("size", [260, 20], ids=["packed", "in registers"])
@pytest.mark.parametrize(("arithmetic", "limit"), [("f16x3", 5e-7), ("f16", 5e-4)])
def test_split_precision_overflows_only_where_float32_does(arithmetic, limit, size, transposed, interpreter):
    """The decays of a state-space model, exp(cumsum(a)), reach the top of float32's range and beyond."""
    x, w = draw((size, 40), (40, size))
    built = build(torch.matmul, [x, w], arithmetic=arithmetic, block_k=32, transposed=transposed)
    for left, right in [(x * 3e37, w * 0.01), (x * 0.01, w * 3e37)]:
        assert relative_error(interpreter.run(built.source, [left, right])[0], left.double() @ right.double()) < limit
    x[1, 2], w[35, 3] = math.inf, -math.inf
    (result,) = interpreter.run(built.source, [x, w])
    torch.testing.assert_close(result, x @ w, atol=40 * limit, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("arithmetic", "limit"), [("f16x3", 5e-7), ("f16", 5e-4)])
def test_an_image_that_does_not_suit_the_guessed_scale_is_packed_again(arithmetic, limit, interpreter):
    x, w = draw((4, 8, 23, 23), (8, 8, 3, 3))
    x *= torch.tensor([1.0, 1e-12, 1e12, 300.0]).view(4, 1, 1, 1)
    built = build(F.conv2d, [x, w], arithmetic=arithmetic)
    assert " when x_unit[n] != " in built.ir
    assert relative_error(interpreter.run(built.source, [x, w])[0], F.conv2d(x.double(), w.double())) < limit


@pytest.mark.parametrize("function", [torch.tanh, torch.expm1, torch.log1p, torch.sigmoid, F.mish])
def test_our_math_is_accurate_over_the_whole_range(function, interpreter):
    sizes = torch.logspace(-30, 1.9, 2000)
    x = torch.cat([sizes, -sizes, torch.tensor([0.0, -1.0, 200.0, -200.0, math.inf, math.nan])])
    (result,) = interpreter.run(build(function, [x]).source, [x])
    torch.testing.assert_close(result, function(x.double()).float(), rtol=1e-6, atol=0, equal_nan=True)


def conv_norm(x, w):
    return F.group_norm(F.conv2d(x, w) + 50, 2).tanh()


@pytest.mark.parametrize(
    ("function", "shapes", "knobs", "move"),
    [
        (conv_norm, [(1, 3, 68, 69), (8, 3, 3, 3)], {"recompute": 1, "block_m": 256}, "Recompute"),
        (conv_norm, [(1, 3, 68, 69), (8, 3, 3, 3)], {"block_k": 256, "block_m": 256, "steps": 4}, "SplitReduction"),
        (
            lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 1).mean((2, 3)),
            [(2, 3, 5, 6), (3, 8, 3, 3)],
            {"algebra": 1},
            "Factor",
        ),
        (lambda x, w: (x @ w).tanh(), [(8, 2100), (2100, 8)], {}, "SplitReduction"),
        (lambda x: x.softmax(1).argmax(1), [(2, 70000)], {}, "SplitReduction"),
        (lambda x: x.argmin(0), [(40000, 2)], {}, "SplitReduction"),
        (lambda x: x.cumsum(1), [(2, 5000)], {}, "Split"),
    ],
)
def test_schedules_for_large_problems_are_right(function, shapes, knobs, move, interpreter):
    inputs = draw(*shapes)
    built = build(function, inputs, H100, **knobs)
    assert any(each.startswith(f"{move}(") for each in built.recipe.moves)
    assert built.algebraic == (move == "Factor")
    assert triton_mismatch(interpreter, built, Function(function), inputs) is None


def test_a_recipe_rebuilds_the_same_kernel():
    trace = compiler.trace(Function(conv_norm), draw((2, 3, 18, 14), (8, 3, 3, 3)))
    built = first_choice(trace, H100)
    assert compiler.rebuild(trace, H100, built.recipe) == built


def test_a_matmul_uses_hoppers_tensor_cores_and_a_map_wide_loads():
    inputs = [torch.empty(512, 512, device="meta") for _ in range(3)]
    built = build(lambda x, w, z: (x @ w, z.relu()), inputs, H100)
    assembly = [kernel.asm["ptx"] for kernel in compile_kernels(built.unit(), H100).values()]
    assert "wgmma" in assembly[-2]
    assert "ld.global.v4" in assembly[-1]


def test_too_much_shared_memory_is_reported_with_both_numbers():
    built = build(torch.matmul, [torch.empty(512, 512, device="meta")] * 2, H100)
    error = compiler.precompile(built.unit(), replace(H100, shared_bytes=101376)).error
    assert "196608" in error
    assert "101376" in error


def test_a_nest_outside_tritons_form_is_refused():
    script = Script(lowered(lambda x: x.sum(1), (4, 5))[0]).then(parse_move("Interchange('sum_sum', ('k', 'i'))"))
    with pytest.raises(Illegal, match="interchange them"):
        triton.generate(script.program)


def test_positions_that_a_kernel_finds_have_64_bits(interpreter):
    (scores,) = draw((9, 40))
    built = build(lambda x: x.argmax(-1) * 2**30, [scores])
    assert built.features["kernels"] == 1
    assert torch.equal(interpreter.run(built.source, [scores])[0], scores.argmax(-1) * 2**30)

    inputs = [torch.empty(shape, device="meta") for shape in ((3, 2**30), (9,))]
    source = build(lambda x, y: x[:, :4].index_select(0, torch.where(y > 0, 2, 1)), inputs).source
    assert source.count(f" * {2**30}") == source.count(f", tl.int64) * {2**30}") == 1


@pytest.mark.gpu
def test_offsets_past_32_bits(tmp_path):
    x = torch.zeros(2**19 + 3, 4096, dtype=torch.float16, device="cuda")
    x[-1, -1] = 3
    plus, sums = load(build(lambda x: (x + 1, x.sum(1)), [x], H100).source, tmp_path).run(x)
    assert (plus[-1, -2:].tolist(), sums[-2:].tolist()) == ([1, 4], [0, 3])


@pytest.mark.parametrize(
    ("function", "tiles"),
    [
        (lambda x, w: (x @ w).triu(), 6),
        (lambda x, w: (x @ w).tril(-64), 3),
        (lambda x, w: torch.where(torch.arange(150)[:, None] < torch.arange(160), -1.0, x @ w), 6),
    ],
)
def test_tiles_under_a_triangular_mask_do_no_sum(function, tiles, interpreter):
    inputs = draw((150, 70), (70, 160))
    trace = compiler.trace(Function(function), inputs)
    strategy = compiler.strategies(trace, SMALL_GPU, 0.0)[0]
    built = compiler.build(trace, SMALL_GPU, {**strategy.seeds[0], "block_m": 64, "block_n": 64, "block_k": 32})
    assert built.algebraic
    assert triton_mismatch(interpreter, built, Function(function), inputs) is None
    assert "bound = tl.where(" in built.source and "tl.range(bound," in built.source
    *_, nest = parse(built.ir).nests
    grid = [loop.name for loop in nest.loops if loop.kind == "grid"]
    (mask,), (depth,) = nest.stmts[0].when, [loop for loop in nest.loops if loop.kind == "pipeline"]
    steps = Spans(parse(built.ir), nest, depth, grid).live(mask).stop
    points = ({grid[0]: Const(row), grid[1]: Const(column)} for row in range(3) for column in range(3))
    assert sum(simplify(substitute(steps, point), {}) != Const(0) for point in points) == tiles


@pytest.mark.parametrize(
    ("function", "shapes", "parts"),
    [
        (F.linear, [(16, 4096), (128, 4096)], (4, 16, 128)),
        (lambda x: x.sum(1), [(3, 131072)], (3, 64)),
    ],
)
def test_a_program_stores_its_part_of_a_split_sum_in_one_piece(function, shapes, parts, interpreter):
    inputs = draw(*shapes)
    built = build(function, inputs, H100)
    assert [each.shape for name, each in parse(built.ir).buffers.items() if name.endswith("_part")] == [parts]
    assert triton_mismatch(interpreter, built, Function(function), inputs) is None


def test_a_product_with_few_rows_starts_from_deep_pipelines():
    def bytes_in_flight(rows):
        inputs = [torch.empty(size, 4096, dtype=torch.bfloat16, device="meta") for size in (rows, 8192)]
        seeds = compiler.strategies(compiler.trace(Function(F.linear), inputs), H100, 1e-3)[0].seeds
        seed = next(seed for seed in seeds if not seed["tma"])
        return seed["block_n"] * seed["block_k"] * (seed["stages"] - 1) * 2

    assert bytes_in_flight(16) == bytes_in_flight(128) > bytes_in_flight(1024)


def gated(x, gate, up, bias):
    return F.silu(F.linear(x, gate)) * F.linear(x, up, bias)


@pytest.mark.parametrize(
    ("function", "knobs", "kernels"),
    [
        (gated, {"block_k": 32}, 1),
        (gated, {"block_k": 32, "transposed": 1}, 1),
        (gated, {"block_k": 128}, 1),
        (lambda x, gate, up, bias: (gate @ x.T) * (x @ up.T).T + bias[:, None], {"block_k": 32}, 1),
        (lambda x, gate, up, bias: gated(x, gate, up, bias).amax(1), {"block_k": 32}, 1),
        (lambda x, gate, up, bias: (x @ gate.T) * (x.flip(0) @ up.T) + bias, {"block_k": 32}, 2),
    ],
)
def test_two_products_of_one_operand_share_a_kernel(function, knobs, kernels, interpreter):
    inputs = [each.half() for each in draw((37, 70), (45, 70), (45, 70), (45,))]
    built = build(function, inputs, **knobs)
    assert built.features["kernels"] == built.source.count("tl.load(x_ptr") == kernels
    assert triton_mismatch(interpreter, built, Function(function), inputs) is None
    assert compiler.precompile(built.unit(), H100).error is None


@pytest.mark.parametrize(
    ("dtype", "knobs", "together"),
    [
        (torch.bfloat16, {}, True),
        (torch.bfloat16, {"block_n": 256}, False),
        (torch.bfloat16, {"block_k": 128}, False),
        (torch.float32, {}, False),
    ],
)
def test_products_stay_apart_where_they_would_not_fit_or_need_packing(dtype, knobs, together):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in [(4096, 2048)] * 3 + [(4096,)]]
    nests = parse(build(gated, inputs, H100, **knobs).ir).nests
    assert max(sum(stmt.reducer == "sum" for stmt in nest.stmts) for nest in nests) == 1 + together


def test_another_sum_takes_the_loop_of_a_dot_as_a_lane(interpreter):
    def function(x, w):
        return (x @ w) * (x[:, :, None] + w).amax(1)

    program, inputs = lowered(function, (4, 9), (9, 3))
    moves = "Fuse('y'); Fuse('y'); Tensorize('y', 'k', 'f32'); Map('y', 'm', 'lane'); Map('y', 'n', 'lane')"
    source = triton.generate(Script(program).then(*map(parse_move, moves.split("; "))).program).source
    assert source.count("tl.dot") == 1
    torch.testing.assert_close(interpreter.run(source, inputs)[0], function(*inputs))

"""TMA, resident programs, split epilogues and cheap functions, checked in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, gpu_mismatch, triton_mismatch

from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100

KNOBS = {"block_m": 64, "block_n": 64, "block_k": 32, "tma": 3, "resident": 1, "parts": 2, "narrow": 1, "pair": 0}
X, W = (150, 72), (136, 72)


def built_for(function, shapes, dtype=torch.bfloat16, dims=(), **knobs):
    inputs = [(each / 4).to(dtype) if each.is_floating_point() else each for each in draw(*shapes)]
    return compiler.build(compiler.trace(Function(function), inputs, dims), SMALL_GPU, KNOBS | knobs), inputs


def copied(built):
    return {name for nest in parse(built.ir).nests for name in nest.tma}


BOXES = pytest.mark.parametrize(
    ("function", "shapes", "by_tma"),
    [
        (F.linear, [X, W], "x x1 y"),
        (lambda x, w: x.T @ w, [(72, 152), (72, 136)], "x x1 y"),
        (lambda x, w, b, r: r + F.gelu(F.linear(x, w, b)), [(3, 50, 72), W, (136,), (3, 50, 136)], "x x1 x3 y"),
        (lambda x, w: x @ w, [(2, 70, 72), (2, 72, 136)], "x x1 y"),
        (lambda x, w: F.linear(x[3:-5, 8:48], w[1:, 16:56]), [X, (137, 72)], "x x1 y"),
        (lambda x, w: F.linear(x[:, 1:41], w[:, :40]), [X, W], "x1 y"),
        (F.linear, [(150, 70), (131, 70)], ""),
        (lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), [X, W, W], "x x1 x2 linear_dot y"),
    ],
    ids=["plain", "transposed", "epilogue", "batched", "slices", "unaligned slice", "unaligned rows", "gated"],
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@BOXES
def test_tma_copies_the_tiles_that_are_aligned_boxes(function, shapes, by_tma, dtype, interpreter):
    built, inputs = built_for(function, shapes, dtype, approximate=1)
    assert copied(built) == set(by_tma.split())
    assert "flatten=True" in built.source
    assert "tl.split" in built.source
    assert triton_mismatch(interpreter, built, Function(function), inputs) is None


@pytest.mark.gpu
@BOXES
def test_tma_on_a_gpu(function, shapes, by_tma, tmp_path):
    built, inputs = built_for(function, shapes, approximate=1)
    assert copied(built) == set(by_tma.split())
    assert gpu_mismatch(built, Function(function), inputs, tmp_path) is None


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def test_a_gates_two_products_are_one_dot_whichever_weight_lies_first(interpreter):
    built, (x, *weights) = built_for(gated, [X, W, W], pair=3)
    assert built.source.count("tl.dot(") == 1
    for gate, up in (both := torch.stack(weights).unbind(), both[::-1]):
        assert triton_mismatch(interpreter, built, Function(gated), [x, gate, up]) is None


@pytest.mark.gpu
def test_stacked_weights_on_a_gpu(tmp_path):
    built, inputs = built_for(gated, [X, W, W], pair=3)
    run, (x, one, other) = load(built.source, tmp_path).run, (each.cuda() for each in inputs)
    for weights in ((one, other), (other, one), (one, one)):
        torch.testing.assert_close(run(x, *weights)[0], gated(x, *weights), rtol=0.03, atol=0.01)


def test_a_result_that_a_call_may_have_left_unaligned_is_read_by_pointers():
    built, _ = built_for(lambda x, w: F.linear(x.lgamma(), w), [X, W])
    assert copied(built) == {"x1", "y"}


@pytest.mark.parametrize(("width", "by_tma"), [(131, False), (128, True)])
def test_tma_stores_only_rows_that_end_on_16_bytes_since_it_would_overwrite_their_neighbours(
    width, by_tma, interpreter
):
    def fill(x, w, out):
        out[:, :width] = F.linear(x, w)
        return out

    built, inputs = built_for(fill, [X, (width, 72), (150, 136)])
    assert ("_tma.store(" in built.source) == by_tma
    assert triton_mismatch(interpreter, built, Function(fill), inputs) is None


def test_coordinates_stay_32_bits_wide_where_one_tile_holds_all_the_columns():
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((512, 72), (64, 72))]
    built = compiler.build(compiler.trace(Function(F.linear), inputs), H100, KNOBS)
    assert "tl.split" in built.source
    assert compiler.precompile(built.unit(), H100).error is None


def test_rows_known_at_run_time(interpreter):
    built, (x, w) = built_for(F.linear, [X, W], dims=[Dim(name="rows", low=2, high=150, size=150, axes=((0, 0),))])
    assert copied(built) == {"x", "x1", "y"}
    for rows in (2, 64, 99):
        assert triton_mismatch(interpreter, built, Function(F.linear), [x[:rows].clone(), w]) is None


@pytest.mark.parametrize("adapter_first", [False, True])
def test_a_low_rank_adapter_runs_in_the_epilogue(adapter_first, interpreter):
    def layer(x, w, a, b):
        if adapter_first:
            return 2 * F.linear(F.linear(x, a), b) + F.linear(x, w)
        return F.linear(x, w) + 2 * F.linear(F.linear(x, a), b)

    built, inputs = built_for(layer, [(150, 264), (136, 264), (8, 264), (136, 8)])
    program = parse(built.ir)
    assert [program.buffers[name].shape for name in program.stored - {*program.inputs, "y"}] == [(150, 8)]
    assert triton_mismatch(interpreter, built, Function(layer), inputs) is None


def loss(x, w, labels):
    return F.cross_entropy(F.linear(x, w).float(), labels, ignore_index=-100)


def test_a_loss_stores_no_logits_and_still_checks_its_labels(interpreter):
    labels = torch.tensor([5, -100, 599, 0] * 20)
    built, inputs = built_for(loss, [(80, 72), (600, 72), labels])
    program = parse(built.ir)
    assert max(program.buffers[name].numel for name in program.stored - {*program.inputs}) <= 80 * 10
    assert triton_mismatch(interpreter, built, Function(loss), inputs) is None
    tensors = [labels + (labels == 599) if each.key == 2 else inputs[each.key] for each in built.arguments]
    with pytest.raises(Exception, match="out of range"):
        interpreter.run(built.source, tensors)


@pytest.mark.parametrize(
    ("function", "absolute", "relative"),
    [(torch.erf, 7.4e-5, 0), (F.gelu, 1e-4, 0), (torch.sigmoid, 1e-37, 1e-5), (torch.exp, 1e-37, 1e-5)],
)
def test_cheap_functions_keep_their_stated_error(function, absolute, relative, interpreter):
    x = torch.cat([torch.linspace(-6, 6, 4001), torch.tensor([-80, -30, 30, 80])]).half()
    built = compiler.build(compiler.trace(Function(lambda x: function(x.float())), [x]), H100, {"approximate": 1})
    assert "Approximate('y')" in built.recipe.moves
    (result,) = interpreter.run(built.source, [x])
    torch.testing.assert_close(result.double(), function(x.double()), atol=absolute, rtol=relative)


def test_a_comparison_keeps_the_accurate_function(interpreter):
    def function(x):
        return torch.where(x.float().erf() > 0.5, x, x.float().exp())

    x = torch.linspace(0.47, 0.49, 200).half()
    built = compiler.build(compiler.trace(Function(function), [x]), H100, {"approximate": 1})
    assert "tl.erf" in built.source
    torch.testing.assert_close(interpreter.run(built.source, [x])[0], function(x))


def test_a_one_pass_entropy_takes_rows_that_start_with_the_lowest_logits(interpreter):
    module, (logits,) = Function(lambda x: (x.softmax(1) * x.log_softmax(1)).sum(1)), draw((3, 8200))
    logits[:, :5000] = torch.finfo(torch.float32).min
    built = compiler.build(compiler.trace(module, [logits]), SMALL_GPU, {"one_pass": 1, "tile": 1024})
    assert any(move.startswith("Hoist") for move in built.recipe.moves)
    assert triton_mismatch(interpreter, built, module, [logits]) is None


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_divergence_reads_its_logits_once(offset, interpreter):
    def divergence(student, teacher):
        return F.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="batchmean", log_target=True)

    inputs = [each + offset for each in draw((33, 40_001), (33, 40_001))]
    trace = compiler.trace(Function(divergence), inputs)
    strategy = compiler.strategies(trace, SMALL_GPU, 0.0)[0]
    built = compiler.build(trace, SMALL_GPU, {**strategy.seeds[0], "tile": 8192})
    assert built.source.count("tl.load(x_ptr") == built.source.count("tl.load(x1_ptr") == 1
    assert triton_mismatch(interpreter, built, Function(divergence), inputs) is None


def test_a_resident_program_with_192_columns_fits_shared_memory():
    with torch.device("meta"):
        module, inputs = torch.nn.Linear(192, 192).bfloat16(), [torch.empty(1 << 16, 192, dtype=torch.bfloat16)]
    trace = compiler.trace(module, inputs)
    built = compiler.build(trace, H100, compiler.strategies(trace, H100, 3e-3)[0].seeds[0])
    assert "programs 132" in built.ir
    assert compiler.precompile(built.unit(), H100).stats["shared_bytes"] <= H100.shared_bytes

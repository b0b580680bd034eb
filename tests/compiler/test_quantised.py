"""Operands that are unpacked and scaled inside their products, checked in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from packings import BF16, PACKINGS, awq, fp8_blocks, gptq, int8_weights, int_mm, levels, nf4, scaled_mm, stacked, w4a8
from programs import SMALL_GPU, Function

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.codegen.triton.build import compile_kernels
from hotloop.tools.ir import frozen
from hotloop.tools.ir.expr import Load, Var, op
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.quantised import Field, field_of
from hotloop.tools.ir.ranges import Ranges
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, MI300X


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def built_for(function, inputs, target=SMALL_GPU, dims=(), frozen_from=None, **knobs):
    trace = compiler.trace(Function(function), inputs, dims)
    if frozen_from:
        program = trace.lowered.program
        vars(trace)["lowered"] = replace(trace.lowered, program=replace(program, frozen=program.inputs[frozen_from:]))
    strategy = compiler.strategies(trace, target, 3e-3)[0]
    assert (strategy.name, trace.lowered.fallback_ops) == ("quantised", ())
    return compiler.build(trace, target, {**strategy.seeds[0], "unpack": "ours", **knobs})


def check(built, function, inputs, run):
    """Eager rounds an operand or two, which a kernel may do otherwise."""
    (ours,), eager = run([inputs[each.key] for each in built.arguments]), function(*inputs)
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    errors = (ours.cpu().float() - eager.float()).norm(dim=-1) / eager.float().norm(dim=-1)
    assert errors.max() <= max(torch.finfo(eager.dtype).eps, 1e-6)


def largest_temporary(built):
    program = parse(built.ir)
    return max((program.buffers[name].numel for name in {*program.stored} - {*program.inputs}), default=0)


@pytest.mark.parametrize("packing", PACKINGS)
def test_weights_are_never_stored_unpacked(packing, interpreter):
    function, inputs = packing(5, 72, 384)
    built = built_for(function, inputs)
    assert largest_temporary(built) <= 5 * 384
    check(built, function, inputs, lambda tensors: interpreter.run(built.source, tensors))


@pytest.mark.parametrize(
    ("packing", "rows", "target", "knobs"),
    [
        (stacked, 1, H100, {}),
        (fp8_blocks, 1, SMALL_GPU, {}),
        (stacked, 3, H100, {"group_sums": 1}),
        (fp8_blocks, 3, H100, {"eight_bits": 0}),
        (stacked, 3, SMALL_GPU, {"planes": 0}),
        (w4a8, 130, SMALL_GPU, {}),
    ],
)
def test_vectors_split_sums_and_other_knobs(packing, rows, target, knobs, interpreter):
    function, inputs = packing(rows, 40, 2048 if target is H100 else 256)
    built = built_for(function, inputs, target, **knobs)
    assert "tl.dot" in built.source
    assert ("SplitReduction" in str(built.recipe)) == (target is H100)
    check(built, function, inputs, lambda tensors: interpreter.run(built.source, tensors))


def test_one_kernel_serves_any_number_of_rows(interpreter):
    function, (x, *weights) = stacked(32, 24, 256)
    built = built_for(function, [x, *weights], dims=[Dim(name="rows", low=5, high=32, size=32, axes=((0, 0),))])
    for rows in (5, 32):
        check(built, function, [x[:rows], *weights], lambda tensors: interpreter.run(built.source, tensors))


def test_a_norm_and_a_gate_fuse_around_the_products(interpreter):
    linear, (x, *gate) = stacked(4, 32, 256)

    def mlp(x, *weights):
        normed = F.rms_norm(x, (256,))
        return F.silu(linear(normed, *weights[:2])) * linear(normed, *weights[2:])

    inputs = [x.view(2, 2, 256), *gate, *stacked(4, 32, 256)[1][1:]]
    built = built_for(mlp, inputs)
    assert built.features["kernels"] <= 4
    (ours,) = interpreter.run(built.source, [inputs[each.key] for each in built.arguments])
    torch.testing.assert_close(ours, mlp(*inputs), rtol=0.03, atol=0.05)


@pytest.mark.parametrize("packing", [awq, gptq, nf4])
def test_frozen_weights_are_repacked_so_that_a_call_is_one_kernel(packing, interpreter):
    function, inputs = packing(3, 24, 256)
    built = built_for(function, inputs, frozen_from=1)
    program = parse(built.ir)
    assert sum(nest.writes.isdisjoint(frozen.prepared(program)) for nest in program.nests) == 1
    assert largest_temporary(built) <= 24 * 256 // 4
    check(built, function, inputs, lambda tensors: interpreter.run(built.source, tensors))


def test_a_test_of_levels_is_not_repacked_as_a_number():
    def signs(x, packed, scales, flipped):
        bits = torch.stack([(packed >> shift) & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)
        return F.linear(x, torch.where(bits == 1, scales, -scales) * torch.where(flipped == 0, -1, 1))

    inputs = [torch.randn(3, 128, dtype=BF16), levels(16, 32), torch.rand(16, 1, dtype=BF16), levels(16, 1) % 2]
    built = built_for(signs, inputs, frozen_from=1)
    assert "Repack" in str(built.recipe)
    check(built, signs, inputs, lambda tensors: interpret(parse(built.ir), tensors))


def block_scaled_mm(x, w, x_scales, scales, out_dtype):
    """torch has it only on a GPU, where it wants these strides."""
    assert (x.stride(1), w.stride(0), x_scales.stride(0), len(x) % 4) == (1, 1, 1, 0)
    if scales.shape[1] != w.shape[1]:
        assert scales.stride(0) == 1
        scales = scales.repeat_interleave(128, 1)
    x, w = x.float() * x_scales.repeat_interleave(128, 1), w.float() * scales.repeat_interleave(128, 0)
    return (x @ w).to(out_dtype)


@pytest.mark.parametrize(
    ("packing", "rows", "columns", "kernels"),
    [(int_mm, 17, 32, 2), (scaled_mm, 1, 32, 1), (fp8_blocks, 20, 256, 1), (fp8_blocks, 5, 48, 3)],
)
def test_the_library_takes_products_in_8_bits(packing, rows, columns, kernels, monkeypatch):
    function, inputs = packing(rows, columns, 512)
    built = built_for(function, inputs, unpack="library")
    assert built.library_ops == ("aten._int_mm.default" if packing is int_mm else "aten._scaled_mm.default",)
    assert built.features["kernels"] == kernels
    if packing is fp8_blocks:
        monkeypatch.setattr(torch.ops.aten._scaled_mm, "default", block_scaled_mm)
    check(built, function, inputs, lambda tensors: interpret(parse(built.ir), tensors))


def test_a_call_with_scales_by_block_is_lowered(interpreter):
    """Only a GPU has it, so it is traced from shapes."""
    spelled, inputs = fp8_blocks(4, 256, 512)
    inputs[1] = inputs[1].T.contiguous().T

    def called(x, x_scales, w, scales):
        return torch._scaled_mm(x, w.T, x_scales, scales.T, out_dtype=BF16)

    built = built_for(called, [each.to("meta") for each in inputs])
    check(built, spelled, inputs, lambda tensors: interpreter.run(built.source, tensors))


def test_the_op_for_int8_weights_is_lowered(interpreter):
    inputs = int8_weights(3, 16, 64)[1]
    built = built_for(torch._weight_int8pack_mm, inputs)
    check(built, torch._weight_int8pack_mm, inputs, lambda tensors: interpreter.run(built.source, tensors))


def test_every_strategy_sums_integers_exactly(interpreter):
    """These sums are past float32's whole numbers."""
    inputs = [levels(rows, 2048, dtype=torch.int8) % 28 + 100 for rows in (17, 8)]
    trace = compiler.trace(Function(lambda x, w: torch._int_mm(x, w.T)), inputs)
    for strategy in compiler.strategies(trace, SMALL_GPU, 0.0):
        (ours,) = interpreter.run(compiler.build(trace, SMALL_GPU, strategy.seeds[0]).source, inputs)
        assert torch.equal(ours, inputs[0].int() @ inputs[1].int().T), strategy.name


def test_an_index_outside_a_table_still_fails(interpreter):
    function, (*inputs, table) = nf4(2, 16, 64)
    built = built_for(function, [*inputs, table[:15]])
    with pytest.raises(Exception, match="index out of range"):
        interpreter.run(built.source, [*inputs, table[:15]])


def test_float32_activations_keep_the_usual_strategies():
    inputs = [torch.randn(8, 64), levels(32, 64, dtype=torch.int8)]
    trace = compiler.trace(Function(lambda x, q: x @ q.float().T), inputs)
    assert "quantised" not in [each.name for each in compiler.strategies(trace, H100, 1e-7)]


def twice_scaled(x, q, inner, outer):
    return F.linear(x, (q.float().view(16, 2, 32) * inner * outer).flatten(1).half())


def in_float32(x, q, inner, outer):
    return F.linear(x.float(), (q.view(16, 2, 32) * inner.float() * outer).flatten(1)).half()


@pytest.mark.parametrize(
    ("function", "x", "inner", "outer"),
    [
        (twice_scaled, torch.tensor(0.1).half(), torch.full((16, 2, 1), 900).half(), torch.full((16, 1, 1), 1e-3)),
        (
            twice_scaled,
            torch.tensor(0.1).half(),
            torch.full((16, 2, 1), 900).half(),
            torch.full((16, 2, 1), 1e-3).half(),
        ),
        (in_float32, torch.tensor(1e4).half(), torch.full((16, 2, 1), 1e-9), torch.ones(16, 1, 1)),
        (in_float32, torch.tensor(1e6), torch.full((16, 2, 1), 1e-6), torch.ones(16, 1, 1)),
    ],
)
def test_float16_takes_no_value_that_the_code_keeps_in_float32(function, x, inner, outer, interpreter):
    inputs = [torch.randn(3, 64).to(x.dtype) * x, levels(16, 64, dtype=torch.int8), inner, outer]
    built = first_choice(compiler.trace(Function(function), inputs), SMALL_GPU)
    assert ("f16q" in built.ir) == (x.dtype == torch.float16)
    check(built, function, inputs, lambda tensors: interpreter.run(built.source, tensors))


BYTE = Load("q", (Var("i"),))


@pytest.mark.parametrize(
    ("integer", "field"),
    [
        (op("shr", op("bit_and", BYTE, 0xF0), 4), Field(BYTE, 4, 4, False)),
        (BYTE // 4 % 4, Field(BYTE, 2, 2, False)),
        (op("shr", op("int8", op("shl", BYTE, 4)), 4), Field(BYTE, 0, 4, True)),
        (op("uint8", op("shl", BYTE, 4)), None),
        (op("bit_and", op("shr", op("int8", BYTE), 6), 7), None),
    ],
)
def test_a_field_is_only_the_bits_of_a_load(integer, field):
    found = field_of(Ranges(lambda _: "u8", {"i": 4}), integer)
    assert found == field if field else found.source == integer


def test_nibbles_take_two_at_a_time_and_never_pass_through_shared_memory():
    function, inputs = stacked(16, 64, 512)
    ptx = compile_kernels(built_for(function, inputs).unit(), H100)["y_kernel"].asm["ptx"]
    loop = ptx[ptx.index("ldmatrix") : ptx.rindex("wgmma.mma_async")]
    assert loop.count("lop3") == 4 * loop.count("wgmma.mma_async") + 4  # a thread has 8 weights of each, the last too
    assert not any(slow in loop for slow in ("cvt.rn", "st.shared.v", "stmatrix"))


def test_other_gpus_get_no_assembly():
    inputs = [torch.randn(16, 64, dtype=BF16), levels(32, 64, dtype=torch.int8)]
    built = built_for(lambda x, q: x @ q.to(BF16).T, inputs, MI300X)
    assert compiler.precompile(built.unit(), MI300X).error is None


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("packing", PACKINGS)
def test_on_a_gpu(packing, rows, tmp_path):
    function, inputs = packing(rows, 80, 384)
    built = built_for(function, inputs)
    run = load(built.source, tmp_path).run
    if packing.__name__ == "scaled_mm":  # before torch 2.13, a CPU's takes no scales by row
        inputs = [each.cuda() for each in inputs]
    check(built, lambda *xs: function(*xs).cpu(), inputs, lambda tensors: run(*(each.cuda() for each in tensors)))

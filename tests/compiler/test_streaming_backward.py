from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import check_gradients, draw, with_backward
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tasks import load_task
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.passes import in_backward, saved
from hotloop.tools.ir.text import parse
from hotloop.tools.schedules import backward, columns
from hotloop.tools.schedules.bands import revisited
from hotloop.tools.schedules.script import Script
from hotloop.tools.schedules.tensor_core import product_of
from hotloop.tools.target import H100, detect

TWO_SMS, CPU = replace(H100, cores=2), replace(detect("cpu"), cores=2)
SMALL_TILES = {"walk_warps": 1, "walk_per_thread": 8, "walk_resident": 2, "walk_ahead": 4}


def rms_norm(x, weight):
    return weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def modulated(x, branch, gate, scale, weight):
    x = x + gate[:, None] * branch
    return F.layer_norm(x, x.shape[-1:], weight) * (1 + scale[:, None]), x


def rotary_heads(qkv, weight, other, angles):
    def rotated(x):
        low, high = x.chunk(2, -1)
        return x * angles.detach() + torch.cat([-high, low], -1) * angles.detach()

    q, k, v = (part.unflatten(-1, (-1, 16)) for part in (qkv[..., :64], qkv[..., 64:96], qkv[..., 96:]))
    return rotated(rms_norm(q, weight).transpose(1, 2)), rotated(rms_norm(k, other).transpose(1, 2)), 2 * v


def unbound(qkv, weight):
    q, k, v = qkv.unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4).unbind(0)
    return F.layer_norm(q, (12,), weight), k.softmax(-1), 2 * v


def distilled(student, teacher):
    target = F.log_softmax(teacher.detach() / 2, -1)
    return F.kl_div(F.log_softmax(student / 2, -1), target, reduction="batchmean", log_target=True)


def channels_last(*shape):
    return draw(shape)[0].contiguous(memory_format=torch.channels_last)


# Each with its backward's number of kernels on a GPU.
PROGRAMS = {
    "layer_norm": (2, lambda x, w, b: F.layer_norm(x, (100,), w, b), (3, 23, 100), (100,), (100,)),
    "modulated": (3, modulated, *[(3, 37, 40)] * 2, *[(3, 40)] * 2, (40,)),
    "rotary_heads": (4, rotary_heads, (2, 21, 128), (16,), (16,), (21, 16)),
    "unbound": (4, unbound, (2, 45, 72), (12,)),
    "norm_of_each_head": (2, rms_norm, (75, 3, 16), (3, 16)),
    "bias": (2, lambda x, b: F.silu(x + b), (131, 72), (72,)),
    "strided_slices": (1, lambda x: x[:, 1::3] * x[:, 2::3].sin() + x[:, 4::2].sum(1, True).detach(), (5, 12)),
    "group_norm": (3, lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), channels_last(2, 40, 9, 7), (40,), (40,)),
    "distilled": (1, distilled, (2, 8200), (2, 8200)),
}


def backward_nests(built):
    program = parse(built.ir)
    return [nest for nest in program.nests if in_backward(program, nest)]


def for_a_small_gpu(trace):
    return compiler.build(trace, TWO_SMS, {**compiler.strategies(trace, TWO_SMS, 0)[0].seeds[0], **SMALL_TILES})


@pytest.mark.parametrize("name", PROGRAMS)
def test_shared_passes_give_autograds_gradients(name, interpreter):
    kernels, function, *shapes = PROGRAMS[name]
    module, inputs = Function(function), draw(*shapes)
    trace = with_backward(module, inputs)
    built = for_a_small_gpu(trace)
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))
    assert len(backward_nests(built)) <= kernels


def test_programs_share_the_rows_of_a_size_that_varies(interpreter, tmp_path):
    module = Function(lambda x, w, b: F.layer_norm(x, (72,), w, b))
    seq = Dim(name="seq", low=2, high=240, size=240, axes=((0, 1),))
    trace = with_backward(module, draw((2, 240, 72), (72,), (72,)), [seq])
    in_c, in_triton = first_choice(trace, CPU), for_a_small_gpu(trace)
    assert len(backward_nests(in_triton)) == 2
    assert "_part" in in_c.ir
    run_c = partial(run_all, load(in_c.source, tmp_path))
    for length in (2, 37):
        inputs = draw((2, length, 72), (72,), (72,))
        check_gradients(in_triton, module, inputs, partial(interpreter.run, in_triton.source))
        check_gradients(in_c, module, inputs, run_c)


def test_the_rows_that_several_projections_share_are_made_once():
    def projections(x, weight, *matrices):
        rows = rms_norm(x.sin(), weight)
        return [rows @ each for each in matrices]

    module, inputs = Function(projections), draw((2, 16, 32), (32,), *[(32, 32)] * 3)
    program = backward.without_repeats(Script(with_backward(module, inputs).lowered.program)).program
    products = [nest for nest in program.nests if product_of(nest) and not in_backward(program, nest)]
    assert len(products) == 3
    assert len(frozenset.intersection(*(nest.reads for nest in products))) == 1
    check_gradients(for_a_small_gpu(with_backward(module, inputs)), module, inputs, partial(interpret, program))


def test_a_smoothed_cross_entropy_sums_nothing_in_its_backward():
    module = Function(partial(F.cross_entropy, label_smoothing=0.1))
    program = with_backward(module, draw((3, 9), torch.tensor([1, -100, 8]))).lowered.program
    assert not any(nest.stmts[0].reducer for nest in program.nests if in_backward(program, nest))


def on_an_h100(module, inputs):
    return first_choice(with_backward(module, inputs), H100)


@pytest.mark.parametrize(
    ("name", "kernels", "kept"),
    [("layernorm", 2, 1), ("add_rmsnorm", 2, 1), ("adaln", 2, 2), ("qk_norm_rope", 3, 1), ("distillation_loss", 1, 2)],
)
def test_a_workloads_backward_reads_each_tensor_once(name, kernels, kept):
    built = on_an_h100(*load_task(f"workloads/train/{name}", device="cpu", size="cuda").sketch())
    program = parse(built.ir)
    assert len(backward_nests(built)) == kernels
    assert sum(program.buffers[each].nbytes > 1 << 24 for each in saved(program)) == kept
    serial = [(nest, loop.name) for nest in program.nests for loop in nest.loops if loop.kind == "serial"]
    assert not any(revisited(nest, (loop,)) for nest, loop in serial)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_map_loads_each_channels_statistics_once_for_a_tile(layout, interpreter, monkeypatch):
    monkeypatch.setattr(columns, "_LARGE", 1 << 10)
    module = Function(lambda x, *each: torch.sin(x * each[0].detach() + each[1].detach()) * each[2].detach())
    inputs = draw(draw((2, 40, 6, 7))[0].contiguous(memory_format=layout), *[(40, 1, 1)] * 3)
    built = for_a_small_gpu(with_backward(module, inputs))
    assert [sum(loop.kind == "lane" for loop in nest.loops) for nest in parse(built.ir).nests] == [2, 2]
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))


@pytest.mark.parametrize(("width", "kernels"), [(96, 2), (5120, 2), (16384, 3)])
def test_a_row_too_wide_for_the_registers_takes_two_passes(width, kernels):
    with torch.device("meta"):
        built = on_an_h100(nn.LayerNorm(width), [torch.empty(8192, width)])
    assert len(backward_nests(built)) == kernels


def out_of_windows(x, weight, bias, residual, gain, shift):
    def regrouped(y):
        return y.view(2, 2, 2, 3, 3, 16).transpose(2, 3).reshape(2, 6, 6, 16)

    kept = (torch.rand(2, 1, 1, 1, device=x.device) + 0.9).floor()
    total = residual + regrouped(F.linear(x, weight, bias)).roll((1, 1), (1, 2)) / 0.9 * kept
    return total, F.layer_norm(total, (16,), gain, shift).roll((-1, -1), (1, 2)).reshape(2, 2, 3, 2, 3, 16)


def test_a_cotangent_that_is_rolled_is_read_once_for_all_its_gradients(interpreter):
    module, inputs = Function(out_of_windows), draw((8, 9, 16), (16, 16), (16,), (2, 6, 6, 16), (16,), (16,))
    built = compiler.build(with_backward(module, inputs), TWO_SMS, SMALL_TILES)
    program = parse(built.ir)
    later = [nest for nest in program.nests if in_backward(program, nest)]
    assert sum(program.cotangents[1] in nest.reads for nest in later) == 1
    assert sum(any("uniform" in str(stmt) or "floor" in stmt.reads for stmt in nest.stmts) for nest in later) == 1
    check_gradients(built, module, inputs, partial(interpreter.run, built.source))

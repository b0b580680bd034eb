"""Kernels that are bound by memory make few passes, and keep the layout that they are given."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, lowered, triton_mismatch
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tools import compiler
from hotloop.tools.codegen.triton.build import compile_kernels
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse
from hotloop.tools.moves import FuseSibling
from hotloop.tools.target import H100


def checked(interpreter, module, inputs, target=SMALL_GPU, **knobs):
    module = module if isinstance(module, nn.Module) else Function(module)
    built = compiler.build(compiler.trace(module, inputs), target, knobs)
    assert triton_mismatch(interpreter, built, module, inputs) is None
    return built


def build(function, inputs):
    return compiler.build(compiler.trace(Function(function), inputs), H100, {})


def kinds(built):
    return {move.partition("(")[0] for move in built.recipe.moves}


def channels_last(*shape):
    return draw(shape)[0].movedim(1, -1).contiguous().movedim(-1, 1)


def blanks(*shapes):
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, r: (F.rms_norm(x + r, (24,)), x + r),
        lambda x, r: (x + r, F.layer_norm(x + r, (24,))),
        lambda x, r: (F.group_norm(x * r, 3), x * r),
        lambda x, r: (x.amax(2), (x * r).sum(2)),
    ],
)
def test_results_that_read_the_same_tensors_share_one_pass(function, interpreter):
    built = checked(interpreter, function, draw((5, 9, 24), (5, 9, 24)))
    assert built.features["kernels"] == built.source.count("tl.load(x_ptr") == 1


@pytest.mark.parametrize(
    "parts",
    [
        (slice(0, 4), slice(4, 8)),
        (slice(0, 4), slice(0, 8)),
        (slice(0, 8), slice(2, 6)),
        (slice(0, 4), slice(1, 5)),
    ],
)
def test_nests_over_different_parts_of_a_tensor_are_not_siblings(parts):
    program, _ = lowered(lambda x: (x[parts[0]].exp(), x[parts[1]].sin()), (8, 3))
    with pytest.raises(Illegal, match="different parts"):
        FuseSibling("y2", "x").apply(program)


def halves(y, cos, sin):
    low, high = y.chunk(2, -1)
    return y * cos + torch.cat((-high, low), -1) * sin


def halves_last(y, cos, sin):
    (low, high), cos, sin = y.chunk(2, -1), cos[:, :8], sin[:, :8]
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


def pairs(y, cos, sin):
    return y * cos + torch.stack((-y[..., 1::2], y[..., ::2]), -1).flatten(-2) * sin


@pytest.mark.parametrize("rotate", [halves, halves_last, pairs])
def test_a_norm_and_its_rotary_embedding_are_one_pass(rotate, interpreter):
    def function(x, weight, cos, sin):
        return rotate(F.rms_norm(x, (16,), weight).transpose(1, 2), cos, sin)

    built = checked(interpreter, function, draw((2, 7, 3, 16), (16,), (7, 16), (7, 16)))
    assert built.features["kernels"] == 1
    assert built.source.count("tl.load(x_ptr") == 2 + (rotate is halves_last)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1))
        self.head = nn.Conv2d(16, 8, 3, groups=2, bias=False)

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([(x + self.body(x)).relu(), x], 1)).tanh()


@pytest.mark.parametrize(("knobs", "calls"), [({}, 0), ({"library": 1}, 4), ({"product1": "library"}, 1)])
def test_a_channels_last_network_keeps_its_layout(knobs, calls, interpreter):
    module = Residual().eval().to(memory_format=torch.channels_last)
    built = checked(interpreter, module, [channels_last(2, 3, 13, 11)], **knobs)
    program = parse(built.ir)
    images = [program.buffers[name] for name in program.stored if program.buffers[name].shape[-2:] == (6, 5)]
    assert images and all(each.strides[-1] >= 8 for each in images)
    assert built.source.count("torch.convolution(") == calls
    assert built.source.count(".contiguous()") == built.source.count(".contiguous().permute(")
    assert "copy_(" not in built.source


def test_a_library_convolution_leaves_its_bias_to_the_kernel_after_it(interpreter):
    def function(x, w, b):
        return F.max_pool2d(F.conv2d(x, w, b), 3, 1, 1) + F.avg_pool2d(F.conv2d(-x, w, b), 3, 1, 1)

    built = checked(interpreter, function, draw((2, 3, 6, 7), (4, 3, 2, 2), (4,)), library=1)
    assert built.source.count(", x1, None, ") == 2


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (
            lambda x, w: F.layer_norm(F.conv2d(x, w, padding=2, groups=12).permute(0, 2, 3, 1), (12,)),
            [channels_last(2, 12, 23, 9), *draw((12, 1, 5, 5))],
        ),
        (lambda x, w: F.conv2d(x, w, stride=(1, 2), groups=3), draw((2, 3, 43, 39), (3, 1, 3, 3))),
        (lambda x: F.max_pool2d(x - 9, 4, 1, 1), draw((2, 3, 22, 37))),
        (lambda x: F.avg_pool2d(x, (3, 2), 1, (1, 0)), draw((2, 3, 23, 37))),
    ],
)
def test_overlapping_windows_share_their_loads(function, inputs, interpreter):
    built = checked(interpreter, function, inputs, jam=4, interleave=1)
    assert "Jam" in kinds(built)
    assert ("Interleave" in kinds(built)) == inputs[0].is_contiguous()


def test_windows_are_not_jammed_before_a_reduction_that_is_a_loop(interpreter):
    built = checked(interpreter, lambda x: F.avg_pool2d(x, 3, 1).amax(1), draw((2, 4, 25, 37)), jam=4)
    assert built.features["kernels"] == 1 and "Jam" not in kinds(built)


def test_threads_take_single_elements_where_a_window_slides_along_the_lanes():
    trace = compiler.trace(Function(lambda x: F.avg_pool1d(x, 8, 1, 4)), [torch.empty(64, 8, 8192, device="meta")])
    (kernel,) = compile_kernels(first_choice(trace, H100).unit(), H100).values()
    assert set(re.findall(r"sizePerThread = \[(\d+)\]", kernel.asm["ttgir"])) == {"1"}


@pytest.mark.parametrize("norm", [nn.GroupNorm(12, 120), nn.BatchNorm2d(120, track_running_stats=False)])
def test_the_statistics_of_channels_last_data_are_read_in_whole_lines(norm, interpreter):
    built = checked(interpreter, norm, [channels_last(2, 120, 97, 91) + 30], replace(H100, cores=32))
    first, *_ = parse(built.ir).nests
    assert [loop.extent for loop in first.loops if loop.kind == "lane"] == [32, 32]
    assert first.stmts[0].name.endswith("_part") and first.warps == 1


def test_sums_that_meet_only_in_their_results_each_get_lanes(interpreter):
    inputs = [*draw((4096, 8)), torch.arange(4096) % 8]
    built = build(
        F.cross_entropy, [torch.empty(32768, 4096, device="meta"), torch.empty(32768, dtype=int, device="meta")]
    )
    *_, last = parse(built.ir).nests
    assert last.volume(loop.name for loop in last.loops if loop.kind == "serial") <= 32
    checked(interpreter, F.cross_entropy, inputs, H100)


def test_a_long_sum_with_few_results_takes_narrow_tiles(interpreter):
    built = checked(interpreter, lambda x: x.sum(0).exp(), draw((155, 700)), H100)
    (nest,) = parse(built.ir).nests
    assert nest.tiles > 64


def test_a_causal_convolution_of_tokens_first_data_has_only_wide_accesses():
    def function(x, w):
        return F.silu(F.conv1d(x.mT, w, padding=3, groups=512)[..., :1024])

    built = build(function, blanks((8, 1024, 512), (512, 1, 4)))
    *_, kernel = compile_kernels(built.unit(), H100).values()
    accesses = [word for word in kernel.asm["ptx"].split() if word.startswith(("ld.global", "st.global"))]
    assert accesses and all(".v4." in each for each in accesses)


@pytest.mark.parametrize(
    ("function", "knob"),
    [
        (lambda x: F.max_pool2d(x, 3, 2), "interleave"),
        (lambda x: x.amax(2), "rows"),
        (lambda x: x.view(8, 16, 256, 2, 128).sum(-1), None),
        (lambda x: F.group_norm(x, 4), None),
    ],
)
def test_only_windows_and_columns_get_seeds_of_their_own(function, knob):
    trace = compiler.trace(Function(function), blanks((8, 16, 256, 256)))
    strategy = compiler.strategies(trace, H100, 0.0)[0]
    assert {"interleave", "rows"} & strategy.space.keys() == {knob} - {None}
    assert all(seed.keys() == strategy.space.keys() for seed in strategy.seeds)

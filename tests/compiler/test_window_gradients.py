from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, check_gradients, draw, with_backward
from torch import nn

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load, run_all
from hotloop.tools.ir.call import CONVOLUTION_BACKWARD, Call
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.passes import saved
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

CPU = detect("cpu")


def last(*shape):
    return draw(shape)[0].contiguous(memory_format=torch.channels_last)


class Causal(nn.Conv1d):
    def forward(self, x):
        return F.silu(super().forward(x.transpose(1, 2))[..., : x.shape[1]]).transpose(1, 2)


PROGRAMS = {
    "causal": (Causal(10, 10, 4, padding=3, groups=10), (1, 9, 10)),
    "seven": (nn.Conv2d(6, 6, 7, padding=3, groups=6), last(1, 6, 3, 2)),
    "strided": (nn.Conv2d(3, 6, 3, stride=2, padding=1, groups=3), (1, 3, 5, 4)),
    "dilated": (nn.Conv1d(4, 6, 3, stride=2, padding=1, dilation=3, groups=2), (1, 4, 12)),
    "long": (nn.Conv1d(3, 3, 19, padding=9, groups=3, bias=False), (1, 3, 21)),
    "transposed": (nn.ConvTranspose2d(2, 4, (3, 2), 2, 1, 1, groups=2), (1, 2, 3, 2)),
    "volume": (nn.Conv3d(2, 2, (3, 2, 3), padding=1, dilation=(1, 2, 1), groups=2), (1, 2, 2, 2, 3)),
    "pointwise": (nn.Conv2d(8, 9, 1), last(2, 8, 3, 5)),
    "max_pool": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True), (1, 2, 6, 5)),
    "dilated_max_pool": (nn.MaxPool1d(3, 2, dilation=2), (2, 3, 11)),
    "avg_pool": (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), (1, 2, 6, 5)),
    "adaptive_pool": (nn.AdaptiveAvgPool2d((2, 3)), (2, 3, 4, 9)),
    "upsample": (nn.Upsample(scale_factor=(2, 3)), (2, 3, 4, 5)),
}


@cache
def traced(name):
    module, *shapes = PROGRAMS[name]
    module, inputs = module if isinstance(module, nn.Module) else Function(module), draw(*shapes)
    for weight in module.parameters():
        weight.data.copy_(*draw(weight.shape))
    return with_backward(module, inputs), module, inputs


@pytest.mark.parametrize("name", PROGRAMS)
def test_thin_convolutions_and_pools_have_gradients_of_our_own(name, interpreter, tmp_path):
    trace, module, inputs = traced(name)
    in_c, in_triton = compiler.build(trace, CPU, {"library": 0}), first_choice(trace, SMALL_GPU)
    assert in_triton.fallback_ops == () and CONVOLUTION_BACKWARD not in in_triton.library_ops
    check_gradients(in_c, module, inputs, partial(run_all, load(in_c.source, tmp_path)))
    check_gradients(in_triton, module, inputs, partial(interpreter.run, in_triton.source))


def test_a_short_convolution_is_computed_again_in_the_one_pass_that_sums_its_taps():
    module, x = Causal(512, 512, 4, padding=3, groups=512).bfloat16(), torch.empty(8, 1024, 512).bfloat16()
    program = parse(first_choice(with_backward(module, [x]), H100).ir)
    assert set(saved(program)) <= set(program.inputs)
    assert len(program.readers(["x"])) == 2
    assert len(program.readers(program.cotangents)) == 1


def test_a_walk_over_many_pixels_that_loads_ahead_gives_the_same_sums():
    module, inputs = Causal(8, 8, 4, padding=3, groups=8), draw((2, 300, 8))
    built = compiler.build(with_backward(module, inputs), SMALL_GPU, {"tile": 256, "tap_stages": 3})
    assert "@pipeline(3)" in built.ir
    check_gradients(built, module, inputs, partial(interpret, parse(built.ir)))


@pytest.mark.parametrize("target", [CPU, SMALL_GPU], ids=["cpu", "gpu"])
def test_a_dense_convolution_is_the_librarys_by_choice_and_stays_channels_last(target, interpreter, tmp_path):
    module = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.SiLU(), nn.ConvTranspose2d(8, 4, 2, 2))
    module, inputs = module.to(memory_format=torch.channels_last), [last(2, 4, 5, 6)]
    module[2].weight.requires_grad_(False)
    built = compiler.build(with_backward(module, inputs), target, {"library": 1})
    assert built.fallback_ops == () and CONVOLUTION_BACKWARD in built.library_ops
    program = parse(built.ir)
    calls = [step for step in program.steps if isinstance(step, Call) and step.op == CONVOLUTION_BACKWARD]
    assert [call.arguments[-1] for call in calls] == [(True, False, False), (True, True, False)]
    assert calls[1].writes <= set(program.outputs)
    if target is CPU:
        check_gradients(built, module, inputs, partial(run_all, load(built.source, tmp_path)))
    else:
        assert {program.buffers[name].strides[1] for call in calls for name in call.reads | call.writes} == {1}
        check_gradients(built, module, inputs, partial(interpreter.run, built.source))


def test_a_max_pool_names_the_first_greatest_element_or_the_last_nan(tmp_path):
    x = torch.tensor([[[-torch.inf] * 2 + [1.0, 1.0, torch.nan, torch.nan]] * 2])
    pool = partial(F.max_pool2d, kernel_size=3, stride=1, padding=1, return_indices=True)
    built = first_choice(compiler.trace(Function(pool), [x]), CPU)
    assert built.fallback_ops == ()
    torch.testing.assert_close(load(built.source, tmp_path).run(x), pool(x), equal_nan=True)

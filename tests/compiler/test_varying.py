"""One kernel, built for a bound, must be right at every size below it."""

import re

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw
from torch import nn

from hotloop.evals.benchmarks.coverage import arguments, first_choice, mismatch
from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.codegen.triton.build import compile_kernels
from hotloop.tools.ir.expr import Size, Var, op
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.skipping import needed
from hotloop.tools.ir.text import parse, show
from hotloop.tools.moves import parse_move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import H100, detect

BOUND, SIZES = 40, (40, 17, 6)


def block(norm, gate, up, down, x):
    h = norm(x)
    return x + down(F.silu(gate(h)) * up(h))


def heads(x):
    batch, length, _ = x.shape
    q = x.view(batch, length, 2, 8).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q.cos(), q, is_causal=True).transpose(1, 2).reshape(batch, length, 16)


def rotated(x, r):
    low, high = F.rms_norm(x + r, (8,)).chunk(2, -1)
    return torch.cat([-high, low], -1) * r, x + r


torch.manual_seed(0)
LAYERS = (nn.RMSNorm(24), nn.Linear(24, 40), nn.Linear(24, 40), nn.Linear(40, 24))
# Static sizes of 40 equal the bound on purpose.
CASES = {
    "block": (Function(block, *LAYERS), [(2, "n", 24)]),
    "softmax along it": (
        Function(lambda x: (x * x.shape[1] ** -0.5 + 2 / x.shape[1]).softmax(1) * (1.5 - x.shape[1] ** 0.5)),
        [(5, "n")],
    ),
    "statistics along it": (Function(lambda x: (x - x.mean(0)) / x.var(0) + x.amax(0)), [("n", 40)]),
    "attention": (Function(heads), [(2, "n", 16)]),
    "product along it": (Function(lambda x, y: (x / x.abs().sum(1, keepdim=True)).T @ y), [("n", 20), ("n", 18)]),
    "flattened": (Function(lambda x, w: (x.reshape(-1, 40) @ w).relu().view(3, -1, 9)), [(3, "n", 40), (40, 9)]),
    "convolution": (Function(lambda conv, x: conv(x.exp()).tanh(), nn.Conv1d(4, 6, 3, padding=1)), [(2, 4, "n")]),
    "slices": (
        Function(lambda x, table: x[1:] * table[: x.shape[0] - 1] + x[-1] + x.flip(0)[:-1]),
        [("n", 7), (50, 7)],
    ),
    "joined": (Function(lambda x: torch.cat([x.exp(), x.cumsum(0), x]) / x.shape[0]), [("n", 7)]),
    "rotated": (Function(rotated), [(2, "n", 8), (2, "n", 8)]),
    "depthwise": (
        Function(lambda conv, x: conv(x.permute(0, 3, 1, 2)).relu(), nn.Conv2d(16, 16, 3, padding=1, groups=16)),
        [(2, "n", 4, 16)],
    ),
    "position": (Function(lambda x: (-x.abs()).argmax(1) + torch.arange(x.shape[1]).sum()), [(5, "n")]),
    "complex pairs": (
        Function(lambda x, y: torch.view_as_real(torch.view_as_complex(x) * torch.polar(y.abs(), y)).flatten(1)),
        [("n", 6, 2), ("n", 6)],
    ),
    "left to PyTorch": (Function(lambda x: x.roll(1, 0).abs().lgamma().view(x.shape[0], 2, 3) * 2), [("n", 6)]),
}


def inputs_at(shapes, size):
    return draw(*(tuple(size if each == "n" else each for each in shape) for shape in shapes))


def traced(module, shapes):
    axes = tuple((place, axis) for place, shape in enumerate(shapes) for axis, each in enumerate(shape) if each == "n")
    return compiler.trace(module, inputs_at(shapes, BOUND), [Dim(name="n", low=6, high=BOUND, size=BOUND, axes=axes)])


@pytest.mark.parametrize("name", CASES)
def test_every_back_end_is_right_below_the_bound(name, interpreter, tmp_path):
    module, shapes = CASES[name]
    trace = traced(module, shapes)
    gpu, cpu = first_choice(trace, SMALL_GPU), first_choice(trace, detect("cpu"))
    assert bool(gpu.fallback_ops) == (name == "left to PyTorch")
    program, c_run = parse(gpu.ir), load(cpu.source, tmp_path).run
    assert show(program) == gpu.ir
    for size in SIZES:
        inputs = inputs_at(shapes, size)
        assert mismatch(gpu, module, inputs, lambda *tensors: interpret(program, tensors)) is None
        assert mismatch(cpu, module, inputs, c_run) is None
    assert mismatch(gpu, module, inputs_at(shapes, 17), lambda *tensors: interpreter.run(gpu.source, tensors)) is None


def test_results_like_gives_the_layout_of_the_results(tmp_path):
    module, shapes = Function(lambda x: (x.transpose(0, 1) * 2, x.sum(2))), [(3, "n", 4)]
    built = first_choice(traced(module, shapes), detect("cpu"))
    generated, inputs = load(built.source, tmp_path), inputs_at(shapes, 7)
    for function in (generated.run, generated.results_like):
        found = [(each.shape, each.stride()) for each in function(*arguments(built, module, inputs))]
        assert found == [(each.shape, each.stride()) for each in module(*inputs)]


def test_tiles_past_the_size_are_skipped_but_a_partial_sum_is_always_written():
    start = Script(traced(Function(lambda x: x.sum(1)), [("n", "n")]).lowered.program)
    at = start.labels[0]
    script = start.then(*map(parse_move, [f"Split('{at}', 'i', 8)", f"Split('{at}', 'k', 8)"]))
    nest, size = script.nest(at), Size("n", BOUND)
    assert needed(script.program, nest, nest.stmts, ["i.o"]) == op("lt", Var("i.o") * 8, size)
    assert op("lt", Var("k.o") * 8, size) in needed(script.program, nest, nest.stmts, ["i.o", "k.o"], "k.o").children

    script = script.then(parse_move(f"SplitReduction('{at}', ('k.o',))"))
    nest = next(script.program.nests)
    assert Var("k.o").name not in needed(script.program, nest, nest.stmts, ["i.o", "k.o"], "k.o").variables


def test_offsets_past_two_billion_are_widened_and_compile():
    dim = Dim(name="n", low=2**17, high=2**20, size=2**20, axes=((0, 1),))
    trace = compiler.trace(Function(torch.relu), [torch.empty(3, 2**20, 1024, device="meta")], [dim])
    built = first_choice(trace, H100)
    assert "tl.int64" in built.source
    assert len(compile_kernels(built.unit(), H100)) == 1


def test_code_that_branches_on_the_size_is_refused():
    with pytest.raises(compiler.Untraceable, match="same path for every n"):
        traced(Function(lambda x: x.sin() if x.shape[0] > 20 else x.cos()), [("n", 3)])


@pytest.mark.parametrize("width", [512, 1000, 2048, 6144])
def test_a_launch_starts_only_the_programs_that_have_rows(width):
    dims = [Dim(name="n", low=2, high=4096, size=4096, axes=((0, 0),))]
    trace = compiler.trace(Function(torch.sigmoid), [torch.empty(4096, width, device="meta")], dims)
    source = compiler.build(trace, H100, {"tile": 2048, "per_thread": 16, "reread": 0}).source
    (grid,) = re.findall(r"_kernel\[\((.*),\)\]", source)
    assert [eval(grid, {"n": n}) for n in (2, 513, 4096)] == [-(-n * width // 2048) for n in (2, 513, 4096)]

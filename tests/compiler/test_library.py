"""Each product of a program gets its own choice: a tile, or a call to a library."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, check_gradients, draw, with_backward
from torch.testing import assert_close

from hotloop.evals.differential.compare import run_here
from hotloop.tools import compiler
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import parse, show
from hotloop.tools.moves import Library, parse_move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import H100

CALLED = {
    "linear": (lambda x, w, b: F.linear(x, w, b).relu(), (2, 5, 6), (7, 6), (7,)),
    "views": (lambda x, w: x.permute(1, 0, 2)[:, :, ::2] @ w.mT, (5, 3, 8), (3, 7, 4)),
    "one_row": (lambda x, w: x @ w + 1, (1, 6), (6, 7)),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), (2, 4, 9, 8), (6, 2, 3, 2), (6,)),
    "depthwise": (lambda x, w: F.conv1d(x, w, padding=1, groups=4), (1, 4, 9), (4, 1, 3)),
    "pointwise": (lambda x, w: F.conv3d(x, w, stride=2), (2, 3, 4, 5, 6), (5, 3, 1, 1, 1)),
}
REFUSED = {
    "offset": (lambda x, w: x[:, 1:] @ w, (5, 7), (6, 4)),
    "reversed": (lambda x, w: x.flip(0) @ w, (5, 6), (6, 4)),
    "flipped_taps": (lambda x, w: F.conv1d(x, w.flip(2)), (2, 3, 9), (4, 3, 3)),
    "fewer_taps": (lambda x, w: F.conv1d(x[..., :8], w[..., :2]), (2, 3, 9), (4, 3, 3)),
    "fewer_channels": (lambda x, w: F.conv1d(x[:, :2], w), (2, 3, 9), (4, 2, 3)),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, stride=2), (2, 3, 5), (3, 4, 3)),
}


def lowered(function, inputs):
    start = compiler.trace(Function(function), inputs).lowered
    return start.program, next(name for name in start.program.buffers if name.endswith("_dot")), start.arguments


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLED)
def test_a_library_call_gives_the_product(name, dtype):
    function, *shapes = CALLED[name]
    inputs = [x.to(dtype) for x in draw(*shapes)]
    program, at, arguments = lowered(function, inputs)
    called = parse(show(Library(at).apply(program)))
    assert not any(stmt.reducer for nest in called.nests for stmt in nest.stmts)
    tolerance = 0.04 if dtype == torch.bfloat16 else 1e-5
    (found,) = interpret(called, [inputs[each.key] for each in arguments])
    assert_close(found, function(*inputs), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", REFUSED)
def test_what_only_resembles_a_library_call_is_refused(name):
    function, *shapes = REFUSED[name]
    program, at, _ = lowered(function, draw(*shapes))
    with pytest.raises(Illegal):
        Library(at).apply(program)


def mlp(x, up, down):
    return F.linear(F.linear(x, up).relu(), down)


def lanes(built, tensor):
    nest = parse(built.ir).find(tensor)[0]
    return sorted(loop.extent for loop in nest.loops if loop.kind == "lane")


def test_each_shape_of_product_takes_its_own_tile():
    inputs = [
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(4096, 64), (4096, 64), (512, 4096)]
    ]
    trace = compiler.trace(Function(mlp), inputs)
    (strategy,) = (each for each in compiler.strategies(trace, H100, 1e-3) if each.name == "tensor-f16")
    shared = compiler.build(trace, H100, strategy.seeds[0])
    own = compiler.build(trace, H100, {**strategy.seeds[0], "product2": "64x32x64x3x4x0x1"})
    assert lanes(shared, "linear_dot") == [128, 256] and lanes(own, "linear_dot") == [32, 64]
    assert lanes(own, "linear_dot2") == lanes(shared, "linear_dot2")
    assert strategy.seeds[-1]["product1"] == "shared" != strategy.seeds[-1]["product2"]


@pytest.mark.parametrize("choice", ["128x64", "0x64x64x3x4x0x1", "64x64xbigx3x4x0x1", "cublas"])
def test_a_malformed_choice_for_a_product_is_refused(choice):
    trace = compiler.trace(Function(mlp), draw((16, 24), (40, 24), (16, 40)))
    with pytest.raises(Illegal, match=f"shared, library or a tile .* not {choice}"):
        compiler.build(trace, H100, {"product1": choice})


def test_one_product_goes_to_the_library_and_the_other_stays_ours(interpreter):
    inputs = draw((16, 24), (40, 24), (16, 40))
    trace = compiler.trace(Function(mlp), inputs)
    built = compiler.build(trace, SMALL_GPU, {"product1": "library", "product2": "shared"})
    assert built.library_ops == ("aten.einsum.default",) and "tl.dot" in built.source
    assert_close(interpreter.run(built.source, inputs)[0], mlp(*inputs), atol=1e-4, rtol=1e-5)
    assert show(Script(trace.lowered.program).then(*map(parse_move, built.recipe.moves)).program) == built.ir


@pytest.mark.gpu
@pytest.mark.parametrize("choices", [("library", "shared"), ("64x64x64x3x4x0x1", "library"), ("library", "library")])
def test_on_a_gpu_libraries_and_our_kernels_take_turns(choices):
    def network(x, filters, w):
        return F.linear(F.conv2d(x, filters, padding=1).relu().flatten(2), w).tanh()

    x, filters, w = (each.cuda().bfloat16() for each in draw((4, 16, 16, 16), (32, 16, 3, 3), (64, 256)))
    inputs = [x, filters / 12, w / 16]
    knobs = {"arithmetic": "f16", "product1": choices[0], "product2": choices[1]}
    built = compiler.build(compiler.trace(Function(network), inputs), H100, knobs)
    assert len(built.library_ops) == choices.count("library")
    assert_close(run_here(built.source, inputs)[0], network(*inputs), atol=0.03, rtol=0.03)


def test_a_training_step_calls_plain_products_with_no_needless_view(interpreter):
    module = Function(lambda x, a, b, c: x + F.linear(F.linear(x, a).sin() * F.linear(x, b), c))
    inputs = draw((2, 5, 16), (32, 16), (32, 16), (16, 32))
    trace = with_backward(module, inputs)
    (library,) = (each for each in compiler.strategies(trace, H100, 0.0) if each.name == "library")
    built = compiler.build(trace, H100, library.seeds[0])

    check_gradients(built, module, inputs, partial(interpreter.run, built.source))
    assert "torch.mm(" in built.source
    assert not any(word in built.source for word in (".contiguous(", ".flatten(", ".t()", "einsum"))

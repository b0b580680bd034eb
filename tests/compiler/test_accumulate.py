"""A library adds a residual to its product, and overwrites only what nothing else needs."""

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU, Function, draw, lowered, triton_mismatch
from torch import nn
from torch.testing import assert_close

from hotloop.tasks.dims import Dim
from hotloop.tools import compiler
from hotloop.tools.codegen import c
from hotloop.tools.codegen.host import load
from hotloop.tools.ir.interpret import interpret
from hotloop.tools.ir.text import parse, show
from hotloop.tools.moves import Accumulate
from hotloop.tools.target import detect

SQUARE = (6, 6)


def returned_too(x, w):
    h = x.cumsum(0)
    return h + x @ w, h


def read_later(x, w):
    h = x.cumsum(0)
    y = h + x @ w
    return y, (h * y).amax(0)


def also_an_operand(x, w):
    h = x.cumsum(0)
    return (h + h @ w,)


def seen_through_a_view(x, w):
    h = x.cumsum(0)
    view = h.view(torch.uint32)
    return h + x @ w, view.flip(0)


def overwrites_its_input(x, w):
    y = x + x.sin() @ w
    x.mul_(2)
    return (y,)


def check(function, program, inputs, tmp_path):
    """Returns the generated code."""
    source = c.generate(program, detect("cpu")).source
    assert parse(show(program)) == program
    for run in (load(source, tmp_path).run, lambda *tensors: interpret(program, tensors)):
        ours, theirs = ([each.clone() for each in inputs] for _ in range(2))
        assert_close(run(*ours), function(*theirs))
        assert_close(ours, theirs)
    return source


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        (lambda x, w: (x.cumsum(0) + x @ w,), 0),
        (lambda x, w: (x @ w + F.linear(w, x),), 0),
        (lambda x, w: (x + x.sin() @ w,), 1),
        (lambda x, w: (F.linear(x, w) + x,), 1),
        (returned_too, 1),
        (read_later, 1),
        (also_an_operand, 1),
        (seen_through_a_view, 1),
        (overwrites_its_input, 1),
    ],
)
def test_the_sum_goes_into_a_copy_unless_the_tensor_is_spent(function, copies, tmp_path):
    start, inputs = lowered(function, SQUARE, SQUARE, library=True)
    (move,) = Accumulate.sites(start)
    program = move.apply(start)
    assert len([*program.nests]) == len([*start.nests]) - 1 + copies
    assert "addmm_(" in check(function, program, inputs, tmp_path)


@pytest.mark.parametrize(
    ("function", "in_place"),
    [
        (lambda x, w: (torch.addmm(x.cumsum(0), x, w, beta=2, alpha=3),), True),
        (lambda x, w: (torch.addmm(x, w, w),), False),
        (lambda x, w: (torch.addmm(x.sum(0), x, w),), False),
        (lambda x, w: (torch.addmm(x.sum(0), x[:1], w),), False),
        (lambda x, w: (torch.addmm(h := x.cumsum(0), x, w), h.amax(0)), False),
    ],
)
def test_a_programs_own_addmm_overwrites_only_a_whole_temporary(function, in_place, tmp_path):
    assert ("addmm_(" in check(function, *lowered(function, SQUARE, SQUARE, library=True), tmp_path)) == in_place


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x + F.linear(x, w, w[0]),
        lambda x, w: x[0] + x @ w,
        lambda x, w: x.T + x @ w,
        lambda x, w: x - x @ w,
        lambda x, w: torch.add(x, x @ w, alpha=2),
        lambda x, w: (x > 0) + x @ w,
        lambda x, w: (x + (t := x @ w), t),
        lambda x, w: (t := x @ w) + t,
    ],
)
def test_any_other_sum_is_left_alone(function):
    assert not [*Accumulate.sites(lowered(function, SQUARE, SQUARE, library=True)[0])]


def test_the_schedule_saves_a_kernel_at_every_size_of_a_range(interpreter):
    module = Function(lambda norm, out, x: x + out(norm(x)), nn.RMSNorm(24), nn.Linear(24, 24, bias=False))
    trace = compiler.trace(module, draw((2, 40, 24)), [Dim(name="n", low=2, high=40, size=40, axes=((0, 1),))])
    built = compiler.build(trace, SMALL_GPU, {"library": 1})
    assert built.features["kernels"] == 1
    for size in (40, 7):
        assert triton_mismatch(interpreter, built, module, draw((2, size, 24))) is None


def test_the_schedule_makes_no_copy_that_needs_a_kernel_of_its_own():
    trace = compiler.trace(Function(lambda x, w: x + w @ w), draw(SQUARE, SQUARE))
    assert "addmm" not in compiler.build(trace, SMALL_GPU, {"library": 1}).source


def test_a_caller_may_add_to_the_result_in_place(tmp_path):
    start, inputs = lowered(lambda x, w: x + F.linear(x, w), (2, 3, 6), SQUARE, library=True)
    with torch.no_grad():
        (y,) = load(c.generate(Accumulate("y").apply(start), detect("cpu")).source, tmp_path).run(*inputs)
    y += (bias := torch.zeros(6, requires_grad=True))
    y.sum().backward()
    assert bias.grad.tolist() == [6] * 6

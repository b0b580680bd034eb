"""A short, seeded run of the differential test. `python -m hotloop.evals.differential` is the long one."""

import pytest
import torch
from programs import Function, draw

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential import gradients, programs, samples
from hotloop.evals.differential.compare import check, difference, run_here
from hotloop.tools import compiler
from hotloop.tools.target import detect


@pytest.mark.parametrize("seed", range(30, 60))
def test_a_drawn_program_is_as_in_eager(seed, interpreter):
    drawn = programs.draw(seed)
    back_end = ("triton", seed, interpreter.run) if seed % 2 else ("c", seed)
    found = check(drawn.function, drawn.inputs, *back_end)
    assert found.status in ("lowered", "left"), f"{drawn}\n{found.note}"


@pytest.mark.parametrize(
    ("name", "dtype", "status"),
    [
        ("addmm", "float32", "lowered"),
        ("clamp", "bfloat16", "lowered"),
        ("cumsum", "int32", "lowered"),
        ("gather", "bool", "lowered"),
        ("_native_batch_norm_legit", "bfloat16", "left"),
        ("linspace", "int32", "left"),
        ("nn.functional.layer_norm", "bfloat16", "lowered"),
    ],
)
def test_torch_s_own_samples_are_as_in_eager(name, dtype, status):
    found = check(*samples.joined(samples.calls(name, dtype, "cpu", most=4)), "c", 0)
    assert (found.status, found.note) == (status, "")


@pytest.mark.parametrize("name", ["amax", "nn.functional.gelu", "cumsum"])
def test_gradients_of_torch_s_own_samples_are_as_in_eager(name):
    found = gradients.check(*samples.joined(samples.calls(name, "float32", "cpu", most=3)), "c", 0)
    assert (found.status, found.note) == ("lowered", "")


def test_a_wrong_gradient_is_told_apart():
    def halving(*given):
        *others, last = run_here(*given)
        return *others, last / 2

    assert "of result 1" in gradients.check(torch.sin, draw((3, 4)), "c", 0, halving).note


@pytest.mark.parametrize(
    ("meant", "made", "complaint"),
    [
        (lambda x: x.bfloat16().float() * 2, lambda x: x * 2, "element"),
        (lambda x: (x * 9).floor(), lambda x: (x * 9).round(), "element"),
        (lambda x: x.sum(1), lambda x: x[:, 1:].sum(1), "element"),
        (lambda x: x.t() * 2, lambda x: x.t().contiguous() * 2, " by "),
        (lambda x: x.clone(), lambda x: x, "one tensor"),
        (lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, "of input 0"),
        (lambda x: (x * 2,), lambda x: [x * 2], "returns"),
    ],
)
def test_a_kernel_of_another_function_is_told_apart(meant, made, complaint):
    inputs = draw((5, 7))
    built = first_choice(compiler.trace(Function(made), inputs), detect("cpu"))
    assert complaint in difference(built, Function(meant), inputs, run_here)


def test_one_hot_keeps_its_classes_when_a_later_op_asks_for_its_elements():
    found = check(lambda x: (torch.nn.functional.one_hot(x, 5) * 2, x[:2] + 1), [torch.tensor([4, 0, 3])], "c", 0)
    assert (found.status, found.note) == ("lowered", "")

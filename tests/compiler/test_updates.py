import sys
from functools import partial

import pytest
import torch
from programs import draw
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.evals.differential.compare import Function
from hotloop.tools import compiler
from hotloop.tools.codegen.host import load
from hotloop.tools.moves import persist
from hotloop.tools.target import H100, detect

SHAPES = [(3, 50), (7,), (3, 50), ()]


def adamw(weights, gradients, means, squares, steps, rate, **how):
    settings = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False, "maximize": False}
    adam(weights, gradients, means, squares, [], steps, lr=rate, decoupled_weight_decay=True, **settings, **how)


def momentum(weights, gradients, means, *_):
    settings = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": 0.0, "nesterov": True, "maximize": False}
    sgd(weights, gradients, means, foreach=True, **settings)


def clipped_lion(weights, gradients, means, _squares, _steps, rate):
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (1 / norm).clamp(max=1.0))
    for weight, gradient, mean in zip(weights, gradients, means, strict=True):
        weight.mul_(1 - rate * 0.1).sub_(rate * mean.lerp(gradient, 0.1).sign())
        mean.lerp_(gradient, 0.01)


STEPS = {  # each with its launches
    "adamw": (partial(adamw, foreach=True, capturable=True), 2),
    "fused_adamw": (partial(adamw, fused=True), 2),
    "momentum": (momentum, 1),
    "clipped_lion": (clipped_lion, 3),
}


def arguments():
    tensors = [each.abs() if place >= 12 else each for place, each in enumerate(draw(*SHAPES * 4))]
    lists = [tensors[start : start + 4] for start in range(0, 16, 4)]
    return [*lists, [torch.tensor(float(place)) for place in range(4)], torch.tensor(0.05)]


def check(built, step, run):
    ours, eager = tree_leaves(arguments()), arguments()
    run(*(ours[each.key] for each in built.arguments))
    step(*eager)
    assert_close(ours, tree_leaves(eager))


@pytest.mark.parametrize("name", STEPS)
def test_a_step_over_lists_works_in_place_in_a_few_launches(name, interpreter, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[adam.__module__], "_get_capturable_supported_devices", lambda **_: ["cpu"])
    step, launches = STEPS[name]
    trace = compiler.trace(Function(step), arguments())
    in_c, in_triton = first_choice(trace, detect("cpu")), first_choice(trace, H100)
    assert (in_triton.fallback_ops, in_triton.features["kernels"]) == ((), launches)
    assert not any("torch.empty(3, 50" in each.source for each in (in_c, in_triton))
    check(in_c, step, load(in_c.source, tmp_path).run)
    check(in_triton, step, lambda *tensors: interpreter.run(in_triton.source, tensors))


def test_a_launch_takes_only_so_many_tensors(interpreter, monkeypatch):
    monkeypatch.setattr(persist, "MOST_TENSORS", 6)
    built = first_choice(compiler.trace(Function(momentum), arguments()), H100)
    assert [len(launch.tensors) for launch in built.module.launches] == [6, 6]
    check(built, momentum, lambda *tensors: interpreter.run(built.source, tensors))


def test_arguments_that_read_each_other_elsewhere_are_not_overwritten_early(interpreter):
    def step(weights, gradients, *_):
        turned = weights[0].flip(1) + gradients[0]
        gradients[0].copy_(weights[0] * 2)
        weights[0].copy_(turned)

    built = first_choice(compiler.trace(Function(step), arguments()), H100)
    check(built, step, lambda *tensors: interpreter.run(built.source, tensors))


@pytest.mark.parametrize("base", [0.999, 0.5, 10.0])
def test_a_number_to_the_power_of_a_step_is_within_a_few_ulps(base, tmp_path):
    built = first_choice(compiler.trace(Function(lambda step: base**step), [torch.tensor(1.0)]), detect("cpu"))
    assert built.fallback_ops == ()
    run = load(built.source, tmp_path).run
    for step in torch.tensor([0.0, 1.0, -2.5, 30.3, 5000.0, 1e30, -torch.inf, torch.nan]):
        wanted = (torch.tensor(base).double() ** step.double()).float()
        assert_close(*run(step.clone()), wanted, rtol=4e-7, atol=0, equal_nan=True)

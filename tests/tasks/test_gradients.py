"""What a backward pass is for, and that a live module's program keeps its gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hotloop.agents.search.options import Options
from hotloop.settings import load_settings
from hotloop.tasks import TaskError, from_live, load_task


def file_task(tmp_path, body, inputs="torch.randn(4, 8), torch.randn(4, 8)", **options):
    path = tmp_path / "task.py"
    path.write_text(
        f"import torch\nclass Model(torch.nn.Module):\n    def forward(self, x, y):\n        return {body}\n"
        f"def get_inputs():\n    return [{inputs}]\n"
    )
    return load_task(path, device="cpu", **options)


def test_every_float_input_and_trainable_parameter_gets_a_gradient():
    plain = load_task("layernorm", device="cpu", size="tiny")
    task = load_task("layernorm", device="cpu", size="tiny", backward=True, autocast="bf16")
    assert (plain.gradients, plain.autocast) == ((), None)
    assert task.gradients == (0, *dict(task.build("meta").named_parameters()))
    assert task.autocast == "bfloat16" and task.hash != plain.hash


def test_examples_that_require_a_gradient_choose_the_inputs(tmp_path):
    inputs = "torch.randn(4, 8), torch.randn(4, 8, requires_grad=True)"
    assert file_task(tmp_path, "x * y", inputs, backward=True, dtype="bf16").gradients == (1,)


@pytest.mark.parametrize("body", ["torch.nn.functional.cross_entropy(x, torch.arange(4), y)", "torch.igamma(y, x)"])
def test_an_input_without_a_derivative_gets_no_gradient_unless_it_asks(tmp_path, body):
    task = file_task(tmp_path, body, "torch.rand(4, 8), torch.rand(8)", backward=True)
    assert task.gradients == from_live(task.build("cpu"), task.draw("cpu"), tmp_path, backward=True).gradients == (0,)
    with pytest.raises(TaskError, match=r"not differentiable|not implemented"):
        file_task(tmp_path, body, "torch.rand(4, 8), torch.rand(8, requires_grad=True)", backward=True)


@pytest.mark.parametrize(
    ("body", "inputs", "said"),
    [
        ("x + y", "torch.arange(4), torch.arange(4)", "nothing needs a gradient"),
        ("(x * y).detach()", "torch.randn(4), torch.randn(4)", "no output depends"),
        ("x.mul_(y)", "torch.randn(4), torch.randn(4)", "input 0 needs a gradient, and forward writes"),
    ],
)
def test_a_task_that_cannot_train_is_refused(tmp_path, body, inputs, said):
    with pytest.raises(TaskError, match=said):
        file_task(tmp_path, body, inputs, backward=True)


class Partly(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.learns = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, x, y):
        with torch.no_grad():
            scale = x.abs().amax()
        with torch.autocast("cpu", enabled=False):
            exact = self.frozen(x)
        hidden = F.dropout(self.learns(x), 0.5)
        return hidden * scale + (exact * y.detach()).to(hidden.dtype)


@pytest.mark.parametrize("autocast", [None, "bf16"])
def test_a_live_program_keeps_what_decides_gradients(tmp_path, autocast):
    inputs = [torch.randn(4, 8), torch.randn(4, 8)]
    sizes = {"dims": {"n": (2, 9)}, "axes": [{0: "n"}, {0: "n"}]}
    task = from_live(Partly(), inputs, tmp_path, backward=True, autocast=autocast, **sizes)
    assert task.gradients == (0, 1, "learns.weight", "learns.bias")
    assert "set_grad_enabled(False)" in task.source and "detach" in task.source
    assert ("torch.autocast" in task.source) == bool(autocast)


def function(forward, backward):
    methods = {"forward": staticmethod(lambda ctx, x: forward(x)), "backward": staticmethod(lambda ctx, g: backward(g))}
    kind = type("Own", (torch.autograd.Function,), methods)
    return lambda x: kind.apply(x).sin()


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient)
    return y


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (function(torch.round, lambda g: g), "file.py:name"),
        (function(lambda x: x * 1, lambda g: g.clamp(-5, 5)), "file.py:name"),
        (hooked, "register_hook"),
    ],
)
def test_a_backward_that_a_trace_loses_is_refused(tmp_path, code, said):
    with pytest.raises(TaskError, match=said):
        from_live(code, [torch.randn(4, 8)], tmp_path, backward=True)


def test_a_function_with_the_true_derivative_is_captured(tmp_path):
    code = function(lambda x: x * 3, lambda g: g * 3)
    assert from_live(code, [torch.randn(4, 8)], tmp_path, backward=True).gradients == (0,)


def test_checking_a_live_module_leaves_its_state_alone(tmp_path):
    norm = nn.BatchNorm1d(8)
    assert "running_mean" in from_live(norm, [torch.randn(4, 8)], tmp_path, backward=True).mutates
    assert not (norm.running_mean.any() or norm.num_batches_tracked) and norm.weight.grad is None


def test_options():
    assert not {"backward", "autocast", "max_memory"} & Options().identity().keys()
    assert Options(autocast=torch.float16).autocast == "float16"
    assert Options(max_memory="2GiB").most_bytes(None) == 2**31
    assert Options(max_memory="0.5x").most_bytes(100) == 50
    for bad in (*({"max_memory": each} for each in ("0.5", "2", "0x")), {"autocast": "fp32"}, {"frozen_weights": True}):
        with pytest.raises(TaskError, match=next(iter(bad)).replace("_", "-")):
            load_settings(backward=True, **bad)

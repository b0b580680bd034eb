"""The stand-in kernels here add 100 to the right answer, which shows whose code ran."""

import copy
import re
import subprocess
import sys
import textwrap
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from hotloop.tasks import from_live, load_task
from hotloop.tools.export import kernel_source

TASK = '''
import torch
import torch.nn as nn

class Model(nn.Module):
    """One forward pass, except for the bias."""
    def __init__(self, width, slope=0.5, extra=nn.Identity):
        super(Model, self).__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.slope = slope
        self.extra = extra()

    def unused(self):
        pass

    def forward(self, x, shift=0.0):
        return self.extra(self.linear(x) * self.slope + shift)

width = 4

def get_inputs():
    return [torch.rand(4, width), 1.0]

def get_init_inputs():
    return [width]
'''
KERNEL = """
def run(x, weight):
    return (x @ weight.T * 0.5 + 1.0 + 100,)
"""


@pytest.fixture(autouse=True)
def no_gradients_and_no_stray_warnings():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@pytest.fixture
def load(tmp_path):
    def load(source, name="", device="cpu", **options):
        (tmp_path / "task.py").write_text(textwrap.dedent(source))
        return load_task(f"{tmp_path}/task.py{name}", device=device, **options)

    return load


@pytest.fixture
def pair(load, export, built):
    def pair(source=TASK, **options):
        task = load(source, **options)
        exported = export(task, built(KERNEL, 0, "linear.weight"))
        torch.manual_seed(42)
        original = task.namespace().Model(4)
        torch.manual_seed(42)
        return original, exported.ModelNew(4)

    return pair


def assert_kernel_runs(new, original, *inputs, **named):
    torch.testing.assert_close(new(*inputs, **named), original(*inputs, **named) + 100)


def assert_falls_back(new, original, words, *inputs):
    with pytest.warns(RuntimeWarning, match=words):
        torch.testing.assert_close(new(*inputs), original(*inputs))
    torch.testing.assert_close(new(*inputs), original(*inputs))  # without a second warning
    new.strict = True
    with pytest.raises(RuntimeError, match=words):
        new(*inputs)


def test_it_is_built_like_the_original_and_follows_a_loaded_state(pair):
    original, new = pair()
    x = torch.rand(4, 4)
    assert_kernel_runs(new, original, x, 1.0)
    nn.init.normal_(original.linear.weight)
    new.load_state_dict(original.state_dict(), assign=True)
    assert_kernel_runs(new, original, shift=1.0, x=x)
    assert_kernel_runs(copy.deepcopy(new).eval(), original, x, 1.0)  # nothing in it depends on the mode


def test_dropping_it_frees_its_weights_without_a_collection(pair):
    original, new = pair()
    assert_kernel_runs(new, original, torch.rand(4, 4), 1.0)
    weight = weakref.ref(new.linear.weight)
    del new
    assert weight() is None


def test_from_module_shares_parameters_and_falls_back_to_the_live_module(pair):
    original, new = pair()
    shared = type(new).from_module(original)
    assert list(shared.state_dict()) == ["linear.weight"]
    original.linear.weight = nn.Parameter(torch.randn(4, 4))
    assert_kernel_runs(shared, original, torch.rand(4, 4), 1.0)
    assert_falls_back(shared, original, "shape", torch.rand(2, 4), 1.0)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((torch.rand(5, 4), 1.0), r"x has shape \(5, 4\)"),
        ((torch.rand(4, 4).T, 1.0), "x has strides"),
        ((torch.rand(17)[1:].view(4, 4), 1.0), "aligned"),
        ((torch.rand(4, 4), 2.0), "shift is not 1.0"),
        ((torch.rand(4, 4), torch.tensor(1.0)), "shift is not 1.0"),
        ((torch.rand(4, 4),), "arguments are not x, shift"),
        ((torch.rand(4, 4).to_sparse(), 1.0), "plain tensor"),
    ],
)
def test_other_inputs_run_the_original(pair, inputs, words):
    original, new = pair()
    assert_falls_back(new, original, words, *inputs)


def test_another_dtype_runs_the_original(pair):
    original, new = pair()
    assert_falls_back(new.double(), original.double(), "dtype", torch.rand(4, 4).double(), 1.0)


def test_another_device_runs_the_original(pair):
    original, new = pair(device="cuda")
    assert_falls_back(new, original, "device cpu, not cuda:0", torch.rand(4, 4), 1.0)


def test_autocast_runs_the_original(pair):
    original, new = pair()
    with torch.autocast("cpu"):
        assert_falls_back(new, original, "autocast", torch.rand(4, 4), 1.0)


def test_gradients_are_the_originals(pair):
    original, new = pair()
    x = torch.rand(4, 4)
    with torch.enable_grad():
        with pytest.warns(RuntimeWarning, match="linear.weight needs a gradient"):
            new(x, 1.0).square().sum().backward()
        original(x, 1.0).square().sum().backward()
        torch.testing.assert_close(new.linear.weight.grad, original.linear.weight.grad)
        assert_kernel_runs(new.requires_grad_(False), original, x, 1.0)


@pytest.mark.parametrize(("option", "words"), [({"slope": 0.25}, "slope=0.5"), ({"extra": nn.Tanh}, "extra:Identity")])
def test_other_constructor_arguments_run_the_original(pair, option, words):
    original, new = (type(module)(4, **option) for module in pair())
    new.load_state_dict(original.state_dict())
    assert_falls_back(new, original, words, torch.rand(4, 4), 1.0)


def test_the_mode_is_guarded_where_it_matters(pair):
    original, new = pair(TASK.replace("+ shift)", "+ shift * self.training)"))
    shared = type(new).from_module(original)
    assert_kernel_runs(shared, original, torch.rand(4, 4), 1.0)
    original.eval()
    assert_falls_back(shared, original, "eval mode", torch.rand(4, 4), 1.0)
    assert_falls_back(new.eval(), original, "eval mode", torch.rand(4, 4), 1.0)


def test_dropout_is_never_silently_lost(pair):
    original, new = pair(TASK.replace("extra()", "nn.Dropout(1.0)"))
    assert_falls_back(new, original, "applies dropout", torch.rand(4, 4), 1.0)
    assert_kernel_runs(new.eval(), original.eval(), torch.rand(4, 4), 1.0)


def test_names_of_the_task_and_the_kernel_do_not_clash(load, export, built):
    source = """
    from __future__ import annotations
    import torch
    from math import tanh as math

    len, zip, DEVICE, BLOCK, difference = 1, 2, 3, 4, 5

    def run(x, BLOCK=6):
        return x + len + zip + DEVICE + BLOCK + difference + math(0) + sum([0])

    class ModelNew(torch.nn.Module):
        def __init__(self):
            super(ModelNew, self).__init__()

        def forward(self, x):
            return run(x, BLOCK=BLOCK)
    """
    kernel = """
    import math

    BLOCK, sum = 100, None

    def run(x):
        return (x + BLOCK + 15 * math.cos(0),)
    """
    task = load(source, ":ModelNew", inputs=["x=f32[3]"])
    new, original = export(task, built(kernel, 0)).ModelNew(), task.build("cpu")
    assert_kernel_runs(new, original, torch.rand(3))
    assert_falls_back(new, lambda x: x + 15, "shape", torch.rand(2))


def test_a_factorys_module_keeps_its_state_names(load, export, built):
    task = load("import torch\ndef make():\n    return torch.nn.Linear(4, 4, bias=False), [torch.rand(4, 4)]", ":make")
    exported = export(task, built("def run(x, w):\n    return (x @ w.T + 100,)", 0, "weight"))
    new, original = exported.ModelNew(), task.build("cpu")
    new.load_state_dict(original.state_dict())
    assert_kernel_runs(new, original, torch.rand(4, 4))
    assert_falls_back(new, original, "shape", torch.rand(2, 4))


def test_a_live_module_falls_back_to_itself_and_not_to_its_trace(export, built, tmp_path):
    original = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.ReLU()).eval()
    task = from_live(original, torch.rand(3, 4), tmp_path)
    exported = export(task, built("def run(x, mean):\n    return ((x - mean).relu() + 100,)", 0, "0.running_mean"))
    assert_kernel_runs(exported.ModelNew.from_module(original), original, torch.rand(3, 4))
    assert_falls_back(exported.ModelNew.from_module(original).train(), original, "train mode", torch.rand(3, 4))
    rebuilt = task.build("cpu", constructor=exported.ModelNew)
    rebuilt.load_state_dict(original.state_dict())
    assert_kernel_runs(rebuilt, lambda x: (x - original[0].running_mean).relu(), torch.rand(3, 4))
    with pytest.raises(RuntimeError, match="from_module"):
        rebuilt(torch.rand(5, 4))


def test_nested_inputs_and_outputs_of_a_live_function(export, built, tmp_path):
    def function(pair, options):
        return {"sum": pair[0] + pair[1] * options["by"]}

    inputs = [[torch.rand(3), torch.rand(3)], {"by": 2}]
    kernel = built("def run(a, b):\n    return (a + 2 * b + 100,)", 0, 1, returns="{'sum': out[0]}")
    new = export(from_live(function, inputs, tmp_path), kernel).ModelNew.from_module(function)
    torch.testing.assert_close(new(*inputs)["sum"], function(*inputs)["sum"] + 100)
    assert_falls_back(new, function, "arguments", inputs[0] * 2, inputs[1])


def test_an_input_written_in_place_may_not_overlap_another(load, export, built):
    task = load("def add(a, b):\n    return a.add_(b)", ":add", inputs=["a=f32[4]", "b=f32[4]"])
    new = export(task, built("def run(a, b):\n    return (a.add_(b) + 100,)", 0, 1)).ModelNew()
    new.strict = True
    x = torch.ones(4)
    assert new(x, torch.ones(4)).tolist() == [102] * 4
    with pytest.raises(RuntimeError, match="shares memory"):
        new(x, x)


def test_the_file_has_nothing_that_kernelbench_bans_or_that_it_does_not_need(load, built):
    source = kernel_source(load(TASK), built(KERNEL, 0, "linear.weight"))
    assert not re.search(r"\b(pass|try|except|threading|get_inputs)\b", source)


def test_the_file_runs_without_hotloop_or_the_tasks_neighbours(load, built, tmp_path):
    (tmp_path / "helpers.py").write_text("def half(x):\n    return x / 2")
    task = load("from helpers import half\ndef f(x):\n    return half(x)", ":f", inputs=["x=f32[2]"])
    Path(tmp_path, "kernel.py").write_text(kernel_source(task, built("def run(x):\n    return (x / 2 + 100,)", 0)))
    (tmp_path / "helpers.py").unlink()
    code = """
import sys
sys.modules["hotloop"] = None
import kernel, torch
print(kernel.ModelNew()(torch.ones(2)).tolist(), kernel.ModelNew()(torch.ones(1)).tolist())
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[100.5, 100.5] [0.5]\n", done.stderr


@pytest.mark.gpu
def test_on_the_gpu_the_kernel_runs(pair):
    original, new = pair(device="cuda")
    assert_kernel_runs(new.cuda(), original.cuda(), torch.rand(4, 4, device="cuda"), 1.0)

"""The checks of a drop-in whose task is a file, with its globals and caches."""

import re
import warnings

import pytest
import torch
from marked import KERNEL, NoAtenTanh, X, assert_kernel, assert_original, imported
from programs import built_for

from hotloop.tasks import TaskError, from_live, load_task
from hotloop.tools.export import kernel_source


@pytest.fixture(autouse=True)
def quiet():
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


FILE = """
import torch
import torch.nn.functional as F

run, pass_ = 2.0, "pa" + "ss"

class Model(torch.nn.Module):
    '''It has a forward pass.'''

    def __init__(self, act=0):
        super().__init__()
        self.first, self.rate, self.calls = None, 0.5, 0
        self.act = [lambda x: x + run, lambda x: x - run][act]

    def forward(self, x):
        if self.first is None:
            self.first = x.clone()
        else:
            pass
        return self.act(x - self.first) * len(pass_)

def get_inputs():
    return [torch.randn(2, 4)]
"""


@pytest.fixture
def load(tmp_path):
    def load(source, name="", **options):
        (tmp_path / "task.py").write_text(source)
        return load_task(f"{tmp_path}/task.py{name}", device="cpu", **options)

    return load


def test_a_cache_is_filled_by_the_originals_first_call(load, export, built, import_file, tmp_path):
    task = load(FILE)
    kernel = built("def run(x, first):\n    return ((x - first + 2) * 4 + 100,)", 0, "first")
    assert not re.search(r"\bpass\b", kernel_source(task, kernel))
    model_new, users = export(task, kernel).ModelNew, import_file(tmp_path / "task.py").Model
    live = export(from_live(users(), [X], tmp_path), kernel).ModelNew
    for fast in (model_new(), model_new.from_module(users()), live.from_module(users())):
        fast.strict, original = True, users()
        torch.testing.assert_close(fast(X * 3), original(X * 3))
        torch.testing.assert_close(fast(X), original(X) + 100)
    warm = model_new.from_module(fast._live_module)
    warm.strict = True
    warm(X)
    warm.first = None
    with pytest.raises(RuntimeError, match="first"):
        warm(X)
    judged, reference = task.build("cpu", 1, model_new), task.build("cpu", 1)
    judged.strict = True
    with NoAtenTanh():
        torch.testing.assert_close(judged(X), reference(X) + 100)
    fast, original = model_new(1), users(1)
    for _ in range(2):
        assert_original(fast, original)


def test_a_file_that_counts_its_calls_can_be_judged_but_gets_no_kernel(load):
    task = load(FILE.replace("            pass", "            self.calls += 1"))
    with pytest.raises(TaskError, match="every call changes calls"):
        kernel_source(task, KERNEL)


def test_a_call_of_dropout_is_never_lost(load):
    source = FILE.replace("self.act(x - self.first)", "F.dropout(x, self.rate, self.training)")
    training = load(source)
    fast = imported(training)()
    assert_original(fast, fast._live_module)
    assert_kernel(training.build("cpu", constructor=type(fast)))
    fast = imported(load(source, mode="eval"))().eval()
    fast(X)
    assert_kernel(fast)
    assert_original(fast.train(), fast._live_module)


def test_a_named_function_may_be_given_itself(load, import_file, tmp_path):
    task = load("def f(x):\n    return x * 2\ndef g(x):\n    return x * 3", ":f", inputs=["x=f32[2,4]"])
    model_new, file = imported(task), import_file(tmp_path / "task.py")
    assert_kernel(model_new.from_module(file.f))
    assert_original(model_new.from_module(file.g), file.g)


MEMO = """
import functools
import torch

TABLES = {}

def in_dict(x):
    if (x.shape[1], x.device) not in TABLES:
        TABLES[x.shape[1], x.device] = torch.arange(x.shape[1], device=x.device).sin()
    return x + TABLES[x.shape[1], x.device]

@functools.cache
def table(size, device):
    return torch.arange(size, device=device).sin()

def in_cache(x):
    return x + table(x.shape[1], x.device)
"""


@pytest.mark.parametrize("name", ["in_dict", "in_cache"])
def test_a_table_that_is_kept_in_a_global_is_computed_by_the_kernel(load, export, name):
    task, x = load(MEMO, f":{name}", inputs=["x=f32[2,40]"]), torch.randn(2, 40)
    fast = export(task, built_for(task)).ModelNew()
    fast.strict = True
    for module in (fast, fast, task.build("cpu")):
        torch.testing.assert_close(module(x), x + torch.arange(40).sin())


def test_a_branch_on_the_device_is_observed_on_a_real_one(load):
    fast = imported(load(FILE.replace("len(pass_)", "(self.rate if x.is_cpu else 1)")))()
    fast(X)
    assert_kernel(fast)
    fast.rate = 2.0
    assert_original(fast, fast._live_module)


def test_the_users_own_instance_of_a_task_in_several_files_gets_the_kernel(load, import_file, tmp_path, monkeypatch):
    blocks = "import torch\nLOW, HIGH = 0, 1\ndef squash(x):\n    return x.clamp(LOW, HIGH)\n"
    blocks += "class Block(torch.nn.Module):\n    def forward(self, x):\n        return squash(x)\n"
    (tmp_path / "guarded_blocks.py").write_text(blocks)
    source = "import torch\nfrom guarded_blocks import Block, squash\nclass Model(torch.nn.Sequential):\n"
    source += "    def __init__(self):\n        super().__init__(Block())\n"
    model_new = imported(load(source, ":Model", inputs=["input=f32[2,4]"]))
    monkeypatch.syspath_prepend(tmp_path)
    file = import_file(tmp_path / "task.py")
    fast = model_new.from_module(model := file.Model())
    assert_kernel(fast)
    file.squash.__code__ = compile("lambda x: x.clamp(HIGH, LOW)", "", "eval").co_consts[0]
    assert_original(fast, model)

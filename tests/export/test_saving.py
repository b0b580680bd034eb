"""A drop-in is copied, saved, loaded and moved like any module. Its stand-in kernel adds 100."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from programs import built_for
from torch import nn

from hotloop.tasks import from_live, load_task

TASK = """
import torch

class Scale(torch.nn.Module):
    def forward(self, x):
        return x * self.factor

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(torch.ones(2)), Scale()
        self.scale.factor, self.offset = 2, torch.zeros(2)

    def forward(self, x):
        return self.scale(x * self.weight) + self.offset

def get_inputs():
    return [torch.ones(2)]
"""
X = torch.ones(2)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def from_file(tmp_path, export, built):
    (tmp_path / "task.py").write_text(TASK)
    kernel = built("def run(x, w):\n    return (x * w * 2 + 100,)", 0, "weight")
    return export(load_task(tmp_path / "task.py", device="cpu"), kernel).ModelNew()


@pytest.fixture
def live(tmp_path, export, built):
    module = nn.PReLU(init=2.0)
    kernel = built("def run(x, w):\n    return (x * w + 100,)", 0, "weight")
    return export(from_live(module, [X], tmp_path), kernel).ModelNew.from_module(module)


@pytest.mark.filterwarnings("ignore:This call is outside")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("kind", ["from_file", "live"])
def test_a_copy_runs_the_kernel_and_has_nothing_to_do_with_the_first(request, kind, duplicate):
    first = request.getfixturevalue(kind)
    assert first(X).tolist() == [102, 102]
    second = duplicate(first)
    first.weight.zero_()
    first._live_module.forward = None
    assert (second(X).tolist(), second(-X[None]).tolist()) == ([102, 102], [[-2, -2]])


def test_another_process_loads_it_without_its_file_or_hotloop(from_file, live, tmp_path):
    from_file.strict = True
    torch.save([from_file, live], tmp_path / "saved.pt")
    for file in tmp_path.glob("*.py"):
        file.unlink()
    code = """
import sys
sys.modules["hotloop"] = None
import pickle, torch
first, second = pickle.loads(pickle.dumps(torch.load(sys.argv[1], weights_only=False)))
with torch.no_grad():
    print(first.strict, first(x := torch.ones(2)).tolist(), second(x).tolist(), second(x[None]).tolist())
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "saved.pt"], capture_output=True, text=True)
    assert done.stdout == "True [102.0, 102.0] [102.0, 102.0] [[1.0, 1.0]]\n", done.stderr


def test_its_state_is_the_originals_also_inside_another_module(live):
    outer = nn.Sequential(live)
    assert list(outer.state_dict()) == ["0.weight"]
    outer.load_state_dict({"0.weight": X[:1] * 3}, assign=True)
    assert outer(X).tolist() == [103, 103]
    with pytest.warns(RuntimeWarning, match="dtype"):
        assert outer.double()(-X[None].double()).tolist() == [[-3, -3]]
    assert outer.float()(X).tolist() == [103, 103]
    assert not outer.eval()[0]._live_module.training


@pytest.mark.gpu
def test_on_the_gpu_a_loaded_triton_kernel_runs(tmp_path, export):
    module, x = nn.Sequential(nn.LayerNorm(64), nn.GELU()).cuda(), torch.randn(300, 64, device="cuda")
    task = from_live(module, [x], tmp_path)
    torch.save((export(task, built_for(task)).ModelNew.from_module(module), x, module(x)), tmp_path / "saved.pt")
    code = """
import sys, torch
fast, x, expected = torch.load(sys.argv[1], weights_only=False)
fast.strict = True
with torch.no_grad():
    for _ in range(2):
        torch.testing.assert_close(fast(x), expected)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved.pt"], check=True)

import importlib.util
import textwrap
import uuid

import pytest
from programs import built_for

from hotloop.tasks import load_task
from hotloop.tools.compiler import Argument, Built, Recipe
from hotloop.tools.export import kernel_source

BLOCK = """
import torch
from torch import nn

rows = 6

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x, residual, scale):
        hidden = self.second(self.norm(self.first(x)).tanh()) * scale
        return hidden + residual, hidden.sigmoid().T, hidden.argmax(1), x[1:]

def get_inputs():
    return [torch.randn(rows, 8, requires_grad=True), torch.randn(rows, 8, requires_grad=True), torch.randn(8)]
"""


@pytest.fixture(scope="session")
def block(tmp_path_factory):
    """A task that trains, and its kernel."""
    (path := tmp_path_factory.mktemp("block") / "task.py").write_text(BLOCK)
    task = load_task(path, device="cpu", backward=True, mode="train")
    return task, built_for(task)


@pytest.fixture
def built():
    def built(source, *keys, returns="out[0]"):
        arguments = tuple(Argument("input" if isinstance(key, int) else "state", key) for key in keys)
        return Built(Recipe(()), "", textwrap.dedent(source), arguments, returns, (), (), False, {})

    return built


@pytest.fixture
def import_file():
    def import_file(path):
        spec = importlib.util.spec_from_file_location(f"exported_{uuid.uuid4().hex}", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return import_file


@pytest.fixture
def export(tmp_path, import_file):
    def export(task, built):
        path = tmp_path / f"kernel_{uuid.uuid4().hex}.py"
        path.write_text(kernel_source(task, built))
        return import_file(path)

    return export

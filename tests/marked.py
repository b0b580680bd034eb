"""A kernel whose result shows that it ran, for the tests of a drop-in's checks."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.tasks import Task
from hotloop.tools.compiler import Argument, Built, Recipe
from hotloop.tools.export import kernel_source

X = torch.linspace(-1, 1, 8).view(2, 4)
MARK = "import torch\ndef results_like(x):\n    return (torch.empty_like(x),)\ndef run(x):\n    return (x * 0 + 777,)"
KERNEL = Built(Recipe(()), "", MARK, (Argument("input", 0),), "out[0]", (), (), False, {})


def imported(task):
    namespace = {}
    exec(kernel_source(Task.model_validate_json(task.model_dump_json()), KERNEL), namespace)
    return namespace["ModelNew"]


def assert_kernel(fast):
    assert fast(X).unique().tolist() == [777]


def assert_original(fast, original):
    torch.manual_seed(0)
    result = fast(X)
    torch.manual_seed(0)
    torch.testing.assert_close(result, original(X), rtol=0, atol=0)


class NoAtenTanh(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return args[0].clone() if func is torch.ops.aten.tanh.default else func(*args, **(kwargs or {}))

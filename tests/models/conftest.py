import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hotloop.tools.models import graphed


def capture_on_a_cpu(call, pool=None):
    """Like a CUDA graph, a replay runs none of the Python, and reads and writes the very memory of the capture."""
    ops = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if not func.is_view:
                pinned = torch.utils._pytree.tree_map_only(
                    torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result)
                )
                ops.append((func, *pinned))
            return result

    with Noting():
        result = call()

    def replay():
        for func, args, kwargs, kept in ops:
            for old, new in zip(tree_leaves(kept), tree_leaves(func(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    return graphed.Captured(torch.no_grad()(replay), result)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """One that has graphs."""
    if request.param == "cpu":
        monkeypatch.setattr(graphed, "DEVICES", ("cpu",))
        monkeypatch.setattr(graphed, "capture", capture_on_a_cpu)
    return request.param

"""Ordinary code whose call is not just tensors in and new tensors out."""

from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from torch import nn

from hotloop.tasks import TaskError, from_live, load_task, results
from hotloop.tasks.execute import first_call
from hotloop.tools.compiler import Argument

FORMS = {
    "eager": lambda module, inputs: module,
    "compiled": lambda module, inputs: torch.compile(module, backend="aot_eager", fullgraph=True),
    "exported": lambda module, inputs: torch.export.export(module, inputs).module(),
}
STEP = """
def results_like(p, g):
    return ()

def run(p, g):
    p.sub_(g).add_(100)
    return ()
"""
LAZY = """
import torch
from torch import nn

class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(3, bias=False), nn.LazyBatchNorm1d())

def get_inputs():
    return [torch.randn(4, 5)]
"""


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("returns", ["None", "values[0]"])
@torch.no_grad()
def test_an_update_in_place_may_return_nothing_or_its_argument(export, built, tmp_path, form, returns):
    def step(p, g):
        p.sub_(g)
        return None if returns == "None" else p

    task = from_live(step, [torch.ones(4), torch.ones(4)], tmp_path)
    assert task.mutates == (0,)
    kernel = replace(built(STEP, 0, 1, returns=returns), written=(Argument("input", 0),))
    torch.compiler.reset()
    fast = FORMS[form](export(task, kernel).ModelNew.from_module(step), (torch.ones(4), torch.ones(4)))
    p = torch.ones(4)
    result = fast(p, torch.ones(4))
    assert p.tolist() == [100] * 4
    assert result is None if returns == "None" else result.data_ptr() == p.data_ptr()


@torch.no_grad()
def test_an_empty_tensor_may_have_any_strides_and_lie_inside_a_written_one(export, built, tmp_path):
    def append(x, past):
        return torch.cat([past, x.add_(1)]), past * 2

    task = from_live(append, [torch.ones(2, 4), torch.ones(0, 4)], tmp_path)
    kernel = built("def run(x, past):\n    return x.add_(1) + 100, past * 2", 0, 1, returns="(out[0], out[1])")
    fast = export(task, kernel).ModelNew.from_module(append)
    fast.strict, x = True, torch.ones(2, 4)
    joined, doubled = fast(x, x.as_strided((0, 4), (1, 2), 1))
    assert (joined.tolist(), doubled.shape) == ([[102] * 4] * 2, (0, 4))


@torch.no_grad()
def test_one_call_initialises_lazy_layers(export, built, tmp_path):
    (tmp_path / "task.py").write_text(LAZY)
    task = load_task(tmp_path / "task.py", device="cpu")
    reference, x = task.build("cpu", 3), torch.randn(4, 5)
    assert (type(reference[0]), reference[1].num_batches_tracked.item()) == (nn.Linear, 0)
    model_new = export(task, built("def run(x, w):\n    return (x @ w.T + 100,)", 0, "0.weight")).ModelNew
    torch.testing.assert_close(task.build("cpu", 3, model_new).state_dict(), reference.state_dict())
    for fast in (model_new(), model_new.from_module(task.namespace().Model())):
        fast.strict = True
        assert fast(x).mean().abs() < 1e-3  # the original's first call
        torch.testing.assert_close(fast(x), x @ fast[0].weight.T + 100)


def test_a_lazy_layer_that_is_never_called_is_named():
    module = nn.Identity()
    module.spare = nn.LazyLinear(2)
    with pytest.raises(TaskError, match=r"spare\.weight has no shape"):
        first_call(module, [torch.ones(2)])


@torch.no_grad()
def test_a_result_keeps_its_type(export, built, tmp_path):
    pair, x = namedtuple("Pair", "low high"), torch.ones(2)

    def bounds(x):
        return pair(x - 1, x + 1)

    places = iter(range(2))
    returns = results.spell(bounds(x), lambda _: f"out[{next(places)}]")
    kernel = built("def run(x):\n    return x + 99, x + 101", 0, returns=returns)
    result = export(from_live(bounds, [x], tmp_path), kernel).ModelNew.from_module(bounds)(x)
    assert (type(result), result.high.tolist()) == (pair, [102, 102])

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from whole_models import Stack

from hotloop.agents.models.entrants import entrants_of, with_the_best
from hotloop.tools.models.applied import install_plan, own_forward
from hotloop.tools.models.example import Example
from hotloop.tools.models.graphed import layouts_of
from hotloop.tools.models.wall_time import Timed
from hotloop.tools.replay.recording import Plan

SCALE, SEEN = 1.0, []


def scaled(block, x):
    return block(x) * SCALE


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def replaying(device):
    model, x = Stack(depth=2).to(device).eval(), torch.randn(4, 8, device=device)
    model.around = scaled
    install_plan(model, Plan(device=device, graph=layouts_of([x])))
    for _ in range(3):
        model(x)
    assert model.forward.around.graph.replay
    return model, x


def test_results_outlive_the_next_call_and_other_calls_run_as_they_are(device):
    model, x = replaying(device)
    inputs = x, x + 1, x[:2], x.T.contiguous().T
    assert_close([model(each) for each in inputs], [own_forward(model)(each) for each in inputs])
    with torch.enable_grad():
        assert model(x).requires_grad
    twin, wanted = copy.deepcopy(model), model(x)
    model.blocks[0].up.weight.zero_()
    assert_close((twin(x), model(x)), (wanted, own_forward(model)(x)))


def test_a_call_that_takes_another_branch_runs_as_it_is(device):
    model, x = Stack(depth=1).to(device).eval(), torch.ones(4, 8, device=device)
    model.around = lambda block, x: block(x) if (x[:, -1] > 0).all() else -x
    install_plan(model, Plan(device=device, graph=layouts_of([x])))
    for each in (x, x, x, x * 2, -x, x * 3):
        assert_close(model(each), own_forward(model)(each))
    assert model.forward.around.graph.replay


CHANGES = {
    "weight": lambda model, _: setattr(model.blocks[0].up.weight, "data", model.blocks[1].up.weight + 1),
    "layer": lambda model, _: setattr(model.blocks[1], "act", nn.Tanh()),
    "setting": lambda model, _: setattr(model.blocks[0].norm, "eps", 3.0),
    "hook": lambda model, _: model.blocks[0].register_forward_hook(lambda module, args, out: -out),
    "class": lambda model, patch: patch.setattr(type(model.blocks[0]), "forward", lambda self, x: x + 1),
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_the_next_call(change, device, monkeypatch):
    model, x = replaying(device)
    CHANGES[change](model, monkeypatch)
    for _ in range(4):
        assert_close(model(x), own_forward(model)(x))


@pytest.mark.parametrize(
    ("around", "why"),
    [
        (lambda block, x: block(x), ""),
        (lambda block, x: block(x) if x.sum() > 0 else x, ""),
        (lambda block, x: x + 1 if block(x).sum() > 0 else x - 1, "values"),
        (lambda block, x: x * x.sum().item(), "values"),
        (lambda block, x: x + torch.rand_like(x), "random"),
        (lambda block, x: x.mul_(2), "writes"),
        (lambda block, x: x[1:], "returns"),
        (lambda block, x: x + block.norm.bias.add_(0), "writes"),
        (lambda block, x: setattr(block, "last", x + 1) or x + 1, "state"),
        (lambda block, x: SEEN.append(1) or x + 1, "state"),
        (lambda block, x: x * random.random(), "state"),
        (lambda block, x: x * np.random.rand(), "state"),
    ],
)
def test_only_a_call_that_just_launches_kernels_enters_the_race(around, why, device):
    model = Stack(depth=1).to(device).eval()
    model.around = around
    entrants, refusal = entrants_of(Example("model", model, [torch.ones(4, 8, device=device)]), Plan(device=device))
    assert why in refusal and list(entrants) == ["graph"] * (not why)


def test_a_graph_is_kept_only_if_it_wins():
    slow, fast = Timed([2.0, 2.1] * 7, 5), Timed([1.0, 1.1] * 7, 1)
    assert with_the_best({"eager": slow, "graph": fast}, "cuda") == (
        "graph",
        {"eager": slow, "ours": fast},
    )
    assert with_the_best({"eager": slow, "ours": fast, "graph": fast}, "cuda") == (
        "ours",
        {"eager": slow, "ours": fast},
    )

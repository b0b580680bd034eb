"""A step that is replayed trains as the model does, whatever the loop around it holds or asks for."""

import copy

import pytest
import torch
from torch.testing import assert_close
from whole_models import Stack, llama

from hotloop.agents.models.entrants import entrants_of
from hotloop.tools.models import graphed_step
from hotloop.tools.models.applied import install_plan
from hotloop.tools.models.example import Example
from hotloop.tools.models.graphed import layouts_of
from hotloop.tools.replay.recording import Plan


class WithLoss(Stack):
    def forward(self, x):
        y = super().forward(x)
        return y.square().mean(), y


@pytest.fixture(autouse=True)
def all_results_are_large(monkeypatch):
    monkeypatch.setattr(graphed_step, "LEAST_LENT_BYTES", 8)


def usual(model, x):
    model.zero_grad()
    loss, y = model(x)
    (loss * 3).backward()
    return y


def accumulating(model, x):
    model(x)[0].backward()


def keeping_gradients(model, x):
    return torch.autograd.grad(model(x)[0], [*model.parameters()])


def keeping_a_view(model, x):
    return usual(model, x)[1:].detach()


def two_forwards(model, x):
    (model(x)[0] * model(x + 1)[0]).backward()


def two_backwards(model, x):
    loss, _ = model(x)
    loss.backward(retain_graph=True)
    loss.backward()


def another_loss(model, x):
    loss, y = model(x)
    (loss + y.sum()).backward()


def no_backward(model, x):
    return model(x)[0].item()


def second_derivative(model, x):
    (gradient,) = torch.autograd.grad(model(x)[0], model.blocks[0].up.weight, create_graph=True)
    gradient.square().sum().backward()


def freezing(model, x):
    model.blocks[0].requires_grad_(False)
    return usual(model, x)


def another_size(model, x):
    return usual(model, x[:2])


STILL_REPLAYED = (usual, accumulating, keeping_gradients, no_backward, two_backwards)
LOOPS = (*STILL_REPLAYED, keeping_a_view, two_forwards, another_loss, second_derivative, freezing, another_size)


@pytest.mark.parametrize("loop", LOOPS)
def test_training_is_as_without_the_graph(loop, device):
    plain, batches = WithLoss(depth=2).to(device), torch.randn(7, 4, 8, device=device)
    plan = Plan(device=device, graph=layouts_of([batches[0]]), trains=True)
    model, found = install_plan(copy.deepcopy(plain), plan), []
    for each in (model, plain):
        optimiser, kept = torch.optim.SGD(each.parameters(), 0.05), []
        for step, x in enumerate(batches):
            kept.append((usual if step < 4 else loop)(each, x))
            optimiser.step()
            assert step != 3 or each is plain or each.forward.around.graph.replay
        found.append((kept, each.state_dict(), [weight.grad for weight in each.parameters()]))
    assert_close(*found)
    assert loop not in STILL_REPLAYED or model.forward.around.graph.replay


def test_a_tensor_that_is_no_parameter_gets_its_gradient(device):
    model, x = WithLoss(depth=1).to(device), torch.randn(4, 8, device=device)
    prompt = torch.ones(8, device=device, requires_grad=True)
    model.around = lambda block, x: block(x + prompt)
    (wanted,) = torch.autograd.grad(model(x)[0], prompt)
    install_plan(model, Plan(device=device, graph=layouts_of([x]), trains=True))
    for _ in range(4):
        model(x)[0].backward()
    assert_close(prompt.grad, 4 * wanted)


def test_a_weight_that_changes_before_the_backward_raises(device):
    model, x = WithLoss().to(device), torch.randn(4, 8, device=device)
    install_plan(model, Plan(device=device, graph=layouts_of([x]), trains=True))
    for _ in range(3):
        usual(model, x)
    loss, _ = model(x)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("terms", [{}, {"use_cache": False}, {"attention_mask": torch.ones(2, 8, dtype=torch.long)}])
def test_a_language_models_step_enters_the_race(terms, device):
    ids = torch.arange(16, device=device).view(2, 8)
    terms = {name: value.to(device) if torch.is_tensor(value) else value for name, value in terms.items()}
    call = Example("model", llama().to(device), (), {"input_ids": ids, "labels": ids, **terms}, backward=True)
    entrants, refusal = entrants_of(call, Plan(device=device))
    assert (list(entrants), refusal) == (["graph"], "")
    found, wanted = (forward(**call.kwargs) for forward in (entrants["graph"].function, call.model))
    assert_close(found.logits, wanted.logits)
    if "use_cache" not in terms:
        assert_close(found.past_key_values.layers[1].keys, wanted.past_key_values.layers[1].keys)


def test_each_replay_draws_new_masks_and_a_second_backward_the_same(device):
    model, x = WithLoss(rate=0.5).to(device), torch.randn(4, 8, device=device)
    install_plan(model, Plan(device=device, graph=layouts_of([x]), trains=True))
    results = [usual(model, x) for _ in range(5)]
    assert not torch.equal(*results[-2:])
    loss, _ = model(x)
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for _ in range(2)))
    assert model.forward.around.graph.replay

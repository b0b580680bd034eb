"""A kernel has no backward and writes behind autograd's back. Neither may give a wrong gradient in silence."""

import copy

import pytest
import torch
from programs import built_for
from torch import nn

from hotloop.tasks import from_live


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.register_buffer("seen", torch.ones(8))

    def forward(self, x, residual):
        return (x * self.weight + residual).tanh()


class AddInPlace(Scale):
    def forward(self, x, residual):
        self.seen += x.detach().sum(0)
        return residual.add_(x * self.weight).tanh()


@pytest.fixture
def fast(tmp_path, export):
    def fast(module, count=2):
        task = from_live(module, [torch.randn(4, 8) for _ in range(count)], tmp_path)
        torch.compiler.reset()
        return export(task, built_for(task)).ModelNew.from_module(copy.deepcopy(module))

    return fast


@torch.no_grad()
def exported(module):
    program = torch.export.export(module, (torch.randn(4, 8), torch.randn(4, 8)))
    assert "hotloop" in str(program.graph)
    return program.module()


@pytest.mark.parametrize("form", [lambda module: module, exported], ids=["eager", "exported"])
def test_autograd_hears_of_each_tensor_that_is_overwritten_and_of_no_other(fast, form):
    module = form(fast(AddInPlace()))
    x, residual, weight = torch.randn(4, 8), torch.randn(4, 8), torch.ones(8, requires_grad=True)
    untouched, *spoiled = [(weight * saved).sum() for saved in (x, residual, module.seen)]
    with torch.no_grad():
        module(x, residual)
    for loss in spoiled:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    untouched.backward()
    torch.testing.assert_close(weight.grad, x.sum(0))


def test_running_statistics_may_change_before_a_backward_as_in_the_original(fast):
    original = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh())
    module, x = fast(original, 1), torch.randn(4, 8)
    module.strict = True
    for call, layers in ((original, original), (module, module._live_module)):
        loss = layers(x).square().sum()
        with torch.no_grad():
            call(x)
        loss.backward()
    norms = original[0], module._live_module[0]
    torch.testing.assert_close(*[(norm.weight.grad, norm.running_var) for norm in norms])


class OwnNames(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("centre", "spread", "running_mean"):
            self.register_buffer(name, torch.ones(8))

    def forward(self, x):
        self.running_mean += x.mean(0)
        return nn.functional.batch_norm(x, self.centre, self.spread, training=True)


@torch.no_grad()
def test_what_writes_a_buffer_decides_whether_autograd_hears_and_not_its_name(fast):
    original = OwnNames()
    for module in (original, fast(original, 1)):
        module.strict, before = True, [buffer._version for buffer in module.buffers()]
        module(torch.randn(4, 8))
        assert [each._version > old for each, old in zip(module.buffers(), before, strict=True)] == [False, False, True]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [Scale, AddInPlace])
def test_a_graph_that_was_traced_without_gradients_refuses_to_give_any(fast, kind, compiled):
    graph, x = exported(fast(kind())), torch.randn(4, 8, requires_grad=True)
    graph = torch.compile(graph, backend="aot_eager") if compiled else graph
    with pytest.raises(RuntimeError, match="has no backward"):
        (graph(x, torch.randn(4, 8)) + x).sum().backward()


@pytest.mark.parametrize("kind", [Scale, AddInPlace])
def test_a_part_without_gradients_runs_inside_a_compiled_training_step(fast, kind):
    original, weight = kind(), torch.randn(8, requires_grad=True)
    module, x, residual = fast(original), torch.randn(4, 8), torch.randn(4, 8)
    module.strict = True

    def step(teacher, residual):
        hidden = x * weight
        with torch.no_grad():
            target = teacher(hidden, residual)
        return (hidden * target * residual).sum()

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    losses = compiled(module, residual.clone()), step(original, residual.clone())
    torch.testing.assert_close(*[torch.autograd.grad(loss, weight) for loss in losses])


def test_an_exported_graph_runs_forward_with_gradients_on_if_it_writes_nothing(fast):
    original, inputs = Scale(), (torch.randn(4, 8), torch.randn(4, 8))
    torch.testing.assert_close(exported(fast(original))(*inputs), original(*inputs))


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_halves_of_one_buffer_get_the_kernel_and_one_tensor_twice_gets_the_original(fast, compiled):
    original = AddInPlace()
    module = fast(original)
    call = torch.compile(module, backend="eager", fullgraph=True) if compiled else module
    module._has_warned = True
    for module.strict, cut in ((True, lambda both: (both[:4], both[4:])), (False, lambda both: (both[:4],) * 2)):
        ours = torch.randn(8, 8)
        theirs = ours.clone()
        torch.testing.assert_close((call(*cut(ours)), ours), (original(*cut(theirs)), theirs))


@torch.no_grad()
def test_one_shared_row_is_an_overlap(fast):
    module, both = fast(AddInPlace()), torch.randn(7, 8)
    module.strict = True
    for call in (module, exported(module)):
        for x, residual in ((both[:4], both[3:]), (both[3:], both[:4])):
            with pytest.raises(RuntimeError, match="shares memory"):
                call(x, residual)

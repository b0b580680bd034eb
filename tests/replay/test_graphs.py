"""Which graphs a kernel may stand in for, and the backend around such kernels."""

import copy

import pytest
import torch
from torch import nn

from hotloop import backend
from hotloop.tasks import TaskError
from hotloop.tools.partition import Unfit
from hotloop.tools.partition.effects import Effects
from hotloop.tools.partition.graphs import forward_of, in_place_of, piece_of


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def through_a_kernel(function, *inputs):
    """The result, by way of a stand-in that gives fresh, dense tensors as a kernel does. Or else why it is unfit."""
    reasons = []

    def compiler(graph, examples):
        try:
            piece = piece_of(graph)
            effects = Effects.of(forward_of(piece.source), piece.examples)
        except Unfit as unfit:
            reasons.append(str(unfit))
            return graph.forward
        part = effects.computing(forward_of(piece.source))
        kernel = effects.around(
            lambda *tensors: [y.clone(memory_format=torch.contiguous_format) for y in part(*tensors)]
        )
        return in_place_of(graph, piece, kernel)

    result = torch.compile(function, backend=compiler, dynamic=False, fullgraph=True)(*inputs)
    return reasons[0] if reasons else result


def test_views_writes_and_strides_survive():
    def step(x, y):
        x[1:] += y[1:]
        return x[2], (y * 2).T

    x, y = torch.rand(5, 4, 3)[1], torch.rand(4, 3)
    old = x.clone()
    row, doubled = through_a_kernel(step, x, y)
    assert torch.equal(x[1:], old[1:] + y[1:]) and row.data_ptr() == x[2].data_ptr()
    assert torch.equal(doubled, 2 * y.T) and doubled.stride() == (1, 3)


def under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x


@pytest.mark.parametrize(
    "function, needs_grad, reason",
    [
        (lambda x: x * 2, True, "needs gradients"),
        (lambda x: nn.functional.dropout(x), False, "random"),
        (lambda x: ((y := x + 1), y[0]), False, "share memory"),
        (lambda x: x.T, False, "computes nothing"),
        (under_autocast, False, "autocast"),
    ],
)
def test_unfit_graphs_say_why(function, needs_grad, reason):
    assert reason in through_a_kernel(function, torch.rand(3, 3, requires_grad=needs_grad))


COUNTING = """
calls = []
class ModelNew:
    @staticmethod
    def from_module(function):
        return lambda *inputs: calls.append(inputs) or function(*inputs)
"""


def test_training_is_unchanged_around_a_frozen_layers_kernel(monkeypatch):
    """Autograd's own tracing stands in for Inductor, which takes long to compile."""
    from torch._dynamo.backends.debugging import aot_eager

    searched = []
    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", lambda *settings: aot_eager)
    monkeypatch.setattr(backend.PieceKernels, "search", lambda _, piece, values: searched.append(values) or COUNTING)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.GELU()) for _ in range(2)).requires_grad_(False)
            self.head = nn.Linear(6, 1)

        def forward(self, x):
            return self.head(nn.functional.dropout(self.body[1](self.body[0](x + 1)))).square().mean()

    plain, x = Net(), torch.randn(5, 6)
    twin, losses = copy.deepcopy(plain), []
    for model in (plain, torch.compile(twin, backend="hotloop", options={"search": True, "memory": "off"})):
        torch.manual_seed(0)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            losses.append(model(x))
            losses[-1].backward()
            optimiser.step()
    torch.testing.assert_close(losses[3:], losses[:3])
    torch.testing.assert_close(twin.head.weight.grad, plain.head.weight.grad)
    assert len(searched) == 1  # the two layers are one piece
    assert len(backend.import_text(COUNTING, backend.scratch()).calls) == 6


def test_a_bad_option_is_named():
    with pytest.raises(TaskError, match="efort"):
        backend.backend(torch.fx.symbolic_trace(nn.ReLU()), [], options={"efort": "quick"})

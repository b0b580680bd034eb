"""Which graphs a kernel may stand in for, and the backend around such kernels."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hotloop import backend
from hotloop.agents.models import recall
from hotloop.tasks import TaskError
from hotloop.tools import compiler
from hotloop.tools.export import kernel_source
from hotloop.tools.partition import Unfit, dynamo
from hotloop.tools.partition.effects import effects_of
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.target import detect


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def through_a_kernel(function, *inputs):
    """The result, by way of a stand-in that gives fresh, dense tensors as a kernel does. Or else why it is unfit."""
    reasons = []

    def stand_in(graph, examples):
        try:
            dynamo.annotate(graph, examples, "cpu")
            effects = effects_of(piece := dynamo.piece_of(dynamo.operations(graph)))
        except Unfit as unfit:
            reasons.append(str(unfit))
            return graph.forward
        part = effects.computing(forward_of(piece.source))
        kernel = effects.around(
            lambda *tensors: [y.clone(memory_format=torch.contiguous_format) for y in part(*tensors)]
        )
        return dynamo.in_place_of(graph, piece, kernel)

    result = torch.compile(function, backend=stand_in, dynamic=False, fullgraph=True)(*inputs)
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
        y = x @ x
    return y @ y


@pytest.mark.parametrize(
    "function, needs_grad, reason",
    [
        (lambda x: (x * 2).t_(), True, "changes a shape"),
        (lambda x: nn.functional.dropout(x), False, "random"),
        (lambda x: ((y := x + 1), y[0]), False, "share memory"),
        (lambda x: x.T, False, "computes nothing"),
        (under_autocast, False, "autocast"),
    ],
)
def test_unfit_graphs_say_why(function, needs_grad, reason):
    assert reason in through_a_kernel(function, torch.rand(3, 3, requires_grad=needs_grad))


@pytest.fixture
def searched(monkeypatch):
    """Each search gives the compiler's first kernel. Autograd's own tracing stands in for Inductor, which is slow."""
    from torch._dynamo.backends.debugging import aot_eager

    found = SimpleNamespace(pieces=[], graphs=[])

    def search(kernels, piece, values):
        found.pieces.append(piece)
        task = recall._task_of(piece, values, kernels._folder(piece))
        trace, target = compiler.trace_task(task), detect("cpu")
        return kernel_source(task, compiler.build(trace, target, compiler.strategies(trace, target, 0.0)[0].seeds[0]))

    def rest(graph, inputs):
        found.graphs.append([str(node.target) for node in dynamo.operations(graph)])
        return aot_eager(graph, inputs)

    monkeypatch.setattr(torch, "_TorchCompileInductorWrapper", lambda *settings: rest)
    monkeypatch.setattr(backend.PieceKernels, "search", search)
    return found


def compiled(function):
    return torch.compile(function, backend=backend.backend, options={"search": True, "memory": "off"})


def test_equal_regions_share_a_kernel_that_trains_under_autocast(searched):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
    x = torch.randn(5, 6, dtype=torch.bfloat16, requires_grad=True)

    def net(x):
        with torch.autocast("cpu"):
            for layer in layers:
                x = layer(x).relu_() * 2
        return x

    results = [[y := f(x), *torch.autograd.grad(y.sum(), [x, *layers.parameters()])] for f in (net, compiled(net))]
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)
    assert [(piece.gradients, piece.autocast) for piece in searched.pieces] == [((0, 1, 2), "bfloat16")]
    assert sum("_forward" in name for name in searched.graphs[0]) == 2 and "relu_" not in searched.graphs[0]


def test_a_spliced_kernel_writes_its_input_and_keeps_the_views(searched):
    def step(total, x):
        total += x
        y = x * 2
        y += total
        first, second = y.chunk(2)
        return first, second, x[0], apart(total)

    with torch.no_grad():
        totals, x = torch.ones(2, 4, 3), torch.randn(4, 3)
        wanted, found = step(totals[0], x), compiled(step)(totals[1], x)
    torch.testing.assert_close((found, totals[1]), (wanted, totals[0]))
    assert found[0]._base is found[1]._base and found[2].data_ptr() == x.data_ptr()
    assert len(searched.pieces) == 1 and not any("add" in name for name in searched.graphs[0])


@torch.library.custom_op("graph_tests::apart", mutates_args=())
def apart(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


apart.register_fake(torch.empty_like)


def test_a_bad_option_is_named():
    with pytest.raises(TaskError, match="efort"):
        backend.backend(torch.fx.symbolic_trace(nn.ReLU()), [], options={"efort": "quick"})

"""Real kernels, inside torch.compile, torch.export and a training loop, and over a range of sizes."""

import copy
import warnings

import pytest
import torch
from programs import built_for
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from hotloop.tasks import from_live, load_task
from hotloop.tasks.dims import buckets
from hotloop.tools.export import combine, kernel_source


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(12))
        self.register_buffer("seen", torch.zeros(12))

    def forward(self, x):
        self.seen += x.detach().sum(0)
        y = torch.sigmoid(x * self.weight) * x
        return y, y.mean(0)


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    """Rows 1 to 70, with no kernel for 2 to 8."""
    task = from_live(
        Gate(), [torch.randn(5, 12)], tmp_path_factory.mktemp("gate"), dims={"rows": (1, 70)}, axes=[{0: "rows"}]
    )
    one, gap, many = buckets(task.dims)
    return kernel_source(task, combine({each: built_for(task.sized(each)) for each in (one, many)}), [gap])


@pytest.fixture
def pair(ranged, tmp_path, import_file):
    (tmp_path / "kernel.py").write_text(ranged)
    original = Gate()
    torch.compiler.reset()
    return import_file(tmp_path / "kernel.py").ModelNew.from_module(copy.deepcopy(original)), original


def ops_of(graph):
    return [str(node.target) for node in graph.graph.nodes if "hotloop" in str(node.target)]


@torch.no_grad()
def test_one_file_serves_the_range_and_only_the_range(pair):
    fast, original = pair
    fast.strict = True
    for rows in (1, 2, 8, 9, 33, 70):
        x = torch.randn(rows, 12)
        with torch.profiler.profile() as profile:
            result = fast(x)
        torch.testing.assert_close((result, fast.seen), (original(x), original.seen))
        assert ("aten::sigmoid" in {event.name for event in profile.events()}) == (2 <= rows <= 8)
    strided = torch.randn(12, 5).T  # the original needs no checks
    torch.testing.assert_close(fast(strided), original(strided))
    for x, words in [(torch.randn(71, 12), "rows is not from 1 to 70"), (torch.randn(12, 9).T, "has strides")]:
        with pytest.raises(RuntimeError, match=words):
            fast(x)


@torch.no_grad()
def test_it_is_one_op_of_a_full_graph_at_any_size(pair):
    fast, original = pair
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda x: fast(x + 1)[0] * 2, backend=backend, fullgraph=True, dynamic=True)
    for rows in (9, 33, 70):
        x = torch.randn(rows, 12)
        torch.testing.assert_close((compiled(x), fast.seen), (original(x + 1)[0] * 2, original.seen))
    assert [len(ops_of(graph)) for graph in graphs] == [1]


@torch.no_grad()
def test_the_registered_op_keeps_to_its_schema_and_its_fake(pair):
    fast, _ = pair
    x = torch.randn(20, 12)
    (name,) = ops_of(torch.export.export(fast, (x,)))
    (node,) = [each for each in torch.export.export(fast, (x,)).graph.nodes if str(each.target) == name]
    tensors = [[torch.randn(each.meta["val"].shape) for each in part] for part in node.args]
    torch.library.opcheck(node.target, tensors, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_loop_has_the_originals_losses_and_gradients(pair, compiled):
    def train(gate):
        torch.manual_seed(0)
        first, history = nn.Linear(12, 12), []
        optimizer = torch.optim.SGD([*first.parameters(), *gate.parameters()], lr=0.1)

        def loss_of(x):
            return gate(first(x))[0].square().mean()

        step = torch.compile(loss_of, backend="aot_eager", fullgraph=True) if compiled else loss_of
        for _ in range(4):
            optimizer.zero_grad()
            (loss := step(torch.randn(20, 12))).backward()
            history.append([loss.detach(), first.weight.grad.clone(), gate.weight.grad.clone()])
            optimizer.step()
        return history

    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(*map(train, pair), rtol=0, atol=0)


NETWORK = """
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

class Model(nn.Sequential):
    def __init__(self, slope=0.2):
        super().__init__(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.LeakyReLU(slope))

def get_inputs():
    return [torch.randn(2, 3, 9)]
"""


@pytest.mark.parametrize(("slope", "training", "ops"), [(0.2, False, 1), (0.5, False, 0), (0.2, True, 0)])
@torch.no_grad()
def test_settings_and_mode_are_guarded_inside_a_full_graph(tmp_path, export, slope, training, ops):
    (tmp_path / "network.py").write_text(NETWORK)
    task = load_task(tmp_path / "network.py", device="cpu", mode="eval")
    fast, x, graphs = export(task, built_for(task)).ModelNew(slope).train(training), torch.randn(2, 3, 9), []
    torch.compiler.reset()
    compiled = torch.compile(fast, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    for _ in range(2):
        torch.manual_seed(0)
        result = compiled(x)
        torch.manual_seed(0)
        torch.testing.assert_close(result, nn.Sequential.forward(fast, x))
    assert [len(ops_of(graph)) for graph in graphs] == [ops]


@pytest.mark.gpu
@torch.no_grad()
def test_it_replays_in_a_cuda_graph(tmp_path, import_file):
    original, x = Gate().cuda(), torch.randn(300, 12, device="cuda")
    task = from_live(original, [x], tmp_path)
    (tmp_path / "kernel.py").write_text(kernel_source(task, built_for(task)))
    fast = import_file(tmp_path / "kernel.py").ModelNew.from_module(copy.deepcopy(original))
    fast.strict = True
    compiled = torch.compile(fast, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.testing.assert_close(compiled(x.normal_())[0], original(x)[0])
    graph = torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result, _ = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, original(x)[0])


@torch.no_grad()
def test_a_symbolic_trace_of_a_range_records_the_original(pair):
    fast, original = pair
    fast.strict, x = False, torch.randn(30, 12)
    with pytest.warns(RuntimeWarning, match="not a plain tensor"):
        traced = make_fx(fast, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)
    torch.testing.assert_close(traced(x)[0], original(x)[0])


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.ParameterList(torch.randn(12) for _ in range(35)) for _ in range(2))
        self.gate, self.shift = Gate(), nn.Buffer(torch.randn(12))

    def forward(self, x):
        for first, second in zip(self.before, self.after, strict=True):
            x = x * first.tanh() + second
        return self.gate(x + self.shift)


@torch.no_grad()
def test_an_op_takes_more_tensors_than_a_schema_has_room_for(tmp_path, export):
    original, x = Many(), torch.randn(5, 12)
    task = from_live(original, [x], tmp_path)
    built = built_for(task)
    assert len(built.arguments) > 64
    fast = export(task, built).ModelNew.from_module(copy.deepcopy(original))
    fast.strict = True
    for call in (fast, torch.compile(fast, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close((call(x), fast.gate.seen), (original(x), original.gate.seen))

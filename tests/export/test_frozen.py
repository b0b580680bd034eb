"""With frozen weights, what depends on them alone is made once."""

import gc

import pytest
import torch
import torch.nn.functional as F
from programs import SMALL_GPU
from torch import nn
from torch.testing import assert_close

import hotloop
from hotloop.evals.benchmarks.coverage import first_choice
from hotloop.tasks import from_live
from hotloop.tasks.dims import buckets
from hotloop.tools import compiler
from hotloop.tools.export import combine
from hotloop.tools.ir import frozen
from hotloop.tools.ir.text import parse
from hotloop.tools.target import H100, detect

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


class Layer(nn.Module):
    def __init__(self, function, size=64):
        super().__init__()
        self.function = function
        self.w, self.a = (nn.Parameter(torch.randn(size, size)) for _ in range(2))
        self.register_buffer("total", torch.zeros(size))

    def forward(self, x):
        return self.function(self, x)


def normed(self, x):
    return F.linear(x, (self.w + self.a @ self.a) / self.w.norm(dim=1, keepdim=True)).relu()


def overwritten(self, x):
    return (self.a @ self.w + x).sin()


def added_to(self, x):
    return torch.addmm(self.a @ self.a, x, self.w)


def returned(self, x):
    return (made := self.w.softmax(1)), x @ made


def counting(self, x):
    self.total.add_(self.w.sum(0))
    return x * self.total.cumsum(0)


def drop_in(module, folder, export):
    task = from_live(module, [torch.randn(64, 64)], folder)
    built = first_choice(compiler.trace_task(task, frozen_weights=True), detect("cpu"))
    exported = export(task, built)
    fast = exported.ModelNew.from_module(module)
    fast.strict = True
    return exported, fast


@pytest.mark.parametrize("function", [overwritten, added_to, returned, counting])
def test_neither_the_kernel_nor_its_caller_writes_to_what_is_kept(function, tmp_path, export):
    module, twin = Layer(function), Layer(function)
    _, fast = drop_in(module, tmp_path, export)
    twin.load_state_dict(module.state_dict())
    for x in torch.randn(3, 64, 64):
        assert_close(results := fast(x), twin(x), atol=1e-3, rtol=1e-4)
        results[0].zero_()


def test_each_set_of_weights_is_prepared_once_until_it_changes(tmp_path, export):
    first, second, x = Layer(normed), Layer(normed), torch.randn(64, 64)
    exported, fast = drop_in(first, tmp_path, export)
    pairs = [(first, fast), (second, exported.ModelNew.from_module(second))]

    def products(original, drop_in):
        with torch.profiler.profile() as seen:
            result = drop_in(x)
        assert_close(result, original(x), atol=1e-3, rtol=1e-4)
        return sum(event.name == "aten::mm" for event in seen.events())

    assert [products(*pair) for pair in pairs * 2] == [2, 2, 1, 1]
    first.a.mul_(2)
    second.a.data = second.a * 2
    assert [products(*pair) for pair in pairs * 2] == [2, 2, 1, 1]
    del first, second, fast, pairs
    gc.collect()
    assert not exported._PREPARED


def test_layers_that_share_a_weight_keep_their_own_results(tmp_path, export):
    layers, x = [Layer(normed), Layer(normed)], torch.randn(64, 64)
    for layer, w, a in zip(layers, *torch.randn(2, 2, 64, 64), strict=True):  # as in one flat buffer
        layer.w.data, layer.a.data = w, a
    exported, _ = drop_in(layers[0], tmp_path, export)
    fast = [exported.ModelNew.from_module(layer) for layer in layers]
    assert_close([each(x) for each in fast], [each(x) for each in layers], atol=1e-3, rtol=1e-4)
    with torch.profiler.profile() as seen:
        fast[0](x), fast[1](x)
    assert sum(event.name == "aten::mm" for event in seen.events()) == 2


def test_a_float32_weight_is_split_beforehand_and_the_recipe_replays():
    module, x = Layer(normed, 256), torch.randn(512, 256)
    trace = compiler.trace(module, [x], frozen_weights=True)
    built = first_choice(trace, SMALL_GPU)
    program = parse(built.ir)
    live = [step for step in program.steps if step.writes.isdisjoint(frozen.prepared(program))]
    assert {"f16"} <= {program.buffers[name].dtype for name in frozen.results(program)}
    assert all(step.reads.isdisjoint(program.frozen) for step in live)
    assert compiler.rebuild(trace, SMALL_GPU, built.recipe).source == built.source


def test_quantised_weights_are_not_kept_unpacked():
    module = Layer(lambda self, x: x @ (self.levels * self.total))
    module.register_buffer("levels", torch.ones(64, 64, dtype=torch.int8))
    built = first_choice(compiler.trace(module, [torch.randn(4, 64)], frozen_weights=True), H100)
    assert not any(move.startswith("Prepare") for move in built.recipe.moves)


def test_buckets_of_sizes_share_what_they_prepare(tmp_path, export):
    module = Layer(normed)
    task = from_live(module, [torch.randn(70, 64)], tmp_path, dims={"seq": (1, 70)}, axes=[{0: "seq"}])
    traces = {each: compiler.trace_task(task.sized(each), frozen_weights=True) for each in buckets(task.dims)}
    exported = export(task, combine({each: first_choice(trace, detect("cpu")) for each, trace in traces.items()}))
    fast = exported.ModelNew.from_module(module)
    for size in (1, 9, 70):
        assert_close(fast(x := torch.randn(size, 64)), module(x), atol=1e-3, rtol=1e-4)
    assert [len(kept) for kept in exported._PREPARED.values()] == [1]


def test_the_search_gains_by_it_and_the_judge_agrees(tmp_path):
    module, x = Layer(normed, 512).eval(), torch.randn(2, 512)
    result = hotloop.optimize(module, [x], frozen_weights=True, effort="quick", compile_baseline=False, out=tmp_path)
    assert result.status == "improved" and result.speedup > 3

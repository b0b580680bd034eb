"""Whose code runs after each kind of change. The stand-in kernel gives 777 everywhere, which no original does."""

import copy
import dataclasses
import enum
import functools
import os
import random
import types
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from marked import KERNEL, NoAtenTanh, X, assert_kernel, assert_original, imported
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode

from hotloop.tasks import TaskError, from_live

OFFSET, TABLE, UNREAD = 0.5, {"read": 1.0, "unread": 2.0}, 1


@pytest.fixture(autouse=True)
def quiet():
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


def shifted(x, by=1.0):
    return x + by + OFFSET * TABLE["read"]


class Kind(enum.Enum):
    PLAIN, OTHER = range(2)


@dataclasses.dataclass(slots=True)
class Limits:
    low: float = -3.0
    unread: int = 0


class Base(nn.Module):
    BIAS = 0.25

    def helper(self, x):
        return x + type(self).BIAS


class Model(Base):
    GAIN = 2.0

    def __init__(self):
        super().__init__()
        self._private, self._root, self.unread, self.kind, self.size_1 = 1.5, 3.0, 0, Kind.PLAIN, 1.0
        self.config = types.SimpleNamespace(heat=2.0, unread=0, inner=types.SimpleNamespace(limits=Limits()))
        self.options, self.steps, self.array = {"shift": {"by": 1.0}, "unread": 0}, [1.0, 2.0], numpy.ones(2)
        self.first, self.second, self.spare = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.bias = self.first.bias
        self.order = [self.first, self.second]
        self.tail = nn.Sequential(nn.Dropout(0.5), nn.LeakyReLU(0.1), nn.BatchNorm1d(4))
        self.act = functools.partial(F.softplus, beta=2.0)
        self.eval()

    @property
    def square(self):
        return self._root**2

    def helper(self, x):
        return super().helper(x) * self.GAIN

    def forward(self, x):
        for layer, step in zip(self.order, self.steps, strict=False):
            x = layer(x) * step
        x = self.tail(x) * self._private / self.config.heat + self.options["shift"]["by"] + float(self.array.sum())
        x = x * getattr(self, "extra", 1.0) * getattr(self, f"size_{len(self.order) - 1}") * self.square
        x = x if self.kind is Kind.PLAIN else -x
        return torch.tanh(self.act(shifted(self.helper(x))).clamp(min=self.config.inner.limits.low) / 99)


@functools.wraps(F.leaky_relu)
def disguised(x, *_):
    return x


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def subclass(**members):
    return lambda model, patch: setattr(model, "__class__", type("Other", (Model,), members))


CHANGES = {
    "private": lambda model, patch: setattr(model, "_private", 2.0),
    "an int for a float": lambda model, patch: setattr(model, "size_1", 1),
    "config": lambda model, patch: setattr(model.config, "heat", 3.0),
    "nested slots": lambda model, patch: setattr(model.config.inner.limits, "low", 50.0),
    "nested dict": lambda model, patch: model.options["shift"].update(by=2.0),
    "list item": lambda model, patch: model.steps.__setitem__(0, 3.0),
    "list length": lambda model, patch: model.steps.pop(),
    "array": lambda model, patch: model.array.fill(2),
    "enum": lambda model, patch: setattr(model, "kind", Kind.OTHER),
    "was absent": lambda model, patch: setattr(model, "extra", 2.0),
    "behind a property": lambda model, patch: setattr(model, "_root", 1.0),
    "the property": lambda model, patch: patch.setattr(Model, "square", property(lambda self: 1.0)),
    "class attribute": lambda model, patch: patch.setattr(Model, "GAIN", 3.0),
    "read of the class": lambda model, patch: patch.setattr(Base, "BIAS", 3.0),
    "shadowed class attribute": lambda model, patch: setattr(model, "GAIN", 3.0),
    "subclass forward": subclass(forward=lambda self, x: x + Model.forward(self, x)),
    "subclass helper": subclass(helper=lambda self, x: x),
    "subclass call": subclass(__call__=lambda self, x: -x),
    "through super": lambda model, patch: patch.setattr(Base, "helper", lambda self, x: x),
    "instance forward": lambda model, patch: setattr(model, "forward", lambda x: -x),
    "layer's forward": lambda model, patch: setattr(model.first, "forward", lambda x: -x),
    "torch's layer": lambda model, patch: patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x),
    "torch's function": lambda model, patch: patch.setattr(F, "leaky_relu", disguised),
    "layer's setting": lambda model, patch: setattr(model.tail[1], "negative_slope", 0.5),
    "swapped layer": lambda model, patch: model.tail.__setitem__(1, nn.ReLU()),
    "added layer": lambda model, patch: model.tail.append(nn.ReLU()),
    "order of layers": lambda model, patch: model.order.reverse(),
    "swapped activation": lambda model, patch: setattr(model, "act", torch.relu),
    "partial": lambda model, patch: model.act.keywords.update(beta=0.1),
    "no bias": lambda model, patch: setattr(model.first, "bias", None),
    "untied": lambda model, patch: setattr(model.second, "bias", nn.Parameter(torch.ones(4))),
    "mode": lambda model, patch: model.tail[2].train(),
    "dropout": lambda model, patch: model.tail[0].train(),
    "global": lambda model, patch: patch.setitem(globals(), "OFFSET", 9.0),
    "global dict": lambda model, patch: patch.setitem(TABLE, "read", 9.0),
    "global function": lambda model, patch: patch.setitem(globals(), "shifted", lambda x: x),
    "default": lambda model, patch: patch.setattr(shifted, "__defaults__", (5.0,)),
    "hook": lambda model, patch: model.register_forward_hook(lambda _, inputs, out: out * 2),
    "pre-hook": lambda model, patch: model.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
    "layer's hook": lambda model, patch: model.tail[1].register_forward_hook(lambda _, inputs, out: out * 2),
    "global hook": lambda model, patch: patch.setitem(nn.modules.module._global_forward_hooks, 0, lambda *a: a[2] * 2),
    "pruning": lambda model, patch: prune.l1_unstructured(model.first, "weight", 0.5),
    "weight_norm": lambda model, patch: nn.utils.weight_norm(model.first),
    "parametrization": lambda model, patch: parametrize.register_parametrization(model.first, "weight", Doubled()),
}
HARMLESS = {
    "attribute": lambda model, patch: setattr(model, "unread", 1),
    "new attribute": lambda model, patch: setattr(model, "note", "text"),
    "equal value": lambda model, patch: setattr(model, "config", copy.deepcopy(model.config)),
    "config": lambda model, patch: setattr(model.config, "unread", 1),
    "slots": lambda model, patch: setattr(model.config.inner.limits, "unread", 1),
    "key": lambda model, patch: model.options.update(unread=1, new=2),
    "global": lambda model, patch: patch.setitem(globals(), "UNREAD", 2),
    "global key": lambda model, patch: patch.setitem(TABLE, "unread", 3.0),
    "layer": lambda model, patch: setattr(model, "spare", nn.ReLU()),
    "layer's hook": lambda model, patch: model.spare.register_forward_hook(print),
    "mode": lambda model, patch: model.first.train(),
    "idle dropout": lambda model, patch: setattr(model.tail[0], "p", 0.1),
    "weights": lambda model, patch: setattr(model.first, "weight", nn.Parameter(torch.ones(4, 4))),
    "subclass": subclass(unused=lambda self: None),
}


@pytest.fixture(scope="module")
def model_new(tmp_path_factory):
    return imported(from_live(Model(), [X], tmp_path_factory.mktemp("guards")))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_what_was_read_runs_the_original(model_new, change, monkeypatch):
    fast = model_new.from_module(model := Model())
    assert_kernel(fast)
    CHANGES[change](model, monkeypatch)
    assert_original(fast, model)
    assert_original(model_new.from_module(model), model)


@pytest.mark.parametrize("change", HARMLESS)
def test_any_other_change_keeps_the_kernel(model_new, change, monkeypatch):
    fast = model_new.from_module(model := Model())
    assert_kernel(fast)
    HARMLESS[change](model, monkeypatch)
    assert_kernel(fast)


def test_the_drop_in_and_its_original_have_the_same_attributes_but_their_own_hooks(model_new):
    fast = model_new.from_module(model := Model())
    hook = fast.register_forward_hook(lambda _, inputs, out: out + 1)
    assert fast(X).unique().tolist() == [778]
    fast._private = 4.0
    assert model._private == 4.0
    torch.testing.assert_close(fast(X), model(X) + 1)
    hook.remove()
    model._private = 1.5
    assert fast._private == 1.5
    assert_kernel(fast)


@pytest.mark.parametrize("change", ["config", "layer's hook", "swapped layer", "global"])
def test_a_compiled_graph_does_not_go_stale(tmp_path, export, change, monkeypatch):
    model = Model()
    model.array = types.SimpleNamespace(sum=lambda: 2.0)  # torch.compile cannot take a number out of an array
    fast = export(from_live(model, [X], tmp_path), KERNEL).ModelNew.from_module(model)
    torch.compiler.reset()
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    assert_kernel(compiled)
    assert_kernel(torch.export.export(fast, (X,)).module())
    CHANGES[change](model, monkeypatch)
    assert_original(compiled, model)
    assert_original(torch.export.export(fast, (X,)).module(), model)


class NoTanh(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is torch.tanh else func(*args, **(kwargs or {}))


def under(context):
    def call(module):
        with context():
            return module(X)

    return call


def tangent(module):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(X, X))).tangent


def in_float64(module):
    torch.set_default_dtype(torch.float64)
    try:
        return module(X)
    finally:
        torch.set_default_dtype(torch.float32)


CONTEXTS = {
    "function mode": under(NoTanh),
    "dispatch mode": under(NoAtenTanh),
    "forward gradients": tangent,
    "default dtype": in_float64,
    "make_fx": lambda module: make_fx(module)(X * 2)(X),
    "make_fx before dispatch": lambda module: make_fx(module, pre_dispatch=True)(X * 2)(X),
    "jit.trace": lambda module: torch.jit.trace(module, X * 2, check_trace=False)(X),
    "vmap": lambda module: torch.vmap(module)(X[None]),
    "jvp": lambda module: torch.func.jvp(module, (X,), (X,)),
    "grad": lambda module: torch.func.grad(lambda scale: (module(X) * scale).sum())(torch.ones(())),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_what_records_or_changes_ops_gets_the_originals(model_new, context):
    fast = model_new.from_module(model := Model())
    assert_kernel(fast)
    torch.testing.assert_close(CONTEXTS[context](fast), CONTEXTS[context](model), rtol=0, atol=0)
    with torch.device("cpu"), torch.inference_mode():
        assert_kernel(fast)


def test_a_function_is_guarded_on_its_closure_its_constants_and_the_environment(tmp_path, monkeypatch):
    def make(scale, bias):
        return lambda x: x * scale + bias + len(os.environ.get("HOTLOOP_TEST_SHIFT", "")) + torch.is_grad_enabled()

    model_new = imported(from_live(make(2.0, torch.ones(4)), [X], tmp_path))
    assert_original(model_new.from_module(other := make(3.0, torch.ones(4))), other)
    fast = model_new.from_module(function := make(2.0, bias := torch.ones(4)))
    assert_kernel(fast)
    with torch.enable_grad():
        assert_original(fast, function)
    bias.data.add_(1)
    assert_original(fast, function)
    bias.fill_(1)
    assert_kernel(fast)
    monkeypatch.setenv("HOTLOOP_TEST_SHIFT", "yes")
    assert_original(fast, function)


def test_hooks_that_were_traced_must_stay(tmp_path):
    def make(factor=2):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), prune.identity(nn.Linear(4, 4), "weight"))
        model.register_forward_hook(lambda _, inputs, out: out * factor)
        return model

    model_new = imported(from_live(make(), [X], tmp_path))
    assert_original(model_new.from_module(other := make(3)), other)
    fast = model_new.from_module(model := make())
    assert_kernel(fast)
    model._forward_hooks.clear()
    assert_original(fast, model)


class Stateful(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.last, self.log = effect, 0, None, {}
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        self.effect(self, x)
        return x * self.weight


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (lambda self, x: setattr(self, "calls", self.calls + 1), "calls"),
        (lambda self, x: setattr(self, "last", x + self.weight.mul_(2)), "last"),
        (lambda self, x: self.log.update(x=x * 2), "log"),
        (lambda self, x: random.random(), "the state of a random generator"),
    ],
)
def test_python_state_that_every_call_changes_is_refused(tmp_path, effect, words):
    model = Stateful(effect)
    with pytest.raises(TaskError, match=f"every call changes {words}"):
        from_live(model, [X], tmp_path)
    assert (model.calls, model.last, model.log, model.weight.tolist()) == (0, None, {}, [1] * 4)


def test_a_list_that_is_handed_in_and_filled_is_refused(tmp_path):
    with pytest.raises(TaskError, match="a list or a dict among its arguments"):
        from_live(lambda x, seen: seen.append(x) or x * 2, [X, []], tmp_path)


def test_keywords_and_defaults_work_as_on_the_original(tmp_path):
    def function(x, scale=2.0, shift=0.0, *, negate=False):
        return (-x if negate else x) * scale + 1 / torch.tensor(shift)

    fast = imported(from_live(function, [X, 2.0], tmp_path)).from_module(function)
    for inputs, named in [((X,), {}), ((), {"scale": 2.0, "x": X}), ((X, 2.0, 0.0), {"negate": False})]:
        assert fast(*inputs, **named).unique().tolist() == [777]
    for named in [{"scale": 3.0}, {"shift": -0.0}, {"negate": True}]:
        torch.testing.assert_close(fast(X, **named), function(X, **named))
    for named in [{"x": X}, {"unknown": 1}]:
        with pytest.raises(TypeError):
            fast(X, **named)


def test_a_mistral_kernel_for_one_window_does_not_run_for_another(tmp_path, export, built):
    transformers = pytest.importorskip("transformers")

    def mistral(window):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.MistralConfig(**sizes, vocab_size=9, num_hidden_layers=2, sliding_window=window)
        return transformers.MistralModel(config).eval()

    ids = torch.arange(8)[None]
    model_new = export(from_live(mistral(2), [ids], tmp_path), built("def run(x):\n    return (x,)", 0)).ModelNew
    fast = model_new.from_module(model := mistral(2))
    model.config.bos_token_id = 5
    assert fast(input_ids=ids, attention_mask=None) is ids
    model.config.sliding_window = 4
    for other in (model, mistral(4)):
        torch.testing.assert_close(model_new.from_module(other)(ids)[0], other(ids)[0])
    torch.testing.assert_close(fast(ids)[0], model(ids)[0])


def test_a_sentinel_is_known_by_its_identity(tmp_path):
    first, second, chosen = object(), object(), types.SimpleNamespace()
    chosen.way = first

    def function(x):
        return x + 1 if chosen.way is first else x - 1

    fast = imported(from_live(function, [X], tmp_path)).from_module(function)
    assert_kernel(fast)
    chosen.way = second
    assert_original(fast, function)


def test_a_compiled_graph_heeds_a_function_mode(tmp_path, export):
    def function(x):
        return torch.tanh(x * 2)

    torch.compiler.reset()
    fast = export(from_live(function, [X], tmp_path), KERNEL).ModelNew.from_module(function)
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    assert_kernel(compiled)
    with NoTanh():
        torch.testing.assert_close(compiled(X), X * 2)
    with torch.device("cpu"):
        assert_kernel(compiled)

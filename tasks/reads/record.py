"""Runs a forward, and notes the code that runs and the attributes, keys and variables that it reads or writes.

Attributes are seen by standing in for their classes' `__getattribute__` meanwhile. What has no such class (a module's
globals, a closure, a SimpleNamespace) is known by the names on the lines that ran.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotloop.tasks.dropout import SEEDED, SEEDED_LAYERS
from hotloop.tasks.flex import unfused
from hotloop.tasks.gradients import differentiable
from hotloop.tasks.masks import SAMPLERS
from hotloop.tasks.reads.check import ABSENT, in_library

_IMMUTABLE_TYPE = 1 << 8
_MODULE_CODE = nn.Module.__module__
_SWITCHES = (torch.is_grad_enabled, torch.is_inference_mode_enabled)
_FUNCTION_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
_GETENV = type(os.environ).__getitem__.__code__


class Reads:
    def __init__(self) -> None:
        self.classes: set[type] = set()  # those whose instances are watched
        self.attributes: dict[int, set[str]] = defaultdict(set)  # these four go by an object's id
        self.rates: dict[int, str] = {}  # of layers that only torch asked about their dropout
        self.keys: dict[int, set[Any]] = defaultdict(set)
        self.whole: set[int] = set()  # dicts that were not only looked into by key
        self.spied: set[tuple[int, str]] = set()  # the places from which a dict was handed out as a spy
        self.derived: set[tuple[int, str]] = set()  # attributes that torch sets anew in each call, as weight_norm does
        self.code: dict[int, CodeType] = {}  # all that ran
        self.lines: dict[int, set[int]] = defaultdict(set)  # of the code that is not a library's, or is a layer's
        self.namespaces: dict[int, dict[str, Any]] = {}  # that code's globals
        self.environment: set[str] = set()
        self.switches: dict[str, bool] = {}  # what torch was asked about autograd, and its answers
        self.written: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # dicts, and what they held before
        self.trains = False  # the calls are made with gradients, so backward hooks matter
        self.samples = False  # a function of torch's drew numbers that may follow from a seed
        self.drops = False  # a function of torch's applied dropout that a kernel lacks
        self._alive: dict[int, object] = {}  # so that no id is used twice
        self._thread: int | None = None  # None while nothing is to be noted

    def run(self, call: Callable[[], Any], classes: Iterable[type], sources: Sequence[torch.Tensor] = ()) -> Any:
        """`sources` are the tensors that need a gradient."""
        self.classes |= {kind for kind in classes if not kind.__flags__ & _IMMUTABLE_TYPE}
        with ExitStack() as self._undo:
            if "torch._dynamo" in sys.modules:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._undo.enter_context(unfused())
            methods = [(kind, kind.__getattribute__, kind.__setattr__) for kind in self.classes]
            for kind, get, put in methods:
                self._undo.enter_context(_replaced(kind, "__getattribute__", self._getter(get)))
                self._undo.enter_context(_replaced(kind, "__setattr__", self._setter(put)))
            for switch in _SWITCHES if self.code else ():  # not while a first call imports what could keep them
                self._stand_in(vars(torch), switch.__name__, self._answering(switch))
            self._undo.enter_context(_Operations(self))
            self._undo.callback(sys.settrace, sys.gettrace())
            self._prepared: set[int] = set()
            self._thread = threading.get_ident()
            sys.settrace(self._on_call)
            try:
                result = call()
                if sources and id(_FUNCTION_APPLY) in self.code:
                    self._run_backward(result, sources)
                return result
            finally:
                self._thread = None

    def _run_backward(self, result: Any, sources: Sequence[torch.Tensor]) -> None:
        """An autograd.Function's backward is traced too, so what it reads matters. Rehearsal reports its errors."""
        with suppress(Exception), torch.autograd.set_multithreading_enabled(False):
            with self.paused():
                outputs = differentiable(result)
                cotangents = [*map(torch.ones_like, outputs)]
            torch.autograd.grad(outputs, sources, cotangents, allow_unused=True, retain_graph=True)

    @property
    def is_on(self) -> bool:
        return self._thread == threading.get_ident()

    @contextmanager
    def paused(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            yield
        finally:
            self._thread = thread

    def will_write(self, mapping: dict[Any, Any]) -> None:
        self.written.setdefault(id(mapping), (mapping, dict(mapping)))

    def put_dicts_back(self) -> None:
        for mapping, before in self.written.values():
            mapping.clear()
            mapping.update(before)

    def line_count(self) -> int:
        return sum(map(len, self.lines.values()))

    def keep(self, value: object) -> int:
        self._alive[id(value)] = value
        return id(value)

    def _getter(self, get: Any) -> Any:
        def __getattribute__(owner: object, name: str) -> Any:
            if not self.is_on or not self._note(owner, name, _home(sys._getframe(1))):
                return get(owner, name)
            value = get(owner, name)
            if type(value) is not dict:
                return value
            self.spied.add((id(owner), name))
            return _Spy(value, self)

        return __getattribute__

    def _setter(self, put: Any) -> Any:
        def __setattr__(owner: object, name: str, value: object) -> None:
            if not self.is_on:
                return put(owner, name, value)
            if _home(sys._getframe(1)).startswith("torch.nn.utils"):
                self.derived.add((self.keep(owner), name))
            self.attributes[self.keep(owner)].add(name)
            with self.paused():
                put(owner, name, value.real if isinstance(value, _Spy) else value)

        return __setattr__

    def _note(self, owner: object, name: str, reader: str) -> bool:
        if name == "__dict__" and reader in (_MODULE_CODE, "functools"):  # they look for a name that is noted anyway
            return False
        if reader.startswith("torch.") and not self._stays_on(owner):
            if issubclass(type(owner), nn.modules.dropout._DropoutNd) and name in ("p", "training"):
                self.rates[self.keep(owner)] = "p"
                return False
            if issubclass(type(owner), nn.MultiheadAttention | nn.RNNBase) and name == "dropout":
                self.rates[self.keep(owner)] = name
                return False
        self.attributes[self.keep(owner)].add(name)
        return True

    def _stays_on(self, layer: Any) -> bool:
        """Whether a kernel applies its dropout, and so depends on its rate and its mode."""
        if not (self.trains and issubclass(type(layer), SEEDED_LAYERS)):
            return False
        with self.paused():
            return bool(layer.training and (layer.dropout if isinstance(layer, nn.MultiheadAttention) else layer.p))

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        code, home = frame.f_code, _home(frame)
        if not self.is_on or home == __name__:
            return None
        if code.co_name == "_find_and_load":  # what an import runs is no part of the forward
            thread, self._thread = self._thread, None

            def resume(_: FrameType, event: str, __: Any) -> Any:
                self._thread = thread if event == "return" else None
                return resume

            return resume
        self.code[id(code)] = code
        if code is _GETENV and not in_library(_first_outside_python(frame)):
            self.environment.add(frame.f_locals["key"])
        if in_library(home) and (not home.startswith("torch.nn.modules.") or home == _MODULE_CODE):
            return None
        if id(code) not in self._prepared and not in_library(home):
            self._prepared.add(id(code))
            self._prepare_globals(code, frame.f_globals)
        self.namespaces[id(code)] = frame.f_globals
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self.lines[id(frame.f_code)].add(frame.f_lineno)
        return self._on_line

    def _prepare_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Its dicts become spies, and getattr and hasattr tell of names that are computed."""
        for name in code.co_names:
            old = namespace.get(name, ABSENT)
            if type(old) is dict:
                self.spied.add((id(namespace), name))
                self._stand_in(namespace, name, _Spy(old, self))
            elif old is ABSENT and name in ("getattr", "hasattr"):
                self._stand_in(namespace, name, self._telling(getattr if name == "getattr" else hasattr))
            elif any(old is switch for switch in _SWITCHES):
                self._stand_in(namespace, name, self._answering(old))

    def _stand_in(self, namespace: dict[str, Any], name: str, ours: object) -> None:
        self._undo.callback(_put_back, namespace, name, ours, namespace.get(name, ABSENT))
        namespace[name] = ours

    def _answering(self, switch: Callable[[], bool]) -> Callable[[], bool]:
        outside = switch()

        def ask() -> bool:
            if self.is_on and not in_library(_home(sys._getframe(1))):
                self.switches.setdefault(switch.__name__, outside)
            return switch()

        return ask

    def _telling(self, builtin: Any) -> Any:
        def ask(owner: object, name: str, *default: object) -> Any:
            if self.is_on and type(owner) not in self.classes and not isinstance(owner, torch.Tensor):
                self.attributes[self.keep(owner)].add(name)
            return builtin(owner, name, *default)

        return ask


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _first_outside_python(frame: FrameType) -> str:
    while frame.f_back and _home(frame).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return _home(frame)


def _put_back(namespace: dict[str, Any], name: str, ours: object, old: object) -> None:
    if namespace.get(name) is ours:
        namespace.update({name: old}) if old is not ABSENT else namespace.pop(name)


@contextmanager
def _replaced(kind: type, name: str, method: object) -> Iterator[None]:
    own = vars(kind).get(name)
    type.__setattr__(kind, name, method)
    try:
        yield
    finally:
        type.__setattr__(kind, name, own) if own else type.__delattr__(kind, name)


class _Operations(TorchFunctionMode):
    """What runs inside an op of torch's is that op's affair."""

    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:  # it runs the user's own backward functions
            return func(*args, **kwargs)
        with self._reads.paused():
            name = str(getattr(func, "__name__", "")).partition(".")[0]
            if self._reads.trains and SEEDED.fullmatch(name):
                return func(*args, **kwargs)
            self._reads.samples |= bool(SAMPLERS.fullmatch(name))
            if "dropout" in name:
                given = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
                self._reads.drops |= bool(given.get("p") and given.get("training", given.get("train")))
            elif name == "scaled_dot_product_attention":
                self._reads.drops |= bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
            return func(*args, **kwargs)


class _Spy(dict[Any, Any]):
    """Passes all on to a dict, and notes which keys matter. It holds a copy too, for code in C that asks no method."""

    def __init__(self, real: dict[Any, Any], reads: Reads) -> None:
        super().__init__(real)
        self.real, self._reads = real, reads
        reads.keep(real)

    def _by_key(self, method: str, key: Any, *rest: Any) -> Any:
        self._reads.keys[id(self.real)].add(key)
        value = getattr(self.real, method)(key, *rest)
        return _Spy(value, self._reads) if type(value) is dict else value

    def __getitem__(self, key: Any) -> Any:
        return self._by_key("__getitem__", key)

    def __contains__(self, key: Any) -> Any:
        return self._by_key("__contains__", key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._by_key("get", key, default)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._reads.will_write(self.real)
        self._by_key("__setitem__", key, value)


def _as_a_whole(method: str) -> Any:
    def forward_it(spy: _Spy, *args: Any, **kwargs: Any) -> Any:
        spy._reads.whole.add(id(spy.real))
        if method in ("setdefault", "update"):
            spy._reads.will_write(spy.real)
        return getattr(spy.real, method)(*args, **kwargs)

    return forward_it


for _method in {*vars(dict), "__reduce_ex__"} - {*vars(_Spy), "__new__", "__getattribute__", "__hash__", "fromkeys"}:
    if _method != "__class_getitem__":
        setattr(_Spy, _method, _as_a_whole(_method))

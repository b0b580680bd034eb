"""Turns what a forward read into facts, by walking from the module along the steps that were taken."""

import collections
import dis
import functools
import inspect
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotloop.tasks.capture.rebuild import is_installed_module
from hotloop.tasks.errors import TaskError
from hotloop.tasks.execute import loose_tensors, named_state
from hotloop.tasks.reads.check import ABSENT, Reading, extended_path, global_names, in_library, is_plain, nested_code
from hotloop.tasks.reads.record import Reads

MAX_OBJECTS = 200_000

Step = tuple[str, Any]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_HOOK_OPTIONS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
_NO_EFFECT = {  # on the result of a call without gradients
    *(*_BACKWARD_HOOKS, "_forward_hooks_always_called", "_call_impl", "_compiled_call_impl"),
    *("_non_persistent_buffers_set", "_flat_weights", "_flat_weight_refs", "__class__"),
}
_SEALED = ("logging", "threading", "_thread", "_contextvars", "_io", "triton", "torch._library", "torch._dynamo")
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools._lru_cache_wrapper: ("__wrapped__",),
    slice: ("start", "stop", "step"),
}
_PLACES = ("_parameters", "_buffers", "_modules")
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


@dataclass
class _Names:
    """Those on the lines of one function that ran."""

    globals: set[str]
    cells: set[str]
    attributes: set[str]
    chains: set[tuple[str, str]]  # a name, and an attribute that is taken of it


@dataclass(eq=False)
class _Node:
    value: Any
    description: str
    path: str
    by_key: bool  # a dict that was only reached through spies
    edges: list[tuple[str, Any, "_Node"]]


class Graph:
    def __init__(self, root: object, reads: Reads) -> None:
        self._reads, self._reading = reads, Reading(root)
        self._names = {key: _names_in(reads.code[key], lines) for key, lines in reads.lines.items()}
        users = [names for key, names in self._names.items() if not in_library(reads.namespaces[key].get("__name__"))]
        self.mentioned = {name for names in users for name in names.attributes | names.globals}
        self._attributes = {name for names in users for name in names.attributes}
        self._chains = {chain for names in self._names.values() for chain in names.chains}
        self._state = _state_names(root)
        self._found: dict[object, _Node] = {}
        self._reached: set[int] = set()  # code
        self._nodes = [_Node(root, self._reading.describe_root(), "", False, [])]
        self._found[id(root), False] = self._nodes[0]
        self._grow(0)
        self._add_strays()
        self._add_ties()

    def classes(self) -> set[type]:
        return {type(node.value) for node in self._nodes if _is_instance(node.value)}

    def steps(self) -> set[Step]:
        return {(step, key) for node in self._nodes for step, key, _ in node.edges}

    def asks_for_device(self) -> bool:
        return bool(self.mentioned & {"is_cuda", "is_cpu", "is_meta"}) or ("device", "type") in self._chains

    def has_own_cache(self) -> bool:
        caches = (node.value for node in self._nodes if type(node.value) is functools._lru_cache_wrapper)
        return any(not is_installed_module(cache.__module__) for cache in caches)

    def unreadable(self) -> str:
        """The path of a constant tensor whose values cannot be compared, or ""."""
        edges = ((node, step, target) for node in self._nodes for step, _, target in node.edges)
        return next((node.path for node, step, target in edges if step == "values" and target.value == "unknown"), "")

    def backward_hook(self) -> str:
        """The path of a layer that has one, if the calls were made with gradients, or ""."""
        edges = ((node, key, target) for node in self._nodes for _, key, target in node.edges)
        return next((node.path or "the module" for node, key, to in edges if key in _BACKWARD_HOOKS and to.value), "")

    def changed(self) -> str:
        """The path of something that is no longer as it was found, or "". A new tensor for a buffer is no change."""
        again = Reading(self._nodes[0].value)
        for node in self._nodes:
            for step, key, target in node.edges:
                value = again.follow(node.value, step, key)
                is_buffer = isinstance(node.value, nn.Module) and key in node.value._buffers and value is not None
                if not (is_buffer or node.path.endswith("_buffers") or _is_same(value, target.value, again)):
                    path = node.path if key is None else extended_path(node.path, step, key)
                    return f"{path} (it writes to a tensor from outside)" if step == "values" else path
        return ""

    def facts(self, device: str) -> tuple[str, ...]:
        """Each node as a literal. Nodes that cannot be told apart, as a model's blocks mostly are, become one."""
        labels: dict[_Node, object] = {
            node: node.description.replace("device meta", f"device {device}") for node in self._nodes
        }
        texts, count = dict(labels), 0
        while True:
            numbers: dict[object, int] = {}
            rows = {node: tuple((step, key, labels[to]) for step, key, to in node.edges) for node in self._nodes}
            labels = {node: numbers.setdefault((labels[node], repr(rows[node])), len(numbers)) for node in self._nodes}
            if len(numbers) == count:
                return tuple({labels[node]: repr((texts[node], rows[node])) for node in self._nodes}.values())
            count = len(numbers)

    def _grow(self, start: int) -> None:
        while start < len(self._nodes):
            node = self._nodes[start]
            steps = list(dict.fromkeys(self._steps(node)))
            is_bare = not steps and _is_instance(node.value) and not isinstance(node.value, nn.Module)
            for step, key in [("identity", None)] if is_bare or type(node.value) is object else steps:
                self._link(node, step, key)
            start += 1

    def _link(self, node: _Node, step: str, key: Any) -> _Node:
        value = self._reading.follow(node.value, step, key)
        place = (id(node.value.__globals__), key[0]) if step == "global" else (id(node.value), key)
        spied = place in self._reads.spied or node.by_key
        by_key = spied and type(value) is dict and self._only_keys(value)
        identity = (id(value), by_key, key) if _is_library_module(value) else (id(value), by_key)
        if identity not in self._found:
            if len(self._nodes) == MAX_OBJECTS:
                raise TaskError(f"forward reads more than {MAX_OBJECTS} Python objects, such as {node.path}")
            description, path = self._reading.describe(value), extended_path(node.path, step, key)
            self._nodes.append(self._found.setdefault(identity, _Node(value, description, path, by_key, [])))
        node.edges.append((step, key, self._found[identity]))
        return self._found[identity]

    def _only_keys(self, mapping: dict[Any, Any]) -> bool:
        keys = self._reads.keys.get(id(mapping))
        return bool(keys) and id(mapping) not in self._reads.whole and all(map(is_plain, keys or ()))

    def _add_strays(self) -> None:
        """Code that no step led to, as after an import inside a function, is looked for in its file."""
        root = self._nodes[0]
        for name in sorted(self._reads.environment):
            self._link(root, "environ", name)
        for key in sorted(self._names, key=lambda key: self._reads.code[key].co_qualname):
            code, namespace = self._reads.code[key], self._reads.namespaces[key]
            home, name = namespace.get("__name__") or "", code.co_qualname.partition(".")[0]
            is_foreign = not in_library(home) and not home.startswith(("hotloop_task_", "hotloop."))
            imported = getattr(self._reading.follow(None, "imported", home), "__dict__", None) is namespace
            if key not in self._reached and is_foreign and imported and "<" not in code.co_qualname:
                start = len(self._nodes)
                file = self._link(root, "imported", home)
                self._link(file, "getattr", name)
                self._grow(start)

    def _add_ties(self) -> None:
        """A kernel takes each tensor by its first name, so any other way to it or its layer must still lead there."""
        homes = {id(self._nodes[0].value): ""} | self._state
        for node in (node for node in self._nodes if isinstance(node.value, nn.Module) and id(node.value) in homes):
            homes |= {id(vars(node.value)[place]): homes[id(node.value)] for place in _PLACES}
        tied = {}
        for node in self._nodes:
            for step, key, target in (edge for edge in node.edges if id(edge[2].value) in self._state):
                home = homes.get(id(node.value))
                name = list(node.value)[key] if step == "item" and home is not None else key
                if home is None or f"{home}.{name}".lstrip(".") != self._state[id(target.value)]:
                    tied[target] = self._state[id(target.value)]
        for target, name in tied.items():
            self._link(target, "same_as", name)

    def _steps(self, node: _Node) -> Iterator[Step]:
        value, kind = node.value, type(node.value)
        if is_plain(value):
            return
        if str(kind.__module__).startswith(_SEALED):  # an op of the user's goes by its name, and Triton's by its code
            yield from (("getattr", name) for name in ("_qualname", "fn") if hasattr(value, name))
            return
        if node.by_key:
            for key in sorted(self._reads.keys[id(value)], key=repr):
                yield ("key", key) if _is_literal(key) else ("spelled_key", self._reading.describe(key))
        elif issubclass(kind, _CONTAINERS):
            yield "contents_of", None
            if not issubclass(kind, set | frozenset):
                yield from (("item", at) for at, item in enumerate(self._reading.watch(value)) if not is_plain(item))
        if issubclass(kind, torch.Tensor):
            yield "layout" if id(value) in self._state else "values", None
            yield from (("getattr", name) for name in sorted(self._attributes & vars(value).keys()))
        elif kind is types.FunctionType:
            yield from self._function_steps(value)
        elif kind in _PARTS:
            yield from (("getattr", name) for name in _PARTS[kind])
        elif kind is types.BuiltinFunctionType:
            yield from [("getattr", "__self__")] * isinstance(value.__self__, (*_CONTAINERS, torch.Tensor))
        elif _is_library_module(value):
            yield from self._library_steps(value, node.path.rpartition(".")[2])
        elif issubclass(kind, types.ModuleType | types.SimpleNamespace):
            whole = issubclass(kind, types.SimpleNamespace) and self.mentioned & {"vars", "__dict__", "attrgetter"}
            yield from (("getattr", name) for name in (sorted(vars(value)) if whole else self._guessed(value)))
        elif issubclass(kind, type):
            yield from () if in_library(value.__module__) else self._class_steps(value, set())
        elif _is_instance(value):
            yield from self._instance_steps(value)
        elif kind is weakref.ref:
            yield "referent", None
        elif not issubclass(kind, _CONTAINERS):
            yield "state", None

    def _function_steps(self, function: types.FunctionType) -> Iterator[Step]:
        code, namespace = function.__code__, function.__globals__
        ran = [self._names[id(each)] for each in nested_code(code) if id(each) in self._names]
        self._reached.update(map(id, nested_code(code)))
        read = sorted({name for names in ran for name in names.globals} & namespace.keys())
        if in_library(namespace.get("__name__")):
            yield from (("global", (name, 0)) for name in read if name in ("F", "torch"))
            yield from [("getattr", "__wrapped__")] * (not in_library(function.__module__))
        elif ran:
            guarded = (name for name in read if not self._is_registry(namespace, name))
            yield from (("global", (name, global_names(code).index(name))) for name in guarded)
            cells = {name for names in ran for name in names.cells} - {"__class__"}
            yield from (("cell", name) for name in code.co_freevars if name in cells)
            yield from (("getattr", name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))
            yield from (("getattr", name) for name in self._guessed(function))

    def _is_registry(self, namespace: dict[str, Any], name: str) -> bool:
        """An installed package's private list of what it has seen differs from process to process."""
        value = namespace[name]
        is_whole = isinstance(value, dict | set | list) and not (type(value) is dict and self._only_keys(value))
        return is_whole and name.startswith("_") and is_installed_module(namespace.get("__name__") or "")

    def _library_steps(self, module: types.ModuleType, name: str) -> Iterator[Step]:
        """Only to see a function of torch's replaced. Tracing itself replaces those of `math`."""
        for attribute in sorted(last for first, last in self._chains if first == name and last[0] != "_"):
            value = vars(module).get(attribute)
            is_code = callable(value) or isinstance(value, types.ModuleType)
            if module.__name__.startswith("torch") and is_code and attribute not in ("ops", "backends", "compiler"):
                yield "getattr", attribute

    def _guessed(self, owner: object) -> list[str]:
        """The attributes that may have been read of an object that could not be watched."""
        slots = (name for kind in type(owner).__mro__ for name in vars(kind) if _is_field(kind, name))
        held = {*getattr(owner, "__dict__", ()), *slots} & self._attributes
        names = held | self._reads.attributes.get(id(owner), set())
        return sorted(name for name in names if not name.startswith("__"))

    def _instance_steps(self, owner: object) -> Iterator[Step]:
        kind = type(owner)
        read = self._reads.attributes.get(id(owner), set()) if kind in self._reads.classes else self._guessed(owner)
        names = {name for name in read if name not in _NO_EFFECT and (id(owner), name) not in self._reads.derived}
        if isinstance(owner, nn.Module) and "forward" in names:
            yield "inherited", ("__call__", 0)
            names.update(_HOOKS, (name for name in _HOOK_OPTIONS if getattr(owner, name)))
            names.update(_BACKWARD_HOOKS if self._reads.trains else ())
        if id(owner) in self._reads.rates:
            yield "dropout", self._reads.rates[id(owner)]
        redirects = isinstance(kind.__getattribute__, types.FunctionType) and hasattr(owner, "__dict__")
        for name in sorted(names):
            if name in _HOOKS + _BACKWARD_HOOKS + _HOOK_OPTIONS:
                yield "hooks", name
            elif name == "__dict__" or _is_field(kind, name):
                yield "getattr", name
            elif redirects and not _is_code(kind, name):
                yield "redirected", name
            else:
                yield "attribute", name
        yield from self._class_steps(kind, names)

    def _class_steps(self, kind: type, seen: set[str]) -> Iterator[Step]:
        """To what was not asked of an instance: operators, calls through super(), and reads of the class itself."""
        depths: dict[str, int] = collections.defaultdict(int)
        for parent in (each for each in kind.__mro__ if each not in (nn.Module, object)):
            for name, member in vars(parent).items():
                depth, depths[name] = depths[name], depths[name] + 1
                if (code := _code_of(member)) is not None:
                    matters = id(code) in self._reads.code
                else:
                    is_data = not hasattr(type(member), "__get__") and not in_library(parent.__module__)
                    asked = name in self._attributes or name in self._reads.attributes.get(id(kind), ())
                    matters = is_data and asked and not depth and not name.startswith("__")
                if matters and (depth or name not in seen):
                    yield "inherited", (name, depth)


def _names_in(code: types.CodeType, lines: set[int]) -> _Names:
    names, previous = _Names(set(), set(), set(), set()), ""
    for each in dis.get_instructions(code):
        if each.opname == "EXTENDED_ARG" or not each.positions or each.positions.lineno not in lines:
            continue
        if each.opname.endswith("_GLOBAL"):
            names.globals.add(each.argval)
        elif each.opname.endswith("_DEREF"):
            names.cells.add(each.argval)
        elif each.opname.endswith(("_ATTR", "_METHOD")) or each.opname == "IMPORT_FROM":
            names.attributes.add(each.argval)
            names.chains.add((previous, each.argval))
        previous = each.argval if isinstance(each.argval, str) else ""
    return names


def _code_of(member: Any) -> types.CodeType | None:
    while type(member) in _PARTS and type(member) is not slice:
        member = getattr(member, _PARTS[type(member)][0])
    if not isinstance(member, types.FunctionType):
        return None
    return getattr(inspect.unwrap(member), "__code__", member.__code__)  # one decorator's code serves many methods


def _definition(kind: type, name: str) -> object:
    return next((vars(parent)[name] for parent in kind.__mro__ if name in vars(parent)), None)


def _is_code(kind: type, name: str) -> bool:
    return hasattr(type(_definition(kind, name)), "__get__")


def _is_field(kind: type, name: str) -> bool:
    return isinstance(_definition(kind, name), types.MemberDescriptorType)


def _is_instance(value: object) -> bool:
    """Of a class that is written in Python, and whose attributes say what it is."""
    kind = type(value)
    special = (type, torch.Tensor, types.ModuleType, types.SimpleNamespace, torch._ops.OperatorBase, *_PARTS)
    if is_plain(value) or issubclass(kind, (*special, torch._ops.OpOverloadPacket, torch.ScriptFunction)):
        return False
    has_attributes = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    return has_attributes and not kind.__flags__ & (1 << 8) and not str(kind.__module__).startswith(_SEALED)


def _is_library_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) and in_library(value.__name__)


def _is_literal(key: object) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else key is None or type(key) in (str, int, bool)


def _is_same(new: Any, old: Any, reading: Reading) -> bool:
    if type(new) is type(old) and type(new) in (tuple, list) and new is not old:
        return len(new) == len(old) and all(_is_same(*pair, reading) for pair in zip(new, old, strict=True))
    if is_plain(old) and old is not ABSENT:
        return reading.describe(new) == reading.describe(old)
    return new is old or (type(new) is types.MethodType and new == old)


def _state_names(root: object) -> dict[int, str]:
    """The first name of each layer, and of each tensor that a kernel may take as an argument."""
    if not isinstance(root, nn.Module):
        return {}
    named = [*list(root.named_modules())[1:], *named_state(root).items(), *loose_tensors(root).items()]
    return {id(each): name for name, each in reversed(named)}

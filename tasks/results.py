"""What a forward returns: its tensors and numbers, its types and nesting, and Python that makes it again.

One rule covers named tuples, dataclasses and any other object: it is its class, its items if it is a tuple, a list or a
dict, and its attributes. Whatever cannot be made again from those raises TaskError.
"""

import enum
import inspect
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.tasks.capture import rebuild
from hotloop.tasks.capture.rebuild import RESULT_BASES, ClassKey, class_home, is_installed_module, plain_class_name
from hotloop.tasks.errors import TaskError
from hotloop.tasks.formats.syntax import tuple_of

MAX_DEPTH = 32
MAX_VALUES = 100_000

_NUMBERS = (bool, int, float, complex)
_SYMBOLS = {torch.SymBool: "bool", torch.SymInt: "int", torch.SymFloat: "float"}
_CONSTANTS = (type(None), str, bytes, torch.dtype, torch.layout, torch.memory_format)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def leaves(result: Any) -> list[Any]:
    """The tensors and numbers, in order. An object that is held twice counts once."""
    return [value for value in _values(_Reader().read(result)) if isinstance(value, (Tensor, *_NUMBERS, *_SYMBOLS))]


def traced_leaves(result: Any) -> list[Any]:
    """Those of a result's leaves that a graph computes."""
    return [leaf for leaf in leaves(result) if not isinstance(leaf, int | float | complex)]


def outline(result: Any) -> str:
    """Types, nesting and all values but the leaves. Classes go by name, so a file's copy of one is the same."""
    return _outline(_Reader().read(result), {})


def spell(result: Any, tensor: Callable[[Tensor], str], symbol: Callable[[Any], str] | None = None) -> str:
    """Python that makes the result again, inside a module's forward. It may name `torch`, `self`, and what `helpers`
    defines. `tensor` is called for each tensor of `leaves`, in order, and `symbol` for each symbolic number."""
    tree = _Reader().read(result)
    tensors = [(value, tensor(value)) for value in _values(tree) if isinstance(value, Tensor)]
    return _Speller(tensors, symbol).spell(tree)


def helpers(expression: str) -> str:
    """The source of the imports and definitions that a spelled result needs beside `torch`, or ""."""
    return _helpers() if re.search(r"\bresult_class\(", expression) else ""


@cache
def _helpers() -> str:
    return inspect.getsource(rebuild).partition("\n\n")[2]  # without the docstring


@dataclass(eq=False)
class _Nest:
    kind: type
    base: str
    items: dict[Any, Any] = field(default_factory=dict)  # a sequence's go by position
    attributes: dict[str, Any] = field(default_factory=dict)
    mirrored: tuple[str, ...] = ()  # attributes that are the items of the same names
    is_shared: bool = False


@dataclass(frozen=True)
class _Again:
    nest: _Nest


class _Reader:
    def __init__(self) -> None:
        self._objects: dict[int, _Nest] = {}
        self._open: list[int] = []
        self._count = 0

    def read(self, value: Any) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise TaskError(f"forward returns more than {MAX_VALUES} values")
        if isinstance(value, Tensor | torch.device) or type(value) in _SYMBOLS or _is_constant(value):
            return value
        if id(value) in self._open:
            raise TaskError(f"forward returns a {type(value).__name__} that holds itself")
        if len(self._open) == MAX_DEPTH:
            raise TaskError(f"forward's result is nested more than {MAX_DEPTH} deep")
        if known := self._objects.get(id(value)):
            known.is_shared = True
            return _Again(known)
        self._open.append(id(value))
        nest = self._read_nest(value)
        self._open.pop()
        if nest.base != "tuple" and nest.kind not in (list, dict):
            self._objects[id(value)] = nest
        return nest

    def _read_nest(self, value: Any) -> _Nest:
        kind = type(value)
        base = None if kind is object or isinstance(value, nn.Module) else _base_of(kind)
        if base is None:
            advice = "return tensors, numbers and text, in tuples, lists, dicts or plain objects"
            raise TaskError(f"forward returns a {kind.__name__}, which cannot be made again; {advice}")
        items: dict[Any, Any] = {}
        if isinstance(value, dict):
            items = dict(RESULT_BASES[base].items(value))
            if odd := [key for key in items if not _is_key(key)]:
                raise TaskError(f"forward returns a dict with a {type(odd[0]).__name__} as a key; use text or numbers")
        elif isinstance(value, tuple | list):
            items = dict(enumerate(RESULT_BASES[base].__iter__(value)))
        attributes = {} if _is_torch_tuple(kind) else _attributes(value)
        mirrored = tuple(name for name in items if name in attributes and attributes[name] is items[name])
        inner = {key: self.read(item) for key, item in items.items()}
        own = {name: self.read(item) for name, item in attributes.items() if name not in mirrored}
        return _Nest(kind, base, inner, own, mirrored)


def _is_constant(value: Any) -> bool:
    if isinstance(value, enum.Enum):
        return value.name in type(value).__members__
    return type(value) in (*_NUMBERS, *_CONSTANTS) or (isinstance(value, type) and _base_of(value) is not None)


def _is_key(key: Any) -> bool:
    return all(map(_is_constant, key)) if type(key) is tuple else _is_constant(key)


def _is_torch_tuple(kind: type) -> bool:
    return kind is torch.Size or kind.__module__ == "torch.return_types"


def _base_of(kind: type) -> str | None:
    """The built-in class that holds an object's data. None for any other class written in C, whose data is hidden."""
    if _is_torch_tuple(kind):
        return "tuple"
    for parent in kind.__mro__:
        if parent in RESULT_BASES.values():
            return parent.__name__
        in_python = parent.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        adds_data = parent.__basicsize__ > object.__basicsize__ and parent.__module__ != "typing"
        if adds_data and (not in_python or isinstance(vars(parent).get("__new__"), BuiltinFunctionType)):
            return None
    return None


def _attributes(value: Any) -> dict[str, Any]:
    slotted = (vars(parent) for parent in reversed(type(value).__mro__) if "__slots__" in vars(parent))
    slots = [name for members in slotted for name, each in members.items() if isinstance(each, MemberDescriptorType)]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def _values(tree: Any) -> Iterator[Any]:
    if isinstance(tree, _Nest):
        for part in (*tree.items.values(), *tree.attributes.values()):
            yield from _values(part)
    else:
        yield tree


def _name(kind: type) -> str:
    is_torchs = kind.__module__ == "torch.return_types"
    return f"torch.return_types.{kind.__name__}" if is_torchs else plain_class_name(kind.__name__)


def _outline(tree: Any, numbered: dict[_Nest, int]) -> str:
    if isinstance(tree, _Again):
        return f"#{numbered[tree.nest]}"
    if not isinstance(tree, _Nest):
        if isinstance(tree, Tensor):
            return "Tensor"
        if type(tree) in (*_NUMBERS, *_SYMBOLS):
            return _SYMBOLS.get(type(tree), type(tree).__name__)
        return f"device({tree.type})" if isinstance(tree, torch.device) else _outline_constant(tree)
    label = f"#{numbered.setdefault(tree, len(numbered) + 1)}=" if tree.is_shared else ""
    if tree.base in ("dict", "OrderedDict"):
        heads = [f"{_outline_constant(key)}: " for key in tree.items]
    else:
        names = getattr(tree.kind, "_fields", ())
        heads = [f"{names[place]}=" if place < len(names) else "" for place in tree.items]
    heads += [f"{name}=" for name in tree.attributes]
    values = (*tree.items.values(), *tree.attributes.values())
    parts = ", ".join(head + _outline(value, numbered) for head, value in zip(heads, values, strict=True))
    plain: dict[type, str] = {tuple: f"({parts}{',' * (len(values) == 1)})", list: f"[{parts}]", dict: f"{{{parts}}}"}
    return plain.get(tree.kind, f"{label}{_name(tree.kind)}({parts})")


def _outline_constant(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{plain_class_name(type(value).__name__)}.{value.name}"
    if type(value) is tuple:
        return f"({', '.join(map(_outline_constant, value))},)"
    return f"class {_name(value)}" if isinstance(value, type) else repr(value)


class _Speller:
    def __init__(self, tensors: list[tuple[Tensor, str]], symbol: Callable[[Any], str] | None) -> None:
        self._tensors = (text for _, text in tensors)
        self._devices = {tensor.device: f"{text}.device" for tensor, text in reversed(tensors)}
        self._symbol = symbol
        self._shared: dict[_Nest, str] = {}

    def spell(self, tree: Any) -> str:
        if isinstance(tree, _Again):
            return self._shared[tree.nest]
        if isinstance(tree, _Nest) and tree.is_shared:
            return f"({self._shared.setdefault(tree, f'held_twice_{len(self._shared)}')} := {self._nest(tree)})"
        if isinstance(tree, _Nest):
            return self._nest(tree)
        if isinstance(tree, Tensor):
            return next(self._tensors)
        if isinstance(tree, torch.device):  # a trace may be made on another device than it runs on
            return self._devices.get(tree, f"torch.device({str(tree)!r})")
        if type(tree) in _SYMBOLS:
            if self._symbol is None:
                raise TaskError("forward returns a number that depends on its tensors' values or varying sizes")
            return self._symbol(tree)
        return constant(tree)

    def _nest(self, nest: _Nest) -> str:
        parts = [self.spell(item) for item in nest.items.values()]
        if nest.base in ("dict", "OrderedDict"):
            items = _dict(nest.items, parts)
        else:
            items = f"[{', '.join(parts)}]" if nest.base == "list" else tuple_of(parts)
        if nest.kind in (tuple, list, dict):
            return items
        if _is_torch_tuple(nest.kind):
            return f"{'torch.Size' if nest.kind is torch.Size else _name(nest.kind)}({items})"
        attributes = _dict(nest.attributes, [self.spell(value) for value in nest.attributes.values()])
        mirrored = f", {nest.mirrored!r}" if nest.mirrored else ""
        return f"result_object({_class(nest.kind)}, {nest.base!r}, {items}, {attributes}{mirrored})"


def constant(value: Any) -> str:
    """Python for a number, a text, a dtype or the like."""
    if isinstance(value, enum.Enum):
        return f"getattr({_class(type(value))}, {value.name!r})"
    if isinstance(value, type):
        return _class(value)
    if type(value) is tuple:
        return tuple_of([constant(item) for item in value])
    if isinstance(value, complex):
        return f"complex({constant(value.real)}, {constant(value.imag)})"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _dict(keys: dict[Any, Any], parts: list[str]) -> str:
    return "{" + ", ".join(f"{constant(key)}: {part}" for key, part in zip(keys, parts, strict=True)) + "}"


def _class(kind: type) -> str:
    key = class_key(kind)
    return f"result_class({key!r})" if key[4] else f"result_class({key!r}, self)"


def class_key(kind: Any) -> ClassKey:
    if "stands_in" in vars(kind):
        return kind.stands_in
    fields: tuple[str, ...] | None
    if issubclass(kind, enum.Enum):
        base, fields = "Enum", tuple(kind.__members__)
    else:
        base, fields = str(_base_of(kind)), getattr(kind, "_fields", None) if issubclass(kind, tuple) else None
    module = class_home(kind)
    return module, plain_class_name(kind.__qualname__), base, fields, is_installed_module(module)

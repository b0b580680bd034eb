"""Checks that a module still has what its trace read. Exported kernels carry a copy of this file.

The facts are a graph. A node describes an object, and each of its edges names a step that leads to another object.
"""

import builtins
import collections
import ctypes
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import os
import re
import sys
import types
import typing

import torch
from torch.utils._python_dispatch import _disable_current_modes

Facts = typing.Sequence[tuple[str, tuple[tuple[str, typing.Any, int], ...]]]
ABSENT = object()
LIBRARIES = frozenset({"torch", "triton", "numpy", *sys.stdlib_module_names})
COMPARED_ELEMENTS = 4096  # a constant of this size in host memory is read at every call; others go by their version


def in_library(home: object) -> bool:
    """Such code goes by its name. Any other goes by its instructions."""
    return str(home).partition(".")[0] in LIBRARIES


def short_digest(data: typing.Any) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else repr(data).encode()).hexdigest()[:12]


def nested_code(code: types.CodeType) -> typing.Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        yield from nested_code(inner) if isinstance(inner, types.CodeType) else ()


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """In the order of the source. Facts go by place here, since a task and a kernel's file rename some globals."""
    uses = [each for inner in nested_code(code) for each in dis.get_instructions(inner) if "_GLOBAL" in each.opname]
    uses.sort(key=lambda each: [part or 0 for part in (each.positions or (0, 0, 0))[::2]])
    return tuple(dict.fromkeys(each.argval for each in uses))


@functools.lru_cache(maxsize=4096)
def code_digest(code: types.CodeType, outer: types.CodeType | None = None) -> str:
    """Leaves out lines, docstrings, the names of globals, and what differs between a file and a notebook's cell."""
    idle = ("NOP", "PUSH_NULL", "EXTENDED_ARG")
    kept = [each for each in dis.get_instructions(code) if each.opname not in idle]

    def operand(instruction: dis.Instruction) -> object:
        if instruction.opcode in dis.hasjrel:
            return sum(each.offset < instruction.argval for each in kept)
        if "_GLOBAL" in instruction.opname and not hasattr(builtins, instruction.argval):
            return global_names(outer or code).index(instruction.argval)
        value = code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else instruction.argval
        if isinstance(value, types.CodeType):
            return code_digest(value, outer or code)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_argcount, starred
    return short_digest((parameters, [(each.opname.replace("METHOD", "ATTR"), operand(each)) for each in kept]))


def functions_in(code: types.CodeType) -> typing.Iterator[types.CodeType]:
    """In the order of the source, and the same under any version of Python."""
    for inner in nested_code(code):
        named = inner.co_name == "<lambda>" or (inner.co_name.isidentifier() and inner.co_name != "__annotate__")
        if named and inner.co_flags & inspect.CO_OPTIMIZED:
            yield inner


@functools.lru_cache(maxsize=64)
def compiled_conditions(conditions: str) -> types.CodeType:
    return eval(f"lambda: {conditions}", {}).__code__


def is_plain(value: object) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_plain, typing.cast(tuple[object, ...], value)))
    kinds = (str, bytes, numbers.Number, enum.Enum, range, torch.dtype, torch.device, torch.layout, torch.memory_format)
    return value is None or value is ABSENT or value is ... or issubclass(type(value), kinds)


class Reading:
    """Follows steps and remembers each place that it looked in."""

    def __init__(self, root: object, copies: dict[str, str] | None = None) -> None:
        """A kernel's file has a copy of the original's code. `copies` maps its digests to the original's."""
        self.root, self._copies = root, copies or {}
        self.checked_elsewhere: set[int] = set()  # the ids of tensors whose layouts the caller checks
        self._pinned: set[tuple[object, ...]] = set()
        self._contents: dict[int, list[object]] = {}
        self._identities: dict[int, int] = {}
        self._conditions: list[str] = []
        self._objects: dict[str, object] = {}  # that the conditions name

    def quick_check(self) -> typing.Callable[[], bool]:
        """Whether all that was read so far would read the same, as one expression, since it runs at every call."""
        code = compiled_conditions(" and ".join(self._conditions) or "True")
        return types.FunctionType(code.replace(), self._objects | {"ABSENT": ABSENT, "is_": operator.is_})

    def difference(self, facts: Facts, start: int = 0) -> str:
        """The first fact that does not hold, in words, or ""."""
        if (found := self.describe_root()) != facts[start][0]:
            return mismatch_in_words("the original", self.root, found, facts[start][0])
        queue, seen = collections.deque([(start, self.root, "")]), {(start, id(self.root)): self.root}
        while queue:
            node, owner, path = queue.popleft()
            for step, key, target in facts[node][1]:
                value, (expected, edges) = self.follow(owner, step, key), facts[target]
                found = expected if value is self.root and target == start else self.describe(value)
                if found != expected:
                    return mismatch_in_words(extended_path(path, step, key), value, found, expected)
                if edges and (target, id(value)) not in seen:
                    seen[target, id(value)] = value
                    queue.append((target, value, extended_path(path, step, key)))
        return ""

    def describe_root(self) -> str:
        """A subclass that overrides nothing that ran is as good as its parent."""
        return "module" if isinstance(self.root, torch.nn.Module) else self.describe(self.root)

    def describe(self, value: typing.Any) -> str:
        kind = type(value)
        if is_plain(value):
            text = self._spell(value)
            return text if len(text) <= 80 else f"{text[:60]}... {short_digest(text)}"
        if issubclass(kind, torch.Tensor):
            return "a lazy tensor" if torch.nn.parameter.is_lazy(value) else "a tensor"
        if kind is types.FunctionType and not in_library(value.__globals__.get("__name__")):
            digest = code_digest(self._getattr(value, "__code__"))
            return f"code {self._copies.get(digest, digest)}"
        if kind is types.FunctionType and not in_library(value.__module__):  # a library's decorator
            return f"{value.__code__.co_name} of {value.__globals__['__name__'].partition('.')[0]}"
        if kind in (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType):
            name = value.__qualname__.removeprefix("_VariableFunctionsClass.")
            home = str(getattr(value, "__module__", None) or "torch").partition(".")[0]
            return f"{value.__name__ if '<locals>' in name else name} of {home}"
        if issubclass(kind, types.ModuleType) and in_library(value.__name__):
            return f"module {value.__name__}"
        if issubclass(kind, (types.ModuleType, types.SimpleNamespace)):  # a task holds a file beside it as the latter
            return "a namespace"
        if issubclass(kind, type):
            return f"class {self._class_name(value)}"
        return self._class_name(self._class_of(value))

    def follow(self, owner: object, step: str, key: object) -> typing.Any:
        return getattr(self, f"_{step}")(owner, key)

    def member(self, name: str) -> typing.Any:
        """A layer or a tensor, by its dotted name."""
        return functools.reduce(self._attribute, name.split("."), self.root)

    def watch(self, container: typing.Any) -> list[object]:
        """Its items, or a dict's values."""
        if id(container) not in self._contents:
            is_dict = isinstance(container, dict)
            ordered = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
            views: list[typing.Any] = [ordered.keys(container), ordered.values(container)] if is_dict else [container]
            self._contents[id(container)] = list(views[-1])
            if not isinstance(container, tuple | frozenset):
                self._require("len({}) == {}", views[0], len(views[0]))
                for view in filter(len, views):
                    self._require("all(map(is_, {}, {}))", view, list(view))
        return self._contents[id(container)]

    def _require(self, condition: str, *objects: object) -> None:
        names = {f"o{len(self._objects) + place}": each for place, each in enumerate(objects)}
        self._conditions.append(condition.format(*names))
        self._objects |= names

    def _is_new(self, *pin: object) -> bool:
        known = pin in self._pinned
        self._pinned.add(pin)
        return not known

    def _probe(self, read: typing.Callable[[], object]) -> object:
        self._require("{}() == {}", read, value := read())
        return value

    def _spell(self, value: typing.Any) -> str:
        if type(value) in (tuple, frozenset):
            items = [*map(self._spell, value)]
            return f"({', '.join(items)})" if type(value) is tuple else f"{{{', '.join(sorted(items))}}}"
        if isinstance(value, enum.Enum):
            return f"{self._class_name(type(value))}.{value.name} {self.describe(value.value)}"
        if isinstance(value, torch.device):
            return f"device {value.type}"
        return "nothing" if value is ABSENT else repr(value)

    def _class_name(self, kind: type) -> str:
        """Without the prefix that it may have got in a task or a kernel's file."""
        name = re.sub(r"^(original_|[a-z]\w*_(?=[A-Z]))", "", kind.__name__).rstrip("_")
        return f"{name} of torch" if str(kind.__module__).partition(".")[0] == "torch" else name

    def _class_of(self, value: object) -> typing.Any:
        if isinstance(value, torch.nn.Module) or not in_library(type(value).__module__):
            self._getattr(value, "__class__")
        return type(value)

    def _definitions(self, owner: object, name: str) -> list[object]:
        """Along the owner's classes, without what every module inherits."""
        found = []
        for kind in (owner if isinstance(owner, type) else self._class_of(owner)).__mro__:
            if kind is torch.nn.Module or kind is object:
                continue
            if self._is_new(id(kind)):
                self._require("len({}) == {}", vars(kind), len(vars(kind)))
            if name in vars(kind):
                found.append(vars(kind)[name])
                if self._is_new("member", id(kind), name):
                    self._require("{}.get({}) is {}", vars(kind), name, found[-1])
        return found

    # The steps.

    def _attribute(self, owner: typing.Any, name: str) -> object:
        """As Python finds it, but with no code run: a property is its function, whose own reads are facts too."""
        found = next(iter(self._definitions(owner, name)), ABSENT)
        if isinstance(found, property):
            return found
        own = self._getattr(owner, "__dict__")
        if (value := self._key(own, name)) is not ABSENT:
            return value
        if found is ABSENT and isinstance(owner, torch.nn.Module):
            places = ("_parameters", "_buffers", "_modules")
            for place in [each for each in places if name in own[each]] or places:
                if (found := self._key(self._key(own, place), name)) is not ABSENT:
                    break
        return found

    def _inherited(self, owner: object, key: tuple[str, int]) -> object:
        return next(iter(self._definitions(owner, key[0])[key[1] :]), ABSENT)

    def _getattr(self, owner: object, name: str) -> typing.Any:
        value = getattr(owner, name, ABSENT)
        if self._is_new("attribute", id(owner), name):
            if value is not ABSENT and name in ("__class__", "__dict__", "__code__", "cell_contents"):
                self._require(f"{{}}.{name} is {{}}", owner, value)
            else:
                self._require("getattr({}, {}, ABSENT) is {}", owner, name, value)
        return value

    def _redirected(self, owner: object, name: str) -> object:
        """The class has a `__getattribute__` of its own, which is too slow to ask at every call."""
        self._definitions(owner, name)
        self.watch(self._getattr(owner, "__dict__"))
        return getattr(owner, name, ABSENT)

    def _global(self, function: types.FunctionType, key: tuple[str, int]) -> object:
        name = key[0] if in_library(function.__globals__.get("__name__")) else global_names(function.__code__)[key[1]]
        return self._key(function.__globals__, name)

    def _cell(self, function: types.FunctionType, name: str) -> object:
        cell = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(name)
        return ABSENT if cell is None or cell == types.CellType() else self._getattr(cell, "cell_contents")

    def _imported(self, _: object, name: str) -> object:
        return self._key(sys.modules, name)

    def _environ(self, _: object, name: str) -> str:
        return short_digest(self._probe(functools.partial(os.environ.get, name)))  # it may be a secret

    def _hooks(self, module: torch.nn.Module, name: str) -> tuple[object, ...]:
        return tuple(self.watch(self._key(vars(module), name)))

    def _dropout(self, layer: torch.nn.Module, rate: str) -> bool:
        return bool(self._attribute(layer, "training") and self._attribute(layer, rate))

    def _key(self, mapping: typing.Any, key: object) -> typing.Any:
        value = dict.get(mapping, key, ABSENT) if isinstance(mapping, dict) else ABSENT
        if isinstance(mapping, dict) and self._is_new("key", id(mapping), key):
            if value is ABSENT:
                self._require("{} not in {}", key, mapping)
            else:
                self._require("{}.get({}, ABSENT) is {}", mapping, key, value)
        return value

    def _spelled_key(self, mapping: dict[object, object], text: str) -> object:
        """For a key that has no literal, such as a device."""
        items = zip(mapping, self.watch(mapping), strict=True)
        return next((value for key, value in items if self.describe(key) == text), ABSENT)

    def _identity(self, value: object, _: None) -> int:
        """Tells objects apart of which nothing is read, such as sentinels."""
        return self._identities.setdefault(id(value), len(self._identities))

    def _contents_of(self, container: typing.Any, _: None) -> str:
        items = [self._spell(each) if is_plain(each) else "..." for each in self.watch(container)]
        if isinstance(container, dict):
            items = [f"{self.describe(key)}: {item}" for key, item in zip(container, items, strict=True)]
        elif isinstance(container, set | frozenset):
            items = sorted(map(self.describe, container))
        return ", ".join(items)

    def _item(self, container: typing.Any, place: int) -> object:
        return self.watch(container)[place]

    def _referent(self, reference: typing.Callable[[], object], _: None) -> object:
        self._probe(lambda: id(reference()))
        return reference()

    def _state(self, value: typing.Any, _: None) -> object:
        """Of an object whose data Python cannot see."""

        def read() -> str:
            if hasattr(value, "tobytes"):
                return f"{getattr(value, 'dtype', '')} {getattr(value, 'shape', '')} {short_digest(value.tobytes())}"
            return re.sub(r" at 0x\w+", "", getattr(value, "code", None) or repr(value))

        return read() if callable(value) else self._probe(read)

    def _same_as(self, value: object, name: str) -> bool:
        return value is self.member(name)

    def _layout(self, tensor: torch.Tensor, _: None) -> str:
        if id(tensor) not in self.checked_elsewhere:
            self._probe(lambda: (tensor.dtype, tensor.shape))
        return f"dtype {tensor.dtype}, shape {tuple(tensor.shape)}"

    def _values(self, tensor: torch.Tensor, _: None) -> str:
        """Of a tensor that is neither an input nor part of the module, and so is a constant to the kernel."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            return "unknown"

        def memory(dense: torch.Tensor) -> bytes:
            return ctypes.string_at(dense.data_ptr(), dense.nbytes)

        def read() -> object:
            readable = tensor.is_cpu and tensor.numel() <= COMPARED_ELEMENTS and tensor.is_contiguous()
            change = memory(tensor) if readable else tensor.is_inference() or tensor._version
            return change, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad

        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self._probe(read)
            digest = short_digest(memory(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()))
        return f"{tensor.dtype} {tuple(tensor.shape)} {digest}{', with a gradient' * tensor.requires_grad}"


def extended_path(path: str, step: str, key: typing.Any) -> str:
    if step in ("key", "spelled_key", "item"):
        return f"{path}[{key!r}]"
    if step == "same_as":
        return f"{path} tied to {key}"
    name = key[0] if step in ("inherited", "global") else step if key is None or step == "dropout" else key
    return path if step == "contents_of" else f"{path}.{name}".removeprefix(".")


def mismatch_in_words(path: str, value: object, found: str, expected: str) -> str:
    owner, _, last = path.rpartition(".")
    if last == "training" and isinstance(value, bool):
        return f"{owner or 'the module'} is in {'train' if value else 'eval'} mode"
    if last == "dropout" and value is True:
        return f"{owner or 'the module'} applies dropout (use .eval())"
    if re.match(r"_(for|back)ward_(pre_)?hooks", last):
        return f"{owner or 'the module'} has other hooks than when it was traced"
    if found.startswith("code ") or expected.startswith("code "):
        return f"{path} is not the code that was traced, or this is another version of Python"
    return f"the module does not have {path}{'=' if is_plain(value) else ':'}{expected}, but {found}"

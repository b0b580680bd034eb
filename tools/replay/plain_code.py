"""Reads a function's bytecode, to tell whether it can do nothing but call torch's ops on what it is given."""

import builtins
import dis
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.tools.replay.hooks import originals

_CONSTANTS = (NoneType, EllipsisType, bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
_BUILTINS: list[Any] = [abs, bool, divmod, enumerate, float, int, len, list, max, min, pow, range, reversed, round]
_BUILTINS += [slice, sum, tuple, zip, ValueError, TypeError, RuntimeError]
_OF_OPS = (
    math,
    torch._C._VariableFunctions,
    *(getattr(torch._C, name) for name in ("_nn", "_linalg", "_fft", "_special")),
)
_ATTRIBUTES = {name for name in (*dir(Tensor), *dir(list)) if name[0] != "_"} - {
    "as_subclass",
    "untyped_storage",
    "grad",
}
_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_NAME", "PUSH_EXC_INFO"}
_EFFECTS |= {"LOAD_BUILD_CLASS", "LOAD_SUPER_ATTR"}
_SIZES = {"shape", "size", "len", "numel", "nelement", "nbytes", "stride", "is_contiguous"}


class NotPlain(Exception):
    """What the code does may depend on something that is not followed here."""


@dataclass
class Reads:
    """All that a function's course depends on, beside its arguments."""

    getters: list[Callable[[], Any]] = field(default_factory=list)
    asks_sizes: bool = False
    functions: dict[FunctionType, CodeType] = field(default_factory=dict)

    def values(self) -> list[Any]:
        return [get() for get in self.getters]

    def follow(self, function: Any) -> None:
        function = originals.get(function, function) if type(function) is FunctionType else function
        if type(function) is not FunctionType:
            raise NotPlain
        if function in self.functions:
            return
        self.functions[function] = function.__code__
        self.getters.append(lambda: id(function.__code__))
        self._read(lambda: (function.__defaults__, tuple((function.__kwdefaults__ or {}).values())))
        free = function.__code__.co_freevars
        for cell in function.__closure__ or ():
            self._read(partial(getattr, cell, "cell_contents"))
        for code in _with_inner(function.__code__):
            self.asks_sizes |= not _SIZES.isdisjoint(code.co_names)
            module: ModuleType | None = None  # whose attribute must come next
            for step in (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"):
                is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
                rebinds = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in free
                if step.opname in _EFFECTS or rebinds or (module and not is_attribute):
                    raise NotPlain
                if module:
                    module = self._read(partial(vars(module).get, step.argval, NotPlain), is_named=True)
                elif step.opname == "LOAD_GLOBAL":
                    unbound = getattr(builtins, step.argval, NotPlain)
                    module = self._read(partial(function.__globals__.get, step.argval, unbound), is_named=True)
                elif is_attribute and step.argval not in _ATTRIBUTES:
                    raise NotPlain

    def _read(self, get: Callable[[], Any], is_named: bool = False) -> ModuleType | None:
        try:
            value = get()
        except ValueError:  # a cell is empty
            raise NotPlain from None
        self.getters.append(get)
        if is_named and isinstance(value, ModuleType):
            return value
        if not (is_plain(value) or _is_op(value)):
            self.follow(value)
        return None


def is_plain(value: Any, sequences: tuple[type, ...] = (tuple,)) -> bool:
    """Nothing in it can change, but a tensor's values."""
    if type(value) in sequences:
        return all(is_plain(each, sequences) for each in value)
    if type(value) in (Tensor, nn.Parameter):
        return value.layout is torch.strided and not value.is_nested
    return type(value) in _CONSTANTS


def _is_op(value: Any) -> bool:
    """A function of its arguments alone, or one whose call a function mode sees."""
    if any(value is each for each in _BUILTINS):
        return True
    if isinstance(value, BuiltinFunctionType):
        return any(getattr(home, value.__name__, None) is value for home in _OF_OPS)
    return isinstance(value, FunctionType) and value.__module__ in ("torch.nn.functional", "torch.functional")


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_inner(each)

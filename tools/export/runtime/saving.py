"""Pickles a drop-in with the text of its file, so that another process needs neither hotloop nor the file."""

import functools
import hashlib
import io
import linecache
import pickle
import sys
import types
import typing

import torch

LOAD_FILE = """
import linecache, sys, types
if name not in sys.modules:
    module = types.ModuleType(name)
    module.__file__ = f"<{name}>.py"
    linecache.cache[module.__file__] = (len(text), None, text.splitlines(True), module.__file__)
    sys.modules[name] = module
    exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
"""


def text_of_file() -> str:
    """It is read on import, since a later run may write another kernel in its place."""
    linecache.checkcache(text_of_file.__code__.co_filename)
    return "".join(linecache.getlines(text_of_file.__code__.co_filename))


def blank_recipe(kind: type, text: str) -> tuple[typing.Any, ...]:
    """How to make an empty drop-in, in terms of Python's builtins alone."""
    if "def text_of_file" not in text:
        raise pickle.PicklingError("this kernel was not imported from a file, so its text cannot be saved with it")
    name = f"hotloop_saved_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    vars(sys.modules.setdefault(name, types.ModuleType(name))).setdefault("ModelNew", kind)
    code = "exec(load) or object.__new__(sys.modules[name].ModelNew)"
    return eval, (code, {"load": LOAD_FILE, "name": name, "text": text})


def own_definition(name: str) -> typing.Any:
    first, *rest = name.split(".")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), rest, globals().get(first))


def pack_original(original: object) -> tuple[bytes, list[torch.Tensor]]:
    """This file's classes have no name that another process could import. Tensors stay outside, for torch.save."""
    tensors, stream = [], io.BytesIO()

    class Packer(pickle.Pickler):
        def persistent_id(self, value: typing.Any) -> object:
            if isinstance(value, torch.Tensor):
                tensors.append(value)
                return len(tensors) - 1
            is_own = isinstance(value, type | types.FunctionType) and own_definition(value.__qualname__) is value
            return value.__qualname__ if is_own else None

    Packer(stream).dump(original)
    return stream.getvalue(), tensors


def unpack_original(data: bytes, tensors: list[torch.Tensor]) -> typing.Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: typing.Any) -> object:
            return tensors[key] if isinstance(key, int) else own_definition(key)

    return Unpacker(io.BytesIO(data)).load()

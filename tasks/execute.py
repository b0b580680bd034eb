"""Runs a task's source, and makes the modules and tensors that it gives ready for a call."""

import ast
import hashlib
import linecache
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from hotloop.tasks.dropout import has_dropout_calls, without_dropout_calls
from hotloop.tasks.errors import TaskError

KEPT_MODULES = 32  # a long batch must not hold on to the globals of every task
_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_lock = threading.RLock()  # the random generators and sys.modules belong to the whole process
_recent: dict[str, ModuleType] = {}


def execute(source: str, path: str | None, trains: bool = False) -> ModuleType:
    trains = trains and has_dropout_calls(source)  # otherwise one run serves with and without a backward
    digest = hashlib.sha256(f"{path}{' trains' * trains}\n{source}".encode()).hexdigest()[:16]
    with _lock:
        module = _recent.pop(digest, None)
        if module is None or getattr(vars(module).get("op_copies"), "is_replaced", False):  # by another task's op
            module = _run(source, path, digest, trains)
        _recent[digest] = module
        if len(_recent) > KEPT_MODULES:
            oldest = next(iter(_recent))
            sys.modules.pop(_recent.pop(oldest).__name__, None)
            linecache.cache.pop(f"<task {oldest}>.py", None)
        return module


def _run(source: str, path: str | None, digest: str, trains: bool) -> ModuleType:
    filename = f"<task {digest}>.py"
    module = ModuleType(f"hotloop_task_{digest}")
    module.__file__ = path or filename
    sys.modules[module.__name__] = module
    run_source(source, filename, vars(module), without_dropout_calls(ast.parse(source), trains))
    return module


def run_source(source: str, filename: str, namespace: dict[str, Any], edited: ast.Module | None = None) -> None:
    # Tracebacks, torch.compile and triton.jit all read source through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    code = compile(edited or source, filename, "exec", dont_inherit=True)
    with seeded("cpu", 0):  # constants drawn at import are the same in every process
        exec(code, namespace)


@contextmanager
def seeded(device: str, seed: int) -> Iterator[None]:
    """Run the user's code with seeded generators and a default device. What it prints goes to stderr."""
    place = torch.device(device)
    generators = [torch.default_generator]
    if place.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if place.index is None else place.index
        generators.append(torch.cuda.default_generators[index])
    with _lock, place, redirect_stdout(sys.stderr):
        states = [generator.get_state() for generator in generators]
        python_state, numpy_state = random.getstate(), numpy.random.get_state()
        for generator in generators:
            generator.manual_seed(seed)
        random.seed(0)  # it gives sizes and scalars, which a kernel bakes in
        numpy.random.seed(seed % 2**32)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            random.setstate(python_state)
            numpy.random.set_state(numpy_state)


@contextmanager
def with_globals(module: ModuleType, values: Mapping[str, Any]) -> Iterator[None]:
    namespace = vars(module)
    with _lock:
        hidden = {name: namespace[name] for name in values if name in namespace}
        namespace.update(values)
        try:
            yield
        finally:
            for name in values:
                namespace.pop(name, None)
            namespace.update(hidden)


def place(values: Any, device: str, dtype: str | None) -> Any:
    """Move every tensor in a nest of values. Integers, bools, complex numbers and 8-bit floats keep their dtype."""
    placed: dict[int, torch.Tensor] = {}  # one tensor passed twice stays one tensor

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in placed:
            placed[id(tensor)] = _convert(tensor.detach(), device, dtype)
        return placed[id(tensor)]

    return tree_map_only(torch.Tensor, move, values)


def place_module(module: nn.Module, device: str, dtype: str | None) -> None:
    """Like `module.to`, but complex tensors stay complex, and tensors held as plain attributes move too."""
    module._apply(lambda tensor: _convert(tensor, device, dtype))
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                vars(part)[name] = _convert(value, device, dtype)


def _convert(tensor: torch.Tensor, device: str, dtype: str | None) -> torch.Tensor:
    wanted = getattr(torch, dtype) if dtype and tensor.dtype in _CASTABLE else tensor.dtype
    return tensor.to(device=device, dtype=wanted)


def named_state(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def loose_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those that are held as plain attributes, by their dotted names."""
    held = ((f"{path}.{name}", value) for path, part in module.named_modules() for name, value in vars(part).items())
    return {name.removeprefix("."): value for name, value in held if isinstance(value, torch.Tensor)}


def lazy_layers(module: nn.Module) -> list[str]:
    """Those that have not been called yet. A lazy layer gets its weights, and its final class, at its first call."""
    return [path for path, part in module.named_modules() if "_initialize_hook" in vars(part)]


def first_call(module: nn.Module, inputs: Sequence[Any]) -> None:
    """Lets a module set itself up, by one call that leaves the inputs and the buffers as they were."""
    saved: dict[torch.Tensor, torch.Tensor] = {}

    def save_buffers(part: nn.Module, _: Any = None) -> None:
        ready = (buffer for buffer in part.buffers() if buffer not in saved and not nn.parameter.is_lazy(buffer))
        saved.update({buffer: buffer.clone() for buffer in ready})

    hooks = [module.get_submodule(path).register_forward_pre_hook(save_buffers) for path in lazy_layers(module)]
    with torch.no_grad():
        save_buffers(module)
        try:
            module(*tree_map_only(torch.Tensor, torch.clone, list(inputs)))
        finally:
            for hook in hooks:
                hook.remove()
            for buffer, value in saved.items():
                buffer.copy_(value)
    if unused := [name for name, each in module.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(each)]:
        raise TaskError(f"{unused[0]} has no shape yet, since forward never calls its lazy layer")

"""Runs a new task once, to fail early and to learn what it changes and depends on."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hotloop.tasks import dropout, lazy, results
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import place, seeded
from hotloop.tasks.settings import settings_of
from hotloop.tasks.task import Task


def rehearse(task: Task) -> Task:
    """Meta tensors cost nothing. Only code that needs values, or that is at fault, runs on a real device."""
    task.namespace()
    if "cpp_extension" not in task.source:  # compiled code would follow a meta tensor's null pointer
        with suppress(TaskError), _NoPointers():
            return _observe(task, "meta")
    return _observe(task, task.device if task.device == "cuda" and torch.cuda.is_available() else "cpu")


class _NoPointers(TorchFunctionMode):
    """Triton or ctypes would take a meta tensor's null pointer, and the fault would end the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            raise RuntimeError("a meta tensor has no memory")
        return func(*args, **(kwargs or {}))


def _observe(task: Task, device: str) -> Task:
    arguments = task.init_inputs()
    with blame(f"{task.name}: building {task.constructor}"), seeded(device, 0):
        untouched = getattr(task.namespace(), task.constructor)(*arguments)
    module, inputs = task.build(device), task.draw(device)
    if lazy.waiting(untouched):
        untouched = module
    watched = {key: value for key, value in enumerate(tree_leaves(inputs)) if isinstance(value, torch.Tensor)}
    tensors: dict[Any, torch.Tensor] = {**watched, **_state(module)}
    versions = {key: tensor._version for key, tensor in tensors.items()}
    with blame(f"{task.name}: the reference"), torch.no_grad(), redirect_stdout(sys.stderr):
        output = module(*inputs)

    after: dict[Any, torch.Tensor] = {**watched, **_state(module)}
    changed = {key for key in tensors if after.get(key) is not tensors[key] or tensors[key]._version != versions[key]}
    statistics = _running_statistics(module)
    if not changed and not any(isinstance(leaf, torch.Tensor) for leaf in results.leaves(output)):
        kind = type(output).__name__
        raise TaskError(f"{task.name}: the reference returns no tensor, but a {kind}, and updates none in place")
    facts = {
        "mutates": tuple(key for key in tensors if key in changed | statistics),
        "statistics": tuple(key for key in tensors if key in statistics),
        "dropout": dropout.has_dropout(untouched) or dropout.has_dropout_calls(task.source),
        "reads_mode": "cpp_extension" in task.source or reads_mode(module, inputs),
        "training": training_layers(module),
        "settings": baked_settings(untouched),
    }
    return task.model_copy(update=facts)


def assumptions(original: Callable[..., Any], stand_in: nn.Module, inputs: Sequence[Any]) -> dict[str, Any]:
    """The fields of a Task that say what a live module's trace depends on. `stand_in` is the copy that is traced."""
    return {
        "settings": baked_settings(stand_in),
        "dropout": dropout.has_dropout(stand_in),
        "training": training_layers(stand_in),
        "reads_mode": reads_mode(stand_in, inputs),
    }


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _running_statistics(module: nn.Module) -> set[str]:
    """Norm kernels write these without telling autograd."""
    return {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, part in module.named_modules()
        if isinstance(part, nn.modules.batchnorm._NormBase) and part.training
        for name in ("running_mean", "running_var")
    }


def training_layers(module: nn.Module) -> tuple[str, ...]:
    return tuple(path for path, part in module.named_modules() if part.training)


def baked_settings(module: nn.Module) -> tuple[str, ...]:
    rates = {f"{name}.{attribute}".removeprefix(".") for name, attribute in dropout.rates(module)}
    return tuple(fact for fact in settings_of(module) if fact.partition("=")[0] not in rates)


def reads_mode(module: nn.Module, inputs: Sequence[Any]) -> bool:
    """False if forward runs on meta tensors with `training` taken away from every layer but dropout."""
    parts = [part for part in module.modules() if not isinstance(part, nn.modules.dropout._DropoutNd)]
    state = place(dict(module.named_parameters()) | dict(module.named_buffers()), "meta", None)
    attributes = [dict(vars(part)) for part in parts]
    try:
        for part in parts:
            del vars(part)["training"]
        with torch.no_grad(), redirect_stdout(sys.stderr), _NoPointers():
            torch.func.functional_call(module, state, tuple(place(list(inputs), "meta", None)))
    except Exception:
        return True
    finally:
        for part, saved in zip(parts, attributes, strict=True):  # forward may also have cached meta tensors
            vars(part).clear()
            vars(part).update(saved)
    return False

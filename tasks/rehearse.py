"""Runs a new task once, to fail early and to learn what it changes."""

import inspect
import sys
from contextlib import redirect_stdout

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hotloop.tasks import dropout
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import seeded
from hotloop.tasks.task import Task


def rehearse(task: Task, device: str) -> Task:
    """Meta tensors cost nothing. Only code that needs values, or that is at fault, runs on the device."""
    task.namespace()
    try:
        return _observe(task, "meta")
    except TaskError:
        if device == "meta":
            raise
    if device.startswith("cuda") and not torch.cuda.is_available():
        device = "cpu"
    return _observe(task, device)


def _observe(task: Task, device: str) -> Task:
    module, inputs = task.build(device), task.draw(device)
    watched = {key: value for key, value in enumerate(tree_leaves(inputs)) if isinstance(value, torch.Tensor)}
    tensors = {**watched, **dict(module.named_buffers())}
    versions = {key: tensor._version for key, tensor in tensors.items()}
    with blame(f"{task.name}: the reference"), torch.no_grad(), redirect_stdout(sys.stderr):
        output = module(*inputs)
    if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(output)):
        raise TaskError(f"{task.name}: the reference returns no tensor, but a {type(output).__name__}")

    after = {**watched, **dict(module.named_buffers())}
    changed = {key for key in tensors if after.get(key) is not tensors[key] or tensors[key]._version != versions[key]}
    changed |= _running_statistics(module)
    with seeded(device, 0):
        untouched = getattr(task.namespace(), task.constructor)(*task.init_inputs())
    rates = [getattr(untouched.get_submodule(name), attribute) for name, attribute in dropout.rates(untouched)]
    facts = {
        "mutates": tuple(key for key in tensors if key in changed),
        "dropout": any(rates) or dropout.has_dropout_calls(task.source),
        "reads_mode": "training" in task.source or reads_mode(module, skip=task.namespace().__name__),
    }
    return task.model_copy(update=facts)


def _running_statistics(module: nn.Module) -> set[str]:
    """Norm kernels write these without telling autograd."""
    return {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, part in module.named_modules()
        if isinstance(part, nn.modules.batchnorm._NormBase) and part.training
        for name in ("running_mean", "running_var")
    }


def reads_mode(module: nn.Module, skip: str = "") -> bool:
    """Could train or eval mode matter to any layer? Dropout is off, so it does not count. Unknown code does."""
    layers = {type(part) for part in module.modules() if not isinstance(part, nn.modules.dropout._DropoutNd)}
    classes = {base for layer in layers for base in layer.__mro__ if issubclass(base, nn.Module)} - {nn.Module}
    return any(_mentions_training(cls) for cls in classes if cls.__module__ != skip)


def _mentions_training(cls: type) -> bool:
    if not cls.__module__.startswith("torch.nn."):
        return True
    methods = [inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member)]
    return any("training" in method.__code__.co_names for method in methods)

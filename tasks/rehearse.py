"""Runs a new task once, to fail early and to learn what it changes and depends on."""

import linecache
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hotloop.tasks import dropout, results
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.execute import seeded
from hotloop.tasks.reads.observe import Undo, observe
from hotloop.tasks.reads.record import Reads
from hotloop.tasks.task import Task

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def rehearse(task: Task) -> Task:
    """Meta tensors cost nothing. Only code that needs values, or that is at fault, runs on a real device."""
    task.namespace()
    if "cpp_extension" not in task.source:  # compiled code would follow a meta tensor's null pointer
        with suppress(TaskError), _OnMeta():
            return _observe(task, "meta")
    return _observe(task, task.device if task.device == "cuda" and torch.cuda.is_available() else "cpu")


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:  # Triton or ctypes would follow it, and end the process
            raise RuntimeError("a meta tensor has no memory")
        if func in _RECURRENT and len(args) == 9 and isinstance(args[3], bool) and args[0].is_meta:
            axis = int(args[8])  # each step takes milliseconds in Python, and one shows all shapes
            output, *states = func(args[0].narrow(axis, 0, 1), *args[1:])
            return output.new_empty((*args[0].shape[:2], output.shape[2])), *states
        return func(*args, **(kwargs or {}))


def _observe(task: Task, device: str) -> Task:
    reads = Reads()
    try:
        return _with_writes(task.model_copy(update=_assumed_in_file(task, device, reads)), device)
    finally:
        reads.put_dicts_back()  # a global cache must not hand this device's tensors to a later trace


def _with_writes(task: Task, device: str) -> Task:
    module, inputs = task.build(device), task.draw(device)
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
    }
    return task.model_copy(update=facts)


def _assumed_in_file(task: Task, device: str, reads: Reads) -> dict[str, Any]:
    """A live module's program is only looked at for its dropout, since the facts are those of the module itself."""
    has_calls = dropout.has_dropout_calls(task.source)
    if task.tensors:
        return {"dropout": has_calls}
    arguments = task.init_inputs()
    with blame(f"{task.name}: building {task.constructor}"), seeded(device, 0):
        module = (_as_written(task) if has_calls else vars(task.namespace()))[task.constructor](*arguments)
        if not isinstance(module, nn.Module):
            raise TaskError(f"{task.name}: {task.constructor} gave a {type(module).__name__}, not an nn.Module")
        has_layers = dropout.has_dropout(module)
        task.prepare(module, device)
    inputs = task.draw(device)
    with blame(f"{task.name}: the reference"), torch.random.fork_rng(_gpus(inputs)), redirect_stdout(sys.stderr):
        fields = observe(module, module, inputs, task.device, reads)
    return fields | {"dropout": has_layers or has_calls}


def _as_written(task: Task) -> dict[str, Any]:
    """The task's own namespace has zero in the place of each dropout rate, and so reads less than the user's code."""
    namespace = {"__name__": task.namespace().__name__, "__file__": task.namespace().__file__}
    filename = f"<task {task.hash[:16]} as written>.py"
    linecache.cache[filename] = (len(task.source), None, task.source.splitlines(keepends=True), filename)
    with seeded("cpu", 0):
        exec(compile(task.source, filename, "exec", dont_inherit=True), namespace)
    return namespace


def assumptions(original: Callable[..., Any], stand_in: nn.Module, inputs: Sequence[Any]) -> dict[str, Any]:
    """The fields of a Task that say what a live module's trace depends on. `stand_in` is the copy that is traced: it
    is left with its dropout off and its caches filled."""
    has_dropout = dropout.has_dropout(stand_in)
    dropout.switch_off(stand_in)
    root = stand_in if isinstance(original, nn.Module) else original
    name = getattr(original, "__name__", type(original).__name__)
    with blame(f"calling {name}"), torch.random.fork_rng(_gpus(inputs)), redirect_stdout(sys.stderr), Undo():
        fields = observe(root, stand_in, inputs, "cuda" if _gpus(inputs) else "cpu", Reads())
    if refusal := fields["assumes"].refusal:
        raise TaskError(f"{name}: {refusal}")
    return fields | {"dropout": has_dropout}


def _gpus(inputs: Sequence[Any]) -> list[torch.device]:
    return list({leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.is_cuda})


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

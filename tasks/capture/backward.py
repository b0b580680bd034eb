"""Checks that a live module's program has the module's gradients, since a trace records forward alone."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from hotloop.tasks import gradients
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.dropout import DROPOUT
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.flex import unfused
from hotloop.tasks.masks import Masked
from hotloop.tasks.rehearse import Undo
from hotloop.tasks.task import Task

SCALES = (1.0, 256.0)  # of the cotangents: a backward that clips shows only at large ones
_ADVICE = "put the code in a file and name it as file.py:name, which keeps its backward"

Gradients = list[Sequence[Tensor | None]]  # for each scale


def of_module(name: str, module: nn.Module, inputs: Sequence[Any], keys: gradients.Keys, cast: Any) -> Gradients:
    """Leaves the inputs, the state and the generators as they were. `cast` is the autocast's dtype and device."""
    if any(part._backward_hooks or part._backward_pre_hooks for part in module.modules()):
        raise TaskError(f"{name} has a backward hook, which a kernel would not run; remove it first")
    leaves = gradients.tracked(tree_map_only(Tensor, torch.detach, list(inputs)), keys)
    gpus = list({tensor.device for tensor in tensors_in(inputs) if tensor.is_cuda})
    with (
        blame(f"{name}: the backward pass"),
        torch.random.fork_rng(gpus),
        redirect_stdout(sys.stderr),
        unfused(),
        Undo(),
    ):
        with gradients.forward_mode(True, *cast), _NoDropoutOrHooks(), Masked(0):
            result = module(*tree_map_only(Tensor, torch.clone, leaves))
        tensors = list(gradients.named(module, leaves, keys).values())
        return [gradients.of_call(name, result, tensors, scale) for scale in SCALES]


def check_program(task: Task, inputs: Sequence[Any], device: str, live: Gradients) -> None:
    try:
        traced = of_module(task.name, task.build(device), inputs, task.gradients, (task.autocast, device))
    except TaskError as error:
        raise TaskError(f"{error}. That is its trace, and not the module itself: {_ADVICE}") from error
    for ours, theirs in zip(traced, live, strict=True):
        largest = max(_rms(each) for each in theirs if each is not None)
        for key, got, want in zip(task.gradients, ours, theirs, strict=True):
            if not _alike(got, want, largest, bool(task.autocast)):
                cause = "a trace holds forward alone, and loses such code as an autograd.Function's backward"
                raise TaskError(
                    f"{task.name}: its trace gives {gradients.describe(key)} another gradient, since {cause}; {_ADVICE}"
                )


def _rms(tensor: Tensor) -> float:
    values = tensor.to_dense().abs().float().nan_to_num(0, 0, 0)
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _alike(got: Tensor | None, want: Tensor | None, largest: float, is_cast: bool) -> bool:
    """A gradient may be nothing but rounding, which is then small beside the largest."""
    if got is None or want is None:
        return got is want
    eps = torch.finfo(torch.bfloat16 if is_cast else want.dtype).eps
    same_holes = torch.equal(got.to_dense().isfinite(), want.to_dense().isfinite())
    return same_holes and _rms(got - want) <= max(4 * eps, 1e-4) * _rms(want) + eps * largest / 4


class _NoDropoutOrHooks(TorchFunctionMode):
    """It sees only the dropout that has no seed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix(".default")
        if name in ("register_hook", "retain_grad"):
            raise TaskError(f"forward calls {name} on a tensor, and a kernel keeps no gradient in between; remove it")
        if DROPOUT.fullmatch(name):
            return args[0] if args else kwargs["input"]
        return func(*args, **kwargs)

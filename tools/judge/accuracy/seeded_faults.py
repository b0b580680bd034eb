"""Faults to seed into an accepted kernel, to learn whether a task's cases would catch their like."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hotloop.tools.judge.buffers.shared import Slot
from hotloop.tools.judge.worker.calling import Signature

_DROPPED = "dropped parameter "
_MOST_PARAMETERS = 8


def _without_tail(x: Tensor) -> Tensor:
    x = x.clone()
    if x.numel():
        x[(-1,) * x.dim()] = 0
    return x


def _hooked(x: Tensor) -> Tensor:
    if x.grad_fn is not None:
        x.register_hook(_without_tail)
    return x


def _coarse(x: Tensor) -> Tensor:
    """Keeps bfloat16's 8 bits of a wide float, and 5 of a 16-bit one."""
    mantissa, exponent = torch.frexp(x.float())
    steps = 2.0 ** (8 if x.element_size() > 2 else 5)
    return torch.empty_like(x).copy_(torch.ldexp((mantissa * steps).round() / steps, exponent))


def _other_axis(x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(x.transpose(0, -1).reshape(x.shape)) if x.dim() > 1 else x


_ON_INPUTS = {"dropped input tail": _without_tail, "lower precision": _coarse, "wrong axis": _other_axis}


def faults(signature: Signature) -> list[str]:
    floats = [
        slot
        for slot in signature.leaves
        if isinstance(slot, Slot) and slot.torch_dtype.is_floating_point and slot.nbytes
    ]
    names = ["dropped output tail", *["dropped cotangent tail"] * bool(signature.cotangents)]
    if floats:
        names += ["dropped input tail", "lower precision"]
    if any(sum(size > 1 for size in slot.shape) > 1 for slot in floats):
        names.append("wrong axis")
    return names + [f"{_DROPPED}{slot.name}" for slot in signature.state[: min(signature.parameters, _MOST_PARAMETERS)]]


def dropped_parameter(fault: str | None) -> str | None:
    """Such a parameter keeps its first value, whatever the judge loads."""
    return fault.removeprefix(_DROPPED) if fault and fault.startswith(_DROPPED) else None


def seeded(module: nn.Module, fault: str | None) -> Callable[..., Any]:
    if fault == "dropped output tail":
        return lambda *inputs: tree_map_only(Tensor, _without_tail, module(*inputs))
    if fault == "dropped cotangent tail":
        return lambda *inputs: tree_map_only(Tensor, _hooked, module(*inputs))
    if fault not in _ON_INPUTS:
        return module

    def spoil(x: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        spoiled = _ON_INPUTS[fault](x.detach())
        return spoiled + (x - x.detach()) if x.requires_grad else spoiled  # a lost gradient would give it away

    return lambda *inputs: module(*tree_map_only(Tensor, spoil, inputs))

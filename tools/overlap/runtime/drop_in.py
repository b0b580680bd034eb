"""The module that applies a strategy to the calls that it was verified for."""

import warnings
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hotloop.tools.overlap.runtime.scheduler import Matmul, Scheduler
from hotloop.tools.overlap.runtime.strategy import SERIAL, Strategy


def describe_call(inputs: Any) -> str:
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    return ", ".join(f"{x.device.type} {str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)


class Overlapped(nn.Module):
    strategy: ClassVar[Strategy]
    matmul: ClassVar[Matmul]
    device_type: ClassVar[str]
    world_size: ClassVar[int]
    calls: ClassVar[list[str]]  # the inputs that it was verified for, on any rank
    strict = False  # raise, instead of running the original code
    _has_warned = False
    _original: nn.Module

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(original).items() if "forward" not in key})
        vars(self)["_original"] = original  # not a submodule, so the keys of the state_dict stay as they are

    @classmethod
    def from_module(cls, module: nn.Module) -> Self:
        """A drop-in for a live module. The two share their layers, parameters and buffers."""
        new = cls.__new__(cls)
        Overlapped.__init__(new, module)
        return new

    def forward(self, *inputs: Any, **named: Any) -> Any:
        cls = type(self)  # the original may have attributes of the same names
        if cls.strategy == SERIAL or not self._is_verified((inputs, named)):
            return self._original(*inputs, **named)
        with Scheduler(cls.strategy, cls.matmul, cls.device_type).running():
            return self._original(*inputs, **named)

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        return super().train(mode)

    def _is_verified(self, inputs: Any) -> bool:
        reason = self._difference(inputs)
        if reason is None:
            return True
        message = f"This call is outside what the overlap was verified for: {reason}."
        if self.strict:
            raise RuntimeError(message)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{message} Running the original code.", RuntimeWarning, stacklevel=3)
        return False

    def _difference(self, inputs: Any) -> str | None:
        cls = type(self)
        if not dist.is_initialized() or dist.get_world_size() != cls.world_size:
            return f"the world size is not {cls.world_size}"
        if (call := describe_call(inputs)) not in cls.calls:
            return f"its inputs are {call}, not {' or '.join(cls.calls)}"
        if torch.is_autocast_enabled(cls.device_type):
            return "autocast is on"
        if torch.is_grad_enabled():
            leaves = [*tree_leaves(inputs), *self.parameters()]
            if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
                return "a tensor needs a gradient (use torch.no_grad())"
        return None

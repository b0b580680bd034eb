"""The module that applies a strategy to the calls that it was verified for."""

from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hotloop.tools.export.runtime.drop_in import DropIn
from hotloop.tools.overlap.runtime.scheduler import Matmul, Scheduler
from hotloop.tools.overlap.runtime.strategy import SERIAL, OverlapStrategy


def describe_call(inputs: Any) -> str:
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    return ", ".join(f"{x.device.type} {str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)


class Overlapped(DropIn):
    strategy: ClassVar[OverlapStrategy]
    matmul: ClassVar[Matmul]
    device_type: ClassVar[str]
    world_size: ClassVar[int]
    calls: ClassVar[list[str]]  # the inputs that it was verified for, on any rank

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if self.strategy == SERIAL:
            return self._live_module(*inputs, **named)
        if reason := self._difference((inputs, named)):
            return self._run_original(reason, inputs, named)
        with Scheduler(self.strategy, type(self).matmul, self.device_type).running():
            return self._live_module(*inputs, **named)

    def _difference(self, inputs: Any) -> str | None:
        if not dist.is_initialized() or dist.get_world_size() != self.world_size:
            return f"the world size is not {self.world_size}"
        if (call := describe_call(inputs)) not in self.calls:
            return f"its inputs are {call}, not {' or '.join(self.calls)}"
        if torch.is_autocast_enabled(self.device_type):
            return "autocast is on"
        if torch.is_grad_enabled():
            leaves = [*tree_leaves(inputs), *self.parameters()]
            if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
                return "a tensor needs a gradient (use torch.no_grad())"
        return None

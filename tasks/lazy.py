"""Lazy layers get their weights, and their final class, at their first call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from hotloop.tasks.errors import TaskError


def waiting(module: nn.Module) -> list[str]:
    """The lazy layers that have not been called yet."""
    return [path for path, part in module.named_modules() if "_initialize_hook" in vars(part)]


def initialise(module: nn.Module, inputs: Sequence[Any]) -> None:
    """By one call, which leaves the inputs and the buffers as they were."""
    saved: dict[torch.Tensor, torch.Tensor] = {}

    def save_buffers(part: nn.Module, _: Any = None) -> None:
        ready = (buffer for buffer in part.buffers() if buffer not in saved and not nn.parameter.is_lazy(buffer))
        saved.update({buffer: buffer.clone() for buffer in ready})

    hooks = [module.get_submodule(path).register_forward_pre_hook(save_buffers) for path in waiting(module)]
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

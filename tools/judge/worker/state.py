"""Gives a module in a worker the judge's parameters and buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hotloop.tools.judge.buffers.shared import write
from hotloop.tools.judge.worker.calling import Signature, named_state

# Smaller tensors are copied, as load_state_dict would, which keeps views made in a constructor alive.
_SHARE_BYTES = 32 << 20


def _pair(module: nn.Module, signature: Signature) -> dict[int, Tensor]:
    """By name; what is left, in order of creation among parameters or buffers of the same shape."""
    own = named_state(module)
    pairs = {}
    for index, slot in enumerate(signature.state):
        if slot.name in own and own[slot.name].shape == slot.shape:
            pairs[index] = own.pop(slot.name)
    for index, slot in enumerate(signature.state):
        if index in pairs:
            continue
        for name, tensor in own.items():
            if tensor.shape == slot.shape and isinstance(tensor, nn.Parameter) == (index < signature.parameters):
                pairs[index] = own.pop(name)
                break
    return pairs


class State:
    def __init__(self, module: nn.Module, signature: Signature, ignored: str | None = None) -> None:
        self._names = [slot.name for slot in signature.state]
        self._shared: dict[int, Tensor] = {}
        self._copied: dict[int, Tensor] = {}
        for index, tensor in _pair(module, signature).items():
            slot = signature.state[index]
            if slot.name == ignored:
                continue
            same = tensor.dtype == slot.torch_dtype and tensor.stride() == slot.stride
            (self._shared if same and slot.nbytes > _SHARE_BYTES else self._copied)[index] = tensor

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the reference's names."""
        return {self._names[index]: tensor for index, tensor in sorted((self._shared | self._copied).items())}

    def load(self, theirs: Sequence[Tensor], everything: bool, mutated: Sequence[int]) -> None:
        """Weights that have not changed keep their version, so that a cache keyed on it stays warm."""
        for index, tensor in self._copied.items():
            if everything or index in mutated:
                write(tensor, theirs[index])
        if everything:
            for index, tensor in self._shared.items():
                tensor.data = theirs[index]
                torch.autograd.graph.increment_version(tensor)

    def store(self, theirs: Sequence[Tensor], mutated: Sequence[int]) -> None:
        """Shows the judge what the call left."""
        for index, tensor in self._copied.items():
            if tensor.shape == theirs[index].shape and (tensor.dtype == theirs[index].dtype or index in mutated):
                write(theirs[index], tensor)

    def let_go(self) -> None:
        for tensor in self._shared.values():
            tensor.data = tensor.new_empty(0)

"""How a module is called: its tensors by position, everything else as it is, and the judge's weights as its own."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hotloop.tasks import TaskError, results
from hotloop.tasks.capture import nesting
from hotloop.tasks.execute import named_state
from hotloop.tools.judge.buffers.shared import Slot, write

Scalar = bool | int | float | str | None

_tree = functools.lru_cache(nesting.loads)

# Smaller tensors are copied, as load_state_dict would, which keeps views made in a constructor alive.
_SHARE_BYTES = 32 << 20


class Signature(BaseModel):
    model_config = ConfigDict(frozen=True)

    leaves: tuple[Slot | Scalar, ...]  # forward's flattened arguments
    tree: str
    state: tuple[Slot, ...]  # parameters, then buffers
    parameters: int  # how many of the state are parameters
    autocast: str | None = None
    gradients: tuple[str, ...] = ()  # the names of the slots that a backward pass is for
    differentiable: tuple[int, ...] = ()  # places among the flattened outputs
    cotangents: tuple[Slot, ...] = ()  # one for each of those

    @classmethod
    def of(cls, module: nn.Module, inputs: Sequence[Any]) -> Self:
        leaves, tree = tree_flatten(list(inputs))
        for leaf in leaves:
            if not isinstance(leaf, Tensor | Scalar) or getattr(leaf, "layout", torch.strided) != torch.strided:
                raise TaskError(f"an input is a {type(leaf).__name__}: only dense tensors, numbers and text are judged")
        return cls(
            leaves=tuple(Slot.like(f"input {i}", x) if isinstance(x, Tensor) else x for i, x in enumerate(leaves)),
            tree=nesting.dumps(tree),
            state=tuple(Slot.like(name, tensor) for name, tensor in named_state(module).items()),
            parameters=len(list(module.parameters())),
        )

    @property
    def inputs(self) -> tuple[Slot, ...]:
        """Forward's tensors, then the cotangents."""
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, Slot)) + self.cotangents

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.inputs + self.state

    def bind(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Forward's arguments."""
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if isinstance(x, Slot) else x for x in self.leaves], _tree(self.tree))


def flat_outputs(result: Any, device: str) -> list[Tensor]:
    """What forward returned, flattened. Python numbers become tensors."""
    return [leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, device=device) for leaf in results.leaves(result)]


def generator_states(device: str) -> Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])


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


class ModuleState:
    def __init__(self, module: nn.Module, signature: Signature, ignored: str | None = None) -> None:
        self._names = [slot.name for slot in signature.state]
        self._shared: dict[int, Tensor] = {}
        self._copied: dict[int, Tensor] = {}
        pairs = _pair(module, signature)
        self.weights = {self._names[index]: tensor for index, tensor in pairs.items()}  # `ignored` too
        for index, tensor in pairs.items():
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

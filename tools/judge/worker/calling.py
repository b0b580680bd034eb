"""How a module is called: its tensors by position, and everything else as it is."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from hotloop.tasks import TaskError, results
from hotloop.tasks.capture import nesting
from hotloop.tools.judge.buffers.shared import Slot

Scalar = bool | int | float | str | None

_tree = functools.lru_cache(nesting.loads)


class Signature(BaseModel):
    model_config = ConfigDict(frozen=True)

    leaves: tuple[Slot | Scalar, ...]  # forward's flattened arguments
    tree: str
    state: tuple[Slot, ...]  # parameters, then buffers
    parameters: int  # how many of the state are parameters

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
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, Slot))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.inputs + self.state

    def bind(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Forward's arguments."""
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if isinstance(x, Slot) else x for x in self.leaves], _tree(self.tree))


def named_state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def input_tensors(inputs: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(list(inputs)) if isinstance(leaf, Tensor)]


def flat_outputs(result: Any, device: str) -> list[Tensor]:
    """What forward returned, flattened. Python numbers become tensors."""
    return [leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, device=device) for leaf in results.leaves(result)]


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of an ATen op, defaults included."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(func._schema.arguments)
    }

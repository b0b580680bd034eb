"""Picks apart the arguments of a call: to a module, or to an op that has a schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

STATISTICS = ("running_mean", "running_var")  # a norm's schema does not say that it writes them


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of them, defaults included."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(op._schema.arguments)
    }


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], also: Sequence[str] = ()) -> list[Any]:
    """The leaves of those that the schema says are written, and of those that `also` names."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False), **kwargs)
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in tree_leaves([given.get(name) for name in (*names, *also)]) if leaf is not None]

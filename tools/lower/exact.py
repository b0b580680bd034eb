"""Finds the values that decide something discrete: a comparison, an integer, an order, a floor.

Elsewhere a kernel may be more accurate than eager. Here the last bit shows, so each op rounds as it does in eager.
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from hotloop.tools.lower.contractions import LIBRARY

_STEPS = "floor ceil round trunc frac sign sgn heaviside fmod remainder floor_divide frexp sort topk view.dtype"


def exact_nodes(graph: Graph) -> set[Node]:
    """They reach back to the last contraction, whose sum no kernel takes in eager's order."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        name = getattr(node.target, "__name__", "")
        if _is_step(node, name) or (node in found and name.partition(".")[0] not in LIBRARY):
            found.update(source for source in node.all_input_nodes if not _is_discrete(source.meta.get("val")))
    return found


def _is_step(node: Node, name: str) -> bool:
    example = node.meta.get("val")
    if node.target is operator.getitem:
        return False
    if isinstance(example, tuple | list):
        return any(_is_discrete(user.meta.get("val")) and user.users for user in node.users)
    stepped = not {name, name.partition(".")[0]}.isdisjoint(_STEPS.split()) or bool(node.kwargs.get("rounding_mode"))
    return stepped or (_is_discrete(example) and "_like" not in name)


def _is_discrete(example: Any) -> bool:
    return isinstance(example, Tensor) and (
        example.element_size() == 1 or not (example.is_floating_point() or example.is_complex())
    )

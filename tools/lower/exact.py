"""Finds the ops of a graph whose last bit shows in a result."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hotloop.tools.lower.contractions import LIBRARY
from hotloop.tools.lower.recurrences import PREVIOUS, RECUR

_STEP_OPS = "floor ceil round trunc frac sign sgn heaviside fmod remainder floor_divide frexp sort topk view.dtype"


def exact_nodes(graph: Graph) -> set[Node]:
    """The values that decide something discrete: a comparison, an integer, an order, a floor.

    Elsewhere a kernel may be more accurate than eager. Here the last bit shows, so each op rounds as it does in eager.
    They reach back to the last contraction, whose sum no kernel takes in eager's order.
    """
    found: set[Node] = set()
    while True:
        for node in reversed(graph.nodes):
            name = getattr(node.target, "__name__", "")
            if _is_step(node, name) or (node in found and name.partition(".")[0] not in LIBRARY):
                found.update(source for source in node.all_input_nodes if not _is_discrete(source.meta.get("val")))
        # A recurrence's previous state is its result of the step before.
        knots = {
            user for node in found if str(node.target) == PREVIOUS for user in node.users if str(user.target) == RECUR
        }
        if knots <= found:
            return found
        found |= knots


def _is_step(node: Node, name: str) -> bool:
    example = node.meta.get("val")
    if node.target is operator.getitem or _checks_softmax(node, name):
        return False
    if isinstance(example, tuple | list):
        return any(_is_discrete(user.meta.get("val")) and user.users for user in node.users)
    stepped = not {name, name.partition(".")[0]}.isdisjoint(_STEP_OPS.split()) or bool(node.kwargs.get("rounding_mode"))
    return stepped or (_is_discrete(example) and "_like" not in name)


def _checks_softmax(node: Node, name: str) -> bool:
    """Whether it asks if a softmax or a row's top score is finite. Short of float16's overflow, no rounding decides."""
    if not (name == "isnan.default" or (name == "eq.Scalar" and node.args[1] in (math.inf, -math.inf))):
        return False
    source = node.all_input_nodes[0]
    if source.target is torch.ops.aten._to_copy.default:
        source = source.all_input_nodes[0]
    return (
        source.target in (torch.ops.aten.softmax.int, torch.ops.aten.amax.default)
        and source.meta["val"].dtype != torch.float16
    )


def _is_discrete(example: Any) -> bool:
    return isinstance(example, Tensor) and (
        example.element_size() == 1 or not (example.is_floating_point() or example.is_complex())
    )

"""Lets a write to a part of an argument change the argument itself, so that a cache is never copied.

In a traced graph a write makes a new tensor. One through a view is then put back into a new copy of each tensor that
the view was taken from. This follows those tensors as what they are in eager: views of one memory, which has versions.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from hotloop.tasks.capture.tracing import OTHER_PATH
from hotloop.tools.ir.expr import Load, product
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Nest
from hotloop.tools.lower.builder import Builder, Value, stem_of
from hotloop.tools.lower.carried import stored
from hotloop.tools.lower.scatters import SCATTERING

_PARTS = ("slice_scatter", "select_scatter")
_RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "permute", "alias")
_VIEWS = (*_RESHAPES, "slice", "select", "split_with_sizes", "getitem")
_SHAPE_ONLY = ("copy", "full_like", "empty_like", "_assert_tensor_metadata", "sym_size")  # of their first argument


class Overwritten(Exception):
    """The graph needs contents of an argument that a write in place has changed."""


@dataclass(frozen=True)
class _View:
    value: Any  # a Value, or a list of them
    argument: str
    version: int = 0  # how many writes the argument had taken
    since: frozenset[int] = frozenset()  # earlier versions that differ from this one only inside the view


def _name(node: Node) -> str:
    own = node.target is operator.getitem or getattr(node.target, "namespace", "") == "aten"
    return getattr(node.target, "__name__", "").partition(".")[0] * own


class InPlaceWrites:
    def __init__(self, b: Builder, graph: Graph, values: dict[Node, Any]) -> None:
        self.b, self.values = b, values
        self.views: dict[Node, _View] = {}
        self.versions: dict[str, int] = {}
        self.leading: set[Node] = set()  # the ops that lead to an argument's final contents
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        # A kernel that finds the data on another path than the trace's must have changed nothing.
        self.start = max((place for node, place in self.places.items() if node.args[-1:] == (OTHER_PATH,)), default=0)
        self.steps = 0

    def follow(self, node: Node, final: Node) -> None:
        """An argument that the program changes, and its final contents."""
        value = self.values[node]
        self.views[node], self.versions[value.buffer] = _View(value, value.buffer), 0
        waiting: list[Any] = [final]
        while waiting:
            name = _name(step := waiting.pop())
            if step not in self.leading and name in (*_VIEWS, *_PARTS, *SCATTERING):
                self.leading.add(step)
                waiting += step.args[: 1 + (name in _PARTS)]

    def before(self, node: Node) -> None:
        """Sets the builder up for an op."""
        base, name = self._base(node), _name(node)
        unread = base if name in (*_VIEWS, *_PARTS, *_SHAPE_ONLY) and base not in node.args[1:] else None
        self.require_current([source for source in node.all_input_nodes if source is not unread])
        writes = name in (*_PARTS, *SCATTERING) and node in self.leading and self.places[node] > self.start
        self.b.in_argument = bool(base) and writes
        if base and name in _PARTS and not self.b.in_argument:
            self.require_current([base])
        for source in filter(self.views.__contains__, node.all_input_nodes):
            self.values[source] = self.views[source].value  # a call may have left its copy there
        self.steps = len(self.b.steps)

    def after(self, node: Node, value: Any) -> bool:
        """Whether the op's result is a view of an argument."""
        if not (base := self._base(node)):
            return False
        view, name, emitted = self.views[base], _name(node), len(self.b.steps) > self.steps
        if self.b.in_argument and value is view.value:
            if emitted:
                self._wrote(node, base)
            else:
                self._put_back(node, view)
            self.views[node] = _View(value, view.argument, self.versions[view.argument], view.since | {view.version})
        elif name in _VIEWS and not emitted and self._is_view(value, view.argument):
            whole = name != "split_with_sizes" and _numel(value) == _numel(view.value)
            self.views[node] = replace(view, value=value, since=view.since if whole else frozenset())
        elif name not in _SHAPE_ONLY or emitted:
            self.require_current([base])
        return node in self.views

    def require_current(self, nodes: Sequence[Node]) -> None:
        if any(view.version < self.versions[view.argument] for view in filter(None, map(self.views.get, nodes))):
            raise Overwritten

    def holds(self, argument: str, node: Node) -> bool:
        """Whether the argument already has these contents."""
        if node not in self.views or self.views[node].value.shape != self.b.buffers[argument].actual_shape:
            return False
        value = self.views[node].value
        index, loops = self.b.axes(value.shape)
        return simplify(value.at(index), Nest(loops, ()).extents) == Load(argument, index)

    def _base(self, node: Node) -> Node | None:
        first = node.args[0] if node.args else None
        return first if isinstance(first, Node) and first in self.views else None

    def _is_view(self, value: Any, argument: str) -> bool:
        def reads(part: Any) -> bool:
            element = self.b.element(part) if isinstance(part, Value) and 0 not in part.shape else None
            return isinstance(element, Load) and element.name == argument

        return all(map(reads, value if isinstance(value, list) else [value]))

    def _put_back(self, node: Node, whole: _View) -> None:
        """The part was found to be in its place. The rest must be unchanged too."""
        part = self.views.get(node.args[1])  # type: ignore[arg-type]
        if whole.version < self.versions[whole.argument] and not (part and whole.version in part.since):
            raise Overwritten

    def _wrote(self, node: Node, base: Node) -> None:
        """What a later op needs, and is yet to be computed from the old contents, is stored ahead of the write."""
        self.require_current([base])
        b, argument, now = self.b, self.views[base].argument, self.places[node]
        own = b.steps[self.steps :]
        del b.steps[self.steps :]

        def kept(source: Node, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return [kept(source, part) for part in value]
            if not isinstance(value, Value) or 0 in value.shape or value.buffer not in (None, argument):
                return value
            reads = any(load.name == argument for load in b.element(value).loads)
            return stored(b, value, stem_of(source)) if reads else value

        for source, value in self.values.items():
            if source not in self.views and any(self.places[user] > now for user in source.users):
                self.values[source] = kept(source, value)
        b.steps += own
        self.versions[argument] += 1


def _numel(value: Any) -> Any:
    return product(value.shape) if isinstance(value, Value) else None

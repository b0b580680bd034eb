"""Cuts a graph into regions, where a tensor has to be stored anyway: before a product, a convolution or attention.

So a region is such an op with its epilogue and the next one's prologue, as a residual sum with the next norm.
Convolutions stay together for a whole stage, since only inside a region can their images be channels-last.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from hotloop.tools.partition import Unfit
from hotloop.tools.partition.graphs import Piece, example, is_plain, region_of

MOST_NODES = 96
EXPANSION, BOTTLENECK = 2, 8  # between two products: the hidden layer of an MLP, and the rank of an adapter
FEWEST_CONVOLUTIONS = 4  # of a stage. Its first and last image are transposed, which fewer would not repay

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "bilinear", "__rmatmul__")
_WHOLE = ("scaled_dot_product_attention", "multi_head_attention_forward", "flex_attention", "lstm", "gru")

Nodes = Sequence[fx.Node]
Cut = Callable[[Nodes], Iterator[Nodes]]


@dataclass
class Partition:
    pieces: list[Piece] = field(default_factory=list)  # in the graph's order. Equal ones have one key
    unfit: list[tuple[fx.Node, str]] = field(default_factory=list)


def partition(graph: fx.Graph, cut: Cut | None = None) -> Partition:
    """Of a graph whose nodes have the meta that tape.py describes."""
    found, facts = Partition(), _Facts(graph)
    alike: dict[str, list[Nodes]] = defaultdict(list)
    for stretch in _stretches(graph, found):
        for nodes in _with_their_writers(cut(stretch) if cut else _cut(stretch, facts), facts):
            try:
                alike[region_of(nodes, ()).key].append(nodes)
            except Unfit as unfit:
                found.unfit += [(nodes[0], str(unfit))] * any(map(is_heavy, nodes))
    for group in alike.values():  # one kernel serves them all, so it gives what any of them needs
        places = sorted({nodes.index(node) for nodes in group for node in facts.needed(nodes)})
        found.pieces += [region_of(nodes, facts.one_for_each_storage(nodes, places)) for nodes in group]
    found.pieces.sort(key=lambda piece: facts.position[piece.nodes[0]])
    return found


def leave_out_caches(graph: fx.Graph) -> None:
    """A cache starts empty and grows by `cat`. Without those calls, the regions around it match at every step."""
    returned = set(graph.output_node().all_input_nodes)
    for node in (node for node in graph.nodes if node.op.startswith("call") and isinstance(example(node), Tensor)):
        if not example(node).numel() or (name_of(node) == "cat" and node in returned and _extends(node)):
            node.meta.setdefault("why", "")


def _extends(cat: fx.Node) -> bool:
    return any(each.op == "placeholder" or not example(each).numel() for each in cat.all_input_nodes)


def is_heavy(node: fx.Node) -> bool:
    return name_of(node) in (*_PRODUCTS, *_WHOLE) or _is_convolution(node)


def _is_convolution(node: fx.Node) -> bool:
    return name_of(node).startswith("conv")


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def storage_of(node: fx.Node) -> int | None:
    value = example(node)
    return value.untyped_storage()._cdata if is_plain(value) else None


class _Facts:
    def __init__(self, graph: fx.Graph) -> None:
        self.position = {node: place for place, node in enumerate(graph.nodes)}
        self.weights: set[fx.Node] = set()  # and what is made of them alone
        self.first: dict[int | None, fx.Node] = {}  # of each storage
        for node in graph.nodes:
            self.first.setdefault(storage_of(node), node)
            if node.meta.get("weight") or (node.all_input_nodes and self.weights.issuperset(node.all_input_nodes)):
                self.weights.add(node)
        self.returned = set(map(storage_of, graph.output_node().all_input_nodes)) - {None}

    def operands(self, node: fx.Node) -> list[fx.Node]:
        found = (each for each in node.all_input_nodes if each not in self.weights)
        return [each for each in found if isinstance(example(each), Tensor)]

    def size(self, node: fx.Node) -> int:
        return max((example(each).numel() for each in self.operands(node)), default=0)

    def written(self, nodes: Nodes) -> set[fx.Node]:
        return {self.first[each._cdata] for node in nodes for each in node.meta.get("writes", ())}

    def needed(self, nodes: Nodes) -> list[fx.Node]:
        """What later code uses. What it only holds can be computed again, unless the region has changed its inputs or
        it shares memory with a result."""
        inside, end = set(nodes), self.position[nodes[-1]] + 1
        made = [node for node in nodes if storage_of(node) and self.first[storage_of(node)] in inside]
        used = [node for node in made if not inside.issuperset(node.users)]
        writes = not inside.issuperset(self.written(nodes))
        freed = {node: node.meta.get("freed", math.inf if "watcher" in node.meta else 0) for node in made}
        shared = set(map(storage_of, used))
        held = (node for node in made if freed[node] >= end)
        return [*used, *(node for node in held if (writes and freed[node] > end) or storage_of(node) in shared)]

    def one_for_each_storage(self, nodes: Nodes, places: Sequence[int]) -> list[fx.Node]:
        """Of several views, the tensor that they are made from."""
        views: dict[int | None, list[fx.Node]] = defaultdict(list)
        for place in places:
            views[storage_of(nodes[place])].append(nodes[place])
        return [group[0] if len(group) == 1 else self.first[storage] for storage, group in views.items()]


def _stretches(graph: fx.Graph, found: Partition) -> Iterator[list[fx.Node]]:
    """Of calls in one context, between those that no region can hold."""
    stretch: list[fx.Node] = []
    context: Any = None
    for node in (node for node in graph.nodes if node.op != "placeholder"):
        ends = node.op == "output" or "why" in node.meta
        if stretch and (ends or node.meta.get("context", context) != context):
            yield stretch
            stretch = []
        if node.meta.get("why"):
            found.unfit.append((node, node.meta["why"]))
        if not ends:
            context = node.meta.get("context", context)
            stretch.append(node)


def _cut(stretch: Nodes, facts: _Facts) -> Iterator[Nodes]:
    region: list[fx.Node] = []
    for node in stretch:
        heavy = [each for each in region if is_heavy(each)]
        is_call = "context" in node.meta  # and not the choice of one of a call's results
        # As logits: a kernel would be given a cotangent of zeros for them.
        returned = heavy and region[-1] is heavy[-1] and storage_of(region[-1]) in facts.returned
        end = 0
        if is_call and (returned or (region and _is_loss(region[-1], facts))):
            end = len(region)
        elif is_call and len(region) >= MOST_NODES:
            end = _end_of_block(region, facts) or _end_of_turn(region)
        elif heavy and _is_convolution(node) and _is_convolution(heavy[-1]):
            if example(node).shape[2:] != example(heavy[-1]).shape[2:]:
                end = _end_of_block([*region, node], facts)
        elif is_heavy(node) and not (heavy and _continues(region, heavy, node, facts)):
            end = _start_of_prologue(region, heavy, node) if heavy else len(region)
        if end:
            yield region[:end]
        region = [*region[end:], node]
    yield region


def _is_loss(node: fx.Node, facts: _Facts) -> bool:
    """What is done to that one number costs nothing, and differs from caller to caller."""
    value = example(node)
    return isinstance(value, Tensor) and value.requires_grad and not value.dim() and facts.size(node) > 1


def _start_of_prologue(region: Nodes, heavy: Nodes, node: fx.Node) -> int:
    """Of the last calls that prepare this op and have nothing to do with the earlier ones, as a mask's do."""
    after, before = _after(heavy, region), set(node.all_input_nodes)
    end = max(place + 1 for place, each in enumerate(region) if each in after)
    for each in reversed(region[end:]):
        if each in before:
            before.update(each.all_input_nodes)
    if region[end - 1] in before and name_of(region[end - 1]) == "__getitem__" and end > 1:
        return end - 1  # a head chooses its tokens, so that the last layer is like the others
    return next((place for place in range(end, len(region)) if region[place] in before), len(region))


def _end_of_block(region: Nodes, facts: _Facts) -> int:
    """The last place before a convolution that the fewest tensors cross, or 0 if a stage is too short for a cut."""

    def crossing(place: int) -> int:
        start = facts.position[region[place]]
        made = (each for each in region[:place] if each not in facts.weights)
        return sum(any(facts.position[user] >= start for user in each.users) for each in made)

    places = [place for place, each in enumerate(region) if _is_convolution(each)]
    return min(reversed(places[FEWEST_CONVOLUTIONS:]), key=crossing, default=0)


def _end_of_turn(region: Nodes) -> int:
    """Where the last turn of a Python loop begins, so that the regions of a long one are alike. Or else the end."""
    places: dict[Any, list[int]] = defaultdict(list)
    for place, node in enumerate(region):
        if "context" in node.meta:
            constants = [each for each in node.args if isinstance(each, int | float)]
            places[node.meta.get("site", node.meta.get("stack_trace")), node.target, *constants].append(place)
    return next((each[-1] for each in places.values() if each[0] < len(region) // 2 <= each[-1]), len(region))


def _after(heavy: Nodes, region: Nodes) -> set[fx.Node]:
    found = set(heavy)
    for node in region:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
            found.update(node.all_input_nodes[: bool(node.meta.get("writes"))])
    return found


def _with_their_writers(regions: Iterator[Nodes], facts: _Facts) -> list[Nodes]:
    """A region that adds in place to the one before it, as a shortcut does, joins that one."""
    joined: list[Nodes] = []
    for region in regions:
        if joined and not facts.written(region).isdisjoint(joined[-1]) and len(joined[-1]) < MOST_NODES:
            region = [*joined.pop(), *region]
        joined.append(region)
    return joined


def _continues(region: Nodes, heavy: Nodes, node: fx.Node, facts: _Facts) -> bool:
    """Whether the op gains from being in one program with the region's earlier ones."""
    operands, last = facts.operands(node), heavy[-1]
    if name_of(node) in _WHOLE or name_of(last) in _WHOLE:
        return False
    if _after(heavy, region).isdisjoint(operands):  # siblings, whose gradients add up
        return not _after(facts.operands(heavy[0]), [*region, node]).isdisjoint([node])
    if name_of(node) not in _PRODUCTS:
        return False
    if _is_of_activations(node, facts) or _is_of_activations(last, facts):  # attention, written out
        return _is_of_activations(node, facts) and _is_of_activations(last, facts)
    first, size = facts.size(heavy[0]), facts.size(node)
    whole = size >= example(last).numel()  # and not a few of its rows, as a classifier takes
    return name_of(heavy[0]) in _PRODUCTS and (size >= first * EXPANSION or (whole and size * BOTTLENECK <= first))


def _is_of_activations(node: fx.Node, facts: _Facts) -> bool:
    return name_of(node) in _PRODUCTS and name_of(node) != "linear" and len(facts.operands(node)) > 1

"""Cuts a step of decoding at its residual stream. One token's tensors cost nothing to store and each kernel's start
does, so a region is a whole block: a norm, which its products can absorb, and all up to the residual sum."""

from collections.abc import Iterator, Sequence

from torch import fx

from hotloop.tools.partition.cuts import is_heavy

MOST_NODES = 160


def blocks(stretch: Sequence[fx.Node]) -> Iterator[Sequence[fx.Node]]:
    """A block starts where one tensor is all that the weights have made and later calls need."""
    position = {node: place for place, node in enumerate(stretch[0].graph.nodes)}
    made: set[fx.Node] = set()
    ends: dict[fx.Node, int] = {}  # the last use of each of those
    products: list[int] = []
    for node in position:
        if node.meta.get("weight") or not made.isdisjoint(node.all_input_nodes):
            made.add(node)
            products += [position[node]] * is_heavy(node)
            if node.op != "placeholder" and node.users:
                ends[node] = max(position[user] for user in node.users)
    region: list[fx.Node] = []
    opening: list[fx.Node] = []  # what was live at the region's start. After a cast that does nothing, it still is
    for node in stretch:
        here = position[node]
        live = [each for each, end in ends.items() if position[each] < here <= end]
        if (
            region
            and "context" in node.meta
            and (len(region) >= MOST_NODES or (_starts(node, live) and live != opening))
        ):
            following = next((place for place in products if place >= here), None)
            has_product = any(position[each] in products for each in region)
            if len(region) >= MOST_NODES or (following and (has_product or ends[live[0]] > following)):
                yield region
                region, opening = [], live
        region.append(node)
    yield region


def _starts(node: fx.Node, live: Sequence[fx.Node]) -> bool:
    return len(live) == 1 and live[0] in node.all_input_nodes

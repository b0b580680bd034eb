"""Sorts nests by how many others must run before them, one after another."""

from collections import defaultdict
from collections.abc import Sequence

from hotloop.tools.ir.expr import Index
from hotloop.tools.ir.index import bounds
from hotloop.tools.ir.nest import Nest, Stmt

Box = tuple[tuple[float, float], ...]  # the least and the greatest position in each dimension


def levels(nests: Sequence[Nest]) -> list[list[Nest]]:
    """Those of one level may run in any order, or at once. Two that each write another part of a tensor may too."""
    read: dict[str, int] = {}  # the first level that may overwrite each tensor
    written: dict[str, dict[Box, int]] = defaultdict(dict)  # and that may touch each part
    found: list[list[Nest]] = []
    for nest in nests:
        parts = {name: box(nest, stmt) for name, stmt in nest.writers.items()}
        after = [level for name in nest.reads for level in written[name].values()]
        for name, part in parts.items():
            after += [read.get(name, 0), *(level for other, level in written[name].items() if meet(part, other))]
        level = max(after, default=0)
        found += [[]] * (level == len(found))
        found[level].append(nest)
        read |= {name: max(read.get(name, 0), level + 1) for name in nest.reads}
        for name, part in parts.items():
            written[name][part] = level + 1
    return found


def box(nest: Nest, stmt: Stmt) -> Box:
    """Around what a statement writes."""
    return tuple(bounds(at, nest.extents) for at in stmt.index)


def meet(one: Box, other: Box) -> bool:
    return all(low <= top and bottom <= high for (low, high), (bottom, top) in zip(one, other, strict=True))


def only_element(nest: Nest, tensor: str) -> Index | None:
    """The index of the one element that a nest writes of a tensor which it does not read."""
    index = nest.writers[tensor].index
    fixed = not any(position.variables or position.sizes or position.loads for position in index)
    return index if index and fixed and tensor not in nest.reads else None

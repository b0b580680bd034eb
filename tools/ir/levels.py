"""Sorts nests by how many others must run before them, one after another."""

from collections import defaultdict
from collections.abc import Sequence

from hotloop.tools.ir.expr import Index
from hotloop.tools.ir.program import Nest


def levels(nests: Sequence[Nest]) -> list[list[Nest]]:
    """Those of one level may run in any order, or at once. Two that each write another element of a tensor may too."""
    read: dict[str, int] = {}  # the first level that may overwrite each tensor
    written: dict[str, dict[Index | None, int]] = defaultdict(dict)  # and that may touch each element, or all
    found: list[list[Nest]] = []
    for nest in nests:
        parts = {name: only_element(nest, name) for name in nest.writes}
        after = [level for name in nest.reads for level in written[name].values()]
        for name, part in parts.items():
            earlier = written[name]
            after += [read.get(name, 0), *([earlier.get(part, 0), earlier.get(None, 0)] if part else earlier.values())]
        level = max(after, default=0)
        found += [[]] * (level == len(found))
        found[level].append(nest)
        read |= {name: max(read.get(name, 0), level + 1) for name in nest.reads}
        for name, part in parts.items():
            written[name][part] = level + 1
    return found


def only_element(nest: Nest, tensor: str) -> Index | None:
    """The index of the one element that a nest writes of a tensor which it does not read."""
    index = nest.writers[tensor].index
    fixed = not any(position.variables or position.sizes for position in index)
    return index if index and fixed and tensor not in nest.reads else None

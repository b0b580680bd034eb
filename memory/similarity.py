"""How alike two problems are: by what their programs do, by their sizes, and by their hardware."""

import math
from collections import Counter
from collections.abc import Sequence

from hotloop.memory.records import Problem

# Distances are in doublings of a size.
OTHER_STRUCTURE = 4.0
OTHER_OPS = 8.0  # when no scalar operation is shared
OTHER_RULES = 2.0  # another precision, or frozen weights
OTHER_HARDWARE = 16.0


def distance(ours: Problem, theirs: Problem) -> float:
    total = size_distance(ours.outline.sizes, theirs.outline.sizes)
    if ours.structure != theirs.structure:
        a, b = Counter(ours.outline.ops), Counter(theirs.outline.ops)
        total += OTHER_STRUCTURE + OTHER_OPS * ((a - b) + (b - a)).total() / max((a | b).total(), 1)
    total += OTHER_RULES * ((ours.precision, ours.frozen_weights) != (theirs.precision, theirs.frozen_weights))
    return total + OTHER_HARDWARE * (ours.hardware != theirs.hardware)


def size_distance(ours: Sequence[int], theirs: Sequence[int]) -> float:
    """Shapes of different ranks are compared as rows and a last axis."""
    if len(ours) != len(theirs):
        ours, theirs = ((math.prod(sizes[:-1]), math.prod(sizes[-1:])) for sizes in (ours, theirs))
    return sum(abs(math.log2(max(a, 1)) - math.log2(max(b, 1))) for a, b in zip(ours, theirs, strict=True))

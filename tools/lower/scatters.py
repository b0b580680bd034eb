"""Writes at a few positions that a tensor gives, as a decode step makes to its cache."""

import itertools
import math
from collections.abc import Sequence

from hotloop.tools.ir.expr import Const, Expr, Index, all_of, op, where
from hotloop.tools.lower.builder import Builder, Unsupported, Value, rule
from hotloop.tools.lower.views import from_either_end

MOST_POSITIONS = 8  # each element is compared with all of them


@rule("index_put")
def _index_put(b: Builder, x: Value, selectors: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    used = {dim: selector for dim, selector in enumerate(selectors) if selector is not None}
    if any(selector.dtype not in ("i32", "i64") for selector in used.values()) or (accumulate and x.dtype == "bool"):
        raise Unsupported
    rank = max(selector.rank for selector in used.values())
    shapes = [(1,) * (rank - selector.rank) + selector.shape for selector in used.values()]
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    if math.prod(shape) > MOST_POSITIONS or new.rank > x.rank - len(used) + rank:
        raise Unsupported
    start = min(used) if max(used) - min(used) < len(used) else 0

    def element(index: Index) -> Expr:
        plain = [position for dim, position in enumerate(index) if dim not in used]
        result = x.at(index)
        for point in itertools.product(*(map(Const, range(size)) for size in shape)):
            picked = {dim: selector.broadcast(point) for dim, selector in used.items()}
            wrapped = {dim: from_either_end(at, x.shape[dim]) for dim, at in picked.items()}
            hit = all_of(op("eq", index[dim], at) for dim, at in wrapped.items())
            value = new.cast(x.dtype).broadcast((*plain[:start], *point, *plain[start:]))
            result = where(hit, result + value if accumulate else value, result)
        return result

    return b.store(b.result(element))

"""Which tiles of two nests touch the same elements. A tile's share of an access is bounded by a box."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Derived, Loop, Nest
from hotloop.tools.ir.program import Program

_MOST_PAIRS = 1 << 24  # of tiles; larger nests are taken to depend on each other wholly

Interval = tuple[np.ndarray, np.ndarray]  # the least and the greatest value in each tile


@dataclass(frozen=True)
class Footprint:
    """One access by every tile of a nest. It names no tensor, so that equal layers share their analysis."""

    loops: tuple[Loop, ...]
    derived: tuple[Derived, ...]
    index: tuple[Expr | None, ...]  # None where the position comes from memory, so may be anywhere
    shape: tuple[int, ...]

    @property
    def grid(self) -> dict[str, int]:
        return {loop.name: loop.extent for loop in self.loops if loop.kind == "grid"}

    @property
    def tiles(self) -> int:
        return math.prod(self.grid.values())

    def box(self) -> list[Interval]:
        first, grid = np.zeros(self.tiles, np.int64), self.grid
        known = {loop.name: (first, first + loop.extent - 1) for loop in self.loops}
        places = np.unravel_index(np.arange(self.tiles), tuple(grid.values())) if grid else ()
        known |= {name: (place, place) for name, place in zip(grid, places, strict=True)}
        for axis in reversed(self.derived):
            low, high = _interval(axis.value, known)
            known[axis.name] = (low, np.minimum(high, axis.extent - 1))
        box = []
        for position, size in zip(self.index, self.shape, strict=True):
            low, high = (first, first + size) if position is None else _interval(position, known)
            box.append((np.maximum(low, first), np.minimum(high, first + size - 1)))
        return box


def _interval(expr: Expr, known: dict[str, Interval]) -> Interval:
    if isinstance(expr, Const):
        return np.asarray(expr.value), np.asarray(expr.value)
    if isinstance(expr, Var):
        return known[expr.name]
    assert isinstance(expr, Op)
    (low, high), (other_low, other_high) = (_interval(arg, known) for arg in (expr.args[0], expr.args[-1]))
    match expr.name:
        case "neg":
            return -high, -low
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "mul":  # one side is a constant
            ends = (low * other_low, high * other_high)
            return np.minimum(*ends), np.maximum(*ends)
        case "floordiv":
            return low // other_low, high // other_low
    wraps = low // other_low != high // other_low
    return np.where(wraps, 0, low % other_low), np.where(wraps, other_low - 1, high % other_low)


Clashes = frozenset[tuple[Footprint, Footprint]]


def shared_tensors(earlier: Nest, later: Nest) -> frozenset[str]:
    """Those that force an order: read after a write, written after a read, or written twice."""
    return earlier.writes & (later.reads | later.writes) | earlier.reads & later.writes


def clashes(program: Program, earlier: Nest, later: Nest, tensors: frozenset[str]) -> Clashes:
    """The pairs of accesses to these tensors of which at least one writes."""
    return frozenset(
        (first, second)
        for tensor in tensors
        for first, first_writes in _regions(program, earlier, tensor)
        for second, second_writes in _regions(program, later, tensor)
        if first_writes or second_writes
    )


def _regions(program: Program, nest: Nest, tensor: str) -> list[tuple[Footprint, bool]]:
    def region(access: Load) -> Footprint:
        index = tuple(position if is_index(position) else None for position in access.index)
        return Footprint(nest.loops, nest.derived, index, program.buffers[tensor].shape)

    if tensor in nest.writers:  # a nest reads what it writes only where it writes it
        return [(region(nest.writers[tensor].store), True)]
    return [(region(load), False) for stmt in nest.stmts for load in stmt.loads if load.name == tensor]


@lru_cache(maxsize=32)
def overlaps(pairs: Clashes) -> np.ndarray | None:
    """[later tile, earlier tile] says whether they clash. None means that all do."""
    earlier, later = next(iter(pairs))
    if earlier.tiles * later.tiles > _MOST_PAIRS:
        return None
    found = np.zeros((later.tiles, earlier.tiles), bool)
    for first, second in pairs:
        meets = np.ones_like(found)
        for (low, high), (other_low, other_high) in zip(first.box(), second.box(), strict=True):
            meets &= (low <= other_high[:, None]) & (other_low[:, None] <= high)
        found |= meets
    return None if found.all() else found

"""Orders a tile by a bitonic network, which halves the row as soon as it has runs as long as the result.

Each bit of a term's place in the tile is a dimension of two, so that Triton knows which partners one thread holds.
"""

from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.tiles import Frame, Tiles, TileValue
from hotloop.tools.ir.expr import Expr
from hotloop.tools.ir.nest import DOUBLES, HELD, Illegal, Loop, Nest
from hotloop.tools.ir.ordering import Ordering, orderings
from hotloop.tools.ir.program import Program

_SHORT_BITS = 8  # in a longer row most steps are shuffles, where sums only take more registers
_VECTOR_BITS = 2  # a thread loads at least four neighbours


def in_lanes(program: Program, nest: Nest) -> Nest:
    """A network takes all of a row at once, and gives all ranks, so their loops are lanes even if no move said so."""
    for order in [Ordering(program, nest, stmt) for stmt in orderings(nest)]:
        for loop in map(nest.loop, (*order.row, *order.ranks)):
            if loop.kind in ("serial", "unroll", "pipeline"):
                nest = nest.with_loop(Loop(loop.name, loop.extent, "lane"))
    return nest


@dataclass(frozen=True)
class Network:
    tiles: Tiles
    order: Ordering

    def results(self) -> list[TileValue]:
        """The keys and the positions. Where they fit one integer, the network moves only that."""
        tiles, order, (name, places) = self.tiles, self.order, self.order.stmt.targets
        if not (order.takes_all_ranks and tiles.widths.keys() >= {*order.ranks}):
            raise Illegal(f"the order of {name} needs its ranks as one whole lane")
        keep = tiles.condition([*order.doubts, *tiles.padding(order.row)])
        size, bits = order.keys.itemsize * 8, order.position_bits
        terms = order.terms(keep)
        tiles.expect(*terms)
        key, place = self._terms(terms[0], max(size, 32)), self._terms(terms[1], 32)
        if places not in order.nest.reads and places not in order.program.stored:
            best = self._result(f"{tiles.helper('top_keys')}({self._cube(key)}, {self._counts}, False)")
            return [replace(best, code=f"{best.code}.to(tl.int64)"), best]
        if size == 64:
            keys, found = tiles.name(name), tiles.name(places)
            arguments = f"{self._cube(key)}, {self._cube(place)}, {self._counts}"
            tiles.line(f"{keys}, {found} = {tiles.helper('top_pairs')}({arguments})")
            return [self._result(keys), self._result(f"{found}.to(tl.int64)")]
        # Neither integer is negative, and one of 62 bits is no NaN if it is read as a double.
        wide = size + bits > 31
        doubles = wide and any(order.nest.loop(lane).option == DOUBLES for lane in order.ranks)
        above = f"({key.atom}{'.to(tl.int64)' * wide} + {-order.lowest}) << {bits}"
        below = f"({order.absent} - {place.atom}){'.to(tl.uint32).to(tl.int64)' * wide}"
        packed = tiles.assign("packed", replace(key, code=f"({above}) | {below}", level=0))
        by_sums = doubles and size + bits <= 52 and self._bits(order.row) <= _SHORT_BITS
        network, options = ("top_by_sums", "") if by_sums else ("top_keys", f", {doubles}")
        best = self._result(f"{tiles.helper(network)}({self._cube(packed)}, {self._counts}{options})")
        found = f"({order.absent} - ({best.code}.to(tl.int32) & {order.absent})).to(tl.int64)"
        return [
            replace(best, code=f"(({best.code} >> {bits}).to(tl.int64) - {-order.lowest})"),
            replace(best, code=found),
        ]

    @property
    def _kept(self) -> Frame:
        return self.tiles.dims_of(self.order.stmt.loops.difference(self.order.row, self.order.ranks))

    @property
    def _row(self) -> list[str]:
        return sorted(self.order.row, key=lambda lane: self.tiles.nest.loop(lane).option != HELD)

    @property
    def _frame(self) -> Frame:
        return (*self._kept, *((lane,) for lane in self._row))

    def _bits(self, lanes: tuple[str, ...]) -> int:
        return sum(self.tiles.widths[lane].bit_length() - 1 for lane in lanes)

    @property
    def _counts(self) -> str:
        return f"{self._bits(self.order.row)}, {self._bits(self.order.ranks)}"

    def _terms(self, expr: Expr, size: int) -> TileValue:
        tiles = self.tiles
        value = tiles.arranged(tiles.value(expr), self._frame)
        typed = TileValue(f"tl.cast({value.code}, tl.int{size})", value.dims, len(tiles.scopes) - 1)
        return tiles.spread(typed, self._frame)

    def _cube(self, terms: TileValue) -> str:
        """The network starts on the last dimensions, and halves those before them from the back. A step is cheapest
        within a thread, and halving saves work only there."""
        tiles, kept = self.tiles, len(self._kept)
        lanes = [lane for lane in self._row for _ in range(self._bits((lane,)))]
        rising = list(reversed(range(len(lanes))))
        held = [at for at in rising[_VECTOR_BITS:] if tiles.nest.loop(lanes[at]).option == HELD]
        near = [*rising[:_VECTOR_BITS], *held]
        far, missing = [at for at in rising if at not in near], max(self._bits(self.order.ranks) - len(near), 0)
        used = [*near, *far[:missing], *reversed(far[missing:])]
        cube = f"tl.reshape({terms.code}, {[*tiles.shape(self._kept), *[2] * len(lanes)]})"
        if used == rising:
            return cube
        return f"tl.permute({cube}, {(*range(kept), *(kept + at for at in reversed(used)))})"

    def _result(self, cube: str) -> TileValue:
        tiles = self.tiles
        dims = (*self._kept, *tiles.dims_of(self.order.ranks))
        code = f"tl.reshape({cube}, {tiles.shape(dims)})" if self.order.ranks else cube
        return tiles.assign("ordered", tiles.arranged(TileValue(code, dims, len(tiles.scopes) - 1), tiles.frame))

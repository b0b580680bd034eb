"""Two products of one operand as one dot. Hopper reads that operand once, and neither result leaves the registers."""

from collections.abc import Mapping

from hotloop.tools.codegen.triton.dot import Dot
from hotloop.tools.codegen.triton.tiles import Tiles, TileValue
from hotloop.tools.ir.boxes import stacked
from hotloop.tools.ir.contraction import Contraction, contraction
from hotloop.tools.ir.expr import Expr, Load
from hotloop.tools.ir.nest import Illegal, Loop, Stmt

# A descriptor's first stride is the distance between the weights, so neither is copied. It cannot be negative.
ON_THE_HOST = '''

def _stacked(first, second, shape, strides, block):
    """A descriptor of both tensors. If the second comes first in it, it has a third slice, which is never read."""
    swapped = second.data_ptr() < first.data_ptr()
    low, high = (second, first) if swapped else (first, second)
    gap = high.data_ptr() - low.data_ptr()
    if not (low.is_cuda and low.nbytes <= gap < 2**40 and gap % 16 == 0):
        low, gap = torch.stack([low, high]), low.nbytes
    return TensorDescriptor(low, [2 + swapped, *shape], [gap // low.itemsize, *strides], block)
'''
_BOTH = "#both"  # a lane of two, which only the dot has


class StackedDot(Dot):
    """The first product, whose total holds the second's too."""

    def __init__(self, parts: Contraction, loop: Loop, weights: tuple[Load, Load]) -> None:
        super().__init__(parts, loop)
        self.weights, self.dims = weights, (self.rows, (_BOTH, *self.columns))
        self.swapped, self.second = "", TileValue("")

    def product(self, tiles: Tiles, conditions: list[Expr], total: str | None, known: Mapping[Expr, Expr]) -> str:
        first, second = self.weights
        own = [each for each in conditions if tiles.nest.loops_of(each).isdisjoint(self.columns)]
        (left,), unit = self._shared(tiles, self.operands[0], (self.rows, self.depth), own)
        if unit or not (copy := tiles.box(first, (self.depth, self.columns), conditions, above=second.name)):
            raise Illegal(f"TMA cannot copy {first.name} and {second.name} together")
        name, start, (_, columns, depth) = copy
        self.swapped = f"{name}.shape[0] == 3"
        return f"tl.dot({left}, tl.permute({name}.load({start.code}).reshape({[2 * columns, depth]}), (1, 0)), {total})"

    def result(self, tiles: Tiles, total: TileValue) -> TileValue:
        low, high, dims = tiles.name("low"), tiles.name("high"), (self.rows, self.columns)
        rows, columns = tiles.shape(dims)
        tiles.line(f"{low}, {high} = tl.split(tl.permute(tl.reshape({total.code}, {[rows, 2, columns]}), (0, 2, 1)))")
        first, self.second = (
            TileValue(f"tl.where({self.swapped}, {yes}, {no})", dims, total.depth)
            for yes, no in ((high, low), (low, high))
        )
        return first


class CarriedDot(Dot):
    """The second product. Its own total stays zero, and Triton drops it."""

    def __init__(self, parts: Contraction, loop: Loop, carrier: StackedDot) -> None:
        super().__init__(parts, loop)
        self.carrier = carrier

    def product(self, tiles: Tiles, conditions: list[Expr], total: str | None, known: Mapping[Expr, Expr]) -> str:
        return str(total)

    def result(self, tiles: Tiles, total: TileValue) -> TileValue:
        return self.carrier.second


def stacked_dots(tiles: Tiles) -> dict[Stmt, Dot]:
    nest = tiles.nest
    one, other = (contraction(nest, stmt) for stmt in nest.stmts[:2])
    loop = next(each for each in nest.loops if each.kind == "dot" and each.name in one.stmt.loops)
    carrier = StackedDot(one, loop, stacked(tiles.program, nest))
    tiles.widths = {**tiles.widths, _BOTH: 2}
    return {one.stmt: carrier, other.stmt: CarriedDot(other, loop, carrier)}

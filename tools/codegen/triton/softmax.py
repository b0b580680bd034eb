"""A softmax whose lanes are also the depth of a dot. Sums over the same scores share one maximum and one exp."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hotloop.tools.codegen.triton.approximate import LOG2_E, without_scale
from hotloop.tools.codegen.triton.tiles import Frame, Tiles, TileValue
from hotloop.tools.ir.expr import Expr, Op, op, where


@dataclass(frozen=True)
class Weights:
    """What one tile of scores gives."""

    values: Expr  # exp(score - the maximum so far)
    decay: Expr | None  # brings the earlier tiles' sums to that maximum
    top: TileValue


class RunningMaximum:
    """It is of the scores without their constant factor, which joins the one that exp2 needs."""

    def __init__(self, tiles: Tiles, stem: str, scores: Expr, conditions: Sequence[Expr], lanes: Frame) -> None:
        self.tiles, self.stem, self.conditions, self.lanes = tiles, stem, conditions, lanes
        self.scores, self.scale = without_scale(scores)
        spanned = tiles.dims_of(tiles.nest.loops_of(scores, *conditions))
        self.dims: Frame = tuple(dim for dim in spanned if dim not in lanes)
        self.top: TileValue | None = None  # while its loop is open
        self._step: tuple[object, Weights] | None = None

    def begin(self) -> None:
        if not self.top:
            self.top = TileValue(self.tiles.name(f"{self.stem}_top"), self.dims)
            self.tiles.line(f'{self.top.code} = tl.full({self.tiles.shape(self.dims)}, float("-inf"), tl.float32)')

    def step(self) -> Weights:
        """Once in each body of the loop."""
        scope = self.tiles.scopes[-1]
        if not self._step or self._step[0] is not scope:
            self._step = scope, self._advance()
        return self._step[1]

    def _advance(self) -> Weights:
        tiles, depth = self.tiles, len(self.tiles.scopes) - 1
        masked = tiles.value(where(tiles.condition(self.conditions), self.scores, float("-inf")))
        frame = tuple(dim for dim in tiles.frame if dim in (*self.dims, *self.lanes))
        scores = most = tiles.assign("scores", replace(tiles.spread(masked, frame), depth=depth))
        for lane in self.lanes:
            code = f"tl.reduce({most.code}, {most.dims.index(lane)}, {tiles.helper('maximum')})"
            most = TileValue(code, tuple(dim for dim in most.dims if dim != lane), depth)
        old = tiles.bind(replace(self.top, depth=depth)) if self.top else None
        top = tiles.assign("top", tiles.value(op("max", old, tiles.bind(most))) if old else most)
        new = tiles.bind(top)
        base = self._named("base", where(op("eq", new, float("-inf")), 0.0, new))
        weights = self._named("weights", self._exp(tiles.bind(scores) - base))
        decay = self._named("decay", self._exp(old - base)) if old else None
        if self.top:
            tiles.line(f"{self.top.code} = {top.code}")
        return Weights(weights, decay, top)

    def _exp(self, gap: Expr) -> Expr:
        """The scale comes after the subtraction: one fused multiply-add would overflow for scores above 2**31."""
        return Op("exp2", (gap * (self.scale * LOG2_E),))

    def _named(self, stem: str, expr: Expr) -> Expr:
        return self.tiles.bind(self.tiles.assign(stem, self.tiles.value(expr)))

    def result(self) -> TileValue:
        """A plain product could be fused into a later subtraction of itself, which would then not give zero."""
        top = replace(self.top or self.step().top, depth=len(self.tiles.scopes) - 1)
        return top if self.scale == 1 else replace(top, code=f"tl.fma({top.code}, {self.scale!r}, 0.0)")

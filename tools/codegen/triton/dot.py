"""Sums of products on tensor cores."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hotloop.tools.codegen.triton.tiles import Frame, Tiles, TileValue
from hotloop.tools.ir.contraction import dotted, is_pair
from hotloop.tools.ir.expr import Expr, Load, where
from hotloop.tools.ir.program import Illegal, Loop, Nest, Stmt

_SMALLEST = 16  # of each dimension of a dot
_DTYPES = {"f16": "float16", "bf16": "bfloat16"}


class Dot:
    """The operand that owns the first lane goes on the left, where Hopper can take it from registers."""

    def __init__(self, nest: Nest, loop: Loop) -> None:
        products = dotted(nest, loop.name)  # a move since Tensorize may have changed the nest
        parts = products[0]
        lanes = [each.name for each in nest.loops if each.kind == "lane" and each.name in parts.stmt.loops]
        sides = [tuple(lane for lane in lanes if lane in side) for side in (parts.rows, parts.columns)]
        if not all(sides) or sum(map(len, sides)) != len(lanes):
            raise Illegal(f"a dot needs lanes for the rows and for the columns of {parts.stmt.name}, and no others")
        self.rows, self.columns = sides if lanes[0] in sides[0] else sides[::-1]
        self.operands = {each.stmt: each.operands[:: 1 if lanes[0] in each.rows else -1] for each in products}
        self.depth, self.format = (loop.name,), str(loop.option)
        self.dims: Frame = (self.rows, self.columns)
        self._ready: dict[tuple[Expr, ...], tuple[list[str], str]] = {}  # an operand that products share is loaded once

    def __contains__(self, stmt: Stmt) -> bool:
        return stmt in self.operands

    def widen(self, widths: dict[str, int]) -> None:
        for dim in (self.rows, self.columns, self.depth):
            widths[dim[0]] *= max(_SMALLEST // math.prod(widths[lane] for lane in dim), 1)

    def product(self, tiles: Tiles, stmt: Stmt, conditions: list[Expr], total: str | None) -> str:
        """Code for one step's product, added to `total` if there is one."""
        frames = ((self.rows, self.depth), (self.depth, self.columns))
        fits = [[c for c in conditions if tiles.nest.loops_of(c).isdisjoint(side)] for side in self.dims[::-1]]
        if not set(conditions) <= {*fits[0], *fits[1]}:
            raise Illegal(f"a condition on {stmt.name} ties its rows to its columns")
        keys = [(operand, *fit) for operand, fit in zip(self.operands[stmt], fits, strict=True)]
        for key, frame in zip(keys, frames, strict=True):
            self._ready[key] = self._ready.get(key) or self._operand(tiles, key[0], frame, key[1:])
        (a, a_unit), (b, b_unit) = (self._ready[key] for key in keys)
        # The units are multiplied first. A large one alone could overflow a result that the other brings back.
        units = f" * ({a_unit} * {b_unit})" if a_unit and b_unit else f" * {a_unit}{b_unit}" * bool(a_unit or b_unit)
        if self.format != "f16x3" and not units:
            precision = {"f32": ', input_precision="ieee"', "tf32": ', input_precision="tf32"'}.get(self.format, "")
            return f"tl.dot({', '.join([a[0], b[0], *([total] if total else [])])}{precision})"

        small = ""
        for left, right in [*((low, b[0]) for low in a[1:]), *((a[0], low) for low in b[1:])]:
            name = small.lstrip(", ") or tiles.name("small")
            tiles.line(f"{name} = tl.dot({left}, {right}{small})")
            small = f", {name}"
        if total:
            tiles.line("# Tensor cores truncate as they add, so each step is summed apart from the total.")
        return f"{total} + " * bool(total) + f"tl.dot({a[0]}, {b[0]}{small}){units}"

    def _operand(self, tiles: Tiles, operand: Expr, frame: Frame, conditions: Sequence[Expr]) -> tuple[list[str], str]:
        """Names for its high part and any low part, and for the unit that they are scaled by."""
        stem, native = "a" if frame[1] == self.depth else "b", self.format.removesuffix("x3")
        split = is_pair(operand) and self.format == "f16x3"
        parts = operand.children if split else [operand]
        stored = [part for part in parts if isinstance(part, Load) and part.name not in tiles.nest.writers]
        if len(stored) == len(parts) and all(tiles.program.buffers[load.name].dtype == native for load in stored):
            rest = tiles.condition(c for c in conditions if c not in tiles.safety(stored[0]))
            values = [tiles.assign(load.name, tiles.load(load, frame)) for load in stored]
            kept = (tiles.value(where(rest, tiles.bind(value), 0), frame) for value in values)
            return [tiles.assign(stem, tiles.spread(value, frame)).code for value in kept], ""

        masked = set(tiles.safety(operand)) if isinstance(operand, Load) and stored else set()
        rest = tiles.condition(c for c in conditions if c not in masked)
        value = tiles.spread(tiles.value(where(rest, operand, 0.0), frame), frame)
        narrow = all(tiles.program.buffers[load.name].dtype == "f16" for load in operand.loads)
        if native == "f16" and not (narrow and self.format == "f16"):
            high, low, unit = (tiles.name(f"{stem}_{part}") for part in ("hi", "lo", "unit"))
            arguments = f"{value.code}, {frame.index(self.depth)}, {self.format == 'f16x3'}"
            tiles.line(f"{high}, {low}, {unit} = {tiles.helper('split_halves')}({arguments})")
            return [high, low] if self.format == "f16x3" else [high], unit
        if native in _DTYPES:
            value = replace(value, code=f"{value.atom}.to(tl.{_DTYPES[native]})")
        return [tiles.assign(stem, value).code], ""

    def result(self, tiles: Tiles, total: TileValue) -> TileValue:
        """The total, with a dimension for each lane again."""
        dims = tuple((lane,) for lane in self.rows + self.columns)
        code = total.code if dims == self.dims else f"tl.reshape({total.code}, {tiles.shape(dims)})"
        return tiles.arranged(TileValue(code, dims, total.depth), tiles.frame)

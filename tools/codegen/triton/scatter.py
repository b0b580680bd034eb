"""Writes a scatter: as stores, or as atomics where several points may meet in one element."""

from dataclasses import replace

from hotloop.tools.codegen.triton.tiles import Tiles, TileValue
from hotloop.tools.ir.expr import Const, Expr, Load, Var, all_of, op, substitute, where
from hotloop.tools.ir.index import simplify
from hotloop.tools.ir.nest import Illegal, Loop, Stmt
from hotloop.tools.ir.reducers import REDUCERS
from hotloop.tools.ir.scatters import colliding

_ATOMICS = {"sum": "add", "max": "max", "min": "min"}


class Scatter:
    """A sum keeps its terms in registers for as long as the steps of its innermost loop write the same element."""

    def __init__(self, tiles: Tiles, stmt: Stmt, serial: list[Loop]) -> None:
        self.tiles, self.stmt, self.nest = tiles, stmt, tiles.nest
        self.buffer = tiles.program.buffers[stmt.name]
        self.colliding = colliding(self.nest, stmt, self.buffer)
        if self.colliding and stmt.scatter != "set" and self.buffer.dtype not in ("f32", "i32", "i64"):
            raise Illegal(f"{stmt.name} is updated atomically, so it must hold f32, i32 or i64")
        inner = next((loop for loop in reversed(serial) if loop.name in stmt.loops), None)
        self.merged = inner if inner and inner.name in self.colliding and stmt.scatter == "sum" else None
        self.pending = TileValue("")
        # The tile of pointers needs every lane, also one that moves no position.
        unused = sorted(stmt.loops.intersection(tiles.widths) - self.nest.loops_of(stmt.store))
        first = sum((op("min", Var(lane), 0) for lane in unused), stmt.index[0])
        self.place = Load(stmt.name, (first, *stmt.index[1:]))

    def begin(self, loop: Loop) -> None:
        """Before a loop that it runs under."""
        if loop == self.merged:
            tiles, dtype = self.tiles, "float32" if self.buffer.floating else "int64"
            self.pending = TileValue(tiles.name(f"{self.stmt.name}_pending"), tiles.dims_of(self.stmt.loops))
            tiles.line(f"{self.pending.code} = tl.zeros({tiles.shape(self.pending.dims)}, tl.{dtype})")

    def write(self, value: TileValue) -> None:
        tiles, how, guards = self.tiles, str(self.stmt.scatter), self.nest.guards(self.stmt)
        if how == "set":
            tiles.store(self.place, value, guards)
        elif not self.colliding:
            old = tiles.load(self.place, tiles.frame)
            wide = f"{old.code}.to(tl.{'float32' if self.buffer.floating else 'int64'})"
            old = tiles.assign("old", replace(old, code=wide, depth=len(tiles.scopes) - 1))
            (new,) = REDUCERS[how].combine((tiles.bind(old),), (tiles.bind(value),))
            tiles.store(self.place, tiles.value(new), guards)
        elif self.merged:
            pending = tiles.bind(replace(self.pending, depth=len(tiles.scopes) - 1))
            total = tiles.assign("total", tiles.value(pending + tiles.bind(value)))
            tiles.expect(*[goes_on := self._goes_on(self.merged)] * 2)
            self._atomic(total, (*guards, op("invert", goes_on)))
            tiles.line(f"{self.pending.code} = {tiles.value(where(goes_on, tiles.bind(total), self.buffer.zero)).code}")
        else:
            self._atomic(value, guards)

    def _goes_on(self, loop: Loop) -> Expr:
        """Whether this step and the next both count, and write the same element."""
        nest = self.nest

        def later(expr: Expr) -> Expr:
            return simplify(substitute(nest.expand(expr), {loop.name: Var(loop.name) + 1}), nest.extents)

        guards = [each for each in nest.guards(self.stmt) if loop.name in nest.loops_of(each)]
        moving = (position for position in self.stmt.index if loop.name in nest.loops_of(position))
        same = (op("eq", position, later(position)) for position in moving)
        return all_of([op("lt", Var(loop.name), loop.extent - 1), *guards, *map(later, guards), *same])

    def _atomic(self, value: TileValue, conditions: tuple[Expr, ...]) -> None:
        tiles, how = self.tiles, str(self.stmt.scatter)
        pointer, mask = tiles.access(self.place, tiles.frame, conditions)
        if how != "sum" and self.buffer.floating and not isinstance(self.stmt.values[0], Const):
            value = tiles.assign("term", value)
            value = replace(value, code=f"{tiles.helper('signed_nan')}({value.code}, {how == 'min'})")
        term = tiles.arranged(value, pointer.dims).within(pointer.dims)
        masked = f", {mask.code}" if mask else ""
        tiles.line(f'tl.atomic_{_ATOMICS[how]}({pointer.code}, {term.code}{masked}, sem="relaxed")')

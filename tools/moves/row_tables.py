"""A counting sort of rows by a small key, as three nests. It is stable, and nothing in it is atomic."""

import math
from collections.abc import Callable, Mapping, Sequence

from hotloop.tools.ir.expr import ZERO, Expr, Index, Load, Var, op, unchecked, variables, where
from hotloop.tools.ir.nest import Buffer, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check

MOST_PLACES = 1 << 24  # counts are floats, which a GPU sums faster than 64-bit integers
_BLOCK = 128  # rows of a run, which are ranked by comparing each with each
_GROUP, _TILE, _ONE, _OTHER, _RUN = map(Var, "etijb")


class RowTables:
    """Each group's rows fill whole tiles, one group after the other. There are tiles for the worst case, and the spare
    ones come last. A place that no row takes holds row 0."""

    def __init__(self, program: Program, stem: str, count: int, groups: int, size: int) -> None:
        self._program, self._stem, self._groups, self.size = program, stem, groups, size
        self.tiles = (count + min(groups, count) * (size - 1)) // size
        self._block = min(_BLOCK, 1 << math.isqrt(count).bit_length())
        self._runs = -(-count // self._block)
        self.nests: list[Nest] = []
        self.buffers: dict[str, Buffer] = {}
        self._stmts: list[Stmt] = []
        self._extents: dict[str, int] = {}

    def sort(self, key_of: Callable[[Expr], Expr]) -> None:
        """A row whose key is past the last group, as those past the end must be, gets no place."""
        one, other = (key_of(_RUN * self._block + lane) for lane in (_ONE, _OTHER))
        other = unchecked(other)  # once is enough
        self._open(e=self._groups, b=self._runs, j=self._block)
        hits = self._count("hits", (_GROUP, _RUN), _compared("eq", other, _GROUP))
        self._upto = self._write("upto", hits.index, hits, "sum", along=_RUN.name).name
        total = self._write("total", (_GROUP,), hits, "sum")
        self._taken = op("ceil", total * (1 / self.size))  # a group's tiles
        self._close()

        self._open(b=self._runs, i=self._block, j=self._block, e=self._groups)
        here = (_RUN, _ONE)
        rank = self._count("rank", here, op("lt", _OTHER, _ONE) & _compared("eq", other, one))
        first = self._write("first", here, where(_compared("lt", _GROUP, one), self._taken, 0.0), "sum")
        place = op("int", first * float(self.size) + Load(self._upto, (one, _RUN - 1)) + rank)
        self._place = self._write("place", here, where(op("lt", one, self._groups), place, -1), dtype="i32").name
        self._close()
        self._invert()

    def _invert(self) -> None:
        """Each tile finds its group, and each of its places first the run and then the row that belongs there."""
        self._open(t=self.tiles, e=self._groups, i=self.size, b=self._runs, j=self._block)
        tile, here = op("float", _TILE), (_TILE, _ONE)
        ended = op("le", self._write("ends", (_TILE, _GROUP), self._taken, "sum", along=_GROUP.name), tile)
        group = op("int", self._count("ended", (_TILE,), ended))
        start = self._write("start", (_TILE,), where(ended, self._taken, 0.0), "sum")
        used = self._write("used", (_TILE,), self._taken, "sum")
        self._group = self._write("group", (_TILE,), group, dtype="i32").name
        self.live = Load(self._write("live", (_TILE,), op("int", used), dtype="i32").name, (ZERO,))
        rank = (tile - start) * float(self.size) + op("float", _ONE)
        run = op("int", self._count("run", here, op("le", Load(self._upto, (group, _RUN)), rank)))
        match = _compared("eq", Load(self._place, (run, _OTHER)), _TILE * self.size + _ONE)
        found = op("int", self._write("found", here, where(match, op("float", _OTHER), 0.0), "sum"))
        row = where(op("lt", run, self._runs) & op("lt", group, self._groups), run * self._block + found, 0)
        self._row = self._write("row", here, row, dtype="i32").name
        self._close()

    def ends(self) -> str:
        """A new tensor of the place at which each group's last tile ends."""
        self._open(e=self._groups)
        tiles = self._write("tiles", (_GROUP,), self._taken, "sum", along=_GROUP.name)
        name = self._write("offsets", (_GROUP,), op("int", tiles) * self.size, dtype="i32").name
        self._close()
        return name

    def place(self, row: Expr) -> Expr:
        return Load(self._place, (row // self._block, row % self._block))

    def row(self, tile: Expr, lane: Expr) -> Expr:
        return Load(self._row, (tile, lane))

    def group(self, tile: Expr) -> Expr:
        return Load(self._group, (tile,))

    def declare(self, stem: str, dtype: str, shape: Sequence[int]) -> str:
        name = fresh(stem, self._program.buffers.updated(self.buffers))
        self.buffers[name] = Buffer.dense(dtype, shape)
        return name

    def _open(self, **extents: int) -> None:
        self._extents, self._stmts = extents, []

    def _count(self, stem: str, index: Index, test: Expr) -> Load:
        return self._write(stem, index, where(test, 1.0, 0.0), "sum")

    def _write(
        self, stem: str, index: Index, value: Expr, reducer: str | None = None, along: str = "", dtype: str = "f32"
    ) -> Load:
        name = self.declare(f"{self._stem}_{stem}", dtype, [self._extents[min(at.variables)] for at in index])
        self._stmts.append(Stmt((name,), index, (value,), variables([*index, value]), reducer, along or None))
        return self._stmts[-1].store

    def _close(self) -> None:
        self.nests.append(nest_of(self._extents, self._stmts))


def _compared(how: str, one: Expr, other: Expr) -> Expr:
    """As floats, since a tile of 64-bit integers takes twice the registers."""
    return op(how, op("float", one), op("float", other))


def nest_of(extents: Mapping[str, int], stmts: Sequence[Stmt]) -> Nest:
    """With no loop for an axis of one step."""
    loops = tuple(Loop(name, extent) for name, extent in extents.items())
    single = {name for name, extent in extents.items() if extent == 1}
    kept = []
    for stmt in Nest(loops, tuple(stmts)).simplified().stmts:
        carried = {stmt.along} if stmt.along else stmt.loops - stmt.store.variables
        reducer, along = (None, None) if carried <= single else (stmt.reducer, stmt.along)
        kept.append(Stmt(stmt.targets, stmt.index, stmt.values, stmt.loops - single, reducer, along, stmt.when))
    return check(Nest(loops, ()).with_stmts(kept))

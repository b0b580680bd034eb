"""The move that skips the tiles which any mask empties, by listing the others beforehand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import ZERO, Const, Expr, Load, Op, Var, all_of, conjuncts, op, substitute, variables, where
from hotloop.tools.ir.index import is_index, linear
from hotloop.tools.ir.nest import Buffer, Derived, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move
from hotloop.tools.moves.loops import exchange
from hotloop.tools.moves.masks import is_integer

TILE, STEP = Var("tile"), Var("step")  # the loops of a listing, over the tiles as they lie and as they are listed


@dataclass(frozen=True)
class ListTiles(Move):
    """A tiled nest's loop takes only the steps whose tiles its mask lets through, whatever the mask is made of.

    A new nest lists the steps: first those that the mask keeps whole, which then need no test, and then those that it
    keeps in part. Where the mask compares integers of rows and of columns, their ranges in a tile decide. Any other
    mask takes one more nest, which counts the entries that it keeps.
    """

    loop: str

    def apply(self, program: Program) -> Program:
        nest, _ = program.find(self.at)
        loop, tests = nest.loop(self.loop), self.tests(nest, self.loop)
        summed = [stmt for stmt in nest.stmts if loop.name in nest.carried(stmt)]
        if not tests or loop.kind not in ("serial", "pipeline") or any(stmt.along for stmt in summed) or nest.persist:
            raise Illegal(f"{self.loop} must be a serial loop of reductions that share a mask on it; predicate first")
        used = nest.loops_of(*tests)
        lanes = [each.name for each in nest.loops if each.kind in ("lane", "dot") and each.name in used]
        rows = nest.ordered(used.difference(lanes, [loop.name]))
        if not set(rows) <= set(nest.parallel):
            raise Illegal(f"the mask on {self.loop} may depend only on it, on lanes and on parallel loops")

        names = {name: Var(f"i{place}") for place, name in enumerate((*rows, *lanes))} | {loop.name: TILE}
        loops = [Loop(new.name, nest.extents[old]) for old, new in names.items()]
        edges = nest.limits(nest.ancestors(variables(tests)))
        mask, *within = (substitute(nest.expand(test), names) for test in (all_of(tests), *edges))
        listing = _Listing(program, summed[0].name, loops, len(rows), within)
        order, whole, live = listing.of(mask)

        step, row = Var(fresh(f"{loop.name}.at", nest.extents)), tuple(map(Var, rows))
        listed = exchange(nest, [loop.name], [replace(loop, name=step.name)])
        guards = op("lt", step, Load(live, row)), op("lt", step, Load(whole, row)) | all_of(tests)
        stmts = (
            replace(new, when=(*(test for test in old.when if test not in tests), *guards)) if old in summed else new
            for old, new in zip(nest.stmts, listed.stmts, strict=True)
        )
        axis = Derived(loop.name, loop.extent, Load(order, (*row, step)))
        listed = replace(listed, stmts=tuple(stmts), derived=(*nest.derived, axis))
        return program.swap(nest, *listing.nests, check(listed), buffers=listing.buffers)

    @staticmethod
    def tests(nest: Nest, loop: str) -> list[Expr]:
        """The conditions that all the reductions over a loop have, but for run-time sizes, which guard memory."""
        summed = [stmt for stmt in nest.stmts if loop in nest.carried(stmt)]
        shared = [test for stmt in summed[:1] for test in stmt.when if all(test in each.when for each in summed)]
        known = [test for test in shared if nest.writes.isdisjoint(load.name for load in test.loads)]
        listed = any(axis.value.loads for axis in nest.derived)
        return [test for test in known if loop in nest.loops_of(test) and not (test.sizes or test.checks or listed)]

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest), loop.name) for loop in nest.loops)


class _Listing:
    """Writes the new nests. Counts are floats, which a GPU sums faster than 64-bit integers."""

    def __init__(self, program: Program, stem: str, loops: Sequence[Loop], rows: int, edges: Sequence[Expr]) -> None:
        self.program, self.stem, self.edges = program, stem, edges
        self.row = tuple(Var(loop.name) for loop in loops[:rows])
        self.lanes = frozenset(loop.name for loop in loops[rows:-1])
        self.empty = Nest((*loops[:rows], Loop(STEP.name, loops[-1].extent), loops[-1], *loops[rows:-1]), ())
        self.stmts: list[Stmt] = []
        self.nests: list[Nest] = []
        self.buffers: dict[str, Buffer] = {}

    def of(self, mask: Expr) -> tuple[str, str, str]:
        """The tensors of the order, of how many tiles are whole, and of how many are not empty."""
        some, every = self._verdicts(mask) if self._has_ranges(mask) else self._counted(mask)
        kind = self._write("kind", [TILE], where(every, 0.0, where(some, 1.0, 2.0)))
        is_whole, is_part = (op("eq", kind, number) for number in (0.0, 1.0))
        wholes, parts = (
            self._write(stem, [TILE], where(test, 1.0, 0.0), "sum", along=TILE.name)
            for stem, test in (("wholes", is_whole), ("parts", is_part))
        )
        whole, part = (self._write("count", [], where(test, 1.0, 0.0), "sum") for test in (is_whole, is_part))
        last = whole + part + op("float", TILE) - wholes - parts
        place = self._write("place", [TILE], where(is_whole, wholes - 1.0, where(is_part, whole + parts - 1.0, last)))
        results = [
            self._write(stem, [], op("int", n), dtype="i32") for stem, n in (("whole", whole), ("live", whole + part))
        ]
        found = self._write("found", [STEP], where(op("eq", place, op("float", STEP)), op("float", TILE), 0.0), "sum")
        order = self._write("order", [STEP], op("int", found), dtype="i32")
        self._close()
        return order.name, results[0].name, results[1].name

    def _write(
        self,
        stem: str,
        index: Sequence[Var],
        value: Expr,
        reducer: str | None = None,
        dtype: str = "f32",
        along: str | None = None,
        when: Sequence[Expr] = (),
    ) -> Load:
        name, index = fresh(f"{self.stem}_{stem}", self.program.buffers.updated(self.buffers)), (*self.row, *index)
        self.buffers[name] = Buffer.dense(dtype, [self.empty.extents[axis.name] for axis in index])
        self.stmts.append(
            Stmt((name,), index, (value,), variables([*index, value, *when]), reducer, along, tuple(when))
        )
        return self.stmts[-1].store

    def _close(self) -> None:
        self.nests.append(check(self.empty.with_stmts(self.stmts).simplified()))
        self.stmts = []

    def _counted(self, mask: Expr) -> tuple[Expr, Expr]:
        hits = self._write("hits", [TILE], Const(1.0), "sum", when=(*self.edges, *conjuncts(mask)))
        self._close()
        return op("gt", hits, 0.0), op("eq", hits, float(self.empty.volume(self.lanes)))

    def _has_ranges(self, expr: Expr) -> bool:
        if len(expr.variables & self.lanes) <= 1:
            return True
        if not isinstance(expr, Op):
            return False
        compares = expr.name in ("lt", "le", "gt", "ge", "eq", "ne") and is_integer(self.program, Op("sub", expr.args))
        known = compares or expr.name in ("and", "or", "invert", "add", "sub", "neg")
        return known and all(map(self._has_ranges, expr.args))

    def _verdicts(self, test: Expr) -> tuple[Expr, Expr]:
        """Whether the test may hold somewhere in a tile, and whether it is sure to hold everywhere."""
        if len(test.variables & self.lanes) <= 1 or not isinstance(test, Op):
            least, most = self._range(op("int", test))
            return op("gt", most, 0), op("gt", least, 0)
        if test.name in ("and", "or"):
            some, every = (op(test.name, *both) for both in zip(*map(self._verdicts, test.args), strict=True))
            return some, every
        if test.name in ("invert", "ne"):
            some, every = self._verdicts(test.args[0] if test.name == "invert" else Op("eq", test.args))
            return op("invert", every), op("invert", some)
        (low, high), (least, most) = map(self._range, test.args)
        if test.name == "eq":
            return op("le", low, most) & op("le", least, high), op("eq", low, most) & op("eq", least, high)
        ends = op(test.name, low, most), op(test.name, high, least)
        return ends if test.name in ("lt", "le") else (ends[1], ends[0])

    def _range(self, expr: Expr) -> tuple[Expr, Expr]:
        """The least and the greatest value of an integer in a tile."""
        own = expr.variables & self.lanes
        if len(own) > 1 and isinstance(expr, Op):
            (low, high), (least, most) = map(self._range, (ZERO, *expr.args)[-2:])
            return (low + least, high + most) if expr.name == "add" else (low - most, high - least)
        if not own:
            return expr, expr
        (lane,) = own
        terms = linear(expr, self.empty.extents).terms if is_index(expr) else {expr: 1}
        if is_index(expr) and all(atom == Var(lane) or lane not in atom.variables for atom in terms):
            first, last = (substitute(expr, {lane: Const(at)}) for at in (0, self.empty.extents[lane] - 1))
            return (first, last) if terms.get(Var(lane), 0) > 0 else (last, first)
        when = [edge for edge in self.edges if edge.variables & self.lanes == own]
        index = [TILE] * (TILE.name in variables([expr, *when]))
        low, high = (self._write(how, index, op("int", expr), how, "i64", when=when) for how in ("min", "max"))
        return low, high

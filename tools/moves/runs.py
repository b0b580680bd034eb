"""A move that spares a scatter its atomics where its positions come in order, as a graph's edges often do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotloop.tools.ir.expr import ZERO, Const, Expr, Load, Op, Var, lift, op, substitute, unchecked, variables, where
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.scatters import in_run
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, elementwise, is_whole, require_untiled


@dataclass(frozen=True)
class SumRuns(Move):
    """t[n] = x[n]; scatter t[key[e]] += v[e]  ->  own[n] += v[first[n] + k] when k < count[n]; ...

    A pass over the keys marks where each one's run starts and stops. If they rise and no run is over `longest`, each
    row sums its own run. Otherwise the scatter runs, into zeros. Then t is x plus whichever sum was made.
    """

    longest: int = 1024

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        start = _start_of(program, nest, stmt)
        dim, edge, length = _keys_of(nest, stmt, program.buffers[stmt.name])
        if not 2 <= self.longest < 2**30:
            raise Illegal("the longest run is from 2 to below 2**30")
        total = program.buffers[stmt.name]
        stems = ("start", "first", "stop", "count", "mixed", "scattered", "own")
        names = {stem: fresh(f"{stmt.name}_{stem}", program.buffers) for stem in stems}
        marks, sums = Buffer.dense("i32", total.actual_shape[dim : dim + 1]), Buffer.dense("f32", total.actual_shape)
        kinds = (total, marks, marks, marks, Buffer.dense("i64", ()), sums, sums)
        buffers = dict(zip(names.values(), kinds, strict=True))
        mixed = op("gt", Load(names["mixed"], ()), 0)

        def key(distance: int) -> Expr:
            return substitute(unchecked(stmt.index[dim]), {edge.name: Var(edge.name) + distance})

        def mark(name: str, here: Expr, value: Expr) -> Stmt:
            index = (where(here, stmt.index[dim], -1),)
            return Stmt((name,), index, (value,), frozenset([edge.name]), when=stmt.when, scatter="set")

        e = Var(edge.name)
        falls = op("gt", e, 0) & op("gt", key(-1), key(0))
        long = op("ge", e, self.longest) & op("eq", key(-self.longest), key(0))
        marking = (
            mark(names["first"], op("eq", e, 0) | op("ne", key(-1), key(0)), e),
            mark(names["stop"], op("eq", e + 1, length) | op("ne", key(1), key(0)), e + 1),
            Stmt((names["mixed"],), (), (op("int", falls | long),), e.variables, "max", when=stmt.when),
        )
        blank = elementwise(names["first"], marks, lambda _: ZERO)
        zeros = elementwise(names["scattered"], sums, lambda _: Const(0.0))

        row, k = (Var(fresh(letter, nest.extents)) for letter in ("row", "k"))
        term = substitute(stmt.values[0], {edge.name: in_run(Load(names["first"], (row,)), k)})
        others = [loop for loop in nest.loops if loop != edge]
        loops = (Loop(row.name, total.shape[dim]), *others, Loop(k.name, min(self.longest, edge.extent)))
        index = (*stmt.index[:dim], row, *stmt.index[dim + 1 :])
        tests = (op("lt", k, Load(names["count"], (row,))),)
        own = Stmt((names["own"],), index, (term,), variables([*index, k]), "sum", when=tests)

        def count(index: tuple[Expr, ...]) -> Expr:
            return where(mixed, 0, Load(names["stop"], index) - Load(names["first"], index))

        def element(index: tuple[Expr, ...]) -> Expr:
            scattered = Load(names["scattered"], (*index[:dim], where(mixed, index[dim], -1), *index[dim + 1 :]))
            return Load(names["start"], index) + Load(names["own"], index) + scattered

        nests = (
            blank.with_stmts([replace(blank.stmts[0], targets=(names["first"], names["stop"]), values=(ZERO, ZERO))]),
            Nest((edge,), marking),
            zeros.with_stmts([replace(zeros.stmts[0], when=(mixed,))]),
            nest.swap(stmt, replace(stmt, targets=(names["scattered"],), when=(*stmt.when, mixed))),
            elementwise(names["count"], marks, count),
            Nest(loops, (own,)),
            elementwise(stmt.name, total, element),
        )
        made = start.writers[stmt.name]
        program = program.swap(start, start.swap(made, replace(made, targets=(names["start"],))))
        return program.swap(nest, *(check(each.simplified()) for each in nests), buffers=buffers)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest, stmt)) for stmt in nest.stmts if stmt.scatter == "sum")


def _start_of(program: Program, nest: Nest, stmt: Stmt) -> Nest:
    """The nest that fills the scatter's target."""
    require_untiled(nest, "sum its runs")
    if stmt.scatter != "sum" or len(nest.stmts) > 1 or program.buffers[stmt.name].dtype != "f32":
        raise Illegal(f"{stmt.name} must be a scatter that sums in float32, alone in its nest")
    start, *others = program.writers([stmt.name])
    used = stmt.name in program.inputs or program.readers([stmt.name], stop=program.position(nest))
    if used or others != [nest] or not (isinstance(start, Nest) and is_whole(program, start)):
        raise Illegal(f"{stmt.name} must be a new tensor that one assignment fills, and only its scatter then changes")
    return start


def _keys_of(nest: Nest, stmt: Stmt, total: Buffer) -> tuple[int, Loop, Expr]:
    """The dimension that data chooses, the loop over the keys, and how many there are at run time."""
    dims = [dim for dim, position in enumerate(stmt.index) if not is_index(position)]
    if len(dims) == 1 and len(stmt.index[dims[0]].variables) == 1 and total.shape[dims[0]] > 1:
        edge = nest.loop(*stmt.index[dims[0]].variables)
        rest = [(at, size) for at, size in zip(stmt.index, total.shape, strict=True) if is_index(at) and size > 1]
        whole = rest == [(Var(loop.name), loop.extent) for loop in nest.loops if loop != edge]
        match stmt.when:
            case () if whole and edge.extent < 2**30:
                return dims[0], edge, lift(edge.extent)
            case (Op("lt", (Var(edge.name), length)),) if whole and edge.extent < 2**30 and not length.variables:
                return dims[0], edge, length
    raise Illegal(f"the scatter {stmt.name} must add whole rows, each chosen by a step of one loop")

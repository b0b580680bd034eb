"""A move that makes and uses up a large tensor a few rows at a time, so that it is never whole in memory."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from hotloop.tools.ir.call import SLICE, Call
from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.donation import is_kept
from hotloop.tools.ir.expr import Expr, Load, Var, op, rewrite
from hotloop.tools.ir.index import is_index
from hotloop.tools.ir.nest import Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, covers, require_fixed_sizes, require_untiled
from hotloop.tools.moves.contraction import unit_for

MOST_CHUNKS = 64


@dataclass(frozen=True)
class Chunk(Move):
    """t[m, n] = f(x[m]); y[m] = g(t[m, n]); s[n] += t[m, n]  ->  the same for each slice of m; y is joined, s added up

    It takes all nests that use `at`, or a tensor as large that goes with it, and those between them. A running sum is
    float32, but that of a product which is stored in 16 bits is float16, with a scale for each row,
    or `one_scale` for all. With `last_apart`, the last chunk's product is added only to the result.
    """

    rows: int
    one_scale: bool = False
    last_apart: bool = False

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        require_fixed_sizes(program, "work in chunks")
        tensor = program.find(self.at)[1].name
        length, *_ = *program.buffers[tensor].shape, 0
        if not 1 < self.rows < length - 1 < MOST_CHUNKS * self.rows:
            raise Illegal(f"{self.at} has {length} rows; make 2 to {MOST_CHUNKS} chunks of them")
        group = _Group(program, tensor)
        starts = range(0, length - 1, self.rows)  # a lone last row joins its neighbours: no loop has just one step
        spans = list(map(range, starts, [*starts[1:], length]))
        writer = _Writer(program, group, self)
        steps = writer.steps(spans)
        whole = (*program.steps[: group.start], *group.before, *steps, *group.after, *program.steps[group.stop :])
        return Program(writer.buffers, program.inputs, program.outputs, whole).pruned()

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return (cls(program.label(nest, stmt), 2) for stmt in nest.stmts)


class _Group:
    """The nests to repeat, each with its loop over the rows, and the other steps that lie among them."""

    def __init__(self, program: Program, tensor: str) -> None:
        self.program, self.length = program, program.buffers[tensor].shape[0]
        self.axes = {tensor: 0}  # of each tensor that is made in chunks, the one that has the rows
        core = self._users_of_large(tensor)
        self.start, self.stop = min(core), max(core) + 1
        steps = program.steps[self.start : self.stop]
        later, earlier = _following(steps, core, self.start), _following(steps[::-1], core, self.stop - 1, -1)
        self.nests: list[tuple[Nest, str]] = []
        self.before: list[Step] = []
        self.after: list[Step] = []
        for place, step in enumerate(steps, self.start):
            if place in later and place in earlier:
                self.nests.append(self._taken(step))
            else:
                (self.after if place in later else self.before).append(step)
        made = frozenset().union(*(nest.writes for nest, _ in self.nests))
        if sums := sorted(name for nest, _ in self.nests for name in nest.reads & made if name not in self.axes):
            raise Illegal(f"{sums[0]} takes all rows, and each chunk would need it")

    def _users_of_large(self, tensor: str) -> set[int]:
        program, found, waiting = self.program, set[int](), [tensor]
        if is_kept(program, tensor) or not program.written_once(tensor):
            raise Illegal(f"{tensor} is a result, is saved or is written in parts, so it must be whole")

        def is_large(name: str) -> bool:
            ours = [isinstance(step, Nest) for step in program.writers([name])] == [True] and not is_kept(program, name)
            return ours and program.buffers[name].numel >= program.buffers[tensor].numel

        for name in waiting:
            for step in (*program.writers([name]), *program.readers([name])):
                nest, loop = self._rows_of(step)
                found.add(program.position(nest))
                for each in _accesses(nest):
                    if each.name not in self.axes and Var(loop) in each.index and is_large(each.name):
                        self.axes[each.name] = each.index.index(Var(loop))
                        waiting.append(each.name)
        return found

    def _rows_of(self, step: Step) -> tuple[Nest, str]:
        if not isinstance(step, Nest):
            raise Illegal(f"{step.op} needs whole tensors")
        require_untiled(step, "chunk")
        match [*{each.index[self.axes[each.name]] for each in _accesses(step) if each.name in self.axes}]:
            case [Var(loop)] if step.extents[loop] == self.length and all(loop in each.loops for each in step.stmts):
                return step, loop
        raise Illegal(f"{step.stmts[0].name} does not take one row at a time")

    def _taken(self, step: Step) -> tuple[Nest, str]:
        nest, loop = self._rows_of(step)
        for stmt in nest.stmts:
            plain = all(map(self.program.written_once, stmt.targets)) and covers(self.program, nest, stmt.store)
            if plain and stmt.index.count(Var(loop)) == 1 and stmt.along != loop:
                self.axes |= dict.fromkeys(stmt.targets, stmt.index.index(Var(loop)))
            elif not (plain and stmt.reduces and stmt.reducer == "sum" and loop in nest.carried(stmt)):
                raise Illegal(f"{stmt.name} neither keeps the rows nor sums over them")
        return nest, loop


def _accesses(nest: Nest) -> Iterator[Load]:
    for stmt in nest.stmts:
        yield from (*stmt.loads, *(Load(target, stmt.index) for target in stmt.targets))


def _following(steps: Sequence[Step], first: set[int], start: int, way: int = 1) -> set[int]:
    """The places of the first, and of the steps that must stay behind one of them."""
    found, reads, writes = set[int](), set[str](), set[str]()
    for count, step in enumerate(steps):
        if start + way * count in first or (step.reads | step.writes) & writes or step.writes & reads:
            found.add(start + way * count)
            reads |= step.reads
            writes |= step.writes
    return found


class _Writer:
    """What a chunk reads is a view, so that all chunks of one length share their kernels."""

    def __init__(self, program: Program, group: _Group, move: Chunk) -> None:
        self.group, self.buffers, self.move = group, dict(program.buffers), move
        self.sliced: dict[tuple[str, int], str] = {}  # a name that stands for a tensor's slice along an axis
        self.made: list[Step] = []
        self.bounds: dict[str, Load] = {}  # for each scaled sum, what no element of its row can exceed
        self.sums: dict[str, Load] = {}  # each sum's latest value
        self.units: dict[str, Load] = {}  # and what 1 stands for in it

    def steps(self, spans: Sequence[range]) -> list[Step]:
        nests = [(self._on_slices(nest, loop), loop) for nest, loop in self._with_bounds(self.group.nests)]
        written = [name for nest, _ in nests for name in nest.writers]
        parts = {name: list[str]() for name in self.group.axes}
        for span in spans:
            names = {alias: self._slice(name, axis, span) for (name, axis), alias in self.sliced.items()}
            names |= {name: self._declare(name, self.group.axes.get(name), len(span)) for name in written}
            for nest, loop in nests:
                self.made.append(check(renamed(nest.with_loop(replace(nest.loop(loop), extent=len(span))), names)))
                for stmt in (stmt for stmt in nest.stmts if stmt.name not in parts):
                    self._add(nest, stmt, names[stmt.name], self.move.last_apart and span is spans[-1])
            for name, found in parts.items():
                found.append(names[name])
        for name, axis in self.group.axes.items():
            self.made.append(Call((name,), "aten.cat.default", (tuple(parts[name]), axis)))
        for nest, _ in nests:
            for stmt in (stmt for stmt in nest.stmts if stmt.name not in parts):
                self._assign(nest, Load(stmt.name, stmt.index), self._so_far(stmt.name))
        return self.made

    def _with_bounds(self, nests: Sequence[tuple[Nest, str]]) -> list[tuple[Nest, str]]:
        """Rounding a running sum to bfloat16 for every chunk would soon make it less accurate than eager, and float32
        would take the memory that chunks save. A row of the sum of a[k, m] * b[k, n] is at most that of |a| * max |b|.
        One bound for all rows, the sum of max |a| * max |b|, spares the pass that makes `a` a sum down its columns.
        """
        found = list(nests)
        for nest, loop in nests:
            stmt = nest.stmts[0]
            if stmt.name in self.group.axes or self.buffers[stmt.name].itemsize != 2 or not is_product(stmt):
                continue
            small, large = sorted(stmt.values[0].children, key=lambda each: nest.volume(each.variables))
            if not (loop in small.variables & large.variables and nest.carried(stmt) == {loop} and not nest.stmts[1:]):
                continue
            terms, most = list[tuple[Load, str, Expr]](), [op("abs", small), op("abs", large)]
            for side in range(2 if self.move.one_scale else 1):
                terms.append((peak := self._new(nest, "peak", {loop}), "max", most[side]))
                self.group.axes[peak.name], most[side] = 0, peak
            self.bounds[stmt.name] = bound = self._new(nest, "bound", most[1].variables - {loop})
            for result, reducer, term in (*terms, (bound, "sum", most[1] * most[0])):
                sources = {load.name for load in term.loads}
                place = max((at + 1 for at, (each, _) in enumerate(found) if each.writes & sources), default=0)
                total = Stmt((result.name,), result.index, (term,), term.variables, reducer)
                loops = sorted(nest.with_stmts([total]).loops, key=lambda each: each.name not in result.variables)
                found.insert(place, (Nest(tuple(loops), (total,)), loop))
        return found

    def _add(self, nest: Nest, stmt: Stmt, part: str, apart: bool) -> None:
        """Follows the nest that has just summed one chunk as `part`."""
        total, dtype = stmt.name, "f32" if self.buffers[part].floating else self.buffers[part].dtype
        value = Load(part, stmt.index) + self._so_far(total) if total in self.sums else Load(part, stmt.index)
        if apart:
            self.units.pop(total, None)
        elif total in self.bounds:
            product, bound = self.made.pop(), self.sums[self.bounds[total].name]
            self.units[total] = unit = self._new(nest, f"{total}_unit", bound.variables)
            self._assign(nest, unit, unit_for(bound))
            self.made.append(product)
            value, dtype = value * (1.0 / unit), "f16"
        self.sums[total] = Load(self._declare(total, None, dtype=dtype), stmt.index)
        self._assign(nest, self.sums[total], value)

    def _so_far(self, total: str) -> Expr:
        return self.sums[total] * self.units[total] if total in self.units else self.sums[total]

    def _assign(self, nest: Nest, target: Load, value: Expr) -> None:
        self.made.append(nest.with_stmts([Stmt((target.name,), target.index, (value,), target.variables)]))

    def _new(self, nest: Nest, stem: str, loops: Container[str], dtype: str = "f32") -> Load:
        name, axes = fresh(stem, self.buffers), nest.ordered(loops)
        self.buffers[name] = Buffer.dense(dtype, [nest.extents[axis] for axis in axes])
        return Load(name, tuple(map(Var, axes)))

    def _declare(self, like: str, axis: int | None, rows: int = 0, dtype: str = "") -> str:
        name, buffer = fresh(f"{like}_chunk", self.buffers), self.buffers[like]
        shape = [rows if place == axis else size for place, size in enumerate(buffer.shape)]
        self.buffers[name] = Buffer.dense(dtype or buffer.dtype, shape)
        return name

    def _slice(self, tensor: str, axis: int, span: range) -> str:
        name = self._declare(tensor, axis, len(span))
        self.made.append(Call((name,), SLICE, (tensor, axis, span.start, span.stop)))
        return name

    def _on_slices(self, nest: Nest, loop: str) -> Nest:
        """With all that depends on the row read from tensors that can be sliced. Some are made here for that."""

        def by_row(node: Expr) -> Expr | None:
            if isinstance(node, Load) and node.name in self.group.axes:
                axis, places = self.group.axes[node.name], enumerate(node.index)
                return Load(node.name, tuple(at if place == axis else rewrite(at, by_row) for place, at in places))
            if node == Var(loop):
                return by_row(self._stored(nest, node, "i64"))
            if not (isinstance(node, Load) and loop in node.variables and all(map(is_index, node.index))):
                return None
            if [at for at in node.index if loop in at.variables] != [Var(loop)] or not self._has_rows(node, loop):
                node = self._stored(nest, node, self.buffers[node.name].dtype)
            key = node.name, node.index.index(Var(loop))
            return Load(self.sliced.setdefault(key, f"{key[0]} along {key[1]}"), node.index)

        stmts = (replace(stmt.map(lambda expr: rewrite(expr, by_row)), index=stmt.index) for stmt in nest.stmts)
        return replace(nest, stmts=tuple(stmts))

    def _has_rows(self, load: Load, loop: str) -> bool:
        return self.buffers[load.name].shape[load.index.index(Var(loop))] == self.group.length

    def _stored(self, nest: Nest, value: Expr, dtype: str) -> Load:
        self._assign(nest, target := self._new(nest, "rows", value.variables, dtype), value)
        return target

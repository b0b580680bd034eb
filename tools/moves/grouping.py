"""Moves for products whose weight each row selects by data, as in a mixture of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hotloop.tools.ir.call import GROUPED_MM, Call, Code, as_strided
from hotloop.tools.ir.expr import Expr, Index, Load, Var, all_of, op, rewrite, substitute, variables, where
from hotloop.tools.ir.index import inside, is_index, linear, offset, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.passes import in_backward
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.rows import KEY, ROW, ByRow, Selection, by_row, selection
from hotloop.tools.ir.tree import check
from hotloop.tools.moves.base import Move, covers, require_untiled
from hotloop.tools.moves.row_tables import MOST_PLACES, RowTables, nest_of

_ALIGNMENT = 16  # bytes, of the library's strides


@dataclass(frozen=True)
class Group(Move):
    """t[r, n] += x[r, k] * w[e[r], n, k]  ->  u[g * 4 + i, n] += x[row[g, i], k] * w[group[g], n, k]

    That is a product of matrices for each tile g. Readers take t[r, n] as u[place[r], n].

    New nests sort the rows into tiles of `rows` that each have one key. The later tensors `others` are kept in the same
    order. Only the tiles in use are stored. With `library`, the products are calls to `_grouped_mm`.
    """

    rows: int = 128
    others: tuple[str, ...] = ()
    library: bool = False

    def apply(self, program: Program) -> Program:
        nests = [program.find(name)[0] for name in (self.at, *self.others)]
        found = selection(program, nests[0])
        if not found:
            raise Illegal(
                f"{self.at} must be a product, alone in an untiled nest, whose weight each row selects by data"
            )
        if self.rows not in (2 << power for power in range(8)):
            raise Illegal("a tile has a power of two of rows, from 2 to 256")
        places = [*map(program.position, nests)]
        if places != sorted({*places}) or len({in_backward(program, nest) for nest in nests}) > 1:
            raise Illegal(f"the others must follow {self.at} in order, in the same pass")
        if program.writers((load.name for load in found.key.loads), places[0], places[-1] + 1):
            raise Illegal(f"what selects the weight of {self.at} changes before the last of the others")
        forms = [by_row(program, nest, found.form.count) if is_private(program, nest) else None for nest in nests]
        if None in forms:
            raise Illegal(f"each tensor must have {found.form.count} rows, one plain nest, and only nests for readers")
        return _Grouping(program, found, [*filter(None, forms)], self.rows, self.library).program()

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        yield cls(program.label(nest), 16)


def is_private(program: Program, nest: Nest) -> bool:
    """Whether its result may be kept in another order."""
    name = nest.stmts[0].name
    ours = all(isinstance(step, Nest) for step in program.readers([name])) and name not in program.outputs
    return ours and program.written_once(name) and program.buffers[name].floating


class _Grouping:
    def __init__(self, program: Program, found: Selection, forms: Sequence[ByRow], size: int, library: bool) -> None:
        self.old, self.found, self.library = program, found, library
        self.forms = {form.stmt.name: form for form in forms}
        self.groups = found.groups + (not found.checked)  # the rows that select nothing are one more
        self.tables = RowTables(program, found.form.stmt.name, found.form.count, self.groups, size)
        if (places := self.tables.tiles * size) > MOST_PLACES:
            raise Illegal(f"the tiles may have at most {MOST_PLACES} rows in all")
        self.tables.sort(self._key_of)
        self.ends = self.tables.ends() if library else ""
        self.names = {
            name: self.tables.declare(f"{name}_grouped", program.buffers[name].dtype, (places, *form.rows.columns))
            for name, form in self.forms.items()
        }
        taken = {name for form in forms for name in form.extents}
        self.tile, self.lane = Var(fresh("g", taken)), Var(fresh("r", taken))
        self.place = self.tile * size + self.lane

    def _key_of(self, row: Expr) -> Expr:
        key, form = self.found.key, self.found.form
        if not self.found.checked:
            key = where(all_of(inside([key], [self.found.groups])), key, self.found.groups)
        exists = (op("lt", ROW, form.count), *self.old.buffers[form.stmt.name].within(form.stmt.index))
        if not variables(exists) <= {ROW.name}:
            raise Illegal(f"the rows of {form.stmt.name} must have a fixed length")
        return substitute(where(all_of(exists), key, self.groups), {ROW.name: row})

    def program(self) -> Program:
        program, before = self.old, list(self.tables.nests)
        readers = [step for step in program.readers(self.forms) if step.writes.isdisjoint(self.forms)]
        for name, form in self.forms.items():
            program, before = program.swap(program.find(name)[0], *before, *self._steps(form)), []
        for reader in readers:
            assert isinstance(reader, Nest)
            stmts = tuple(stmt.map(lambda expr, nest=reader: self._read(expr, nest)) for stmt in reader.stmts)  # type: ignore[misc]
            program = program.swap(reader, check(replace(reader, stmts=stmts)))
        first = program.steps[0]
        return program.swap(first, first, buffers=self.tables.buffers).pruned(self.forms)

    def _read(self, expr: Expr, reader: Nest | ByRow) -> Expr:
        def moved(node: Expr) -> Expr | None:
            if not (isinstance(node, Load) and node.name in self.forms):
                return None
            rows, index = self.forms[node.name].rows, tuple(rewrite(at, moved) for at in node.index)
            row, columns = rows.split(index)
            own = isinstance(reader, ByRow) and reader.reads_own_row(node, rows)
            load = Load(self.names[node.name], (_HERE if own else self.tables.place(row), *columns))
            within = where(all_of(inside(index, rows.shape, reader.extents)), load, 0.0)
            return simplify(within, {**reader.extents, _HERE.name: 2})

        return rewrite(expr, moved)

    def _steps(self, form: ByRow) -> list[Step]:
        def grouped(expr: Expr) -> Expr:
            keyed = self.found.keyed(self.old, expr, form.extents)
            moved = self._read(keyed, replace(form, extents={**form.extents, KEY.name: self.groups}))
            row, group = self.tables.row(self.tile, self.lane), self.tables.group(self.tile)
            return substitute(moved, {ROW.name: row, KEY.name: group, _HERE.name: self.place})

        name, index, values = self.names[form.stmt.name], (self.place, *form.columns), form.stmt.values
        own = selection(self.old, self.old.find(form.stmt.name)[0])
        if self.library and own and own.key == self.found.key:
            return self._call(own, grouped(values[0].children[1 - own.weight]))
        if not form.stmt.reducer:
            return [self._stored(form, name, index, grouped(values[0]))]
        operands = values[0].children
        values = (operands[1] * operands[0],) if own and own.weight == 0 else values  # the rows go on the left
        total = name if self._is_passed_on(form.stmt.name) else self._like(f"{name}_sum", name)
        loops = {self.tile.name, self.lane.name, *form.extents} - {ROW.name}
        summed = Stmt((total,), index, tuple(map(grouped, values)), frozenset(loops), form.stmt.reducer)
        copies = [self._stored(form, name, index, summed.store)] * (total != name)
        return [self._nest(form, summed), *copies]

    def _is_passed_on(self, name: str) -> bool:
        """Whether one grouped assignment takes each element of a sum once, and so can be its epilogue."""
        first, *others = self.old.readers([name])
        form = self.forms.get(min(first.writes))
        if others or not form or form.stmt.reducer:
            return False
        return sum(load.name == name for load in form.stmt.loads) == 1

    def _like(self, stem: str, tensor: str) -> str:
        return self.tables.declare(stem, self.tables.buffers[tensor].dtype, self.tables.buffers[tensor].shape)

    def _stored(self, form: ByRow, name: str, index: Index, value: Expr) -> Nest:
        live = op("lt", self.tile, self.tables.live)
        return self._nest(form, Stmt((name,), index, (value,), variables(index), when=(live,)))

    def _nest(self, form: ByRow, stmt: Stmt) -> Nest:
        return nest_of({self.tile.name: self.tables.tiles, self.lane.name: self.tables.size, **form.extents}, [stmt])

    def _call(self, own: Selection, operand: Expr) -> list[Step]:
        form, weight = own.form, own.form.stmt.values[0].children[own.weight]
        name = self.names[form.stmt.name]
        depth = [Var(axis) for axis in form.extents if Var(axis) not in (ROW, *form.columns)]
        if not (own.checked and isinstance(weight, Load) and len(depth) == len(form.columns) == 1):
            raise Illegal(f"the library takes a stored matrix for each group, and a checked key; {name} has others")
        buffer, extents = self.old.buffers[weight.name], {**form.extents, KEY.name: own.groups}
        load, axes = own.keyed(self.old, weight, extents), (KEY, *depth, *form.columns)
        assert isinstance(load, Load)
        address = offset(load, buffer.strides, extents)
        view = linear(address, extents) if is_index(address) and not inside(load.index, buffer.shape, extents) else None
        shape, strides = [extents[min(axis.variables)] for axis in axes], [view.terms.get(x, 0) for x in axes if view]
        steps = (*shape[1:], *(stride for stride in strides if stride != 1), view.constant if view else 0)
        aligned = all(step * buffer.itemsize % _ALIGNMENT == 0 for step in steps) and 1 in strides[1:]
        same = {self.old.buffers.updated(self.tables.buffers)[x.name].dtype for x in operand.loads[-1:]} == {
            buffer.dtype
        }
        if not (view and len(view.terms) == 3 and min(strides) > 0 and aligned and same and buffer.floating):
            raise Illegal(f"the library needs operands of one dtype for {name}, with rows that are aligned to 16 bytes")

        self.tables.buffers[name] = replace(self.tables.buffers[name], dtype=buffer.dtype)
        index, copies = (self.place, *depth), []
        source = operand.name if isinstance(operand, Load) and operand.index == index else ""
        if source not in self.tables.buffers or self.tables.buffers[source].shape[1] != shape[1]:
            source = self.tables.declare(f"{name}_in", buffer.dtype, (self.tables.buffers[name].shape[0], shape[1]))
            copies = [self._stored(form, source, index, operand)]
        matrices: Code = as_strided(weight.name, shape, strides, view.constant)
        return [*copies, Call((name,), GROUPED_MM, (source, matrices, self.ends))]


_HERE = Var("#place")


@dataclass(frozen=True)
class Separate(Move):
    """t[m, n] += x[m, k] * w[n, k]; y[m, j] = t[m, j] * t[m, j + 8]  ->  a sum for each of the two loads

    Each is then read where it is made, so that a gated activation can be the epilogue of both.
    """

    def apply(self, program: Program) -> Program:
        source, total = program.find(self.at)
        require_untiled(source, "separate")
        alone = len(source.stmts) == len(total.targets) == 1 and total.reduces and covers(program, source, total.store)
        readers = program.readers([total.name])
        if not (alone and is_private(program, source) and len(readers) == 1 and isinstance(reader := readers[0], Nest)):
            raise Illegal(f"{self.at} must be a reduction that is alone in its nest, and that one nest reads")
        require_untiled(reader, "separate")
        stmt, buffer = reader.stmts[0], program.buffers[total.name]
        loads = [load for load in stmt.loads if load.name == total.name]
        within = not any(inside(load.index, buffer.shape, reader.extents) for load in loads)
        whole = len(reader.stmts) == 1 and not stmt.reducer and covers(program, reader, stmt.store)
        if not (whole and within and len(loads) > 1) or reader.points * len(loads) > buffer.numel:
            raise Illegal(f"one assignment must read several parts of {self.at}, which are no larger than it in all")
        if program.writers(source.reads, program.position(source), program.position(reader)):
            raise Illegal(f"what {self.at} is made from is overwritten before it is read")

        summed = {x: Loop(fresh(x, reader.extents), source.extents[x]) for x in source.ordered(source.carried(total))}
        loops, like = (*reader.loops, *summed.values()), program.buffers[stmt.name]
        nests, buffers, parts = [], dict[str, Buffer](), dict[Expr, Expr]()
        for load in loads:
            name = fresh(f"{total.name}_part", program.buffers.updated(buffers))
            bindings = {own.name: at for own, at in zip(total.index, load.index, strict=True) if isinstance(own, Var)}
            bindings |= {axis: Var(loop.name) for axis, loop in summed.items()}
            part = total.map(lambda expr, given=bindings: substitute(expr, given))  # type: ignore[misc]
            part = replace(part, targets=(name,), index=stmt.index, loops=frozenset(loop.name for loop in loops))
            nests.append(check(Nest(loops, (part,)).simplified()))
            buffers[name], parts[load] = Buffer.dense(buffer.dtype, like.actual_shape), part.store
        changed = reader.swap(stmt, stmt.map(lambda expr: rewrite(expr, parts.get)))
        return program.swap(source, *nests, buffers=buffers).swap(reader, check(changed)).pruned([total.name])

"""Sees a tensor as rows, and recognises a product whose weight each row selects by data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hotloop.tools.ir.contraction import is_product
from hotloop.tools.ir.expr import ZERO, Const, Expr, Index, Load, Op, Var, rewrite, substitute, walk
from hotloop.tools.ir.index import digits, flatten, is_digit, is_index, largest, simplify
from hotloop.tools.ir.nest import Nest, Stmt
from hotloop.tools.ir.program import Program

ROW, KEY = Var("#row"), Var("#key")


@dataclass(frozen=True)
class Rows:
    """A shape whose elements, in row-major order, are cut into rows. The cut may fall within dimension `dim`."""

    shape: tuple[int, ...]
    dim: int
    inner: int  # the steps of that dimension that lie in one row

    @staticmethod
    def of(shape: tuple[int, ...], count: int) -> "Rows | None":
        for dim, size in enumerate(shape):
            outer, rest = divmod(count, math.prod(shape[:dim]))
            if not rest and size % outer == 0:
                return Rows(shape, dim, size // outer)
        return None

    @property
    def _outer(self) -> tuple[int, ...]:
        return (*self.shape[: self.dim], self.shape[self.dim] // self.inner)

    @property
    def columns(self) -> tuple[int, ...]:
        """The shape of a row, without the dimensions of 1."""
        return tuple(size for size in (self.inner, *self.shape[self.dim + 1 :]) if size > 1)

    def split(self, index: Index) -> tuple[Expr, Index]:
        """An element's row, and its index there."""
        cut, later = index[self.dim], zip(index[self.dim + 1 :], self.shape[self.dim + 1 :], strict=True)
        outer, inner = (cut // self.inner, [cut % self.inner]) if self.inner > 1 else (cut, [])
        row = flatten((*index[: self.dim], outer), self._outer) if self.dim else outer
        return row, (*inner, *(at for at, size in later if size > 1))

    def in_row(self, index: Index) -> Index:
        """The index of an element of ROW, given in the last positions of another index."""
        *outer, cut = digits(ROW, self._outer)
        return (*outer, cut * self.inner + index[self.dim] if self.inner > 1 else cut, *index[self.dim + 1 :])


@dataclass(frozen=True)
class ByRow:
    """The one statement of a nest, with ROW in place of the loops over its result's rows."""

    stmt: Stmt
    rows: Rows
    extents: Mapping[str, int]  # of ROW, and of the loops that are left
    columns: Index

    @property
    def count(self) -> int:
        return self.extents[ROW.name]

    def reads_own_row(self, load: Load, rows: Rows) -> bool:
        return is_index(row := rows.split(load.index)[0]) and simplify(row, self.extents) == ROW


def by_row(program: Program, nest: Nest, count: int) -> ByRow | None:
    """If the nest is as it was lowered, and writes all of one tensor, which can be cut into so many rows."""
    stmt = nest.stmts[0]
    shape = program.buffers[stmt.name].shape
    plain = len(nest.stmts) == len(stmt.targets) == 1 and not (nest.derived or stmt.along or stmt.when)
    sizes = tuple(nest.extents[at.name] if isinstance(at, Var) else int(at == ZERO) for at in stmt.index)
    serial = all(loop.kind == "serial" for loop in nest.loops)
    if not (plain and serial and sizes == shape and count > 1 and (rows := Rows.of(shape, count))):
        return None
    names = [at.name if isinstance(at, Var) else "" for at in stmt.index]
    extents = {ROW.name: count, **nest.extents, names[rows.dim]: rows.inner}
    bindings = dict(zip(names, rows.in_row(stmt.index), strict=True))
    moved = stmt.map(lambda expr: simplify(substitute(expr, bindings), extents))
    left = {name: size for name, size in extents.items() if name not in names[: rows.dim] and size > 1}
    return ByRow(moved, rows, left, tuple(Var(name) for name in names if name in left))


@dataclass(frozen=True)
class Selection:
    """t[row, n] += x[row, k] * w[key(row), n, k]"""

    form: ByRow
    key: Expr
    groups: int  # that the key selects among
    weight: int  # which operand it is

    @property
    def checked(self) -> bool:
        """If it is not, a row may select nothing, and its loads then give zero."""
        return isinstance(self.key, Op) and self.key.name == "checked"

    def keyed(self, program: Program, expr: Expr, extents: Mapping[str, int]) -> Expr:
        """With KEY for the key. One that is not checked is replaced only where it selects among as many."""

        def changed(node: Expr) -> Expr | None:
            if self.checked or not (isinstance(node, Load) and self.key in node.index):
                return KEY if self.checked and node == self.key else None
            pairs = zip(node.index, program.buffers[node.name].shape, strict=True)
            return Load(node.name, tuple(KEY if (at, n) == (self.key, self.groups) else at for at, n in pairs))

        return simplify(rewrite(expr, changed), {**extents, KEY.name: self.groups})


def selection(program: Program, nest: Nest) -> Selection | None:
    stmt = nest.stmts[0]
    if not (is_product(stmt) and any(at.loads for load in stmt.loads for at in load.index)):
        return None
    forms = (by_row(program, nest, count) for count in _counts(program, stmt))
    return next((found for form in forms if form and form.columns for found in _selections(program, form)), None)


def _counts(program: Program, stmt: Stmt) -> list[int]:
    """Rows end with a dimension, or where an index divides one."""
    shape = program.buffers[stmt.name].shape
    divisors = (node.args[1] for node in walk(*stmt.values) if is_digit(node))
    steps = {1, *(int(each.value) for each in divisors if isinstance(each, Const))}
    cuts = ((dim, step) for dim, size in enumerate(shape) for step in steps if size % step == 0)
    return sorted({math.prod(shape[: dim + 1]) // step for dim, step in cuts})


def _selections(program: Program, form: ByRow) -> Iterator[Selection]:
    operands, columns = form.stmt.values[0].children, {min(at.variables) for at in form.columns}
    for place, (weight, other) in enumerate(zip(operands, operands[::-1], strict=False)):
        if ROW.name not in other.variables or columns & other.variables:
            continue
        sizes = {at: n for x in weight.loads for at, n in zip(x.index, program.buffers[x.name].shape, strict=True)}
        checks = {x: largest(x.args[1]) for x in walk(weight) if isinstance(x, Op) and x.name == "checked"}
        for key, size in (*reversed(checks.items()), *sizes.items()):
            if key.loads and key.variables == {ROW.name} and size > 1:
                found = Selection(form, key, size, place)
                if found.keyed(program, weight, form.extents).variables ^ {*form.extents} == {ROW.name, KEY.name}:
                    yield found

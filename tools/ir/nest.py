"""A nest of loops over statements, and the tensors that it reads and writes. program.py says what it means."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from hotloop.tools.ir.expr import TRUE, Expr, Index, Load, Op, Var, op, product, substitute, variables
from hotloop.tools.ir.index import inside, is_digit, is_index, largest, offset, simplify, value_at

TORCH_DTYPES = {
    **{"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "bool": "bool"},
    **{"i64": "int64", "i32": "int32", "i16": "int16", "i8": "int8", "u8": "uint8"},
    **{"u64": "uint64", "u32": "uint32", "u16": "uint16", "c128": "complex128", "c64": "complex64", "c32": "complex32"},
    **{f"f8_{kind}": f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
ANY = "any"  # in place of a dtype: what only calls make and use, such as a number, or a tensor of unknown size
FLOAT8S = ("f8_e4m3fn", "f8_e5m2")
FLOATS = ("f32", "f16", "bf16", *FLOAT8S)
LOOP_KINDS = ("serial", "unroll", "pipeline", "grid", "lane", "dot")
SCATTERS = ("set", "sum", "max", "min")
APART = "apart"  # the schedule of a kernel whose nests need nothing of each other, so that each tile is a program
MOST_TENSORS = 480  # of one kernel, whose arguments have 4 KB
INTERLEAVED = "interleaved"  # of a lane whose neighbouring elements go to neighbouring threads
HELD = "held"  # of a lane whose elements all go to one thread
DOUBLES = "doubles"  # of the lane over an ordering's ranks: its integers are compared by the unit for float64
HINTS = (INTERLEAVED, HELD, DOUBLES)


class Illegal(Exception):
    """A move or a back end refuses. The message says why, and what would work."""


def fresh(stem: str, taken: Container[str], skip: int = 0) -> str:
    """A name like `stem` that is not taken, and that means nothing else in a printed program.

    `skip` is how many such names are known to be taken.
    """
    name, number = stem, max(skip, 1)
    while name in taken or keyword.iskeyword(name) or name in ("inf", "nan", "along", "when"):
        number += 1
        name = f"{stem}{number}" if stem[-1].isalpha() else f"{stem}_{number}"
    return name


@dataclass(frozen=True)
class Buffer:
    """With `varying`, the shape and strides are those at the bounds of the run-time sizes. The tensor is then dense,
    with its axes in that order. An element past a run-time size holds no defined value, and a write to it is dropped.
    """

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    varying: tuple[int | Expr, ...] = ()  # the shape at run time, if that is not always the same

    @staticmethod
    def dense(dtype: str, shape: Iterable[int | Expr]) -> Buffer:
        given = tuple(shape)
        sizes = tuple(map(largest, given))
        strides = tuple(math.prod(sizes[place + 1 :]) for place in range(len(sizes)))
        return Buffer(dtype, sizes, strides, given if given != sizes else ())

    @property
    def actual_shape(self) -> tuple[int | Expr, ...]:
        return self.varying or self.shape

    @property
    def actual_strides(self) -> tuple[int | Expr, ...]:
        if not self.varying:
            return self.strides
        pairs = list(zip(self.varying, self.strides, strict=True))
        return tuple(product(size for size, step in pairs if step < stride) for stride in self.strides)

    @property
    def contiguous(self) -> bool:
        return self.strides == Buffer.dense(self.dtype, self.shape).strides

    def within(self, index: Index) -> tuple[Expr, ...]:
        """The conditions that an index is short of the run-time sizes."""
        pairs = zip(index, self.varying, strict=False)
        return tuple(op("lt", position, size) for position, size in pairs if isinstance(size, Expr))

    @property
    def floating(self) -> bool:
        return self.dtype in FLOATS

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return 1 if self.dtype in ("bool", ANY) else int(self.dtype.partition("_")[0].lstrip("bcfiu")) // 8

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def zero(self) -> float | int | bool:
        return 0.0 if self.floating else False if self.dtype == "bool" else 0


@dataclass(frozen=True)
class Loop:
    """`grid` runs across GPU programs or CPU threads, and `lane` across a tile or a SIMD vector. `dot` is a lane too,
    but the products that sum over it run on tensor cores."""

    name: str
    extent: int
    kind: str = "serial"
    option: int | str | None = None  # a pipeline's stages, a dot's format, or a lane's parts or hint


@dataclass(frozen=True)
class Derived:
    """A former loop, now computed from other names. Points at which it reaches its extent are skipped.

    One that is read from memory is a permutation of its last index.
    """

    name: str
    extent: int
    value: Expr


@dataclass(frozen=True)
class Stmt:
    """targets[index] = values, or an accumulation over the loops that the index does not depend on.

    All values are computed before any target changes, and a write outside the target is dropped. Where `when` fails, an
    assignment writes nothing and an accumulation adds its identity. With `along`, it is an inclusive scan along that
    axis. A scan may have a step of its own in place of a reducer, as recurrence.py says.

    With `scatter`, the index may hold loads, and several points may write one element. Each point sets its element, or
    combines its value with what the element holds. Of those that set one element, a CPU keeps the last in the order of
    the loops, and a GPU any.
    """

    targets: tuple[str, ...]
    index: Index
    values: tuple[Expr, ...]
    loops: frozenset[str]
    reducer: str | None = None
    along: str | None = None
    when: tuple[Expr, ...] = ()
    scatter: str | None = None  # one of SCATTERS

    @property
    def name(self) -> str:
        return self.targets[0]

    @property
    def reduces(self) -> bool:
        return self.reducer is not None and self.along is None

    @property
    def exprs(self) -> tuple[Expr, ...]:
        """All that it computes from memory."""
        return (*self.values, *self.when, *(self.index if self.scatter else ()))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(dict.fromkeys(load for expr in self.exprs for load in expr.loads))

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(load.name for load in self.loads)

    @property
    def checks(self) -> bool:
        return any(expr.checks for expr in self.exprs)

    @property
    def counts(self) -> tuple[Expr, ...]:
        """An assignment's conditions that keep a loop below one number in memory, as a run-time size does."""
        tests = (each for each in self.when if isinstance(each, Op) and each.name == "lt" and not self.reducer)
        return tuple(
            x for x in tests if is_index(x.args[0]) and isinstance(x.args[1], Load) and not x.args[1].variables
        )

    @cached_property
    def store(self) -> Load:
        return Load(self.name, self.index)

    def map(self, change: Callable[[Expr], Expr]) -> Stmt:
        when = tuple(condition for condition in dict.fromkeys(map(change, self.when)) if condition != TRUE)
        index, values = tuple(map(change, self.index)), tuple(map(change, self.values))
        unchanged = (index, values, when) == (self.index, self.values, self.when)
        return self if unchanged else replace(self, index=index, values=values, when=when)


@dataclass(frozen=True)
class Persistence:
    """Neighbouring nests that carry the same one are one persistent GPU kernel. It cannot change what they compute."""

    number: int  # tells neighbouring kernels apart
    sms: int
    per_sm: int  # programs that stay on each multiprocessor
    schedule: str  # static: tasks are dealt out in turn; tickets: a free program takes the next
    sync: str  # counters: a task waits for the tiles that it needs; barriers: for all of the nest before it
    weights: str  # early: loaded before the wait; late: after it

    def __post_init__(self) -> None:
        if not (1 <= self.sms <= 1024 and 1 <= self.per_sm <= 8):
            raise Illegal("a persistent kernel takes 1 to 1024 multiprocessors, and 1 to 8 programs on each")
        choices = {"schedule": ("static", "tickets"), "sync": ("counters", "barriers"), "weights": ("early", "late")}
        for name, (one, other) in choices.items():
            if getattr(self, name) not in (one, other) and (name, self.schedule) != ("schedule", APART):
                raise Illegal(f"{name} is {one} or {other}, not {getattr(self, name)}")

    @property
    def programs(self) -> int:
        return self.sms * self.per_sm


@dataclass(frozen=True)
class Nest:
    """One kernel. A name is one axis throughout it, and `loops` gives their order, outermost first."""

    loops: tuple[Loop, ...]
    stmts: tuple[Stmt, ...]
    derived: tuple[Derived, ...] = ()
    warps: int = 4
    persist: Persistence | None = None
    tma: tuple[str, ...] = ()  # the tensors whose tiles a GPU copies by TMA
    programs: int = 0  # that walk the grid, if there is not one for each tile
    approximate: bool = False  # whether a GPU may use cheap forms of exp and the like
    stacked: bool = False  # whether its first two products are one dot, twice as wide

    @cached_property
    def extents(self) -> dict[str, int]:
        return {loop.name: loop.extent for loop in self.loops} | {axis.name: axis.extent for axis in self.derived}

    @cached_property
    def definitions(self) -> dict[str, Expr]:
        return {axis.name: axis.value for axis in self.derived}

    @cached_property
    def writers(self) -> dict[str, Stmt]:
        return {target: stmt for stmt in self.stmts for target in stmt.targets}

    @cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(self.writers)

    @cached_property
    def reads(self) -> frozenset[str]:
        tables = {load.name for axis in self.derived for load in axis.value.loads}
        return frozenset(tables).union(*(stmt.reads for stmt in self.stmts))

    @cached_property
    def _above(self) -> dict[str, frozenset[str]]:
        """All that each derived axis is computed from. Each is defined by names that were made after it."""
        found: dict[str, frozenset[str]] = {}
        for axis in reversed(self.derived):
            found[axis.name] = axis.value.variables.union(*(found.get(name, ()) for name in axis.value.variables))
        return found

    def loop(self, name: str) -> Loop:
        for loop in self.loops:
            if loop.name == name:
                return loop
        raise Illegal(f"there is no loop {name}; this nest has {', '.join(loop.name for loop in self.loops) or 'none'}")

    def ordered(self, names: Container[str]) -> tuple[str, ...]:
        return tuple(loop.name for loop in self.loops if loop.name in names)

    def volume(self, names: Iterable[str]) -> int:
        return math.prod(self.extents[name] for name in names)

    @property
    def tiles(self) -> int:
        """The points of its grid, at the largest run-time sizes."""
        return self.volume(loop.name for loop in self.loops if loop.kind == "grid")

    @property
    def points(self) -> int:
        """Those of its largest statement."""
        return max(self.volume(stmt.loops) for stmt in self.stmts)

    @property
    def conditional(self) -> bool:
        """Whether data decides where a statement runs."""
        return any(condition.loads for stmt in self.stmts for condition in stmt.when if condition not in stmt.counts)

    @property
    def scatters(self) -> bool:
        return any(stmt.scatter for stmt in self.stmts)

    @cached_property
    def parallel(self) -> tuple[str, ...]:
        """The loops that every statement runs under, and none reduces or scans."""
        return self.ordered(frozenset.intersection(*(stmt.loops - self.carried(stmt) for stmt in self.stmts)))

    def ancestors(self, names: Iterable[str]) -> frozenset[str]:
        """These names, and all that they are computed from."""
        found = frozenset(names)
        return found.union(*map(self._above.__getitem__, found.intersection(self._above)))

    def loops_of(self, *exprs: Expr) -> frozenset[str]:
        return self.ancestors(variables(exprs)).difference(self.definitions)

    def carried(self, stmt: Stmt) -> frozenset[str]:
        """The loops that a statement reduces or scans."""
        if stmt.along:
            return self.loops_of(Var(stmt.along))
        return frozenset() if stmt.scatter else stmt.loops - self.ancestors(stmt.store.variables)

    def limits(self, names: Container[str]) -> tuple[Expr, ...]:
        """The conditions that keep these derived axes within their extents."""
        axes = [axis for axis in self.derived if axis.name in names and not axis.value.loads]
        ragged = [axis for axis in axes if inside([axis.value], [axis.extent], self.extents)]
        return tuple(op("lt", Var(axis.name), axis.extent) for axis in ragged)

    def guards(self, stmt: Stmt) -> tuple[Expr, ...]:
        """All that must hold for a point of its loops to count."""
        return self.limits({name for name in self.definitions if self.loops_of(Var(name)) <= stmt.loops}) + stmt.when

    def expand(self, expr: Expr, only: Callable[[Expr], bool] = lambda _: True) -> Expr:
        """Writes derived axes out: all of them, or those with a definition that passes `only`."""
        chosen = {name: value for name, value in self.definitions.items() if only(value)}
        while not expr.variables.isdisjoint(chosen):
            expr = substitute(expr, chosen)
        return expr

    def address(self, load: Load, buffer: Buffer) -> Expr:
        """The offset of an element, with merged axes joined up again where the layout allows."""
        index = tuple(self.expand(position, only=is_digit) for position in load.index)
        return offset(Load(load.name, index), buffer.actual_strides, self.extents)

    def stride(self, load: Load, buffer: Buffer, loop: str) -> int:
        """How far the first step of a loop moves an access, in elements."""
        point = {loop: 1}
        for axis in reversed(self.derived):  # each is defined by names that were made after it
            point[axis.name] = value_at(axis.value, point)
        pairs = zip(load.index, buffer.strides, strict=True)
        moved = [(at, stride) for at, stride in pairs if not at.variables.isdisjoint(point)]
        return abs(sum((value_at(at, point) - value_at(at, {})) * stride for at, stride in moved))

    def simplified(self) -> Nest:
        return replace(self, stmts=tuple(stmt.map(lambda expr: simplify(expr, self.extents)) for stmt in self.stmts))

    def with_stmts(self, stmts: Iterable[Stmt]) -> Nest:
        """The same nest around other statements, less the axes that none of them runs under."""
        kept = tuple(stmts)
        used = frozenset().union(*(stmt.loops for stmt in kept))
        loops = tuple(loop for loop in self.loops if loop.name in used)
        derived = tuple(axis for axis in self.derived if self.loops_of(axis.value) <= used)
        return replace(self, loops=loops, stmts=kept, derived=derived)

    def making(self, tensors: Iterable[str]) -> Nest:
        """With only the statements that these tensors depend on."""
        wanted, needed = set(tensors), list[Stmt]()
        for stmt in reversed(self.stmts):
            if wanted.intersection(stmt.targets):
                needed.insert(0, stmt)
                wanted |= stmt.reads
        return self if len(needed) == len(self.stmts) else self.with_stmts(needed)

    def with_loop(self, new: Loop) -> Nest:
        """In place of the loop of that name."""
        return replace(self, loops=tuple(new if loop.name == new.name else loop for loop in self.loops))

    def swap(self, old: Stmt, *new: Stmt) -> Nest:
        return self.with_stmts(each for stmt in self.stmts for each in (new if stmt is old else (stmt,)))

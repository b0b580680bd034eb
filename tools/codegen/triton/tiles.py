"""Writes expressions as Triton values. A value has a dimension for each lane it depends on, and no others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from hotloop.tools.codegen.triton.prelude import HELPERS
from hotloop.tools.codegen.triton.words import TEMPLATES, Words
from hotloop.tools.codegen.triton.zipped import Zipped, with_lanes, zipped_lanes
from hotloop.tools.ir.boxes import Side, box
from hotloop.tools.ir.expr import INFIX, TRUE, Const, Expr, Load, Op, Size, Var, all_of, op, rewrite, walk
from hotloop.tools.ir.index import Linear, at_bounds, inside, is_digit, is_index, linear, magnitude, simplify, value_at
from hotloop.tools.ir.nest import FLOAT8S, HELD, INTERLEAVED, Illegal, Nest, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.scatters import reads_runs
from hotloop.tools.ir.text import ATOM, infix

Dim = tuple[str, ...]  # the lanes that one dimension holds, row-major; only a dot puts several in one
Frame = tuple[Dim, ...]

_INT32 = 2**31 - 2**24  # leaves room for the lanes past a ragged edge
_LONG_CODE = 64
_FLOORED = {"mod": "floor_mod", "floordiv": "floor_div"}
_RENAMED = {"max": "maximum", "min": "minimum", "round": "nearest_even", "pow": "power"}
_TEMPLATES = {  # those that start with a name are calls, whose arguments need no brackets
    "neg": "-{}",
    "invert": "({} == 0)",
    "float": "tl.cast({}, tl.float32)",
    "int": "tl.cast({}, tl.int64)",
    "half": "{}.to(tl.float16).to(tl.float32)",
    "bfloat": "{}.to(tl.bfloat16).to(tl.float32)",
    "int32": "tl.cast({}, tl.int32).to(tl.int64)",
    "pair": "({} + {})",
    **TEMPLATES,
}


@cache
def _guesses_first_dimension() -> bool:
    """Where it cannot prove contiguity, old Triton lays threads along a tile's first dimension, and new its last."""
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7)


@dataclass(frozen=True)
class TileValue:
    code: str
    dims: Frame = ()
    depth: int = 0  # of the innermost loop that it changes with
    level: int = ATOM  # how tightly the code binds
    wide: bool = False  # an index already in 64 bits

    @property
    def atom(self) -> str:
        return self.code if self.level == ATOM else f"({self.code})"

    def within(self, dims: Frame) -> TileValue:
        """With axes added, so that it broadcasts against a value of these dimensions."""
        if not self.dims or self.dims == dims:
            return self
        picks = ", ".join(":" if dim in self.dims else "None" for dim in dims)
        return replace(self, code=f"{self.atom}[{picks}]", dims=dims, level=ATOM)


@dataclass
class Scope:
    """The body of the kernel or of one loop."""

    lines: list[str] = field(default_factory=list)
    known: dict[tuple[Expr, Frame], TileValue] = field(default_factory=dict)
    bound: dict[str, TileValue] = field(default_factory=dict)  # loop counters and values made by a statement
    tensors: dict[str, TileValue] = field(default_factory=dict)  # what this nest has written
    operands: dict[Hashable, tuple[list[str], str]] = field(default_factory=dict)  # of dots, which may share them
    checked: list[frozenset[Expr]] = field(default_factory=list)  # the conditions of each fault that is tested
    pipelined: bool = False
    after: list[str] = field(default_factory=list)  # lines that follow the loop


class Tiles:
    """Each value is computed once, in the outermost loop where it can be."""

    def __init__(self, program: Program, nest: Nest, widths: dict[str, int], taken: Iterable[str]) -> None:
        self.program = program
        self.frame: Frame = tuple((lane,) for lane in widths)
        self.zipped = zipped_lanes(nest, widths)
        self.nest = with_lanes(nest, self.zipped)
        self.widths = widths | {each.lane: each.width for each in self.zipped} if self.zipped else widths
        self.scopes = [Scope()]
        self.words = Words(program, nest)
        self.assumed: set[Expr] = {TRUE}
        self.guards = _guards(nest)
        self.offsets: dict[str, int] = {}  # where a lane starts, while it is taken in parts
        self.helpers: set[str] = set()
        self.descriptors: dict[tuple[str, tuple[Side, ...], tuple[int, ...], str], str] = {}  # as `box` keys them
        self._taken = {*taken, *HELPERS, "tl", "range", "float", *(size.name for size in program.sizes)}
        self._uses: Counter[Expr] = Counter()

    def name(self, stem: str) -> str:
        self._taken.add(name := fresh(stem.replace(".", "_"), self._taken))
        return name

    def helper(self, name: str) -> str:
        """Notes that the kernel calls it."""
        self.helpers.add(name)
        return name

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def assign(self, stem: str, value: TileValue) -> TileValue:
        if value.code.isidentifier():
            return value
        name = self.name(stem)
        self.scopes[value.depth].lines.append(f"{name} = {value.code}")
        return replace(value, code=name, level=ATOM)

    def bind(self, value: TileValue) -> Var:
        """Lets an expression refer to a value."""
        self._taken.add(name := f"#{len(self._taken)}")
        self.scopes[value.depth].bound[name] = value
        return Var(name)

    def forget(self, lane: str) -> None:
        """Drops the values that have this lane, which is about to change."""
        for scope in self.scopes:
            scope.known = {key: value for key, value in scope.known.items() if (lane,) not in value.dims}
            scope.operands, scope.checked = {}, []

    def expect(self, *exprs: Expr) -> None:
        """Counts uses, so that a part which is needed twice gets a name."""
        self._uses.update(exprs)
        self._uses.update(child for node in walk(*exprs) if isinstance(node, Op) for child in node.args)

    def shape(self, dims: Frame) -> list[int]:
        return [math.prod(self.widths[lane] for lane in dim) for dim in dims]

    def dims_of(self, loops: Iterable[str], frame: Frame | None = None) -> Frame:
        wanted = set(loops)
        return tuple(dim for dim in frame or self.frame if wanted.intersection(dim))

    def padding(self, loops: Iterable[str]) -> tuple[Expr, ...]:
        """The conditions that switch off lanes which only round a tile up."""
        wanted, extents = set(loops), self.nest.extents
        lanes = (lane for lane, width in self.widths.items() if lane in wanted and width > extents[lane])
        return tuple(op("lt", Var(lane), extents[lane]) for lane in lanes)

    def safety(self, access: Load) -> tuple[Expr, ...]:
        """The conditions under which an access is within its tensor."""
        nest, buffer = self.nest, self.program.buffers[access.name]
        edges = inside(access.index, buffer.actual_shape, nest.extents)
        return (*nest.limits(nest.ancestors(access.variables)), *self.padding(nest.loops_of(access)), *edges)

    def condition(self, conditions: Iterable[Expr]) -> Expr:
        """All of them that are in doubt, with those on fewer lanes joined first."""
        doubtful = _tightest([condition for condition in conditions if condition not in self.assumed])
        return all_of(sorted(doubtful, key=lambda condition: self.dims_of(self.nest.loops_of(condition))))

    def value(self, expr: Expr, frame: Frame | None = None) -> TileValue:
        frame = frame or self.frame
        key = (expr, self.dims_of(self.nest.loops_of(expr), frame))
        for scope in self.scopes:
            if key in scope.known:
                return scope.known[key]
        if isinstance(expr, Const):
            finite = math.isfinite(expr.value)
            return TileValue(repr(expr.value) if finite else f'float("{expr.value}")')
        if isinstance(expr, Size):
            return TileValue(expr.name)
        if isinstance(expr, Var):
            value = self._variable(expr.name, frame)
        elif isinstance(expr, Load):
            value = self._read(expr, frame)
        else:
            assert isinstance(expr, Op)
            value = self._operation(expr, frame)
        self.scopes[value.depth].known[key] = value
        return value

    def value32(self, expr: Expr, frame: Frame | None = None) -> TileValue:
        """A position in a loop. One that is worked out from memory or sizes is narrowed to a counter's 32 bits."""
        value = self.value(expr, frame)
        return (
            replace(value, code=f"tl.cast({value.code}, tl.int32)", level=ATOM) if expr.loads or expr.sizes else value
        )

    def join(self, values: Sequence[TileValue], frame: Frame) -> tuple[list[TileValue], TileValue]:
        """The values made to broadcast together, and a blank value with their dimensions and depth."""
        dims = tuple(dim for dim in frame if any(dim in value.dims for value in values))
        blank = TileValue("", dims, max(value.depth for value in values), wide=any(value.wide for value in values))
        return [value.within(dims) for value in values], blank

    def spread(self, value: TileValue, dims: Frame) -> TileValue:
        """With all of these dimensions at their full width."""
        if value.dims == dims:
            return value
        return TileValue(f"tl.broadcast_to({value.within(dims).code}, {self.shape(dims)})", dims, value.depth)

    def parts(self, value: TileValue, lane: str, count: int) -> list[TileValue]:
        """The value cut along a lane, into a power of two of parts."""
        if (lane,) not in value.dims:
            return [value] * count
        place, shape, parts = value.dims.index((lane,)), self.shape(value.dims), [value]
        order = (*range(place), *range(place + 1, len(shape) + 1), place)
        while len(parts) < count:
            shape[place] //= 2
            whole, parts = parts, []
            for each in whole:
                names = [self.name(f"{value.code}_part") for _ in range(2)]
                paired = f"tl.reshape({each.code}, {[*shape[:place], 2, *shape[place:]]})"
                self.line(f"{', '.join(names)} = tl.split(tl.permute({paired}, {order}))")
                parts += [replace(each, code=name) for name in names]
        return parts

    def arranged(self, value: TileValue, frame: Frame) -> TileValue:
        dims = tuple(dim for dim in frame if dim in value.dims)
        if len(dims) != len(value.dims):
            raise Illegal("a dot over several lanes cannot take a tile made in its own nest; fission it")
        if dims == value.dims:
            return value
        return TileValue(f"tl.permute({value.code}, {tuple(map(value.dims.index, dims))})", dims, value.depth)

    def _variable(self, name: str, frame: Frame) -> TileValue:
        for scope in self.scopes:
            if name in scope.bound:
                return self.arranged(scope.bound[name], frame)
        if definition := self.nest.definitions.get(name):
            return self.assign(name, self.value32(definition, frame))
        (dim,) = self.dims_of([name], frame)
        if len(dim) == 1 and self.nest.loop(name).option == INTERLEAVED:
            single = f"tl.multiple_of(tl.max_contiguous(tl.arange(0, {self.widths[name]}), 1), 1)"
            return self.assign(name, TileValue(single, (dim,)))
        if len(dim) == 1:
            start = self.offsets.get(name, 0)
            return self.assign(name, TileValue(f"tl.arange({start}, {start + self.widths[name]})", (dim,)))
        below = math.prod(self.widths[lane] for lane in dim[dim.index(name) + 1 :])
        code = f"tl.arange(0, {self.shape((dim,))[0]})" + f" // {below}" * (below > 1)
        return self.assign(name, TileValue(code + f" % {self.widths[name]}" * (name != dim[0]), (dim,)))

    def _operation(self, expr: Op, frame: Frame) -> TileValue:
        first = expr.args[0]
        if expr.name == "checked":
            return self.value(first, frame)
        if expr.name == "as_stored" and isinstance(first, Load):
            return self.assign(first.name, self.load(first, frame))
        if own := self.words.rewritten(expr):
            self.expect(*own.children if own != first else ())
            value = self.value(own, frame)
            return self.assign("t", value) if self._uses[expr] > 1 else value
        if expr.name == "where" and self._is_padding(*expr.args):
            return self.value(expr.args[1], frame)
        values = [self.value(arg, frame) for arg in expr.args]
        if isinstance(first, Const) and not any(arg.variables or arg.loads for arg in expr.args):
            dtype = {bool: "int1", int: "int64", float: "float32"}[type(first.value)]
            values[0] = TileValue(f"tl.full([], {values[0].code}, tl.{dtype})")
        elif self._overflows(expr) and not any(value.wide for value in values):
            place = isinstance(first, Const)
            code = f"tl.cast({values[place].code}, tl.int64)"
            values[place] = replace(values[place], code=code, level=ATOM, wide=True)
        args, result = self.join(values, frame)
        if expr.name in _FLOORED and not is_index(expr) and _may_be_negative(first):
            code, level = f"{self.helper(_FLOORED[expr.name])}({args[0].code}, {args[1].code})", ATOM
        elif expr.name in INFIX:
            code, level = infix(expr.name, *((arg.code, arg.level) for arg in args))
        elif template := _TEMPLATES.get(expr.name):
            code = template.format(*(arg.code if template[0].isalpha() else arg.atom for arg in args))
            level = ATOM - (expr.name == "neg")
        else:
            shared = expr.name == "div_rn" and set(values[1].dims) < set(values[0].dims)
            name = "div_shared" if shared else _RENAMED.get(expr.name, expr.name)
            function = self.helper(name) if name in HELPERS else f"tl.{name}"
            code, level = f"{function}({', '.join(arg.code for arg in args)})", ATOM
        result = replace(result, code=code, level=level, wide=result.wide and is_index(expr))
        if (self._uses[expr] > 1 and not is_index(expr)) or len(code) > _LONG_CODE:
            return self.assign("ok" if expr.name in ("and", "lt", "ge") else "t", result)
        return result

    def _is_padding(self, condition: Expr, load: Expr, fill: Expr) -> bool:
        """Whether a choice only gives the zero that the load's own mask does."""
        if not (isinstance(load, Load) and load.name not in self.nest.writers and fill == Const(0.0)):
            return False
        return condition == all_of(inside(load.index, self.program.buffers[load.name].actual_shape, self.nest.extents))

    def _overflows(self, expr: Op) -> bool:
        """Whether arithmetic on loop counters, which have 32 bits, may need more."""
        if expr.name not in ("add", "sub", "mul") or not expr.variables <= self.nest.extents.keys():
            return False
        return magnitude(at_bounds(expr), self.nest.extents) > _INT32

    def _read(self, load: Load, frame: Frame) -> TileValue:
        for scope in self.scopes:
            if load.name in scope.tensors:
                return self.arranged(scope.tensors[load.name], frame)
        writer = self.nest.writers.get(load.name)
        if writer and load.name not in writer.reads:
            if writer.reducer:
                raise Illegal(f"{load.name} is needed after the loop that makes it; map that loop to lanes, or fission")
            return self.value(writer.values[0], frame)  # an earlier pass made it, and is gone from the registers
        buffer = self.program.buffers[load.name]
        value = self.load(load, frame)
        if buffer.dtype not in ("f32", "i64", "bool"):
            value = replace(value, code=f"{value.code}.to(tl.{'float32' if buffer.floating else 'int64'})")
        return self.assign(load.name, value)

    def load(self, load: Load, frame: Frame) -> TileValue:
        """In the dtype that the tensor stores."""
        if copy := self.box(load, frame, ()):
            name, start, block = copy
            shaped = f".reshape({list(block[-2:])})" * (len(block) > 2)
            return self.arranged(replace(start, code=f"{name}.load({start.code}){shaped}"), frame)
        if flat := self._zipped(load, frame, ()):
            lanes, load, dims, conditions = flat
            value, apart = self.arranged(self._load(load, dims, conditions), dims), lanes.apart(dims)
            return self.arranged(TileValue(f"tl.reshape({value.code}, {self.shape(apart)})", apart, value.depth), frame)
        return self._load(load, frame, self.guards_of(load))

    def _is_guarded(self, load: Load, test: Expr) -> bool:
        loops, own = self.nest.loops_of(load), self.nest.loops_of(test)
        return own < loops or (own == loops and load not in test.loads and reads_runs(self.nest))

    def vanishes(self, term: Expr, test: Expr) -> bool:
        """Whether the masks of its loads make it zero where the test fails, so that a sum need not choose."""
        match term:
            case Load(name):
                plain = name not in (*self.nest.writers, *self.nest.tma) and not self.zipped
                return plain and test in self.guards and self._is_guarded(term, test)
            case Op("mul", (x, Const(factor)) | (Const(factor), x)):
                return math.isfinite(factor) and self.vanishes(x, test)
            case Op("add" | "sub" | "mul" | "neg" | "half" | "bfloat" | "float", args):
                return all(self.vanishes(arg, test) for arg in args)
        return False

    def guards_of(self, load: Load) -> list[Expr]:
        """Those that mask a load. TMA takes no mask."""
        plain = self.guards and load.name not in self.nest.tma and not self._zipped(load, self.frame, ())
        return [test for test in self.guards if plain and self._is_guarded(load, test)]

    def _load(self, load: Load, frame: Frame, conditions: Sequence[Expr]) -> TileValue:
        pointer, mask = self.access(load, frame, conditions)
        zero = 0.0 if self.program.buffers[load.name].dtype in FLOAT8S else 0
        masked = f", {mask.code}, other={zero}" if mask else ""
        depth = max(pointer.depth, mask.depth if mask else 0)
        return self.arranged(TileValue(f"tl.load({pointer.code}{masked})", pointer.dims, depth), frame)

    def store(self, access: Load, value: TileValue, conditions: Sequence[Expr]) -> None:
        if self.program.buffers[access.name].dtype == "f8_e5m2":
            value = replace(value, code=f"{self.helper('to_e5m2')}({value.code})", level=ATOM)
        if copy := self.box(access, self.frame, conditions):
            name, start, block = copy
            whole = self.spread(self.arranged(value, start.dims), start.dims)
            shaped = f".reshape({list(block)})" * (len(block) > 2)
            self.line(f"{name}.store({start.code}, {whole.atom}.to({name}.dtype){shaped})")
            return
        frame = self.frame
        if flat := self._zipped(access, frame, conditions):
            lanes, access, frame, conditions = flat
            whole = self.spread(self.arranged(value, lanes.apart(frame)), lanes.apart(frame))
            value = TileValue(f"tl.reshape({whole.code}, {self.shape(frame)})", frame, value.depth)
        pointer, mask = self.access(access, frame, conditions)
        stored = self.arranged(value, pointer.dims).within(pointer.dims)
        self.line(f"tl.store({pointer.code}, {stored.code}{f', {mask.code}' if mask else ''})")

    def _zipped(
        self, access: Load, frame: Frame, conditions: Sequence[Expr]
    ) -> tuple[Zipped, Load, Frame, list[Expr]] | None:
        """If two lanes can be accessed as one: those, and the access, its dimensions and its conditions then."""
        dims = self.dims_of(self.nest.loops_of(access), frame)
        for lanes in self.zipped:
            found = {(lanes.outer,), (lanes.inner,)} <= {*dims}
            if found and (flat := lanes.access(self.nest, access, self.program.buffers[access.name])):
                others = [dim for dim in dims if dim not in ((lanes.outer,), (lanes.inner,))]
                doubtful = (each for each in (*self.safety(access), *conditions) if each not in self.assumed)
                return lanes, flat, (*others, (lanes.lane,)), lanes.conditions(self.nest, doubtful)
        return None

    def box(
        self, access: Load, frame: Frame, conditions: Sequence[Expr], above: str = ""
    ) -> tuple[str, TileValue, tuple[int, ...]] | None:
        """If TMA can make the access: the descriptor, the box's first element, and its shape. With a tensor `above`
        it, the box has a first dimension more, for the two."""
        buffer = self.program.buffers[access.name]
        found = access.name in self.nest.tma and box(self.nest, access, buffer)
        if not found or not {*self.safety(access), *conditions} <= found.clipped | self.assumed:
            return None
        dims = tuple((side.lane,) for side in found.sides[-2:])
        block = tuple(self.widths.get(side.lane, 1) for side in found.sides)
        if not set(dims) <= set(frame) or block[-1] * buffer.itemsize < 16 or max(block) > 256:
            return None
        places = (
            side.start + self.offsets[side.lane] if self.offsets.get(side.lane) else side.start for side in found.sides
        )
        simple = (simplify(place, self.nest.extents) for place in places)
        starts = [self.value32(place) if place.loads else self.value(place) for place in simple]
        if above:
            starts, block = [TileValue("0"), *starts], (2, *block)
        key = access.name, tuple(replace(side, start=TRUE, lane="") for side in found.sides), block, above
        if key not in self.descriptors:
            self.descriptors[key] = f"{self.name(f'{access.name}_box')}_tma"
        code = ", ".join(f"tl.cast({each.code}, tl.int32)" if each.wide else each.code for each in starts)
        return self.descriptors[key], TileValue(f"[{code}]", dims, max(each.depth for each in starts)), block

    def access(self, access: Load, frame: Frame, conditions: Sequence[Expr]) -> tuple[TileValue, TileValue | None]:
        """Pointers and mask, with dimensions ordered so that neighbouring threads touch neighbouring memory."""
        nest, buffer = self.nest, self.program.buffers[access.name]
        address, dims = nest.address(access, buffer), self.dims_of(nest.loops_of(access), frame)
        order = tuple(sorted(dims, key=lambda dim: -(nest.stride(access, buffer, dim[-1]) or math.inf)))
        order = tuple(sorted(order, key=lambda dim: nest.loop(dim[-1]).option != HELD))
        if _guesses_first_dimension() and not (len(order) == 2 and self._runs(address, order[-1])):
            order = order[::-1]
        parts = [self.value(part, order) for part in self._by_lanes(address, order)]
        parts, pointer = self.join([TileValue(f"{access.name}_ptr"), *parts], order)
        code = " + ".join(part.code if part.level > 4 else part.atom for part in parts)
        pointer = self.spread(replace(pointer, code=code, level=4), order)
        keep = self.condition([*self.safety(access), *conditions])
        if keep == TRUE:
            return pointer, None
        keep = rewrite(keep, self._rejoined)
        self._uses[keep] += 2
        return pointer, self.value(keep, order).within(order)

    def _rejoined(self, node: Expr) -> Expr | None:
        """A quotient in terms of the merged axis, where Triton can see that it is the same throughout a vector."""
        if not (is_digit(node) and is_index(node)):
            return None
        whole = simplify(self.nest.expand(node, only=is_digit), self.nest.extents)
        return whole if len(whole.variables) < len(node.variables) else node

    def _runs(self, address: Expr, dim: Dim) -> bool:
        """Whether Triton can prove that a dimension walks memory in runs."""
        pipelined = any(loop.kind == "pipeline" for loop in self.nest.loops)  # it would not copy a permuted tile ahead
        while pipelined and not is_index(address):
            address = address.children[0]  # without the parts that come from memory
        terms = linear(address, self.nest.extents).terms if is_index(address) else {}
        for atom in (atom for atom, factor in terms.items() if factor == 1 and dim[-1] in self.nest.loops_of(atom)):
            if isinstance(atom, Var):
                return True
            if isinstance(atom, Op) and atom.name == "mod" and isinstance(atom.args[0], Var):
                return value_at(atom.args[1], {}) % 2 == 0
        return False

    def _by_lanes(self, address: Expr, frame: Frame) -> list[Expr]:
        """An address as a sum with one part for each set of lanes, so that most of it is worked out on vectors."""
        if not is_index(address):
            assert isinstance(address, Op)
            return [*self._by_lanes(address.args[0], frame), address.args[1]]
        form = linear(address, self.nest.extents)
        groups: dict[Frame, Linear] = {(): Linear({}, form.constant)}
        for atom, factor in form.terms.items():
            dims = self.dims_of(self.nest.loops_of(atom), frame)
            groups[dims] = groups.get(dims, Linear({})) + Linear({atom: factor})
        ordered = sorted(groups, key=lambda dims: [frame.index(dim) for dim in dims])
        return [groups[dims].expr() for dims in ordered if groups[dims] != Linear({})]


def _guards(nest: Nest) -> list[Expr]:
    """The conditions of a first sum that all the statements under their loops have. No load matters where one fails."""
    first, *others = nest.stmts
    fed = [stmt for stmt in others if first.reduces and stmt.reducer == "softmax"]
    tests = [test for test in first.when if (test.loads or test.sizes) and fed and test in fed[0].when]
    tests = tests or [test for test in first.when if test.loads and reads_runs(nest)]
    return [test for test in tests if all(test in s.when for s in others if nest.loops_of(test) <= s.loops)]


def _tightest(conditions: Sequence[Expr]) -> list[Expr]:
    """Without i < 9 beside i < 8. A mask that may change within a vector makes Triton access its elements singly."""
    limits = {
        each: (each.args[0], each.args[1].value)
        for each in conditions
        if isinstance(each, Op) and each.name == "lt" and isinstance(each.args[1], Const)
    }
    loose = {each for each, (at, end) in limits.items() if any(at == a and e < end for a, e in limits.values())}
    return [each for each in conditions if each not in loose]


def _may_be_negative(expr: Expr) -> bool:
    match expr:
        case Op("add" | "mul" | "floordiv", args):
            return any(map(_may_be_negative, args))
        case Op("checked" | "mod") | Var() | Size():
            return False
    return not (isinstance(expr, Const) and expr.value >= 0)

"""Products whose operands are unpacked in registers, or stay in 8 bits."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from hotloop.tools.codegen.triton.dot import Dot
from hotloop.tools.codegen.triton.levels import FIELD, Levels
from hotloop.tools.codegen.triton.tiles import Frame, Tiles, TileValue
from hotloop.tools.codegen.triton.words import TRITON_DTYPES
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.contraction import Contraction
from hotloop.tools.ir.expr import TRUE, Const, Expr, Load, Op, Var, op, rewrite, substitute, walk
from hotloop.tools.ir.index import is_digit, is_index, simplify
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.quantised import format_in_8_bits, integer_of
from hotloop.tools.ir.text import ATOM

_SPARE = "spare"  # the lane that makes a vector a matrix, whose other rows are zero
_MOST_INT8_TERMS = 1 << 17  # that 32 bits can sum


class UnpackingTiles(Tiles):
    """Loads each byte once. Triton would load an element again for each lane that shares it, and singly."""

    def __init__(self, program: Program, nest: Nest, widths: dict[str, int], taken: Iterable[str]) -> None:
        super().__init__(program, nest, widths, taken)
        self.steps: dict[str, Expr] = {}  # of the unrolled loops that are open

    @contextmanager
    def step(self, loop: Loop, number: int) -> Iterator[None]:
        """One step of an unrolled loop, whose counter is then a constant that shifts and choices can be folded by."""
        scope = self.scopes[-1]
        scope.bound[loop.name], self.steps[loop.name] = (
            TileValue(str(number), depth=len(self.scopes) - 1),
            Const(number),
        )
        yield
        del self.steps[loop.name]
        scope.known = {key: x for key, x in scope.known.items() if loop.name not in self.nest.loops_of(key[0])}

    def lane(self, stem: str, extent: int, width: int) -> str:
        """One that only the writer has."""
        if (name := f"{stem}_{extent}") not in self.nest.extents:
            self.nest = replace(self.nest, loops=(*self.nest.loops, Loop(name, extent, "lane")))
        self.widths[name] = width
        return name

    def in_words(self, operand: Expr, depth: str) -> Expr:
        """With bytes taken from 16-bit words, which reach a tensor core's layout eight at a time and transposed too.

        That is for a tile of every second byte, or for one without planes whose bytes lie across the depth.
        """

        def from_word(load: Expr) -> Expr | None:
            if not (isinstance(load, Load) and load.index and is_index(last := load.index[-1])):
                return None
            nest, buffer = self.nest, self.program.buffers[load.name]
            even = all(number % 2 == 0 for number in (*buffer.strides[:-1], buffer.shape[-1]))
            fixed = not buffer.varying and load.name not in nest.writers and self._starts_even(load.name)
            if not (buffer.dtype in ("u8", "i8") and buffer.strides[-1] == 1 and last.variables and even and fixed):
                return None
            shift = simplify(last % 2 * 8, nest.extents)
            if shift.variables and (self.steps or depth not in nest.loops_of(load) - nest.loops_of(last)):
                return None
            word = Load(self._words_of(load.name, buffer), (*load.index[:-1], simplify(last // 2, nest.extents)))
            return op("uint8" if buffer.dtype == "u8" else "int8", op("shr", word, shift))

        return rewrite(operand, from_word)

    def _starts_even(self, tensor: str) -> bool:
        """What a PyTorch call returns may be a view that starts anywhere."""
        calls = (step for step in self.program.writers([tensor]) if isinstance(step, Call))
        return all(call.op == "aten.alias.default" and all(map(self._starts_even, call.tensors)) for call in calls)

    def _words_of(self, tensor: str, buffer: Buffer) -> str:
        if (name := f"{tensor}__words") not in self.program.buffers:
            shape = (*buffer.shape[:-1], buffer.shape[-1] // 2)
            words = Buffer("i16", shape, (*(stride // 2 for stride in buffer.strides[:-1]), 1))
            self.program = self.words.program = self.program.declaring({name: words})
            self.scopes[0].lines.append(f"{name}_ptr = {tensor}_ptr.to(tl.pointer_type(tl.int16))")
        return name

    def load(self, load: Load, frame: Frame) -> TileValue:
        """Where runs of a lane read one element, a narrower tile is loaded and repeated."""
        nest = self.nest
        lanes = [dim[0] for dim in self.dims_of(nest.loops_of(load), frame) if len(dim) == 1]
        if self.offsets or not any(is_digit(node) and nest.loops_of(node) & {*lanes} for node in walk(load)):
            return super().load(load, frame)
        narrow = nest.expand(load, only=lambda value: not value.loads and bool(nest.loops_of(value) & {*lanes}))
        narrow, runs = simplify(narrow, nest.extents), dict[str, str]()
        for lane in (lane for lane in lanes if lane in narrow.variables):
            narrow, runs[lane] = self._by_runs(narrow, lane)
        assert isinstance(narrow, Load)
        value = super().load(narrow, tuple((runs.get(dim[0], dim[0]), *dim[1:]) for dim in frame))
        return self._repeated(value, {(new,): (old,) for old, new in runs.items() if new != old})

    def _by_runs(self, load: Expr, lane: str) -> tuple[Expr, str]:
        """In terms of a lane that counts the longest runs which read one element."""
        run, extent = self.widths[lane], self.nest.extents[lane]
        while (run := run // 2) > 1:
            extents = {**self.nest.extents, "#run": max(-(-extent // run), 2), "#place": run}
            found = simplify(substitute(load, {lane: Var("#run") * run + Var("#place")}), extents)
            if "#place" not in found.variables:
                name = self.lane(f"{lane}_runs", -(-extent // run), self.widths[lane] // run)
                return substitute(found, {"#run": Var(name)}), name
        return load, lane

    def _repeated(self, value: TileValue, wider: Mapping[tuple[str, ...], tuple[str, ...]]) -> TileValue:
        if wider.keys().isdisjoint(value.dims):
            return value
        dims, picks, shape = tuple(wider.get(dim, dim) for dim in value.dims), [], []
        for narrow, wide in zip(self.shape(value.dims), self.shape(dims), strict=True):
            picks += [":"] if narrow == wide else [":", "None"]
            shape += [wide] if narrow == wide else [narrow, wide // narrow]
        spread = f"tl.broadcast_to({self.assign('runs', value).code}[{', '.join(picks)}], {shape})"
        return TileValue(f"tl.reshape({spread}, {self.shape(dims)})", dims, value.depth)

    def _operation(self, expr: Op, frame: Frame) -> TileValue:
        if not expr.name.startswith(FIELD):
            return super()._operation(expr, frame)
        words, *numbers = (self.value(arg, frame) for arg in expr.args)
        arguments = [words.code, *(each.code for each in numbers), f"tl.{TRITON_DTYPES[expr.name.removeprefix(FIELD)]}"]
        return replace(words, code=f"{self.helper('bit_field')}({', '.join(arguments)})", level=ATOM)


class UnpackingDot(Dot):
    """The loops that it sums besides its depth may be unrolled planes. One side may be a vector."""

    def __init__(self, parts: Contraction, loop: Loop) -> None:
        self.spare = "" if parts.rows and parts.columns else fresh(_SPARE, parts.nest.extents) + "_16"
        if self.spare:
            lane, nest = Loop(self.spare, 16, "lane"), parts.nest
            stmt = replace(parts.stmt, loops=parts.stmt.loops | {self.spare})
            sides = parts.rows or (self.spare,), parts.columns or (self.spare,)
            nest = replace(nest, loops=(*nest.loops, lane))
            parts = replace(parts, nest=nest, stmt=stmt, rows=sides[0], columns=sides[1])
        super().__init__(parts, loop)
        self.terms = parts.nest.volume(parts.summed)
        self.total_dtype = "int32" if self.format == "i8" else "float32"

    def widen(self, widths: dict[str, int]) -> None:
        widths |= {self.spare: 16} if self.spare else {}
        super().widen(widths)
        widths[self.depth[0]] = max(widths[self.depth[0]], 32 if self.format in ("i8", "f8") else 16)

    def product(self, tiles: Tiles, conditions: list[Expr], total: str | None, known: Mapping[Expr, Expr]) -> str:
        assert isinstance(tiles, UnpackingTiles)
        if self.stmt.reducer != "sum" or self.stmt.reads & tiles.nest.writes:
            raise Illegal(f"a dot needs stored tensors to make {self.stmt.name} in the format {self.format}")
        if self.format in ("i8", "f8") and format_in_8_bits(tiles.program, tiles.nest, self.operands) != self.format:
            raise Illegal(f"a dot needs operands that the format {self.format} holds")
        if self.format == "i8" and self.terms >= _MOST_INT8_TERMS:
            raise Illegal(f"a dot needs under {_MOST_INT8_TERMS} terms to sum them in 32 bits")
        fits = [[c for c in conditions if tiles.nest.loops_of(c).isdisjoint(side)] for side in self.dims[::-1]]
        if not set(conditions) <= {*fits[0], *fits[1]}:
            raise Illegal(f"a condition on {self.stmt.name} ties its rows to its columns")
        frames = ((self.rows, self.depth), (self.depth, self.columns))
        a, b = (self._tile(tiles, *each).code for each in zip(self.operands, frames, fits, strict=True))
        if self.format == "i8":
            return f"tl.dot({a}, {b}, {total}, out_dtype=tl.int32)"
        # Hopper keeps 14 bits of a sum of 8-bit floats, so each step is summed apart from the total.
        apart = f", max_num_imprecise_acc={tiles.widths[self.depth[0]]}" * (self.format == "f8" and bool(total))
        return f"tl.dot({a}, {b}, {total}{apart})"

    def _tile(self, tiles: UnpackingTiles, operand: Expr, frame: Frame, conditions: list[Expr]) -> TileValue:
        operand = simplify(substitute(operand, tiles.steps), tiles.nest.extents)
        if (self.spare,) in frame:
            operand = self._as_matrix(tiles, operand)
        own: Expr
        if self.format == "i8":
            whole = integer_of(tiles.words.ranges, operand) or operand
            stored = isinstance(whole, Load) and tiles.program.buffers[whole.name].dtype == "i8"
            own = Op("as_stored" if stored else "to_i8", (whole,))
        elif self.format == "f8":
            own = Op("as_stored", (operand,))
        else:
            own = Levels(tiles.words, self.format.removesuffix("q")).rounded(tiles.in_words(operand, self.depth[0]))
        tiles.expect(own)
        value = tiles.spread(tiles.value(own, frame), frame)
        value = tiles.assign("a" if frame[1] == self.depth else "b", value)
        plain = isinstance(own, Op) and own.name == "as_stored" and not any(map(is_digit, walk(own)))
        masked = tiles.safety(own.loads[-1]) if plain else ()
        if (rest := tiles.condition(c for c in conditions if c not in masked)) == TRUE:
            return value
        keep = tiles.value(rest, frame).within(frame)
        return replace(value, code=f"tl.where({keep.code}, {value.code}, tl.zeros_like({value.code}))")

    def _as_matrix(self, tiles: UnpackingTiles, vector: Expr) -> Expr:
        """Its other rows lie outside its tensor. So they cost no traffic, and it is loaded as a matrix would be."""
        lane = Var(tiles.lane(self.spare.removesuffix("_16"), 16, 16))

        def moved(load: Expr) -> Expr | None:
            if not (isinstance(load, Load) and self.depth[0] in tiles.nest.loops_of(load)):
                return None
            if not is_index(load.index[0]):
                return load
            beyond = load.index[0] + lane * tiles.program.buffers[load.name].shape[0]
            return Load(load.name, (simplify(beyond, tiles.nest.extents), *load.index[1:]))

        return rewrite(vector, moved)

    def result(self, tiles: Tiles, total: TileValue) -> TileValue:
        if self.format == "i8":
            wide = "float32" if tiles.program.buffers[self.stmt.name].floating else "int64"
            total = replace(total, code=f"{total.atom}.to(tl.{wide})", level=ATOM)
        if not self.spare:
            return super().result(tiles, total)
        first = f"tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, {total.code}, 0), 1)"
        dims = tuple((lane,) for lane in self.rows)
        code = first if len(dims) == 1 else f"tl.reshape({first}, {tiles.shape(dims)})"
        return tiles.arranged(TileValue(code, dims, total.depth), tiles.frame)

"""Writes one nest as one C function."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hotloop.tools.codegen import host
from hotloop.tools.codegen.c.expressions import C_TYPES, Writer
from hotloop.tools.codegen.c.layout import VECTOR_KINDS, Accumulator, Array, Block, Layout
from hotloop.tools.codegen.c.prefetch import prefetches
from hotloop.tools.codegen.c.region import Region
from hotloop.tools.ir.expr import FALSE, TRUE, Const, Expr, Load, Var, all_of, substitute, walk, where, with_children
from hotloop.tools.ir.index import bounds, inside, is_index, linear, offset
from hotloop.tools.ir.program import Loop, Nest, Program, Stmt
from hotloop.tools.ir.reducers import REDUCERS

_MAX_STACK_BYTES = 16 << 10  # of one array; a larger one lies in scratch memory that the caller allocates
_HUGE_BYTES = 4 << 20  # a result this large asks for huge pages
_HALF = "half."  # the distance between two lanes that are combined; no loop can have this name


class Kernel:
    def __init__(self, program: Program, nest: Nest, name: str) -> None:
        self.nest, self.layout = nest, Layout(program, nest)
        arrays = [array for each in self.layout.accumulators.values() for array in each.arrays]
        self.arrays = {array.name: array for array in (*self.layout.locals.values(), *arrays)}
        self.buffers = {**program.buffers, **{array.name: array.buffer for array in arrays}}
        self.out = Writer(self.buffers)
        self.symbol = self.out.fresh(name)
        self.scratch_bytes = 0  # for each thread
        self._starts: dict[str, int] = {}
        for array in self.arrays.values():
            if array.buffer.nbytes > _MAX_STACK_BYTES:
                self._starts[array.name] = self.scratch_bytes
                self.scratch_bytes += -(-array.buffer.nbytes // 64) * 64
        self._lowered: dict[Expr, Expr] = {}
        self._parts = {stmt: [*map(self._lower, (self._counts(stmt), stmt.store, *stmt.values))] for stmt in nest.stmts}

        region = Region({loop.name: loop.extent for loop in nest.loops})
        self.counter = "int" if self._fits_32_bits(region) else "int64_t"
        parameters = [
            f"{'const ' * (tensor not in nest.writers)}{C_TYPES[self.buffers[tensor].dtype]} *{self.out.name(tensor)}"
            for tensor in host.parameters(program, nest)
        ]
        parameters += ["char *scratch"] * bool(self.scratch_bytes) + ["int threads"]
        for tensor in nest.writers:
            fresh = tensor in program.stored and program.written_once(tensor)
            if fresh and (size := self.buffers[tensor].nbytes) >= _HUGE_BYTES:
                self.out.line(f"hl_huge_pages({self.out.name(tensor)}, {size});")
        self._prefetches = prefetches(program, nest, self.layout)
        self._body(self.layout.root, region)
        body = (f"    {line}" for line in self.out.scopes[0].lines)
        self.text = "\n".join([f"void {self.symbol}({', '.join(parameters)}) {{", *body, "}"])

    # Expressions, in terms of the loops and of offsets

    def _lower(self, expr: Expr) -> Expr:
        """With derived axes written out, and loads as `Writer` takes them."""
        if expr not in self._lowered:
            if isinstance(expr, Var):
                self._lowered[expr] = self.nest.expand(expr)
            else:
                node = with_children(expr, map(self._lower, expr.children))
                self._lowered[expr] = self._address(node) if isinstance(node, Load) else node
        return self._lowered[expr]

    def _address(self, load: Load) -> Expr:
        buffer, extents = self.buffers[load.name], self.nest.extents
        within = all_of(inside(load.index, buffer.shape, extents))
        if load.name not in self.arrays:
            return Load(load.name, (offset(load, buffer.strides, extents), within))
        cell = self._cell(self.arrays[load.name])
        return where(within, cell, buffer.zero)

    def _cell(self, array: Array) -> Load:
        if not array.loops:
            return Load(array.name, ())
        steps = (Var(loop) * stride for loop, stride in zip(array.loops, array.buffer.strides, strict=True))
        return Load(array.name, (sum(steps, Const(0)), TRUE))

    def _place(self, stmt: Stmt, target: str) -> tuple[Load, Expr]:
        """Where a statement writes, and whether that is inside its tensor."""
        index = tuple(map(self._lower, stmt.index))
        buffer = self.buffers[target]
        within = all_of(inside(index, buffer.shape, self.nest.extents))
        if target in self.arrays:
            return self._cell(self.arrays[target]), within
        return Load(target, (offset(Load(target, index), buffer.strides, self.nest.extents), TRUE)), within

    def _counts(self, stmt: Stmt) -> Expr:
        return all_of(self.nest.guards(stmt))

    def _fits_32_bits(self, region: Region) -> bool:
        nodes = walk(*(part for parts in self._parts.values() for part in parts))
        ends = [abs(end) for node in nodes if is_index(node) for end in bounds(node, region.extents)]
        return max([*ends, self.nest.volume(loop.name for loop in self.nest.loops if loop.kind == "grid")]) < 2**30

    # Loops

    def _body(self, block: Block, region: Region) -> None:
        for array in block.arrays:
            self._declare(array)
        for item in block.body:
            starting = [(stmt, each) for stmt, each in self.layout.accumulators.items() if each.around is item]
            for stmt, accumulator in starting:
                self._start(stmt, accumulator, region)
            if isinstance(item, Stmt):
                self._statement(item, region)
            elif item.loop.kind == "grid":
                self._grid(item, region)
            else:
                self._loop(item, region)
            for stmt, accumulator in starting:
                if stmt.reduces:
                    self._finish(stmt, accumulator, region)

    def _declare(self, array: Array) -> None:
        kind, name = C_TYPES[array.buffer.dtype], self.out.name(array.name)
        if array.name in self._starts:
            start = f"(int64_t)omp_get_thread_num() * {self.scratch_bytes} + {self._starts[array.name]}"
            self.out.line(f"{kind} *{name} = ({kind} *)(scratch + {start});")
        elif array.loops:
            self.out.line(f"{'_Alignas(64) ' * (array.buffer.nbytes >= 64)}{kind} {name}[{array.buffer.numel}];")
        else:
            self.out.line(f"{kind} {name};")
        self.out.wrote(array.name)

    def _stretches(self, block: Block, region: Region) -> list[range]:
        parts = (part for stmt in block.stmts for part in self._parts[stmt])
        return region.stretches(block.loop.name, map(region.resolve, parts))

    def _for(self, loop: str, extent: int) -> str:
        name = self.out.name(loop, "loop")
        return f"for ({self.counter} {name} = 0; {name} < {extent}; {name}++)"

    @contextmanager
    def _over(self, loop: str, extent: int, vector: bool = False) -> Iterator[None]:
        head = ["#pragma omp simd"] * vector + [self._for(loop, extent)]
        with self.out.scope(*head * (extent > 1), counters={loop: self.out.name(loop, "loop")}):
            yield

    def _grid(self, block: Block, region: Region) -> None:
        blocks = [block]
        while isinstance(inner := blocks[-1].body[0], Block) and inner.loop.kind == "grid":
            blocks.append(inner)
        collapse = f" collapse({len(blocks)})" * (len(blocks) > 1)
        head = [f"#pragma omp parallel for{collapse} num_threads(threads)"]
        head += [self._for(each.loop.name, each.loop.extent) for each in blocks]
        with self.out.scope(*head, counters={each.loop.name: self.out.name(each.loop.name, "loop") for each in blocks}):
            self._branches(blocks, blocks[-1], region)

    def _branches(self, grid: Sequence[Block], innermost: Block, region: Region) -> None:
        """Threads share one loop, so its stretches are branches inside it."""
        if not grid:
            self._body(innermost, region)
            return
        loop, stretches = grid[0].loop.name, self._stretches(grid[0], region)
        if len(stretches) == 1:
            self._branches(grid[1:], innermost, region)
            return
        name = self.out.name(loop, "loop")
        for stretch in stretches:
            tests = [f"{name} >= {stretch.start}"] * (stretch.start > 0)
            tests += [f"{name} < {stretch.stop}"] * (stretch is not stretches[-1])
            counter = f"({name} - {stretch.start})" if stretch.start else name
            with self.out.scope(f"if ({' && '.join(tests)})", counters={loop: counter}):
                self._branches(grid[1:], innermost, region.narrowed(loop, stretch, len(stretches)))

    def _loop(self, block: Block, region: Region) -> None:
        loop = block.loop
        for ahead in self._prefetches.get(block, ()):
            start = self.out.value(region.resolve(ahead.start))
            size = self.buffers[ahead.tensor].itemsize
            tensor = self.out.name(ahead.tensor)
            self.out.line(f"hl_prefetch({tensor}, ({start}) * {size}LL, {ahead.count * size}, {ahead.level});")
        unrolled = loop.kind == "unroll"
        stretches = (
            [range(step, step + 1) for step in range(loop.extent)] if unrolled else self._stretches(block, region)
        )
        for stretch in stretches:
            part = region.narrowed(loop.name, stretch, 1 if unrolled else len(stretches))
            if self._idle(block, part):
                continue
            if len(stretch) == 1 and not block.arrays:
                self._body(block, part)
            elif not self._sweep(block, part):
                with self._over(loop.name, len(stretch), block.vector):
                    self._body(block, part)

    def _idle(self, block: Block, region: Region) -> bool:
        """Whether no point here counts, and no reduction ends here either."""
        for stmt in block.stmts:
            path = self.layout.paths[stmt]
            if stmt.reduces and self.layout.accumulators[stmt].around not in path[: path.index(block) + 1]:
                return False
        return all(region.resolve(self._parts[stmt][0]) == FALSE for stmt in block.stmts)

    def _sweep(self, block: Block, region: Region) -> bool:
        """Writes a loop as one call, if it only scans one contiguous row of floats into another."""
        stmt, loop = block.body[0], block.loop.name
        if len(block.body) > 1 or not isinstance(stmt, Stmt) or loop not in self.nest.carried(stmt) or not stmt.along:
            return False
        counts, _, term = map(region.resolve, self._parts[stmt])
        place, within = map(region.resolve, self._place(stmt, stmt.name))
        starts = []
        for load in (term, place):
            if not (isinstance(load, Load) and self.buffers[load.name].dtype == "f32" and load.index[1:] == (TRUE,)):
                return False
            if (
                not is_index(load.index[0])
                or loop in linear(load.index[0] - Var(loop), region.extents).expr().variables
            ):
                return False
            starts.append(Load(load.name, (linear(load.index[0] - Var(loop), region.extents).expr(), TRUE)))
        if (counts, within) != (TRUE, TRUE):
            return False
        state = region.resolve(self._cell(self.layout.accumulators[stmt].arrays[0]))
        assert isinstance(state, Load)
        source, target, total = map(self.out.element, (*starts, state))
        product = int(stmt.reducer == "prod")
        self.out.line(f"{total} = hl_scan(&{source}, &{target}, {region.extents[loop]}, {total}, {product});")
        self.out.wrote(stmt.name)
        self.out.wrote(state.name)
        return True

    # Statements

    def _store(self, places: Sequence[Load], values: Sequence[Expr], region: Region, when: Expr = TRUE) -> None:
        when = region.resolve(when)
        if when == FALSE:
            return
        cells = [with_children(place, map(region.resolve, place.index)) for place in places]
        with ExitStack() as stack:
            if when != TRUE:
                stack.enter_context(self.out.scope(f"if ({self.out.value(when)})"))
            self.out.store([cell for cell in cells if isinstance(cell, Load)], [*map(region.resolve, values)])

    def _write(self, stmt: Stmt, values: Sequence[Expr], region: Region, when: Expr) -> None:
        places = [self._place(stmt, target) for target in stmt.targets]
        self._store([place for place, _ in places], values, region, all_of([when, places[0][1]]))

    def _identity(self, stmt: Stmt) -> tuple[Expr, ...]:
        return REDUCERS[stmt.reducer or ""].start(self.buffers[stmt.name].floating)

    def _statement(self, stmt: Stmt, region: Region) -> None:
        counts, _, *values = self._parts[stmt]
        if stmt.reducer:
            state = tuple(map(self._cell, self.layout.accumulators[stmt].arrays))
            for cell in state:
                self.out.wrote(cell.name)  # by the step before, so no read of it may leave the loop
            if region.resolve(counts) != FALSE:
                terms = (where(counts, *pair) for pair in zip(values, self._identity(stmt), strict=True))
                self._store(state, REDUCERS[stmt.reducer].combine(state, tuple(terms)), region)
            values = list(state)
        if not stmt.reduces:
            self._write(stmt, values, region, counts)

    @contextmanager
    def _each(self, loops: Sequence[Loop], region: Region) -> Iterator[Region]:
        with ExitStack() as stack:
            for loop in loops:
                stack.enter_context(self._over(loop.name, loop.extent, loop is loops[-1] and loop.kind in VECTOR_KINDS))
                region = region.narrowed(loop.name, range(loop.extent))
            yield region

    def _start(self, stmt: Stmt, accumulator: Accumulator, region: Region) -> None:
        with self._each([*accumulator.kept, *filter(None, [accumulator.lanes])], region) as inner:
            self._store([*map(self._cell, accumulator.arrays)], self._identity(stmt), inner)

    def _finish(self, stmt: Stmt, accumulator: Accumulator, region: Region) -> None:
        state: tuple[Expr, ...] = tuple(map(self._cell, accumulator.arrays))
        lanes, kept = accumulator.lanes, accumulator.kept
        with self._each([replace(loop, kind="serial") for loop in kept] if lanes else kept, region) as inner:
            if lanes:
                self._fold(stmt, accumulator, lanes, inner)
                state = tuple(substitute(cell, {lanes.name: Const(0)}) for cell in state)
            exists = all_of(self.nest.limits(self.nest.ancestors(stmt.store.variables)))
            self._write(stmt, state, inner, self._lower(exists))

    def _fold(self, stmt: Stmt, accumulator: Accumulator, lanes: Loop, region: Region) -> None:
        """Combines the upper half of the lanes into the lower, until one is left."""
        low = tuple(map(self._cell, accumulator.arrays))
        high = tuple(substitute(cell, {lanes.name: Var(lanes.name) + Var(_HALF)}) for cell in low)
        counters = {name: self.out.name(name, "loop") for name in (lanes.name, _HALF)}
        with self.out.scope(f"HL_FOLD({', '.join(counters.values())}, {lanes.extent},", counters=counters, end="})"):
            inner = region.narrowed(lanes.name, range(lanes.extent)).narrowed(_HALF, range(lanes.extent))
            self._store(low, REDUCERS[stmt.reducer or ""].combine(low, high), inner)

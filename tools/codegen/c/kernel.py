"""Writes one nest as one C function."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from hotloop.tools.codegen import host
from hotloop.tools.codegen.c.expressions import C_TYPES, Expressions
from hotloop.tools.codegen.c.layout import VECTOR_KINDS, Accumulator, Addressing, Array, Layout, LoopBlock
from hotloop.tools.codegen.c.ordering import own_loops
from hotloop.tools.codegen.c.prefetch import prefetches
from hotloop.tools.codegen.c.region import Subspace
from hotloop.tools.codegen.module import INDENT, Kernel, KernelLaunch
from hotloop.tools.ir import checks, recurrence, skipping
from hotloop.tools.ir.canonical import tensors_of
from hotloop.tools.ir.expr import FALSE, TRUE, ZERO, Expr, Load, Var, all_of, conjuncts, op, substitute, where
from hotloop.tools.ir.index import bounds, is_index, simplify
from hotloop.tools.ir.nest import Loop, Nest, Stmt
from hotloop.tools.ir.ordering import TOP, Ordering
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.reducers import REDUCERS
from hotloop.tools.ir.scatters import colliding_in

_MAX_STACK_BYTES = 16 << 10  # of one array; a larger one lies in scratch memory that the caller allocates
_HUGE_BYTES = 4 << 20  # a result this large asks for huge pages
_VECTOR = 16  # floats in the widest register
_HALF = "half."  # the distance between two lanes that are combined; no loop can have this name


class CWriter:
    def __init__(self, program: Program, nest: Nest) -> None:
        for name in colliding_in(program, nest):  # their steps keep their order
            if nest.loop(name).kind in ("grid", *VECTOR_KINDS):
                nest = nest.with_loop(Loop(name, nest.extents[name]))
        self.program, self.nest, self.layout = program, nest, Layout(program, nest)
        self.access = Addressing(self.layout)
        self.counter = self.access.counter
        self.prefetches = prefetches(program, nest, self.layout)
        states = [array for each in self.layout.accumulators.values() for array in each.arrays]
        states += [array for arrays in self.layout.terms.values() for array in arrays]
        self.buffers = {name: program.buffers[name] for name in tensors_of(nest)}
        self.buffers |= {array.name: array.buffer for array in states}
        self.out = Expressions(self.buffers)
        self.checks = any(stmt.checks for stmt in nest.stmts)  # it then returns whether an index was out of range
        self._pragma_end = " reduction(|:fault)" * self.checks

        self.scratch_bytes = 0  # for each thread
        self.scratch_starts: dict[str, int] = {}
        for array in (*self.layout.locals.values(), *states):
            if array.buffer.nbytes > _MAX_STACK_BYTES:
                self.scratch_starts[array.name] = self.scratch_bytes
                self.scratch_bytes += -(-array.buffer.nbytes // 64) * 64

    def launch(self, name: str) -> KernelLaunch:
        program, nest, symbol = self.program, self.nest, self.out.fresh(name)
        tensors, parameters = host.parameters(program, nest), []
        for tensor in tensors:
            buffer, written = self.buffers[tensor], tensor in nest.writers
            parameters.append(f"{'' if written else 'const '}{C_TYPES[buffer.dtype]} *{self.out.name(tensor)}")
            if written and program.written_once(tensor) and buffer.nbytes >= _HUGE_BYTES and not buffer.varying:
                self.out.line(f"{self.out.helper('hl_huge_pages')}({self.out.name(tensor)}, {buffer.nbytes});")
        parameters += ["char *scratch", "int threads"] if self.scratch_bytes else ["int threads"]
        parameters += [f"int64_t {self.out.value(size)}" for size in program.sizes]
        self._body(self.layout.root, Subspace({loop.name: loop.extent for loop in nest.loops}))
        kind, lines = "void", self.out.scopes[0].lines
        if self.checks:
            kind, lines = "int", ["int fault = 0;", *lines, "return fault;"]
        tail = "\n".join([f"({', '.join(parameters)}) {{", *(INDENT + line for line in lines), "}"])
        options = (("scratch_bytes", self.scratch_bytes),) if self.scratch_bytes else ()
        kernel = Kernel(symbol, f"{kind} ", tail, frozenset(self.out.helpers), options=options, checks=self.checks)
        return KernelLaunch(kernel, tensors, tuple(size.name for size in program.sizes))

    def _body(self, block: LoopBlock, region: Subspace) -> None:
        needed = self._needed(block)
        if region.resolve(needed) == TRUE:
            self._items(block, region)
            return
        with self.out.scope(f"if ({self.out.value(region.resolve(needed))})"):
            self._items(block, region.given(needed))

    def _needed(self, block: LoopBlock) -> Expr:
        """Whether a step of this loop is short of the run-time sizes. A SIMD loop masks its lanes instead."""
        if not self.program.sizes or block is self.layout.root or block.loop.kind in VECTOR_KINDS:
            return TRUE
        path = self.layout.paths[next(block.stmts)]
        outer = [each.loop.name for each in path[: path.index(block) + 1]]
        needed = skipping.needed(self.program, self.nest, block.stmts, outer, block.loop.name)
        return all_of(condition for condition in conjuncts(needed) if not condition.loads)

    def _items(self, block: LoopBlock, region: Subspace) -> None:
        for array in block.arrays:
            self._declare(array)
        for item in block.body:
            starting = [(stmt, each) for stmt, each in self.layout.accumulators.items() if each.around is item]
            for _, accumulator in starting:
                self._start(accumulator, region)
            if isinstance(item, Stmt) and item.reducer == TOP:
                self._order(Ordering(self.program, self.nest, item), region)
            elif isinstance(item, Stmt):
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
        if array.name in self.scratch_starts:
            start = f"(int64_t)omp_get_thread_num() * {self.scratch_bytes} + {self.scratch_starts[array.name]}"
            self.out.line(f"{kind} *{name} = ({kind} *)(scratch + {start});")
        elif array.loops:
            self.out.line(f"{'_Alignas(64) ' * (array.buffer.nbytes >= 64)}{kind} {name}[{array.buffer.numel}];")
        else:
            self.out.line(f"{kind} {name};")
        self.out.wrote(array.name)

    # Loops

    def _stretches(self, block: LoopBlock, region: Subspace) -> list[range]:
        parts = (part for stmt in block.stmts for part in self.access.parts(stmt))
        return region.stretches(block.loop.name, map(region.resolve, parts))

    def _counters(self, *loops: str) -> dict[str, str]:
        return {loop: self.out.name(loop, "loop") for loop in loops}

    def _for(self, loop: str, extent: int) -> str:
        name = self.out.name(loop, "loop")
        return f"for ({self.counter} {name} = 0; {name} < {extent}; {name}++)"

    @contextmanager
    def _over(self, loop: str, extent: int, vector: bool) -> Iterator[None]:
        head = [*[f"#pragma omp simd{self._pragma_end}"] * vector, self._for(loop, extent)]
        with self.out.scope(*(head if extent > 1 else []), counters=self._counters(loop)):
            yield

    @contextmanager
    def _overlapping(self, loop: str, extent: int) -> Iterator[None]:
        """Whole vectors only: the last one steps back and repeats some points, which is quicker than a scalar tail."""
        step, first = self.out.name(f"{loop}.step", "strip"), self.out.name(f"{loop}.first", "strip")
        last = extent - _VECTOR
        with self.out.scope(f"for ({self.counter} {step} = 0; {step} < {extent}; {step} += {_VECTOR})"):
            self.out.line(f"const {self.counter} {first} = {step} < {last} ? {step} : {last};")
            counters = {loop: f"({first} + {self.out.name(loop, 'loop')})"}
            with self.out.scope(f"#pragma omp simd{self._pragma_end}", self._for(loop, _VECTOR), counters=counters):
                yield

    def _grid(self, block: LoopBlock, region: Subspace) -> None:
        blocks = [block]
        while isinstance(inner := blocks[-1].body[0], LoopBlock) and inner.loop.kind == "grid":
            blocks.append(inner)
        collapse = f" collapse({len(blocks)})" if len(blocks) > 1 else ""
        dealt = " schedule(static, 1)" * (self._needed(blocks[-1]) != TRUE)  # or the last threads would get idle steps
        head = [f"#pragma omp parallel for{collapse}{dealt} num_threads(threads){self._pragma_end}"]
        head += [self._for(each.loop.name, each.loop.extent) for each in blocks]
        with self.out.scope(*head, counters=self._counters(*(each.loop.name for each in blocks))):
            self._branches(blocks, blocks[-1], region)

    def _branches(self, grid: Sequence[LoopBlock], innermost: LoopBlock, region: Subspace) -> None:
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
            tests = [f"{name} >= {stretch.start}"] if stretch.start else []
            tests += [] if stretch is stretches[-1] else [f"{name} < {stretch.stop}"]
            counter = f"({name} - {stretch.start})" if stretch.start else name
            with self.out.scope(f"if ({' && '.join(tests)})", counters={loop: counter}):
                self._branches(grid[1:], innermost, region.narrowed(loop, stretch, len(stretches)))

    def _loop(self, block: LoopBlock, region: Subspace) -> None:
        for ahead in self.prefetches.get(block, ()):
            tensor, size = self.out.name(ahead.tensor), self.buffers[ahead.tensor].itemsize
            start = self.out.value(region.resolve(ahead.start))
            prefetch = self.out.helper("hl_prefetch")
            self.out.line(f"{prefetch}({tensor}, ({start}) * {size}LL, {ahead.count * size}, {ahead.level});")
        loop, unrolled = block.loop.name, block.loop.kind == "unroll"
        steps = range(block.loop.extent)
        stretches = [range(step, step + 1) for step in steps] if unrolled else self._stretches(block, region)
        for stretch in stretches:
            part, extent = region.narrowed(loop, stretch, 1 if unrolled else len(stretches)), len(stretch)
            if self._idle(block, part) or self._sweep(block, part):
                continue
            if extent == 1 and not block.arrays:
                self._body(block, part)
            elif extent > _VECTOR and extent % _VECTOR and self._may_overlap(block):
                with self._overlapping(loop, extent):
                    self._body(block, part)
            else:
                with self._over(loop, extent, block.vector):
                    self._body(block, part)

    def _may_overlap(self, block: LoopBlock) -> bool:
        """gcc ends a loop that skips elements with scalar steps, however long it is."""
        loads = (load for stmt in block.stmts for load in stmt.loads if load.name not in self.layout.locals)
        steps = (self.nest.stride(load, self.buffers[load.name], block.loop.name) for load in loads)
        return self.layout.repeatable(block) and all(step <= 1 for step in steps)

    def _idle(self, block: LoopBlock, region: Subspace) -> bool:
        """Whether no point here counts, and no reduction ends here either."""
        if any(stmt.reduces and not self.layout.outlives(stmt, block) for stmt in block.stmts):
            return False
        return all(region.resolve(self.access.counts(stmt)) == FALSE for stmt in block.stmts)

    def _sweep(self, block: LoopBlock, region: Subspace) -> bool:
        """Writes a loop as one call, if it only scans one contiguous row of floats into another."""
        stmt, loop = block.body[0], block.loop.name
        if not (block.scans and isinstance(stmt, Stmt)) or stmt.reducer == recurrence.RECUR:
            return False
        counts, _, term = map(region.resolve, self.access.parts(stmt))
        place, within = map(region.resolve, self.access.place(stmt.store))
        source, target = (self._row(each, loop, region) for each in (term, place))
        if not (source and target and counts == within == TRUE):
            return False
        state = region.locate(self.layout.accumulators[stmt].cells[0])
        total, product = self.out.element(state), int(stmt.reducer == "prod")
        scan = self.out.helper("hl_scan")
        self.out.line(f"{total} = {scan}({source}, {target}, {region.extents[loop]}, {total}, {product});")
        self.out.wrote(stmt.name)
        self.out.wrote(state.name)
        return True

    def _row(self, load: Expr, loop: str, region: Subspace) -> str | None:
        """A pointer to the floats that a loop reads one after another, if it does."""
        if not (isinstance(load, Load) and self.buffers[load.name].dtype == "f32" and load.index[1:] == (TRUE,)):
            return None
        start = simplify(load.index[0] - Var(loop), region.extents)
        if not is_index(start) or loop in start.variables:
            return None
        return f"&{self.out.element(Load(load.name, (start, TRUE)))}"

    # Statements

    def _store(self, places: Sequence[Load], values: Sequence[Expr], region: Subspace, when: Expr = TRUE) -> None:
        when = region.resolve(when)
        if when == FALSE:
            return
        with nullcontext() if when == TRUE else self.out.scope(f"if ({self.out.value(when)})"):
            self.out.store([*map(region.locate, places)], [*map(region.resolve, values)])

    def _write(self, stmt: Stmt, values: Sequence[Expr], region: Subspace, when: Expr) -> None:
        places = [self.access.place(Load(target, stmt.index)) for target in stmt.targets]
        self._store([place for place, _ in places], values, region, all_of([when, places[0][1]]))

    def _check(self, stmt: Stmt, region: Subspace) -> None:
        for fault in checks.faults(self.program, self.nest, stmt):
            self.out.line(f"fault |= {self.out.value(region.resolve(self.access.lower(fault)))};")

    def _order(self, order: Ordering, region: Subspace) -> None:
        stmt, lower, arrays, (row, ranks) = (
            order.stmt,
            self.access.lower,
            self.layout.terms[order.stmt],
            own_loops(order),
        )
        with self._each([*row[:-1], replace(row[-1], kind="lane")]):
            self._check(stmt, region)
            self._store([array.cell for array in arrays], [*map(lower, order.terms())], region)
        rank, length = lower(order.rank), arrays[0].buffer.numel
        count = min(int(bounds(rank, self.nest.extents)[1]) + 1, length)
        names = ", ".join(self.out.name(array.name) for array in arrays)
        self.out.line(f"{self.out.helper('hl_top')}({names}, {length}, {count});")
        for array in arrays:
            self.out.wrote(array.name)
        exists = lower(all_of(self.nest.limits(self.nest.ancestors(stmt.store.variables))))
        with self._each(ranks):
            self._write(stmt, [Load(array.name, (rank, TRUE)) for array in arrays], region, exists)

    def _statement(self, stmt: Stmt, region: Subspace) -> None:
        counts, _, *values = self.access.parts(stmt)
        self._check(stmt, region)
        if stmt.scatter:  # through a view, a position out of range may still lie inside the tensor
            faults = map(self.access.lower, checks.faults(self.program, self.nest, stmt))
            counts = all_of([counts, *(op("invert", fault) for fault in faults)])
        if stmt.scatter in REDUCERS:
            self.out.wrote(stmt.name)
            values = [*REDUCERS[stmt.scatter].combine((self.access.lower(stmt.store),), (values[0],))]
        if stmt.reducer:
            accumulator = self.layout.accumulators[stmt]
            state = accumulator.cells
            for each in state:
                self.out.wrote(each.name)  # by the step before, so no read of it may leave the loop
            if stmt.reducer == recurrence.RECUR:
                self._store(state, recurrence.step(stmt, state, counts, values), region)
            else:
                terms = tuple(where(counts, *pair) for pair in zip(values, accumulator.identity, strict=True))
                if tuple(map(region.resolve, terms)) != accumulator.identity:
                    self._store(state, REDUCERS[stmt.reducer].combine(state, terms), region)
            values = list(state)
        if not stmt.reduces:
            self._write(stmt, values, region, counts)

    @contextmanager
    def _each(self, loops: Sequence[Loop]) -> Iterator[None]:
        with ExitStack() as stack:
            for loop in loops:
                stack.enter_context(self._over(loop.name, loop.extent, loop is loops[-1] and loop.kind in VECTOR_KINDS))
            yield

    def _start(self, accumulator: Accumulator, region: Subspace) -> None:
        lanes = [accumulator.lanes] if accumulator.lanes else []
        with self._each([*accumulator.kept, *lanes]):
            self._store(accumulator.cells, [*map(self.access.lower, accumulator.identity)], region.over(*lanes))

    def _finish(self, stmt: Stmt, accumulator: Accumulator, region: Subspace) -> None:
        state: tuple[Expr, ...] = accumulator.cells
        lanes, kept = accumulator.lanes, accumulator.kept
        with self._each([replace(loop, kind="serial") for loop in kept] if lanes else kept):
            if lanes:
                self._fold(stmt, accumulator, lanes, region)
                state = tuple(substitute(each, {lanes.name: ZERO}) for each in state)
            exists = all_of(self.nest.limits(self.nest.ancestors(stmt.store.variables)))
            self._write(stmt, state, region, self.access.lower(exists))

    def _fold(self, stmt: Stmt, accumulator: Accumulator, lanes: Loop, region: Subspace) -> None:
        """Combines the upper half of the lanes into the lower, until one is left."""
        low = accumulator.cells
        high = tuple(substitute(each, {lanes.name: Var(lanes.name) + Var(_HALF)}) for each in low)
        counters, fold = self._counters(lanes.name, _HALF), self.out.helper("HL_FOLD")
        with self.out.scope(f"{fold}({', '.join(counters.values())}, {lanes.extent},", counters=counters, end="})"):
            combined = REDUCERS[stmt.reducer or ""].combine(low, high)
            self._store(low, combined, region.over(lanes, Loop(_HALF, lanes.extent)))

"""Writes one nest as one Triton kernel."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from hotloop.tools.codegen.host import in_python, parameters
from hotloop.tools.codegen.module import INDENT, Descriptor, Kernel, KernelLaunch
from hotloop.tools.codegen.triton.approximate import approximated
from hotloop.tools.codegen.triton.dot import dots_of
from hotloop.tools.codegen.triton.grid import counted_programs, programs
from hotloop.tools.codegen.triton.loops import passes
from hotloop.tools.codegen.triton.ordering import Network, in_lanes
from hotloop.tools.codegen.triton.recurrence import Recurrence
from hotloop.tools.codegen.triton.scatter import Scatter
from hotloop.tools.codegen.triton.softmax import RunningMaximum
from hotloop.tools.codegen.triton.stacking import stacked_dots
from hotloop.tools.codegen.triton.tiles import Frame, Scope, Tiles, TileValue
from hotloop.tools.codegen.triton.unpacking import UnpackingDot, UnpackingTiles
from hotloop.tools.ir import checks, skipping
from hotloop.tools.ir.contraction import QUANTISED, split_epilogue
from hotloop.tools.ir.expr import TRUE, Const, Expr, Load, Var, all_of, conjuncts, lift, op, where
from hotloop.tools.ir.index import digits, linear, magnitude
from hotloop.tools.ir.nest import Illegal, Loop, Nest, Stmt
from hotloop.tools.ir.ordering import TOP, Ordering
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.recurrence import RECUR
from hotloop.tools.ir.reducers import REDUCERS, State
from hotloop.tools.ir.text import ATOM, show_expr
from hotloop.tools.ir.tree import Block, tree

MAX_TILE = 1 << 16  # elements; a multiprocessor has this many registers
JIT = "@triton.jit\ndef "
ASSERTING = (("debug", True), ("sanitize_overflow", False))  # Triton drops assertions unless it is debugging
_COMBINERS = {"prod": "multiply", "max": "maximum", "min": "minimum"}
# These cost too much to combine lane by lane, so each step folds its tile first.
_FOLDED_EACH_STEP = ("softmax", "moments")


def power_of_two(size: int) -> int:
    """The least one that is not below the size."""
    return 1 << (size - 1).bit_length()


class TritonWriter:
    def __init__(self, program: Program, nest: Nest) -> None:
        nest = in_lanes(program, approximated(nest) if nest.approximate else nest)
        self.program, self.nest = program, nest
        self.grid = [loop for loop in nest.loops if loop.kind == "grid"]
        widths = {loop.name: power_of_two(loop.extent) for loop in nest.loops if loop.kind in ("lane", "dot")}
        self.dots = dots_of(nest, dict.fromkeys(QUANTISED, UnpackingDot))
        for dot in self.dots.values():
            dot.widen(widths)
        for stmt in nest.stmts:
            lanes = stmt.loops.intersection(widths).difference(self.dots[stmt].depth if stmt in self.dots else ())
            lanes = lanes.difference(Ordering(program, nest, stmt).ranks if stmt.reducer == TOP else ())
            if math.prod(widths[lane] for lane in lanes) > MAX_TILE:
                raise Illegal(f"the tile of {stmt.name} has over {MAX_TILE} elements; split a lane")
        if nest.tiles >= 2**31:
            raise Illegal("a grid holds fewer than 2**31 programs; give each more to do")
        self.tensors = parameters(program, nest)
        self.pointers = [f"{name}_ptr" for name in self.tensors]
        unpacks = any(isinstance(dot, UnpackingDot) for dot in self.dots.values())
        self.tiles = (UnpackingTiles if unpacks else Tiles)(program, nest, widths, self.pointers)
        if nest.stacked:
            self.dots |= stacked_dots(self.tiles)
        self.serial = [loop for loop in nest.loops if loop.name not in widths and loop.kind != "grid"]
        self.totals: dict[str, list[TileValue]] = {}  # the running state of each reduction whose loop is open
        self.split = split_epilogue(nest)
        self.maxima: dict[Hashable, RunningMaximum] = {}
        self.recurrences: dict[str, Recurrence] = {}
        self.needed: list[Expr] = []  # what must hold for a program to have work, once the source is written

    def launch(self, name: str) -> KernelLaunch:
        checks, sizes = any(stmt.checks for stmt in self.nest.stmts), tuple(size.name for size in self.program.sizes)
        options = (("num_warps", self.nest.warps), ("enable_fp_fusion", self.tiles.words.may_fuse), *ASSERTING * checks)
        kernel = self._function(name, [*self.pointers, *sizes])
        dtypes = [self.program.buffers[tensor].dtype for tensor in self.tensors]
        descriptors = tuple(self._descriptors())
        blocks = (" ".join([dtypes[each.tensor], *map(str, each.block)]) for each in descriptors)
        signature: tuple[str | int, ...] = (*dtypes, *(size.bound for size in self.program.sizes), *blocks)
        kernel = replace(
            kernel, signature=signature, options=options, descriptors=descriptors, multiplies=bool(self.dots)
        )
        return KernelLaunch(
            kernel, self.tensors, sizes, in_python(self.nest.programs or programs(self.nest, self.needed))
        )

    def _descriptors(self) -> Iterator[Descriptor]:
        for tensor, sides, block, above in self.tiles.descriptors:
            shape, strides = zip(*((in_python(side.size), in_python(side.stride)) for side in sides), strict=True)
            yield Descriptor(
                self.tensors.index(tensor), shape, strides, block, self.tensors.index(above) if above else None
            )

    def _function(self, name: str, arguments: Sequence[str]) -> Kernel:
        buffers = [(tensor, self.program.buffers[tensor]) for tensor in self.tensors]
        tensors = [f"{tensor}: {buffer.dtype}{list(buffer.shape)}" for tensor, buffer in buffers]
        sizes = [f"{size.name}: at most {size.bound}" for size in self.program.sizes]
        body = textwrap.indent("\n".join(['"""', *tensors, *sizes, '"""', *self.statements()]), INDENT)
        arguments = [*arguments, *self.tiles.descriptors.values()]
        return Kernel(name, JIT, f"({', '.join(arguments)}):\n{body}\n", frozenset(self.tiles.helpers))

    def statements(self) -> list[str]:
        self.tiles.expect(*(expr for stmt in self.nest.stmts for expr in stmt.exprs))
        self.scatters = {stmt: Scatter(self.tiles, stmt, self.serial) for stmt in self.nest.stmts if stmt.scatter}
        if self.nest.programs:
            self._stride()
        else:
            self._enter()
            self._tile()
        return self.tiles.scopes[0].lines

    def _stride(self) -> None:
        """Flattened with the loop inside it, so that one pipeline runs through all of a program's tiles."""
        tiles, nest = self.tiles, self.nest
        count = tiles.value(lift(programs(nest, self._needed()))).code
        if counted := counted_programs(nest, self._needed()):
            count = tiles.value32(counted[1]).code
            tiles.assumed.add(counted[0])
        tiles.scopes.append(Scope())
        self._locate(number := tiles.name("tile"))
        self._tile()
        body = textwrap.indent("\n".join(tiles.scopes.pop().lines), INDENT)
        flatten = ", flatten=True" * any(loop.kind == "pipeline" for loop in self.serial)
        tiles.line(f"for {number} in tl.range(tl.program_id(0), {count}, {nest.programs}{flatten}):\n{body}")

    def _tile(self) -> None:
        items = tree(self.nest, self.serial)
        if not self.split:
            self._items(items)
            return
        tiles, (lane, place) = self.tiles, self.split
        epilogue, scope, count = self.nest.stmts[place:], tiles.scopes[-1], int(lane.option or 1)
        self._items(items[: len(items) - len(epilogue)])
        made = {name: tiles.parts(value, lane.name, count) for name, value in scope.tensors.items()}
        tiles.widths[lane.name] //= count
        for part in range(count):
            tiles.forget(lane.name)
            tiles.offsets[lane.name] = part * tiles.widths[lane.name]
            scope.tensors = {name: parts[part] for name, parts in made.items()}
            for name in filter(self.program.stored.__contains__, made):
                tiles.store(self.nest.writers[name].store, scope.tensors[name], ())
            self._items(epilogue)

    def _locate(self, number: str) -> None:
        """Finds a tile's place in the grid from the name of its number."""
        sizes = [loop.extent for loop in self.grid]
        for loop, digit in zip(self.grid, digits(Var(number), sizes), strict=True):
            code = show_expr(linear(digit, {number: math.prod(sizes)}).expr())
            value = TileValue(code, depth=len(self.tiles.scopes) - 1)
            self.tiles.scopes[-1].bound[loop.name] = self.tiles.assign(loop.name, value)

    def _enter(self) -> None:
        """The program finds its tile, and leaves at once if it has nothing to do there."""
        tiles = self.tiles
        if self.grid:
            self._locate(tiles.assign("tile", TileValue("tl.program_id(0)")).code)
        self.needed = self._needed()
        if self.needed:
            tiles.line(f"if not {tiles.value(tiles.condition(self.needed)).atom}:\n{INDENT}return")
            tiles.assumed.update(self.needed)

    def _needed(self) -> list[Expr]:
        tiles, nest = self.tiles, self.nest
        if any(stmt.reducer for stmt in nest.stmts):
            shared = set(nest.limits(nest.ancestors(nest.stmts[0].store.variables)))
            shared.intersection_update(*(tiles.safety(stmt.store) for stmt in nest.stmts))
        else:
            shared = set(nest.guards(nest.stmts[0])).intersection(*map(nest.guards, nest.stmts))
        grid = {loop.name for loop in self.grid}
        needed = [c for c in nest.guards(nest.stmts[0]) if c in shared and nest.loops_of(c) <= grid and not c.checks]
        if (wanted := skipping.needed(self.program, nest, nest.stmts, grid)) != TRUE:
            needed.append(wanted)
        return needed

    def _items(self, items: Sequence[Block | Stmt]) -> None:
        for item in items:
            if isinstance(item, Stmt):
                self._check(item)
            if isinstance(item, Block):
                self._loop(item)
            elif item.reducer == TOP:
                self._write(item, Network(self.tiles, Ordering(self.program, self.nest, item)).results())
            elif item.scatter:
                self.scatters[item].write(self._assigned(item.values[0], item.name))
            elif item.reducer == RECUR:
                running = self.recurrences.get(item.name) or Recurrence(self.tiles, item)
                self._write(item, running.advance(self._doubts(item)))
            elif item.along:
                self._scan(item)
            elif self._maximum(item):
                self._softmax(item)
            elif item in self.dots:
                self._dot(item)
            elif item.reducer:
                self._reduce(item)
            else:
                self._write(item, [*map(self._assigned, item.values, item.targets)])

    def _assigned(self, expr: Expr, target: str) -> TileValue:
        if target in self.nest.reads or self.nest.writers[target].scatter not in (None, "set"):
            return self._typed(expr, target)
        return self.tiles.value(self.tiles.words.for_store(expr, self.program.buffers[target]))

    def _check(self, stmt: Stmt) -> None:
        tiles = self.tiles
        for fault in checks.faults(self.program, self.nest, stmt):
            parts = frozenset(conjuncts(fault))
            if any(fewer <= parts for scope in tiles.scopes for fewer in scope.checked):
                continue
            right = op("invert", all_of([*tiles.padding(self.nest.loops_of(fault)), fault]))
            value = tiles.value(right)
            scope, code = tiles.scopes[value.depth], value.code
            scope.checked.append(parts)
            if scope.pipelined:  # Triton does not pipeline a loop with an assertion, so that waits for the end
                code = tiles.name("sound")
                tiles.scopes[value.depth - 1].lines.append(f"{code} = tl.full({tiles.shape(value.dims)}, 1, tl.int1)")
                scope.lines.append(f"{code} &= {value.code}")
            (scope.after if scope.pipelined else scope.lines).append(f'tl.device_assert({code}, "{checks.MESSAGE}")')

    def _loop(self, block: Block) -> None:
        tiles, loop = self.tiles, block.loop
        begun = [s for s in block.stmts if loop.name in self.nest.carried(s) and s.name not in self.totals]
        for stmt in begun:
            self._begin(stmt, loop)
        for stmt in filter(self.scatters.__contains__, block.stmts):
            self.scatters[stmt].begin(loop)
        summed = [stmt for stmt in block.stmts if loop.name in self.nest.carried(stmt)]
        for each in passes(tiles, block, [self._doubts(stmt) for stmt in summed]):
            with each:
                self._items(block.body)
        for stmt in begun:
            state = [replace(total, depth=len(tiles.scopes) - 1) for total in self.totals.pop(stmt.name)]
            if self._maximum(stmt):
                self._finish_softmax(stmt, state)
            elif stmt in self.dots:
                self._write(stmt, [self._dot_result(stmt, state[0])])
            elif stmt.reduces:
                self._finish(stmt, tuple(map(tiles.bind, state)), folded=self._folds_each_step(stmt))

    def _folds_each_step(self, stmt: Stmt) -> bool:
        """Also beside a dot, which leaves no registers for a tile of running sums."""
        return stmt.reducer in _FOLDED_EACH_STEP or self._reduces_depth(stmt)

    def _reduces_depth(self, stmt: Stmt) -> bool:
        return stmt.reduces and any(dot.depth[0] in self.nest.carried(stmt) for dot in self.dots.values())

    def _begin(self, stmt: Stmt, loop: Loop) -> None:
        tiles, carried = self.tiles, self.nest.carried(stmt)
        for inner in self.serial[self.serial.index(loop) :]:
            if inner.name in stmt.loops - carried:
                raise Illegal(f"{stmt.name} accumulates over {loop.name} outside {inner.name}; interchange them")
        dims = tiles.dims_of(stmt.loops - carried if stmt.along or self._folds_each_step(stmt) else stmt.loops)
        if stmt in self.dots:
            dims = self.dots[stmt].dims
        self.totals[stmt.name] = []
        if stmt.reducer == RECUR:
            self.recurrences[stmt.name] = Recurrence(tiles, stmt)
            return
        starts = list(enumerate(zip(stmt.targets, self._identity(stmt), strict=True)))
        if maximum := self._maximum(stmt):
            maximum.begin()
        for place, (target, start) in starts[bool(maximum) :]:
            dtype = "float32" if self.program.buffers[target].floating else "int32" if place else "int64"
            if stmt in self.dots and self.dots[stmt].total_dtype == "int32":
                dtype, start = "int32", Const(0)
            total = TileValue(tiles.name(f"{target}_acc"), dims)
            tiles.line(f"{total.code} = tl.full({tiles.shape(dims)}, {tiles.value(start).code}, tl.{dtype})")
            self.totals[stmt.name].append(total)

    def _identity(self, stmt: Stmt) -> State:
        return REDUCERS[str(stmt.reducer)].start(self.program.buffers[stmt.name].floating)

    def _doubts(self, stmt: Stmt) -> list[Expr]:
        """The conditions on a reduction's terms, less those that only matter where its result is dropped."""
        dropped = () if stmt.along else self.tiles.safety(stmt.store)
        return [c for c in (*self.nest.guards(stmt), *self.tiles.padding(stmt.loops)) if c not in dropped]

    def _terms(self, stmt: Stmt) -> State:
        tiles, summed = self.tiles, stmt.reducer == "sum" and not self.dots
        keep = tiles.condition(c for c in self._doubts(stmt) if not (summed and tiles.vanishes(stmt.values[0], c)))
        terms = [where(keep, value, empty) for value, empty in zip(stmt.values, self._identity(stmt), strict=True)]
        if len(terms) == 1:
            return (terms[0],)
        return tuple(tiles.bind(tiles.assign("term", tiles.value(term))) if term.variables else term for term in terms)

    def _running(self, stmt: Stmt) -> State:
        depth = len(self.tiles.scopes) - 1
        return tuple(self.tiles.bind(replace(total, depth=depth)) for total in self.totals[stmt.name])

    def _advance(self, stmt: Stmt, state: State) -> None:
        tiles, totals = self.tiles, self.totals[stmt.name]
        combined = REDUCERS[str(stmt.reducer)].combine(self._running(stmt), state)
        if len(state) > 1:
            tiles.expect(*combined)
        codes = [self._stored_as(tiles.value(part), stmt, place).code for place, part in enumerate(combined)]
        tiles.line(f"{', '.join(total.code for total in totals)} = {', '.join(codes)}")

    def _stored_as(self, value: TileValue, stmt: Stmt, place: int) -> TileValue:
        """A position that was read back from memory is narrowed to its accumulator's 32 bits."""
        if stmt.reducer == "argmax" and place and stmt.values[place].loads:
            return replace(value, code=f"{value.atom}.to(tl.int32)")
        return value

    def _typed(self, expr: Expr, target: str) -> TileValue:
        """A constant is a Python number, and a loop counter has 32 bits, until it is given the type of a result."""
        value, buffer = self.tiles.value(expr), self.program.buffers[target]
        dtype = "float32" if buffer.floating else "int1" if buffer.dtype == "bool" else "int64"
        if isinstance(expr, Const):
            return TileValue(f"tl.full([], {value.code}, tl.{dtype})")
        if dtype == "int64" and expr.variables <= self.nest.extents.keys() and magnitude(expr, self.nest.extents):
            return replace(value, code=f"tl.cast({value.code}, tl.int64)", level=ATOM)
        return value

    def _over(self, stmt: Stmt, how: str, expr: Expr) -> Expr:
        tiles, reduced = self.tiles, self.tiles.dims_of(self.nest.carried(stmt))
        if not reduced:
            return expr
        value = self._typed(expr, stmt.name)
        narrow = self.program.buffers[stmt.name].dtype in ("i16", "i32") and how in ("max", "min")
        if narrow := narrow and tiles.words.ranges.fits(expr, "i32"):
            value = replace(value, code=f"tl.cast({value.code}, tl.int32)", level=ATOM)
        value = tiles.spread(value, tuple(dim for dim in tiles.frame if dim in (*value.dims, *reduced)))
        for dim in sorted(reduced, key=lambda dim: tiles.widths[dim[0]]):
            rest: Frame = tuple(other for other in value.dims if other != dim)
            along = f"{value.code}, {value.dims.index(dim)}"
            code = f"tl.sum({along})" if how == "sum" else f"tl.reduce({along}, {tiles.helper(_COMBINERS[how])})"
            value = TileValue(code, rest, value.depth)
        value = replace(value, code=value.code + ".to(tl.int64)" * narrow)
        return tiles.bind(tiles.assign(f"{stmt.targets[-1]}_{how}" if len(stmt.targets) > 1 else stmt.name, value))

    def _fold(self, stmt: Stmt, state: State) -> State:
        if not self.tiles.dims_of(self.nest.carried(stmt)):
            return state
        return REDUCERS[str(stmt.reducer)].fold(state, partial(self._over, stmt))

    def _reduce(self, stmt: Stmt) -> None:
        terms = self._terms(stmt)
        if stmt.name not in self.totals:
            self._finish(stmt, terms, folded=False)
        else:
            self._advance(stmt, self._fold(stmt, terms) if self._folds_each_step(stmt) else terms)

    def _finish(self, stmt: Stmt, state: State, folded: bool) -> None:
        values = [self.tiles.value(part) for part in (state if folded else self._fold(stmt, state))]
        if stmt.reducer == "argmax" and stmt.targets[1] in self.nest.reads:  # it was found in 32 bits
            values[1] = replace(values[1], code=f"tl.cast({values[1].code}, tl.int64)", level=ATOM)
        self._write(stmt, values)

    def _scan(self, stmt: Stmt) -> None:
        tiles, carried = self.tiles, self.nest.ordered(self.nest.carried(stmt))
        if any(name in tiles.widths for name in carried[:-1]):
            raise Illegal(f"only the innermost part of the scan {stmt.name} can be a lane")
        term = self._typed(self._terms(stmt)[0], stmt.name)
        term = tiles.assign("term", tiles.spread(term, tiles.dims_of(stmt.loops)))
        result: State = (tiles.bind(term),)
        if carried[-1] in tiles.widths:
            code = f"tl.cum{stmt.reducer}({term.code}, {term.dims.index((carried[-1],))})"
            result = (tiles.bind(TileValue(code, term.dims, term.depth)),)
        if stmt.name in self.totals:
            result = REDUCERS[str(stmt.reducer)].combine(self._running(stmt), result)
        self._write(stmt, [tiles.value(result[0])])
        if stmt.name in self.totals:
            self._advance(stmt, self._fold(stmt, (tiles.bind(term),)))

    def _product(self, stmt: Stmt, total: str | None, known: Mapping[Expr, Expr]) -> TileValue:
        dot, summed = self.dots[stmt], self.nest.carried(stmt)
        conditions = [c for c in self._doubts(stmt) if self.nest.loops_of(c) & summed]
        return TileValue(dot.product(self.tiles, conditions, total, known), dot.dims, len(self.tiles.scopes) - 1, 0)

    def _dot(self, stmt: Stmt) -> None:
        if stmt.name in self.totals:
            total = self.totals[stmt.name][0].code
            self.tiles.line(f"{total} = {self._product(stmt, total, {}).code}")
        else:
            self._write(stmt, [self._dot_result(stmt, self._product(stmt, None, {}))])

    def _dot_result(self, stmt: Stmt, total: TileValue) -> TileValue:
        tiles, summed = self.tiles, self.nest.carried(stmt)
        keep = tiles.condition(c for c in self._doubts(stmt) if not self.nest.loops_of(c) & summed)
        result = tiles.bind(tiles.assign(stmt.targets[-1], self.dots[stmt].result(tiles, total)))
        return tiles.value(where(keep, result, 0.0))

    def _maximum(self, stmt: Stmt) -> RunningMaximum | None:
        """That of a softmax or a maximum across a dot's depth, or of softmaxes with the same scores."""
        if stmt.reducer not in ("softmax", "max") or stmt.along:
            return None
        shared = sum(each.reducer == "softmax" and each.values[0] == stmt.values[0] for each in self.nest.stmts) > 1
        if not (self._reduces_depth(stmt) or (shared and stmt.reducer == "softmax")):
            return None
        doubts, carried = self._doubts(stmt), self.nest.carried(stmt)
        key = (stmt.values[0], frozenset(doubts), carried)
        if key not in self.maxima and self.program.buffers[stmt.name].floating:
            self.maxima[key] = RunningMaximum(
                self.tiles, stmt.name, stmt.values[0], doubts, self.tiles.dims_of(carried)
            )
        return self.maxima.get(key)

    def _softmax(self, stmt: Stmt) -> None:
        tiles, maximum, totals = self.tiles, self._maximum(stmt), self.totals.get(stmt.name)
        assert maximum
        weights, sums = maximum.step(), []
        if stmt.reducer == "softmax":
            old = self._running(stmt)[0] * weights.decay if weights.decay else None
            if stmt in self.dots:
                start = tiles.value(old, self.dots[stmt].dims).code if old else None
                sums = [self._product(stmt, start, {op("exp", stmt.values[0]): weights.values})]
            else:
                factor = stmt.values[1]
                kept = weights.values * where(tiles.condition(maximum.conditions), factor, 0.0)
                added = self._over(stmt, "sum", weights.values if factor == Const(1.0) else kept)
                sums = [tiles.value(old + added if old else added)]
        if totals is None:
            self._finish_softmax(stmt, sums)
        elif totals:
            tiles.line(f"{totals[0].code} = {sums[0].code}")

    def _finish_softmax(self, stmt: Stmt, sums: Sequence[TileValue]) -> None:
        maximum = self._maximum(stmt)
        assert maximum
        self._write(stmt, [maximum.result(), *([self._dot_result(stmt, sums[0])] if stmt in self.dots else sums)])

    def _write(self, stmt: Stmt, values: Sequence[TileValue]) -> None:
        tiles, scope = self.tiles, self.tiles.scopes[-1]
        for target, value in zip(stmt.targets, values, strict=True):
            in_parts = self.split and stmt in self.nest.stmts[: self.split[1]]
            if target in self.nest.reads or in_parts:
                value = scope.tensors[target] = replace(tiles.assign(target, value), depth=len(tiles.scopes) - 1)
            if target in self.program.stored and not in_parts:
                tiles.store(Load(target, stmt.index), value, () if stmt.reduces else self.nest.guards(stmt))
            if target in stmt.reads:  # what was worked out from its old value no longer holds
                for each in tiles.scopes:
                    each.known = {key: known for key, known in each.known.items() if stmt.store not in key[0].loads}

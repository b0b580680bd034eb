"""Sums of products on tensor cores."""

import math
from collections.abc import Mapping
from dataclasses import replace

from hotloop.tools.codegen.triton.tiles import Frame, Tiles, TileValue
from hotloop.tools.ir.contraction import Contraction, dotted, is_pair
from hotloop.tools.ir.expr import NARROWING, Const, Expr, Load, Op, op, rewrite, where
from hotloop.tools.ir.nest import FLOAT8S, Illegal, Loop, Nest, Stmt

_SMALLEST = 16  # of each dimension of a dot
_DTYPES = {"f16": "float16", "bf16": "bfloat16"}


def dots_of(nest: Nest, kinds: "Mapping[str, type[Dot]]") -> "dict[Stmt, Dot]":
    """`kinds` has the writers of the formats that need their own."""
    found: dict[Stmt, Dot] = {}
    for loop in (loop for loop in nest.loops if loop.kind == "dot"):
        if not (products := dotted(nest, loop.name)):  # a move since Tensorize has changed the nest
            raise Illegal(f"a dot needs a product to sum over {loop.name}, in both operands")
        found |= {stmt: kinds.get(str(loop.option), Dot)(parts, loop) for stmt, parts in products.items()}
    return found


class Dot:
    """One statement's product. The operand that owns the first lane goes on the left, where Hopper can take it from
    registers."""

    total_dtype = "float32"

    def __init__(self, parts: Contraction, loop: Loop) -> None:
        nest = parts.nest
        tiled = (each.name for each in nest.loops if each.kind in ("lane", "dot") and each is not loop)
        lanes = [name for name in tiled if name in parts.stmt.loops]
        sides = [tuple(lane for lane in lanes if lane in side) for side in (parts.rows, parts.columns)]
        if not all(sides) or sum(map(len, sides)) != len(lanes):
            raise Illegal(f"a dot needs lanes for the rows and for the columns of {parts.stmt.name}, and no others")
        self.rows, self.columns = sides if lanes[0] in sides[0] else sides[::-1]
        self.stmt, self.operands = parts.stmt, parts.operands[:: 1 if lanes[0] in parts.rows else -1]
        self.depth, self.format = (loop.name,), str(loop.option)
        self.dims: Frame = (self.rows, self.columns)

    def widen(self, widths: dict[str, int]) -> None:
        for dim in (self.rows, self.columns, self.depth):
            widths[dim[0]] *= max(_SMALLEST // math.prod(widths[lane] for lane in dim), 1)

    def product(self, tiles: Tiles, conditions: list[Expr], total: str | None, known: Mapping[Expr, Expr]) -> str:
        """Code for one step's product, added to `total` if there is one. `known` parts meet the conditions already."""
        frames = ((self.rows, self.depth), (self.depth, self.columns))
        fits = [[c for c in conditions if tiles.nest.loops_of(c).isdisjoint(side)] for side in self.dims[::-1]]
        if not set(conditions) <= {*fits[0], *fits[1]}:
            raise Illegal(f"a condition on {self.stmt.name} ties its rows to its columns")
        ready = []
        for operand, frame, fit, theirs in zip(self.operands, frames, fits, fits[::-1], strict=True):
            if self.stmt.reads & tiles.nest.writes and tiles.nest.writes.isdisjoint(x.name for x in operand.loads):
                # A mask on the scores would cost the other operand a trip through the registers.
                fit = [c for c in fit if c.sizes or c not in self.stmt.when or c not in theirs]
            ready.append(self._shared(tiles, rewrite(operand, known.get), frame, [] if operand in known else fit))
        (a, a_unit), (b, b_unit) = ready
        units = f" * {a_unit}{b_unit}" * bool(a_unit or b_unit)
        if a_unit and b_unit:
            # A large unit could overflow a result that the other brings back, so it is lowered first. To multiply the
            # two together, Triton would find both again in another layout.
            units = f" * ({a_unit} * 2.0**-23) * {b_unit} * 2.0**23"
        if not (self.format.endswith("x3") or units):
            precision = {"f32": ', input_precision="ieee"', "tf32": ', input_precision="tf32"'}.get(self.format, "")
            return f"tl.dot({', '.join([a[0], b[0], *([total] if total else [])])}{precision})"

        small = ""
        for left, right in [*((low, b[0]) for low in a[1:]), *((a[0], low) for low in b[1:])]:
            name = small.lstrip(", ") or tiles.name("small")
            tiles.line(f"{name} = tl.dot({left}, {right}{small})")
            small = f", {name}"
        if total:
            tiles.line("# Tensor cores truncate as they add, so each step is summed apart from the total.")
        return f"{total} + " * bool(total) + f"tl.dot({a[0]}, {b[0]}{small}){units}"

    def _shared(self, tiles: Tiles, operand: Expr, frame: Frame, conditions: list[Expr]) -> tuple[list[str], str]:
        """An operand that products or loops share is loaded once."""
        key = (operand, frame, self.format, tiles.condition(conditions))
        for scope in tiles.scopes:
            if key in scope.operands:
                return scope.operands[key]
        parts, unit = self._operand(tiles, operand, frame, conditions)
        found = tiles.scopes[max(part.depth for part in parts)].operands[key] = [part.code for part in parts], unit
        return found

    def _operand(
        self, tiles: Tiles, operand: Expr, frame: Frame, conditions: list[Expr]
    ) -> tuple[list[TileValue], str]:
        """Its high part and any low part, and the name of the unit that they are scaled by."""
        stem, native = "a" if frame[1] == self.depth else "b", self.format.removesuffix("x3")
        rounded = isinstance(operand, Op) and operand.name == NARROWING.get(native)
        match operand:
            case Op("where", (test, Load() as load, Const(0.0))) if test in (
                *tiles.safety(load),
                *tiles.guards_of(load),
            ):
                operand = load
            case Op("bfloat", (inner,)) if native == "bf16":
                operand = inner
        split = is_pair(operand) and self.format == "f16x3"
        parts = operand.children if split else [operand]
        stored = [part for part in parts if isinstance(part, Load) and part.name not in tiles.nest.writers]
        if len(stored) == len(parts) and all(tiles.program.buffers[load.name].dtype == native for load in stored):
            rest = tiles.condition(
                c for c in conditions if c not in (*tiles.safety(stored[0]), *tiles.guards_of(stored[0]))
            )
            values = [tiles.assign(load.name, tiles.load(load, frame)) for load in stored]
            kept = (tiles.value(where(rest, tiles.bind(value), 0), frame) for value in values)
            return [tiles.assign(stem, tiles.spread(value, frame)) for value in kept], ""

        masked = set(tiles.safety(operand)) if isinstance(operand, Load) and stored else set()
        rest = tiles.condition(c for c in conditions if c not in masked)
        eight_bit = [load for load in operand.loads if tiles.program.buffers[load.name].dtype in ("i8", *FLOAT8S)]
        if eight_bit and native in _DTYPES and any(each.reducer == "softmax" for each in tiles.nest.stmts):
            # Triton turns int8 into bfloat16 by moving bits, and into any other float at an eighth of the speed.
            quick = {op("float", x): op("float", Op("to_bf16", (Op("as_stored", (x,)),))) for x in eight_bit}
            if rounded or operand in (*eight_bit, *quick) or self.format == "bf16":
                value = tiles.spread(tiles.value(where(rest, rewrite(operand, quick.get), 0.0), frame), frame)
                return [tiles.assign(stem, replace(value, code=f"{value.atom}.to(tl.{_DTYPES[native]})"))], ""
        # What an earlier product made is transposed last, when it has half the bytes and other products have shared it.
        made = any(load.name in tiles.nest.writers for load in operand.loads)
        own = tuple(dim for dim in tiles.frame if dim in frame)
        if made and self.format == "bf16" and own == frame[::-1]:
            value = tiles.spread(tiles.value(where(rest, operand, 0.0), own), own)
            value = replace(value, code=f"{value.atom}.to(tl.bfloat16)")
            return [tiles.assign(stem, tiles.arranged(value, frame))], ""
        value = tiles.spread(tiles.value(where(rest, operand, 0.0), frame), frame)
        narrow = all(tiles.program.buffers[load.name].dtype == "f16" for load in operand.loads)
        # A function of an earlier product that the code does not round may be far larger than that product.
        narrow &= not (made and isinstance(operand, Op) and operand.name != "half")
        if native == "f16" and not (narrow and self.format == "f16"):
            high, low, unit = (tiles.name(f"{stem}_{part}") for part in ("hi", "lo", "unit"))
            arguments = f"{value.code}, {frame.index(self.depth)}, {self.format == 'f16x3'}"
            tiles.line(f"{high}, {low}, {unit} = {tiles.helper('split_halves')}({arguments})")
            halves = [TileValue(name, frame, len(tiles.scopes) - 1) for name in (high, low)]
            return halves if self.format == "f16x3" else halves[:1], unit
        if self.format == "bf16x3" and not rounded:
            whole = tiles.assign(stem, value)
            top = tiles.assign(f"{stem}_hi", replace(whole, code=f"{whole.code}.to(tl.bfloat16)"))
            remainder = replace(whole, code=f"({whole.code} - {top.code}.to(tl.float32)).to(tl.bfloat16)")
            return [top, tiles.assign(f"{stem}_lo", remainder)], ""
        if native in _DTYPES:
            value = replace(value, code=f"{value.atom}.to(tl.{_DTYPES[native]})")
        return [tiles.assign(stem, value)], ""

    def result(self, tiles: Tiles, total: TileValue) -> TileValue:
        """The total, with a dimension for each lane again."""
        dims = tuple((lane,) for lane in self.rows + self.columns)
        code = total.code if dims == self.dims else f"tl.reshape({total.code}, {tiles.shape(dims)})"
        return tiles.arranged(TileValue(code, dims, total.depth), tiles.frame)

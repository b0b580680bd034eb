"""A move that gives a product of 8-bit operands to cuBLASLt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hotloop.tools.ir.call import INT_MM, SCALED_MM, SPLIT_AXES, Call, Code
from hotloop.tools.ir.contraction import Contraction
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, op, substitute
from hotloop.tools.ir.index import digits, flatten, inside, is_index, linear, offset, simplify
from hotloop.tools.ir.nest import FLOAT8S, TORCH_DTYPES, Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.ir.quantised import without_scales
from hotloop.tools.moves.base import Move, covers, elementwise, require_fixed_sizes
from hotloop.tools.moves.quantised import group_sizes, in_groups

_BLOCK = 128  # the terms, and the columns, that cuBLASLt has one scale for
_ALIGNMENT = 16
_ROW = "#row"  # all the loops over rows as one


@dataclass(frozen=True)
class EightBitLibrary(Move):
    """t[m, n] += x[m, k] * a[m] * (w[n, k] * b[n])  ->  t = _scaled_mm(x, w.T, a, b), or `_int_mm` for integers

    8-bit floats may have scales by tensor or row, or for each 128 terms, and then give a result in `dtype`. What
    does not lie as the library wants it is copied.
    """

    dtype: str = "f32"

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_fixed_sizes(program, "give one nest to a library")
        parts = self._parts(program, nest)
        ordered = [at.name for at in stmt.index if isinstance(at, Var)] == [*parts.rows, *parts.columns]
        if parts.stmt.when or not (ordered and program.written_once(stmt.name) and covers(program, nest, stmt.store)):
            raise Illegal(f"{self.at} must be a whole product of two matrices")
        if nest.volume(nest.carried(stmt)) % _ALIGNMENT or nest.volume(parts.columns) % _ALIGNMENT:
            raise Illegal(f"the library needs multiples of {_ALIGNMENT} terms and columns")
        operands = _Operands(program, parts)
        integers = operands.dtypes == {"i8"} and {*operands.scales} == {Const(1.0)} and nest.volume(parts.rows) > 16
        if not (integers or ("f8_e4m3fn" in operands.dtypes and operands.dtypes <= {*FLOAT8S})):
            raise Illegal("the library takes e4m3, also with e5m2, or over 16 rows of unscaled int8")
        steps = _int_mm(operands, nest) if integers else self._scaled_mm(operands)
        return program.swap(nest, *operands.steps, *steps, buffers=operands.buffers)

    def _parts(self, program: Program, nest: Nest) -> Contraction:
        sizes = group_sizes(nest)
        for group in sizes[:1] + [_BLOCK] * (_BLOCK in sizes):
            parts = in_groups(nest, self.at, group)
            levels = [_stored(each, parts.summed[-1])[0] for each in parts.operands]
            if all(isinstance(each, Load) and program.buffers[each.name].itemsize == 1 for each in levels):
                return parts
        raise Illegal(f"{self.at} must multiply two stored 8-bit tensors, with scales by row or by {_BLOCK} terms")

    def _scaled_mm(self, operands: "_Operands") -> list[Step]:
        program, name, rows = operands.program, operands.parts.stmt.name, operands.parts.rows
        buffer, count = program.buffers[name], operands.parts.nest.volume(rows)
        ours = name not in program.outputs and all(isinstance(step, Nest) for step in program.readers([name]))
        if self.dtype not in ("f32", "f16", "bf16") or not (ours or (buffer.contiguous and self.dtype == buffer.dtype)):
            raise Illegal(f"the result is f32, f16 or bf16, and stays {buffer.dtype} unless only nests read it")
        flat = operands.declare("flat", self.dtype, (operands.extents[_ROW], operands.columns))
        arguments = *operands.matrices(), *operands.laid_out_scales(self.dtype)
        call = Call((flat,), SCALED_MM, arguments, {"out_dtype": Code(f"torch.{TORCH_DTYPES[self.dtype]}")})
        operands.buffers[name] = Buffer.dense(self.dtype, buffer.shape)
        result = flat if count == operands.extents[_ROW] else Code("{}[:{}]", (flat, count))
        return [call, Call((name,), SPLIT_AXES, (result, buffer.shape))]

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        yield cls(program.label(nest))


def _int_mm(operands: "_Operands", nest: Nest) -> list[Step]:
    stmt, sides = nest.stmts[0], (operands.parts.rows, operands.parts.columns)
    flat = operands.declare("flat", "i32", [*map(nest.volume, sides)])
    index = tuple(flatten([*map(Var, side)], [*map(nest.extents.__getitem__, side)]) for side in sides)
    value = op("float" if operands.program.buffers[stmt.name].floating else "int", Load(flat, index))
    result = Stmt(stmt.targets, stmt.index, (value,), stmt.loops - nest.carried(stmt))
    return [Call((flat,), INT_MM, operands.matrices()), nest.with_stmts([result]).simplified()]


def _stored(operand: Expr, loop: str) -> tuple[Expr, Expr]:
    levels, scale = without_scales(operand, loop)
    return levels.args[0] if isinstance(levels, Op) and levels.name == "float" else levels, scale


class _Operands:
    """Gives views of what lies as the library wants it, and writes nests that copy the rest."""

    def __init__(self, program: Program, parts: Contraction) -> None:
        self.program, self.parts, nest = program, parts, parts.nest
        self.steps: list[Step] = []
        self.buffers: dict[str, Buffer] = {}
        self.groups, self.columns, rows = parts.summed[:-1], nest.volume(parts.columns), nest.volume(parts.rows)
        self.extents = {**nest.extents, _ROW: rows + -rows % 4 * len(self.groups)}  # scales by block come in fours
        merged = dict(zip(parts.rows, digits(Var(_ROW), [nest.extents[name] for name in parts.rows]), strict=True))
        both = (_stored(simplify(substitute(each, merged), self.extents), parts.summed[-1]) for each in parts.operands)
        self.levels, self.scales = zip(*both, strict=True)
        self.dtypes = {program.buffers[load.name].dtype for load in self.levels}

    def declare(self, stem: str, dtype: str, shape: Sequence[int]) -> str:
        name = fresh(f"{self.parts.stmt.name}_{stem}", {*self.program.buffers, *self.buffers})
        self.buffers[name] = Buffer.dense(dtype, shape)
        return name

    def matrices(self) -> tuple[Code, Code]:
        (left, right), summed, terms = self.levels, self.parts.summed, self.parts.nest.volume(self.parts.summed)
        dtypes = [self.program.buffers[load.name].dtype for load in self.levels]
        return (
            self._view(left, dtypes[0], (_ROW, *summed), (self.extents[_ROW], terms), (terms, 1)),
            self._view(right, dtypes[1], (*self.parts.columns, *summed), (terms, self.columns), (1, terms)),
        )

    def laid_out_scales(self, dtype: str) -> tuple[Code, Code]:
        (one, other), groups, own = self.scales, self.groups, self.parts.columns
        rows, columns, count = self.extents[_ROW], self.columns, self.parts.nest.volume(groups)
        if not (groups or one.variables or other.variables):
            return self._view(one, "f32", (), (), ()), self._view(other, "f32", (), (), ())
        if not groups and dtype != "bf16":
            raise Illegal("with scales by row, the library gives only bf16")
        left = self._view(one, "f32", (*groups, _ROW), (rows, count), (1, rows if groups else 1))
        self.extents |= {"#block": -(-columns // _BLOCK), "#place": _BLOCK}
        shared = simplify(substitute(other, {own[-1]: Var("#block") * _BLOCK + Var("#place")}), self.extents)
        if shared.variables <= {"#block", *groups} and len(own) == 1 and not (columns % _BLOCK or count % 4):
            return left, self._view(shared, "f32", ("#block", *groups), (count, columns // _BLOCK), (1, count))
        return left, self._view(other, "f32", (*groups, *own), (count, columns), (columns, 1))

    def _view(
        self, value: Expr, dtype: str, loops: Sequence[str], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Code:
        """Of a dense tensor whose axes are the loops."""
        if isinstance(value, Load) and self.program.buffers[value.name].dtype == dtype and self._lies_so(value, loops):
            name = value.name
        else:
            name = self.declare("operand", dtype, [self.extents[each] for each in loops])
            copy = elementwise(
                name, self.buffers[name], lambda at: substitute(value, dict(zip(loops, at, strict=True)))
            )
            self.steps.append(copy)
        return Code("{}.as_strided({}, {})", (name, shape, strides))

    def _lies_so(self, load: Load, loops: Sequence[str]) -> bool:
        """From its start, which in a call's result may not be aligned."""
        buffer, extents = self.program.buffers[load.name], self.extents
        if any(isinstance(step, Call) and not step.allocates for step in self.program.writers([load.name])):
            return False
        if not all(map(is_index, load.index)) or inside(load.index, buffer.shape, extents):
            return False
        dense = flatten([*map(Var, loops)], [extents[name] for name in loops])
        return linear(offset(load, buffer.strides, extents), extents) == linear(dense, extents)

"""A move that gives a product of 8-bit operands to cuBLASLt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hotloop.tools.ir.call import INT_MM, SCALED_MM, SPLIT_AXES, Call, Code
from hotloop.tools.ir.contraction import Contraction
from hotloop.tools.ir.expr import Const, Expr, Load, Op, Var, op, substitute
from hotloop.tools.ir.index import flatten, inside, is_index, linear, simplify
from hotloop.tools.ir.program import FLOAT8S, TORCH_DTYPES, Buffer, Illegal, Nest, Program, Step, Stmt, fresh
from hotloop.tools.ir.quantised import without_scales
from hotloop.tools.moves.base import Move, covers, elementwise, require_fixed_sizes
from hotloop.tools.moves.quantised import group_sizes, in_groups

_BLOCK = 128  # the terms, and the columns, that cuBLASLt has one scale for
_ALIGNMENT = 16


@dataclass(frozen=True)
class EightBitLibrary(Move):
    """t[m, n] += x[m, k] * a[m] * (w[n, k] * b[n])  ->  t = _scaled_mm(x, w.T, a, b), or `_int_mm` for integers

    8-bit floats may have scales by tensor or row, or for each 128 terms, and then give a result in `dtype`. Scales
    that do not lie as the library wants them are copied.
    """

    dtype: str = "f32"

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_fixed_sizes(program, "give one nest to a library")
        buffer, parts = program.buffers[stmt.name], self._parts(program, nest)
        ordered = [at.name for at in stmt.index if isinstance(at, Var)] == [*parts.rows, *parts.columns]
        if parts.stmt.when or not (ordered and program.written_once(stmt.name) and covers(program, nest, stmt.store)):
            raise Illegal(f"{self.at} must be a whole product of two matrices")
        (left, one), (right, other) = (_stored(each, parts.summed[-1]) for each in parts.operands)
        matrices = _matrix(program, parts, left, parts.rows, ""), _matrix(program, parts, right, parts.columns, ".t()")
        shape, flat = [*map(nest.volume, (parts.rows, parts.columns))], fresh(f"{stmt.name}_flat", program.buffers)
        dtypes = {program.buffers[load.name].dtype for load in (*left.loads, *right.loads)}
        if nest.volume(nest.carried(stmt)) % _ALIGNMENT or shape[1] % _ALIGNMENT:
            raise Illegal(f"the library needs multiples of {_ALIGNMENT} terms and columns")
        if dtypes == {"i8"} and {one, other} == {Const(1.0)} and shape[0] > 16:
            wide = "float" if buffer.floating else "int"
            rows, columns = (
                flatten([*map(Var, side)], [*map(nest.extents.__getitem__, side)])
                for side in (parts.rows, parts.columns)
            )
            result = Stmt(
                stmt.targets, stmt.index, (op(wide, Load(flat, (rows, columns))),), stmt.loops - nest.carried(stmt)
            )
            call = Call((flat,), INT_MM, matrices)
            return program.swap(
                nest, call, nest.with_stmts([result]).simplified(), buffers={flat: Buffer.dense("i32", shape)}
            )
        if "f8_e4m3fn" not in dtypes or not dtypes <= {*FLOAT8S} or self.dtype not in ("f32", "f16", "bf16"):
            raise Illegal("the library takes e4m3, also with e5m2, to a wider float; or over 16 rows of unscaled int8")
        ours = stmt.name not in program.outputs and all(isinstance(s, Nest) for s in program.readers([stmt.name]))
        if not (ours or (buffer.contiguous and self.dtype == buffer.dtype)):
            raise Illegal(f"{self.at} must stay {buffer.dtype}")
        scales = _Scales(program, parts, stmt.name)
        keywords = {"out_dtype": Code(f"torch.{TORCH_DTYPES[self.dtype]}")}
        call = Call((flat,), SCALED_MM, (*matrices, *scales.laid_out(one, other, self.dtype)), keywords)
        view = Call((stmt.name,), SPLIT_AXES, (flat, buffer.shape))
        buffers = {flat: Buffer.dense(self.dtype, shape), stmt.name: Buffer.dense(self.dtype, buffer.shape)}
        return program.swap(nest, *scales.steps, call, view, buffers=buffers | scales.buffers)

    def _parts(self, program: Program, nest: Nest) -> Contraction:
        sizes = group_sizes(nest)
        for group in sizes[:1] + [_BLOCK] * (_BLOCK in sizes):
            parts = in_groups(nest, self.at, group)
            levels = [_stored(each, parts.summed[-1])[0] for each in parts.operands]
            if all(isinstance(each, Load) and program.buffers[each.name].itemsize == 1 for each in levels):
                return parts
        raise Illegal(f"{self.at} must multiply two stored 8-bit tensors, with scales by row or by {_BLOCK} terms")

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        yield cls(program.label(nest))


def _stored(operand: Expr, loop: str) -> tuple[Expr, Expr]:
    levels, scale = without_scales(operand, loop)
    return levels.args[0] if isinstance(levels, Op) and levels.name == "float" else levels, scale


def _matrix(program: Program, parts: Contraction, load: Expr, side: Sequence[str], suffix: str) -> Code:
    assert isinstance(load, Load)
    nest, buffer = parts.nest, program.buffers[load.name]
    dense = _lies_densely(program, nest.extents, load, [*side, *parts.summed])
    called = any(isinstance(step, Call) and not step.allocates for step in program.writers([load.name]))
    if not (side and dense) or called or buffer.varying:
        raise Illegal(f"{load.name} must be a dense matrix whose rows are summed")
    shape = nest.volume(side), nest.volume(parts.summed)
    return Code("{}.as_strided({}, {})" + suffix, (load.name, shape, (shape[1], 1)))


def _lies_densely(program: Program, extents: dict[str, int], load: Load, loops: Sequence[str]) -> bool:
    """Whether the loops, outermost first, walk a tensor from its start without gaps."""
    buffer = program.buffers[load.name]
    if not all(map(is_index, load.index)) or inside(load.index, buffer.shape, extents):
        return False
    address = sum((at * stride for at, stride in zip(load.index, buffer.strides, strict=True)), Const(0))
    return linear(address, extents) == linear(flatten([*map(Var, loops)], [extents[x] for x in loops]), extents)


class _Scales:
    """Writes the nests that lay out scales."""

    def __init__(self, program: Program, parts: Contraction, stem: str) -> None:
        self.program, self.parts, self.stem = program, parts, stem
        self.extents = dict(parts.nest.extents)
        self.steps: list[Step] = []
        self.buffers: dict[str, Buffer] = {}

    def laid_out(self, one: Expr, other: Expr, dtype: str) -> tuple[Code, Code]:
        parts, groups = self.parts, self.parts.summed[:-1]
        rows, columns, count = map(parts.nest.volume, (parts.rows, parts.columns, groups))
        if not one.variables | other.variables:
            return self._view(one, (), (), ()), self._view(other, (), (), ())
        if not groups:
            if dtype != "bf16":
                raise Illegal("with scales by row, the library gives only bf16")
            return self._view(one, parts.rows, (rows, 1), (1, 1)), self._view(
                other, parts.columns, (1, columns), (columns, 1)
            )
        if rows % 4:
            raise Illegal("with scales by block, the library needs a multiple of 4 rows")
        left = self._view(one, (*groups, *parts.rows), (rows, count), (1, rows))
        block, place = (fresh(name, self.extents) for name in ("block", "place"))
        self.extents |= {block: -(-columns // _BLOCK), place: _BLOCK}
        shared = simplify(substitute(other, {parts.columns[-1]: Var(block) * _BLOCK + Var(place)}), self.extents)
        if shared.variables <= {block, *groups} and len(parts.columns) == 1 and not (columns % _BLOCK or count % 4):
            return left, self._view(shared, (block, *groups), (count, self.extents[block]), (1, count))
        return left, self._view(other, (*groups, *parts.columns), (count, columns), (columns, 1))

    def _view(self, scale: Expr, loops: Sequence[str], shape: tuple[int, ...], strides: tuple[int, ...]) -> Code:
        program, loops = self.program, [name for name in loops if self.extents[name] > 1]
        given = isinstance(scale, Load) and scale.name in program.inputs and program.buffers[scale.name].dtype == "f32"
        if given and isinstance(scale, Load) and _lies_densely(program, self.extents, scale, loops):
            return Code("{}.as_strided({}, {})", (scale.name, shape, strides))
        name = fresh(f"{self.stem}_scales", {*program.buffers, *self.buffers})
        self.buffers[name] = Buffer.dense("f32", [self.extents[each] for each in loops])
        self.steps.append(
            elementwise(name, self.buffers[name], lambda at: substitute(scale, dict(zip(loops, at, strict=True))))
        )
        return Code("{}.as_strided({}, {})", (name, shape, strides))

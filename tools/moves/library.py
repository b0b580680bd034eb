"""Moves that give a contraction to the libraries behind PyTorch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from string import ascii_letters

from hotloop.tools.ir.call import CONVOLUTION, EINSUM, SPLIT_AXES, Call, Code, Operand
from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.contraction import Contraction, contraction
from hotloop.tools.ir.donation import AS_MATRIX, donates, is_kept
from hotloop.tools.ir.expr import ZERO, Const, Expr, Load, Op, Var, conjuncts, product
from hotloop.tools.ir.index import Linear, inside, is_index, linear, simplify
from hotloop.tools.ir.nest import FLOAT8S, FLOATS, Buffer, Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import size_operand
from hotloop.tools.moves.base import Move, covers, elementwise, is_whole, require_fixed_sizes, require_untiled


@dataclass(frozen=True)
class Library(Move):
    """t[m, n] += x[m, k] * w[n, k]  ->  t = einsum("mk,nk->mn", x, w), which is cuBLAS on a GPU

    It takes a product of two stored tensors of one dtype, or a direct convolution, which goes to cuDNN. The result
    then has that dtype too. Other contractions of the program stay nests.
    """

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "call a library")
        require_fixed_sizes(program, "give one nest to a library")
        parts, buffer = contraction(nest, stmt), program.buffers[stmt.name]
        left, right = _unpadded(program, parts)
        alone = len(nest.stmts) == 1 and not stmt.when and program.written_once(stmt.name)
        whole = alone and buffer.contiguous and covers(program, nest, stmt.store)
        if not (whole and isinstance(left, Load) and isinstance(right, Load) and parts.depth == parts.summed):
            raise Illegal(f"{self.at} must be a whole product of two stored tensors, alone in its nest")
        dtype, other = (program.buffers[load.name].dtype for load in (left, right))
        ours = stmt.name not in program.outputs and all(isinstance(s, Nest) for s in program.readers([stmt.name]))
        if dtype != other or dtype not in FLOATS or dtype in FLOAT8S or not (ours or dtype == buffer.dtype):
            raise Illegal(f"the operands of {self.at} must be floats of one dtype, which its result can take too")
        flat = fresh(f"{stmt.name}_flat", program.buffers)
        call, shape = _convolution(program, parts, flat) or _einsum(program, parts, flat)
        view = Call((stmt.name,), SPLIT_AXES, (flat, buffer.shape))
        buffers = {flat: Buffer.dense(dtype, shape), stmt.name: Buffer.dense(dtype, buffer.shape)}
        return program.swap(nest, call, view, buffers=buffers)


def _unpadded(program: Program, parts: Contraction) -> Iterator[Expr]:
    """The operands, less conditions that only repeat that a load outside its tensor gives zero."""
    for operand in parts.operands:
        match operand:
            case Op("where", (test, Load(name, index) as load, Const(0.0))):
                bounds = inside(index, program.buffers[name].shape, parts.nest.extents)
                operand = load if {*conjuncts(test)} <= {*bounds} else operand
        yield operand


def _einsum(program: Program, parts: Contraction, target: str) -> tuple[Call, list[int]]:
    nest, subscripts, views = parts.nest, [], []
    letters = dict(zip(nest.extents, ascii_letters, strict=False))
    for load in (operand.loads[-1] for operand in parts.operands):
        buffer, axes = program.buffers[load.name], nest.ordered(load.variables)
        strides = tuple(nest.stride(load, buffer, axis) for axis in axes)
        address, view = nest.address(load, buffer), Linear(dict(zip(map(Var, axes), strides, strict=True)))
        strided = is_index(address) and linear(address, nest.extents) == view
        if not strided or inside(load.index, buffer.shape, nest.extents) or parts.taps:
            raise Illegal(f"{parts.stmt.name} reads {load.name} neither as a strided view nor as a convolution does")
        views.append(Code("{}.as_strided({}, {})", (load.name, tuple(map(nest.extents.get, axes)), strides)))
        subscripts.append("".join(map(letters.__getitem__, axes)))
    kept = [position.name for position in parts.stmt.index if isinstance(position, Var)]
    if not {*kept} <= parts.stmt.values[0].variables:
        raise Illegal(f"{parts.stmt.name} repeats its values along an axis")
    equation = f"{','.join(subscripts)}->{''.join(map(letters.__getitem__, kept))}"
    return Call((target,), EINSUM, (Code(repr(equation)), tuple(views))), [nest.extents[axis] for axis in kept]


def is_convolution(program: Program, parts: Contraction) -> bool:
    return all(isinstance(each, Load) for each in _unpadded(program, parts)) and bool(_convolution(program, parts, ""))


def _convolution(program: Program, parts: Contraction, target: str) -> tuple[Call, list[int]] | None:
    """If it is y[n, g, c, *pixel] += image[n, (g, k), *(pixel * stride + tap * gap - pad)] * weight[(g, c), k, *tap]"""
    extents, (image, weight) = parts.nest.extents, (operand.loads[-1] for operand in parts.operands)
    ranked = 3 <= len(image.index) == len(weight.index) == len(parts.stmt.index) - 1 <= 5
    if not (ranked and all(map(is_index, image.index))):
        return None
    (n, group, channel, *pixels), (_, source, *taps) = parts.stmt.index, weight.index
    batch, groups, outputs, *sizes = program.buffers[parts.stmt.name].shape
    (filters, inputs, *window), shape = (program.buffers[load.name].shape for load in (weight, image))
    wanted, geometry = [n, group * inputs + source], []
    for axis, (pixel, tap) in enumerate(zip(pixels, taps, strict=True)):
        form = linear(image.index[2 + axis], extents)
        stride, pad, gap = form.terms.get(pixel, 1), -form.constant, form.terms.get(tap, 1)
        last = shape[2 + axis] + 2 * pad - gap * (window[axis] - 1) - 1
        if min(stride, pad + 1, gap) < 1 or sizes[axis] != last // stride + 1:
            return None
        wanted.append(pixel * stride + tap * gap - pad)
        geometry.append((stride, pad, gap))
    summed = [Var(name) for name in parts.summed]
    lengths = [extents[at.name] if at in summed and isinstance(at, Var) else int(at == ZERO) for at in (source, *taps)]
    if [simplify(at, extents) for at in (*wanted, group * outputs + channel)] != [*image.index, weight.index[0]]:
        return None
    whole = lengths == [inputs, *window] and parts.nest.volume(parts.summed) == math.prod(lengths)
    if not whole or (*shape[:2], filters) != (batch, groups * inputs, groups * outputs):
        return None
    settings: tuple[Operand, ...] = (*zip(*geometry, strict=True), False, (0,) * len(sizes), groups)
    return Call((target,), CONVOLUTION, (image.name, weight.name, None, *settings)), [batch, filters, *sizes]


@dataclass(frozen=True)
class SplitBias(Move):
    """y = convolution(x, w, b)  ->  t = convolution(x, w); y[n, c, h] = t[n, c, h] + b[c], which can then fuse

    PyTorch adds the bias to cuDNN's result in a pass of its own.
    """

    def apply(self, program: Program) -> Program:
        call = next(iter(program.writers([self.at])), None)
        biased = isinstance(call, Call) and call.op == CONVOLUTION and program.written_once(self.at)
        if not (biased and isinstance(call, Call) and isinstance(bias := call.arguments[2], str)):
            raise Illegal(f"{self.at} is not the result of a library's convolution with a stored bias")
        buffer, name = program.buffers[self.at], fresh(f"{self.at}_dot", program.buffers)
        if not buffer.floating:
            raise Illegal(f"kernels do not compute in {buffer.dtype}")
        bare = replace(call, targets=(name,), arguments=(*call.arguments[:2], None, *call.arguments[3:]))
        adding = elementwise(self.at, buffer, lambda index: Load(name, index) + Load(bias, index[1:2]))
        return program.swap(call, bare, adding, buffers={name: buffer})

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return map(cls, sorted(nest.reads))


@dataclass(frozen=True)
class Accumulate(Move):
    """t = mm(a, b); y[i, j] = x[i, j] + t[i, j]  ->  y = addmm(x, a, b), which adds into x where x is not needed again

    Any other x is copied just before its first reader, which can then fuse with the copy. In a longer sum, or one of
    other shapes, one product adds into an earlier term that is not needed again, and the nest adds what is left.
    """

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        require_untiled(nest, "accumulate")
        if not (found := _two_terms(program, nest, stmt)):
            return _with_one_term_less(program, nest, stmt)
        call, start = found
        if program.writers(call.reads, program.position(call), program.position(nest)):
            raise Illegal(f"an operand of {call.targets[0]} is overwritten before {self.at}")
        direct, adding = _adding(program, nest, call, start)
        if donates(direct, adding):
            return direct

        copy = fresh(f"{start}_copy", program.buffers)
        program, adding = _adding(program, nest, call, copy)
        last = program.position(adding)
        written = max(map(program.position, program.writers([start], stop=last)), default=-1)
        first, *others = *program.readers([start], written + 1, last), adding
        maker = nest.swap(stmt, replace(stmt, targets=(copy,), values=(Load(start, stmt.index),)))
        program = program.swap(first, maker, first, buffers={copy: program.buffers[stmt.name]})
        for reader in (step for step in (first, *others) if isinstance(step, Nest)):
            program = program.swap(reader, renamed(reader, {start: copy}))
        return program


def _two_terms(program: Program, nest: Nest, stmt: Stmt) -> tuple[Call, str] | None:
    """The product, and the tensor that it is added to."""
    total, value = program.buffers[stmt.name], stmt.values[0]

    def alike(term: Expr) -> bool:
        return isinstance(term, Load) and term.index == stmt.index and program.buffers[term.name] == total

    plain = is_whole(program, nest) and program.written_once(stmt.name) and total.contiguous
    if plain and isinstance(value, Op) and value.name == "add" and all(map(alike, value.args)):
        names = [term.loads[0].name for term in value.args]
        for call in reversed([step for step in program.writers(names) if isinstance(step, Call)]):
            made = call.targets[0]
            alone = made not in program.outputs and len(program.readers([made])) == 1
            if names.count(made) == 1 and alone and len(total.shape) > 1 and _matrices(program, call):
                return call, names[1 - names.index(made)]
    return None


def terms_of(value: Expr) -> list[Expr]:
    is_sum = isinstance(value, Op) and value.name == "add"
    return [term for each in value.children for term in terms_of(each)] if is_sum else [value]


def _with_one_term_less(program: Program, nest: Nest, stmt: Stmt) -> Program:
    terms = terms_of(stmt.values[0]) if is_whole(program, nest) and program.written_once(stmt.name) else []
    loads = [load for term in terms for load in term.loads]
    once = (term for term in terms if isinstance(term, Load) and [x.name for x in loads].count(term.name) == 1)
    spent = [(name, term) for term in once if (name := _spent(program, nest, term))]
    spent.sort(key=lambda pair: program.position(program.writers([pair[0]])[0]))
    for (start, dropped), (made, _) in pairwise(spent):
        (call,), buffer = program.writers([made]), program.buffers[made]
        alone = len(program.readers([made])) == 1 and len(buffer.shape) == 2
        if not (alone and isinstance(call, Call) and (operands := _matrices(program, call))):
            continue
        adding = Call((made,), "aten.addmm.default", (Code(AS_MATRIX, (start,)), *operands))
        rest = replace(stmt, values=(reduce(Expr.__add__, (term for term in terms if term is not dropped)),))
        moved = program.swap(call, adding).swap(nest, nest.swap(stmt, rest)).pruned([dropped.name])
        if program.buffers[start].shape[-1:] == buffer.shape[-1:] and donates(moved, adding):
            return moved
    raise Illegal(f"{stmt.name} is not the sum of a tensor and a library's matrix product that nothing else reads")


def _spent(program: Program, nest: Nest, term: Load) -> str | None:
    """The tensor that a term is, or is a view of, if that is a temporary which lies in memory as the sum does."""
    name, store = term.name, nest.stmts[0].store
    buffer, total = program.buffers[name], program.buffers[store.name]
    alike = buffer.contiguous and (buffer.dtype, buffer.numel) == (total.dtype, total.numel) and not program.sizes
    if not alike or inside(term.index, buffer.shape, nest.extents):
        return None
    if nest.address(term, buffer) != nest.address(store, total):
        return None
    while len(program.writers([name])) == 1 and not is_kept(program, name):
        (writer,) = program.writers([name])
        if not (isinstance(writer, Call) and writer.op == SPLIT_AXES and isinstance(writer.arguments[0], str)):
            return name if program.buffers[name].contiguous else None
        if len(program.readers([name])) > 1:
            break
        name = writer.arguments[0]
    return None


def _matrices(program: Program, call: Call) -> tuple[Operand, Operand] | None:
    """The two operands, if the call is a plain product."""
    call = call.as_mm()
    left, right, bias, *_ = (*call.arguments, None, None, None)
    if call.op == "aten.mm.default":
        return left, right
    weight = program.buffers[right] if isinstance(right, str) else None
    if call.op == "aten.linear.default" and bias is None and weight and len(weight.shape) == 2:
        return left, Code("{}.t()", (right,))
    return None


def _adding(program: Program, nest: Nest, call: Call, start: str) -> tuple[Program, Call]:
    """With the nest's sum done by the library, which takes only matrices."""
    name, operands = nest.stmts[0].name, _matrices(program, call)
    assert operands
    (left, right), total = operands, program.buffers[name]
    *rows, columns = total.actual_shape
    if len(rows) == 1:
        adding = Call((name,), "aten.addmm.default", (start, left, right))
        return program.swap(nest, adding).swap(call).pruned(call.targets), adding
    flat = fresh(f"{name}_flat", program.buffers)
    adding = Call((flat,), "aten.addmm.default", (Code(AS_MATRIX, (start,)), Code(AS_MATRIX, (left,)), right))
    # Autograd must not take the result for a view, or a caller could not add to it in place.
    view = Call((name,), SPLIT_AXES, (flat, tuple(map(size_operand, total.actual_shape))))
    buffers = {flat: Buffer.dense(total.dtype, (product(rows), columns))}
    return program.swap(nest, adding, view, buffers=buffers).swap(call).pruned(call.targets), adding

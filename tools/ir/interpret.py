"""The reference interpreter: a program's meaning, with no thought for speed. It holds whole loop nests in memory."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hotloop.tasks import masks
from hotloop.tools.ir import checks, recurrence
from hotloop.tools.ir.call import COTANGENTS, Call
from hotloop.tools.ir.expr import BITS, FROM_BITS, TRUE, Const, Expr, Load, Op, Size, Var, all_of, lift, op, where
from hotloop.tools.ir.index import inside, value_at
from hotloop.tools.ir.nest import ANY, TORCH_DTYPES, Buffer, Nest, Stmt
from hotloop.tools.ir.ordering import TOP, Ordering
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.reducers import REDUCERS


def _bits(dtype: str, x: Tensor) -> Tensor:
    held = _as_stored(x, dtype)
    return held.view(getattr(torch, f"int{8 * held.itemsize}")).long()


def _from_bits(dtype: str, x: Tensor) -> Tensor:
    kind = getattr(torch, TORCH_DTYPES[dtype])
    return x.to(getattr(torch, f"int{8 * kind.itemsize}")).view(kind)


def _as_stored(x: Tensor, dtype: str) -> Tensor:
    """torch's own versions differ on what is too large for e4m3."""
    kind = getattr(torch, TORCH_DTYPES[dtype])
    return (x.float().clamp(-448, 448) if dtype == "f8_e4m3fn" and x.dtype != kind else x).to(kind)


_OPS: dict[str, Callable[..., Tensor]] = {
    "and": operator.and_,
    "or": operator.or_,
    "invert": operator.invert,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.maximum,
    "min": torch.minimum,
    "mish": torch.nn.functional.mish,
    "float": Tensor.float,
    "int": Tensor.long,
    "half": lambda x: x.half().float(),
    "bfloat": lambda x: x.bfloat16().float(),
    "int32": lambda x: x.int().long(),
    "int16": lambda x: x.short().long(),
    "int8": lambda x: x.char().long(),
    "uint8": lambda x: x.byte().long(),
    "e4m3": partial(_as_stored, dtype="f8_e4m3fn"),
    "e4m3_or_nan": lambda x: _as_stored(x.where(x.abs() <= 464, torch.tensor(torch.nan).copysign(x)), "f8_e4m3fn"),
    "e5m2": partial(_as_stored, dtype="f8_e5m2"),
    **{name: partial(_bits, dtype) for dtype, name in BITS.items()},
    **{name: partial(_from_bits, dtype) for dtype, name in FROM_BITS.items()},
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "int_pow": torch.pow,
    "quotient": lambda x, y: torch.where(y == -1, -x, x.div(y.where((y != 0) & (y != -1), 1), rounding_mode="trunc")),
    "div_rn": torch.div,
    "sqrt_rn": torch.sqrt,
    "checked": lambda index, _: index,
    "binade": lambda x: (x.contiguous().view(torch.int32) & 0x7F800000).view(torch.float32),
    "pair": torch.add,
    "uniform": masks.uniform,
    "survives": lambda *args: masks.survives(*args).float(),
}
_ACROSS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}
_SCATTERED = {"sum": "sum", "max": "amax", "min": "amin"}


def interpret(program: Program, inputs: Sequence[Tensor], cotangents: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    """Runs a program on CPU tensors. Inputs that it writes are changed in place."""
    given = dict(zip(program.inputs, inputs, strict=True))
    sizes = {f"size({size.name})": given[name].shape[axis] for size, (name, axis) in program.sizes.items()}
    memory = {name: _poisoned(buffer, sizes) for name, buffer in program.buffers.items() if buffer.dtype != ANY} | given
    names = {"torch": torch, "device": "cpu", "size": lambda name: sizes[f"size({name})"]}
    for step in program.steps:
        if isinstance(step, Call) and step.op == COTANGENTS:
            memory |= dict(zip(program.cotangents, cotangents, strict=True))
        elif isinstance(step, Call):
            result = eval(f"{step.function}({step.show_arguments()})", names | memory)
            for name, value in zip(step.targets, result if step.targets[1:] else [result], strict=True):
                if name in step.writes and name not in given:
                    memory[name] = value if program.buffers[name].dtype == ANY else memory[name].copy_(value)
        else:
            for stmt in step.stmts:
                _Statement(program, step, stmt, memory, sizes).run()
    return tuple(memory[name] for name in program.outputs)


def _poisoned(buffer: Buffer, sizes: Mapping[str, int]) -> Tensor:
    shape, strides = ([value_at(lift(n), sizes) for n in part] for part in (buffer.actual_shape, buffer.actual_strides))
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, TORCH_DTYPES[buffer.dtype]))
    return tensor.fill_(torch.nan if buffer.floating else 1)


class _Statement:
    """Evaluates one statement at all of its points at once, with a tensor dimension for each loop."""

    def __init__(
        self, program: Program, nest: Nest, stmt: Stmt, memory: dict[str, Tensor], sizes: Mapping[str, int]
    ) -> None:
        self.program, self.sizes = program, sizes
        self.buffers, self.nest, self.stmt, self.memory = program.buffers, nest, stmt, memory
        loops = nest.ordered(stmt.loops)
        self.shape = [nest.extents[name] for name in loops]
        self.carried = [place for place, name in enumerate(loops) if name in nest.carried(stmt)]
        self.known: dict[Expr, Tensor] = {
            Var(name): torch.arange(self.shape[place]).view([-1 if other == name else 1 for other in loops])
            for place, name in enumerate(loops)
        }

    def run(self) -> None:
        stmt, nest = self.stmt, self.nest
        if any(self.value(fault).any() for fault in checks.faults(self.program, nest, stmt)):
            raise IndexError(checks.MESSAGE)
        values, keep = stmt.values, all_of(nest.guards(stmt))
        if stmt.reducer == TOP:
            values = self._order(Ordering(self.program, nest, stmt))
        elif stmt.reducer == recurrence.RECUR:
            values = self._recur(keep)
        elif stmt.reducer:
            reducer = REDUCERS[stmt.reducer]
            identity = reducer.start(self.buffers[stmt.name].floating)
            values = tuple(where(keep, value, empty) for value, empty in zip(values, identity, strict=True))
            values = (self._scan(values[0]),) if stmt.along else reducer.fold(values, self._over)
        if stmt.reduces:
            keep = all_of(nest.limits(nest.ancestors(stmt.store.variables)))
        keep = all_of([keep, *inside(stmt.index, self.buffers[stmt.name].actual_shape)])
        if stmt.scatter:
            self._scatter(keep)
            return
        for target, value in zip(stmt.targets, [*map(self._unwidened, values)], strict=True):
            result, mask, *index = torch.broadcast_tensors(value, *map(self.value, (keep, *stmt.index)))
            chosen = _as_stored(result[mask], self.buffers[target].dtype)
            if index:
                self.memory[target][tuple(position[mask] for position in index)] = chosen
            elif len(chosen):
                self.memory[target].copy_(chosen[0])

    def _scatter(self, keep: Expr) -> None:
        stmt, tensor = self.stmt, self.memory[self.stmt.name]
        parts = (self._unwidened(stmt.values[0]), *map(self.value, (keep, *stmt.index)))
        terms, mask, *index = (part.expand(self.shape) for part in parts)
        terms, index = terms[mask], [position[mask] for position in index]
        flat = torch.arange(tensor.numel()).view(tensor.shape)[tuple(index)]
        last = torch.zeros(tensor.numel(), dtype=torch.int64).scatter_reduce(0, flat, torch.arange(len(flat)), "amax")
        if stmt.scatter == "set":
            new = terms[last[flat]]
        else:
            old = tensor.flatten().to(torch.float32 if tensor.is_floating_point() else torch.int64)
            new = old.scatter_reduce(0, flat, terms.to(old.dtype), _SCATTERED[str(stmt.scatter)])[flat]
        tensor[tuple(index)] = _as_stored(new, self.buffers[stmt.name].dtype)

    def value(self, expr: Expr) -> Tensor:
        found = self._unwidened(expr)
        return found.float() if found.is_floating_point() else found

    def _unwidened(self, expr: Expr) -> Tensor:
        """A float keeps the dtype that it was read or made in, and so its bits if it is NaN."""
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def _compute(self, expr: Expr) -> Tensor:
        if isinstance(expr, Const):
            return torch.tensor(expr.value)
        if isinstance(expr, Size):
            return torch.tensor(value_at(expr, self.sizes))
        if isinstance(expr, Var):
            return self.value(self.nest.definitions[expr.name])
        if isinstance(expr, Op):
            args = map(self._unwidened if expr.name in BITS.values() else self.value, expr.args)
            return (_OPS.get(expr.name) or getattr(torch, expr.name))(*args)
        assert isinstance(expr, Load)
        buffer, tensor = self.buffers[expr.name], self.memory[expr.name]
        index = tuple(self.value(at).clamp(0, size - 1) for at, size in zip(expr.index, tensor.shape, strict=True))
        found = tensor[index]
        found = found if buffer.floating or buffer.dtype == "bool" else found.long()
        if buffer.varying:
            undefined = torch.nan if buffer.floating else buffer.zero
            found = torch.where(self.value(all_of(buffer.within(expr.index))), found, found.new_tensor(undefined))
        return torch.where(self.value(all_of(inside(expr.index, buffer.shape))), found, found.new_tensor(buffer.zero))

    def _bind(self, tensor: Tensor) -> Expr:
        name = Var(f"#{len(self.known)}")
        self.known[name] = tensor
        return name

    def _over(self, how: str, expr: Expr) -> Expr:
        tensor = self.value(expr).expand(self.shape)
        for place in self.carried:
            tensor = _ACROSS[how](tensor, place, keepdim=True)
        return self._bind(tensor)

    def _order(self, order: Ordering) -> tuple[Expr, ...]:
        loops, front = self.nest.ordered(self.stmt.loops), list(range(len(self.carried)))
        shape = [1 if name in order.ranks else size for name, size in zip(loops, self.shape, strict=True)]

        def row(expr: Expr, shape: Sequence[int]) -> Tensor:
            return self.value(expr).expand(shape).movedim(self.carried, front).flatten(0, front[-1])

        keys, places = (row(term, shape) for term in order.terms())
        places, by_place = places.sort(0)
        keys, by_key = keys.gather(0, by_place).sort(dim=0, descending=True, stable=True)
        ranks = row(order.rank, [1 if place in self.carried else size for place, size in enumerate(self.shape)])
        ranks = ranks.clamp(0, len(keys) - 1)  # past a ragged edge
        found = (each.take_along_dim(ranks, 0) for each in (keys, places.gather(0, by_key)))
        return tuple(self._bind(x.unflatten(0, [1] * len(front)).movedim(front, self.carried)) for x in found)

    def _recur(self, counts: Expr) -> tuple[Expr, ...]:
        """Takes each step at all points, and keeps it at those whose turn it is."""
        position = Var(str(self.stmt.along))
        state = results = [self.value(start).expand(self.shape) for start in recurrence.starts(self.stmt)]
        self.value(counts)
        fixed = {expr: self.value(expr) for expr in (*self.known, *self.stmt.loads)}
        for turn in range(self.nest.extents[position.name]):
            self.known = dict(fixed)
            now = self.value(all_of([op("eq", position, turn), counts])).expand(self.shape)
            steps = map(self.value, recurrence.step(self.stmt, [*map(self._bind, state)], TRUE))
            results = [torch.where(now, new, old) for new, old in zip(steps, results, strict=True)]
            taken = now.any(self.carried, keepdim=True)
            kept = (each.where(now, 0).sum(self.carried, keepdim=True).to(each.dtype) for each in results)
            state = [torch.where(taken, new, old) for new, old in zip(kept, state, strict=True)]
        return tuple(map(self._bind, results))

    def _scan(self, expr: Expr) -> Expr:
        front = list(range(len(self.carried)))
        tensor = self.value(expr).expand(self.shape).movedim(self.carried, front)
        scan = torch.cumsum if self.stmt.reducer == "sum" else torch.cumprod
        return self._bind(scan(tensor.flatten(0, front[-1]), 0).view(tensor.shape).movedim(front, self.carried))

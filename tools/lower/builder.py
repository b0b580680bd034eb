"""What lowering rules build with: tensors as functions of their index, and statements that store them."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch.fx import Node

from hotloop.tools.ir.expr import NARROWING, ZERO, Const, Expr, Index, Load, Number, Op, Var, all_of, op, where
from hotloop.tools.ir.index import inside, largest
from hotloop.tools.ir.nest import FLOAT8S, FLOATS, TORCH_DTYPES, Buffer, Loop, Nest, Stmt, fresh
from hotloop.tools.ir.program import Step
from hotloop.tools.ir.ranges import INTEGERS, Ranges, holds

Shape = tuple[Any, ...]  # ints, and expressions for sizes that vary
Element = Callable[[Index], Expr]
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
RESERVED = ("torch", "triton", "tl", "device", "float", "complex", "run", "results_like", "size", "_")
COMPUTED = (*FLOATS, *INTEGERS)  # what kernels load, compute and store
SMALL_INTEGERS = ("i16", "i8", "u8")
DTYPES = {getattr(torch, name): short for short, name in TORCH_DTYPES.items()}
_R = TypeVar("_R", bound=Rule)


class Unsupported(Exception):
    """This use of an op has no lowering, so it stays a PyTorch call."""


class ForLibrary(Unsupported):
    """It stays a call by choice, since a library would beat our kernels."""


def rule(*ops: str) -> Callable[[_R], _R]:
    """Registers a lowering for ATen ops, by name or name.overload. It gets a Builder, then the op's arguments."""

    def register(lowering: _R) -> _R:
        RULES.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


@dataclass(frozen=True)
class Value:
    """A tensor that need not exist: `at` gives the expression for an element."""

    dtype: str
    shape: Shape
    at: Element
    buffer: str | None = None  # set when the value is all of one stored tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def readable(self) -> bool:
        return self.dtype in COMPUTED

    def dims(self, dims: int | Sequence[int] | None) -> tuple[int, ...]:
        """ATen's way to name dimensions, as sorted positions. None or none means all."""
        listed = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return tuple(sorted({dim % self.rank for dim in listed})) if self.rank else ()

    def to(self, dtype: str) -> Value:
        """As an op promotes its operand: nothing is rounded."""
        if dtype == self.dtype:
            return self
        return Value(dtype, self.shape, lambda index: convert(self.at(index), self.dtype, dtype))

    def cast(self, dtype: str) -> Value:
        """As the code asks for: only what the dtype can hold is left."""
        return self.to(dtype) if _keeps(dtype, self.dtype) else self.to(dtype).narrowed()

    def narrowed(self) -> Value:
        if self.dtype not in NARROWING:
            return self
        return Value(self.dtype, self.shape, lambda index: narrowed(self.at(index), self.dtype))

    def broadcast(self, index: Index) -> Expr:
        own = index[len(index) - self.rank :]
        return self.at(tuple(ZERO if size == 1 else position for position, size in zip(own, self.shape, strict=True)))

    def padded(self, index: Index, fill: Number, first: int = 0) -> Expr:
        """The element, or `fill` where the index leaves the tensor in a dimension from `first` on."""
        element = self.at(index)
        if fill == 0 and self.buffer and not varies(self.shape[first:]):
            return element
        return where(all_of(inside(index[first:], self.shape[first:])), element, fill)


def _keeps(dtype: str, source: str) -> bool:
    """Whether a dtype holds every value of another."""
    if source in (dtype, "bool"):
        return True
    if dtype in INTEGERS:
        return source in INTEGERS and holds(INTEGERS[dtype], INTEGERS[source])
    return dtype not in FLOAT8S and source in ("i8", "u8", *FLOAT8S)


@cache
def _e4m3_saturates() -> bool:
    """For what is too large, torch 2.13 gives 448 and torch 2.11 gives NaN."""
    return torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).item() == 448


def varies(shape: Sequence[Any]) -> bool:
    return any(isinstance(size, Expr) for size in shape)


def limits(index: Index, shape: Sequence[Any]) -> tuple[Expr, ...]:
    """The conditions that keep an index short of the run-time sizes in a shape."""
    return Buffer.dense("f32", shape).within(index)


def convert(element: Expr, source: str, dtype: str) -> Expr:
    if dtype in FLOATS:
        return element if source in FLOATS else op("float", element)
    if dtype == "bool":
        return element if source == "bool" else op("ne", element, 0.0 if source in FLOATS else 0)
    return op("int", element) if source in (*FLOATS, "bool") else element


def narrowed(element: Expr, dtype: str) -> Expr:
    """The value that a tensor of this dtype would hold."""
    if isinstance(element, Const) and dtype != "f32":
        wide = torch.tensor(element.value, dtype=torch.float64 if dtype in FLOATS else torch.int64, device="cpu")
        return Const(wide.to(getattr(torch, TORCH_DTYPES[dtype])).item())
    name = "e4m3_or_nan" if dtype == "f8_e4m3fn" and not _e4m3_saturates() else NARROWING.get(dtype)
    if name is None or (isinstance(element, Op) and element.name == name):
        return element
    if dtype in INTEGERS and isinstance(element, Op) and element.name in ("add", "sub", "mul"):
        # The low bits of a sum or a product depend on low bits alone.
        element = op(element.name, *(x.args[0] if isinstance(x, Op) and x.name == name else x for x in element.args))
    return op(name, element)


def constant(number: Number | Expr, dtype: str) -> Expr:
    if isinstance(number, Expr):
        return convert(number, "i64", dtype)
    if isinstance(number, complex) or (dtype not in (*FLOATS, "bool") and not -(2**63) <= number < 2**63):
        raise Unsupported
    if dtype in FLOATS and math.isfinite(number) and not 2.0**-126 <= abs(number) < 2.0**127:
        number = torch.tensor(number, dtype=torch.float32, device="cpu").item()  # Triton would take it as a float64
    return Const(float(number) if dtype in FLOATS else bool(number) if dtype == "bool" else int(number))


def stem_of(node: Node) -> str:
    """A short name for what a node computes."""
    if node.target is operator.getitem:
        return stem_of(node.all_input_nodes[0])
    name = re.sub(r"index_(add|copy)", "index_put", node.name)  # as torch decomposes them, and as recipes name them
    return re.sub(r"native_|_legit\w*|olution|scaled_dot_product_|linalg_|_\d+$", "", name).strip("_")


def put(index: Sequence[Any], dim: int, position: Any) -> tuple[Any, ...]:
    return (*index[:dim], position, *index[dim + 1 :])


class Builder:
    """Collects buffers and steps. `name`, `dtype` and `shape` describe the result of the op being lowered."""

    def __init__(self, reserved: Sequence[str] = (), library: bool = False, older: bool = False) -> None:
        self.library = library  # whether what a library does well is left to it
        self.older, self.revised = older, False
        self.library_ops: list[str] = []
        self._taken = {*RESERVED, *reserved}
        self._uses: Counter[str] = Counter()
        self.buffers: dict[str, Buffer] = {}
        self.steps: list[Step] = []
        self.name, self.dtype = "t", "f32"
        self.shape: Shape = ()
        self.spare = False  # whether the op may overwrite its first argument
        self.in_argument = False  # whether that is a view of one of the program's arguments, to be changed in place
        self.backward = False  # whether the op belongs to a backward pass
        self.exact = False  # whether the result's last bit can decide something discrete

    def revises(self) -> bool:
        """Whether to make other tensors here than a released version did. Its stored recipes name those."""
        self.revised = not self.older
        return self.revised

    def declare(self, stem: str, buffer: Buffer) -> str:
        name = fresh(stem, self._taken, self._uses[stem])
        self._uses[stem] += 1
        self._taken.add(name)
        self.buffers[name] = buffer
        return name

    def read(self, name: str) -> Value:
        return Value(self.buffers[name].dtype, self.buffers[name].actual_shape, lambda index: Load(name, index), name)

    def result(self, element: Element) -> Value:
        return Value(self.dtype, self.shape, element)

    def axes(self, shape: Sequence[int], letters: str = "ijlmnpq") -> tuple[Index, tuple[Loop, ...]]:
        """An index over a shape, and its loops. A dimension of size 1 gets no loop."""
        shape = [*map(largest, shape)]
        names = [letters[place] if place < len(letters) else f"{letters[-1]}{place}" for place in range(len(shape))]
        index = tuple(Var(name) if size > 1 else ZERO for name, size in zip(names, shape, strict=True))
        return index, tuple(Loop(name, size) for name, size in zip(names, shape, strict=True) if size > 1)

    def emit(self, loops: Sequence[Loop], stmt: Stmt) -> None:
        stmt = replace(stmt, loops=frozenset(loop.name for loop in loops))
        self.steps.append(Nest(tuple(loops), (stmt,)).simplified())

    def write(self, name: str, value: Value, place: Callable[[Index], Index] = lambda index: index) -> None:
        index, loops = self.axes(value.shape)
        self.emit(loops, Stmt((name,), place(index), (value.at(index),), frozenset()))

    def store(self, value: Value, stem: str = "") -> Value:
        name = self.declare(stem or self.name, Buffer.dense(value.dtype, value.shape))
        self.write(name, value)
        return self.read(name)

    def element(self, value: Value) -> Expr:
        return value.at(self.axes(value.shape)[0])

    def fits(self, value: Value) -> bool:
        """Whether an integer is sure to be within its dtype, also once what it reads is computed in place."""
        ranges = partial(Ranges, lambda name: self.buffers[name].dtype)
        if not value.buffer:
            index, loops = self.axes(value.shape)
            return ranges(Nest(loops, ()).extents).fits(value.at(index), value.dtype)
        nests = [step for step in self.steps if isinstance(step, Nest) and value.buffer in step.writes]
        return all(not s.reducer and ranges(n.extents).fits(s.values[0], value.dtype) for n in nests for s in n.stmts)

    def shared(self, value: Value) -> Value:
        """For a value that is read more than once: stored, unless computing it again costs next to nothing."""
        return self.store(value, f"{self.name}_in") if self.element(value).size > 2 else value

    def reduce(
        self,
        reducer: str,
        shape: Shape,
        over: Sequence[int],
        term: Callable[[Index, Index], Expr],
        stem: str = "",
        dtype: str = "f32",
        letters: tuple[str, str] = ("ijlmnpq", "krstuv"),
        when: Callable[[Index, Index], tuple[Expr, ...]] = lambda _i, _k: (),
    ) -> Value:
        """result[i] = the reduction of term(i, k), for those k in the shape `over` at which when(i, k) holds."""
        (index, outer), (inner_index, inner) = self.axes(shape, letters[0]), self.axes(over, letters[1])
        if not inner:
            return Value(dtype, shape, lambda index: term(index, inner_index))
        name = self.declare(f"{self.name}_{stem or reducer}", Buffer.dense(dtype, shape))
        tests = (*limits(inner_index, over), *when(index, inner_index))
        stmt = Stmt((name,), index, (term(index, inner_index),), frozenset(), reducer, when=tests)
        self.emit((*outer, *inner), stmt)
        return self.read(name)

"""Dtypes that kernels do not know, carried in ones that they do: a complex number in two floats, others in their bits.

Ops that only move elements act on each part. A stored tensor is read or made through a view, which is a free call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hotloop.tools.ir.call import Call, Code
from hotloop.tools.ir.expr import ZERO, Const, Expr, Index, Load, op, where
from hotloop.tools.ir.nest import TORCH_DTYPES, Buffer
from hotloop.tools.lower.builder import Builder, Rule, Unsupported, Value

CARRIERS = {"c64": "f32", "f8_e8m0fnu": "u8", "u16": "i16", "u32": "i32"}


@dataclass(frozen=True)
class Carried(Value):
    """Its `at` only tells what it reads and costs."""

    parts: tuple[Value, ...] = ()


def carried(dtype: str, *parts: Value) -> Carried:
    return Carried(dtype, parts[0].shape, lambda index: parts[0].at(index) + parts[-1].at(index), None, parts)


def from_carrier(dtype: str, value: Value) -> Carried:
    def part(place: int) -> Value:
        return Value("f32", value.shape[:-1], lambda index: value.at((*index, Const(place))))

    return carried(dtype, part(0), part(1)) if dtype == "c64" else carried(dtype, value)


def as_carrier(value: Carried) -> Value:
    """A complex tensor gains a last axis."""
    if len(value.parts) == 1:
        return value.parts[0]

    def element(index: Index) -> Expr:
        real, imaginary = (part.at(index[:-1]) for part in value.parts)
        paired = isinstance(real, Load) and real.index[-1:] == (ZERO,)
        if isinstance(real, Load) and paired and imaginary == Load(real.name, (*real.index[:-1], Const(1))):
            return Load(real.name, (*real.index[:-1], index[-1]))
        return where(op("lt", index[-1], 1), real, imaginary)

    return Value("f32", (*value.shape, 2), element)


def stored(b: Builder, value: Value, stem: str) -> Value:
    """For kernels to read, whether it is carried or not."""
    if not isinstance(value, Carried):
        return b.store(value, stem)
    return from_carrier(value.dtype, b.store(as_carrier(value), stem))


def for_torch(b: Builder, value: Carried, stem: str, buffer: Buffer) -> str:
    """The name of a new tensor of its own dtype."""
    source, name = str(b.store(as_carrier(value), f"{stem}_parts").buffer), b.declare(stem, buffer)
    if value.dtype == "c64":
        b.steps.append(Call((name,), "aten.view_as_complex.default", (source,)))
    else:
        b.steps.append(Call((name,), "aten.view.dtype", (source, Code(f"torch.{TORCH_DTYPES[value.dtype]}"))))
    return name


def opened(b: Builder, value: Value, copy: bool) -> Value:
    """With `copy`, what kernels read shares no memory with the tensor."""
    if value.dtype not in CARRIERS or isinstance(value, Carried):
        return value
    source, dtype, own = str(value.buffer), CARRIERS[value.dtype], "_copy" * copy
    name = b.declare(f"{source}_parts", Buffer.dense(dtype, (*value.shape, 2) if value.dtype == "c64" else value.shape))
    if value.dtype == "c64":
        b.steps.append(Call((name,), f"aten.view_as_real{own}.default", (Code("{}.resolve_conj()", (source,)),)))
    else:
        b.steps.append(Call((name,), f"aten.view{own}.dtype", (source, Code(f"torch.{TORCH_DTYPES[dtype]}"))))
    return from_carrier(value.dtype, replace(b.read(name), buffer=None))  # a view must not become a result


def each_value(change: Callable[[Value], Any], args: Sequence[Any]) -> list[Any]:
    return [
        change(arg) if isinstance(arg, Value) else each_value(change, arg) if isinstance(arg, list | tuple) else arg
        for arg in args
    ]


def by_parts(rule: Rule, data: slice, b: Builder, *args: Any) -> Any:
    """For an op that does the same to each part of the arguments in `data`."""
    dtype = b.dtype

    def part(place: int, value: Value) -> Value:
        if not (isinstance(value, Carried) and value.dtype == dtype):
            raise Unsupported
        return value.parts[place]

    results = []
    for place in range(2 if dtype == "c64" else 1):
        given = list(args)
        given[data] = each_value(partial(part, place), args[data])
        b.dtype, b.spare, b.in_argument = CARRIERS[dtype], False, False
        results.append(rule(b, *given))
    if isinstance(results[0], list):
        return [carried(dtype, *parts) for parts in zip(*results, strict=True)]
    return carried(dtype, *results)

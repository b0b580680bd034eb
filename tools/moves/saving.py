"""Moves that change what a forward pass saves for its backward."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from hotloop.tools.ir.canonical import renamed
from hotloop.tools.ir.expr import NARROWING, ZERO, Const, Expr, Index, Load, Op, op, rewrite, walk, where
from hotloop.tools.ir.nest import Illegal, Nest, Stmt, fresh
from hotloop.tools.ir.passes import boundary, gradients, is_saved, start_of_backward
from hotloop.tools.ir.program import Program
from hotloop.tools.moves.base import Move, elementwise
from hotloop.tools.moves.fusion import made_again


@dataclass(frozen=True)
class Rematerialize(Move):
    """The backward pass computes a tensor again, as `at`_again, so what that is made from is saved in its place."""

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        if not (is_saved(program, self.at) and program.written_once(self.at)):
            raise Illegal(f"one nest of a forward pass must write {self.at}, and its backward must read it")
        program, name = made_again(program, self.at, program.readers([self.at], start_of_backward(program) + 1)[0])
        return read_in_backward(program, self.at, name)

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        return map(cls, sorted(nest.writes))


def read_in_backward(program: Program, old: str, new: str) -> Program:
    """With a backward that reads one tensor in place of another."""
    for reader in program.readers([old], start_of_backward(program) + 1):
        names = {old: new}
        program = program.swap(reader, renamed(reader, names) if isinstance(reader, Nest) else reader.renamed(names))
    return program.pruned([old])


@dataclass(frozen=True)
class Precompute(Move):
    """A loss's whole backward runs in the forward, for a cotangent of 1. The backward then only scales the gradients,
    of which `at` is one. It needs a backward that is linear in its cotangent.

    `even` takes the cotangent from 1/2 to 1 that makes a mean's 1/N a power of two. Any other would be rounded alike
    in the 16-bit gradient of every label's logit, and no sum averages that error out.
    """

    even: bool = False

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        middle = boundary(program)
        if not (middle and self.at in gradients(program) and program.cotangents[1:] == ()):
            raise Illegal(f"{self.at} must be a gradient of a program that takes one cotangent")
        (cotangent,), place = program.cotangents, program.position(middle)
        nests = [step for step in program.steps[place + 1 :] if isinstance(step, Nest)]
        if program.buffers[cotangent].numel != 1 or len(nests) != len(program.steps) - place - 1:
            raise Illegal("the cotangent must be one number, and the backward must have no call")
        if any(program.buffers[name].dtype == "f16" for nest in nests for name in nest.writes):
            raise Illegal("in float16 the cotangent keeps small gradients from vanishing")
        stmts, linear = [stmt for nest in nests for stmt in nest.stmts], {cotangent, *gradients(program)}
        for stmt in stmts:
            linear.update(stmt.targets if stmt.reads & linear else ())
        if other := [stmt.name for stmt in stmts if stmt.name in linear and not _is_linear(stmt, linear)]:
            raise Illegal(f"{other[0]} is not linear in {cotangent}")

        units = {name: fresh(f"{name}_unit", program.buffers) for name in gradients(program)}
        factor: Expr = Load(cotangent, (ZERO,) * len(program.buffers[cotangent].shape))
        unit: Expr = Const(1.0)
        if self.even and (odd := _odd_part(stmts, factor)):
            unit, factor = 1.0 / odd, factor * odd
        ahead = (renamed(_replaced(nest, cotangent, lambda _: unit), units) for nest in nests)
        scaled = (elementwise(name, program.buffers[name], partial(_times, units[name], factor)) for name in units)
        steps = (*program.steps[:place], *ahead, middle, *scaled)
        buffers = {**program.buffers, **{units[name]: program.buffers[name] for name in units}}
        return Program(buffers, program.inputs, program.outputs, steps)


def _odd_part(stmts: Sequence[Stmt], cotangent: Expr) -> Expr | None:
    """The mantissa of the number that the cotangent is first multiplied by, or 1 if that has none."""
    made = {name for stmt in stmts for name in stmt.targets}
    numbers = (node for node in walk(*(stmt.values[0] for stmt in stmts)) if not node.variables and node != cotangent)
    shares = [node for node in numbers if cotangent in node.loads and made.isdisjoint(x.name for x in node.loads)]
    if not shares:
        return None
    share = op("abs", rewrite(max(shares, key=lambda node: node.size), {cotangent: Const(1.0)}.get))
    mantissa = share / op("binade", share)
    return where(op("le", mantissa, 2.0), mantissa, 1.0)


def _replaced(nest: Nest, tensor: str, change: Callable[[Load], Expr]) -> Nest:
    def rule(node: Expr) -> Expr | None:
        return change(node) if isinstance(node, Load) and node.name == tensor else None

    return replace(nest, stmts=tuple(stmt.map(partial(rewrite, rule=rule)) for stmt in nest.stmts))


def _times(tensor: str, factor: Expr, index: Index) -> Expr:
    return Load(tensor, index) * factor


def _is_linear(stmt: Stmt, linear: Set[str]) -> bool:
    def depends(expr: Expr) -> bool:
        return any(load.name in linear for load in expr.loads)

    def is_linear(expr: Expr) -> bool:
        match expr:
            case Load(name, index):
                return name in linear and not any(map(depends, index))
            case Op("add" | "sub" | "neg" | "bfloat", args):
                return all(map(is_linear, args))
            case Op("mul", (one, other)) if depends(one) != depends(other):
                return is_linear(one if depends(one) else other)
            case Op("div" | "div_rn", (number, divisor)):
                return is_linear(number) and not depends(divisor)
            case Op("where", (condition, *choices)):
                return all(map(is_linear, choices)) and not depends(condition)
        return isinstance(expr, Const) and expr.value == 0

    return stmt.reducer in (None, "sum") and is_linear(stmt.values[0]) and not any(map(depends, stmt.when))


@dataclass(frozen=True)
class Round(Move):
    """The nest that makes a 16-bit tensor goes on with its values as stored, which is how later nests see them.

    A softmax needs that: its rows sum to 1 only if its statistics are those of the very scores that are divided.
    """

    for_training: ClassVar[bool] = True

    def apply(self, program: Program) -> Program:
        nest, stmt = program.find(self.at)
        narrowing = NARROWING.get(program.buffers[stmt.name].dtype) if program.buffers[stmt.name].floating else None
        if not (narrowing and stmt.name in nest.reads and stmt.name in program.stored):
            raise Illegal(f"{self.at} must be stored in 16 bits, and be read in its own nest")
        return program.swap(nest, _replaced(nest, stmt.name, partial(op, narrowing)))

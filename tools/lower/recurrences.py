"""Two ops that tie a recurrence's knot, and their rules.

`previous` stands for a state one step earlier, at all steps at once. Ordinary ops make the next state from it, and
`recur` says that it is the next. So whatever lowers to an expression can be a step.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hotloop.tools.ir import recurrence
from hotloop.tools.ir.call import Call
from hotloop.tools.ir.elements import axes_at
from hotloop.tools.ir.expr import Const, Expr, Load, Var, rewrite, substitute
from hotloop.tools.ir.index import inside, simplify
from hotloop.tools.ir.nest import Buffer, Nest, Stmt
from hotloop.tools.ir.program import Program, Step
from hotloop.tools.lower.builder import COMPUTED, Builder, Unsupported, Value, rule

PREVIOUS, RECUR = "hotloop.previous.default", "hotloop.recur.default"

_MOST_OPERATIONS, _MOST_LEVELS = 2000, 80  # of a step, when it is printed as a tree


@cache
def ops() -> Any:
    """They are only traced. Steps run along the first axis."""

    def previous(start: Tensor, steps: int) -> Tensor:
        return start.new_empty((steps, *start.shape))

    def recur(states: Sequence[Tensor], starts: Sequence[Tensor], following: Sequence[Tensor]) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in following]

    torch.library.define("hotloop::previous", "(Tensor start, int steps) -> Tensor")
    torch.library.define("hotloop::recur", "(Tensor[] states, Tensor[] starts, Tensor[] following) -> Tensor[]")
    torch.library.register_fake("hotloop::previous", previous)
    torch.library.register_fake("hotloop::recur", recur)
    return torch.ops.hotloop


@rule(PREVIOUS)
def _previous(b: Builder, *_: Any) -> Value:
    """A tensor that nothing writes. Once the knot is tied, no result depends on a step that reads it."""
    return b.read(b.declare(b.name, Buffer.dense(b.dtype, b.shape)))


@rule(RECUR)
def _recur(b: Builder, states: Sequence[Value], starts: Sequence[Value], following: Sequence[Value]) -> list[Value]:
    """Values of `following` beyond the states are only results."""
    if any(each.shape != b.shape or each.dtype not in COMPUTED for each in following):
        raise Unsupported
    index, (along, *others) = b.axes(b.shape, "tijlmnpq")
    extents = Nest((along, *others), ()).extents
    unknown = [load.name for state in states for load in state.at(index).loads]
    makers = _made_from(b, unknown)

    def inlined(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.name not in (*unknown, *makers):
            return None
        if node.name in unknown:
            if tuple(simplify(at, extents) for at in node.index) != index:
                raise Unsupported
            return recurrence.previous(unknown.index(node.name))
        (maker, *more) = makers[node.name]
        if more or not isinstance(maker, Nest) or inside(node.index, b.buffers[node.name].shape, extents):
            raise Unsupported
        stmt = maker.stmts[0]
        if stmt.reducer or stmt.when or any(at.variables and not isinstance(at, Var) for at in stmt.index):
            raise Unsupported
        return rewrite(substitute(stmt.values[0], axes_at(stmt, node)), cached)

    cached = cache(inlined)
    steps = [rewrite(each.at(index), cached) for each in following]
    if any(
        each.size > _MOST_OPERATIONS or each.depth > _MOST_LEVELS or recurrence.reads_state(*each.loads)
        for each in steps
    ):
        raise Unsupported
    first = [each.at(index[1:]) for each in starts]
    names = tuple(b.declare("state", Buffer.dense(each.dtype, b.shape)) for each in following)
    first += [Const(b.buffers[name].zero) for name in names[len(first) :]]
    b.emit((*others, along), Stmt(names, index, (*steps, *first), frozenset(), recurrence.RECUR, along.name))
    return [*map(b.read, names)]


def _made_from(b: Builder, tensors: Sequence[str]) -> dict[str, list[Step]]:
    """The steps that write each tensor which depends on these."""
    found = set(tensors)
    for step in b.steps:
        if not found.isdisjoint(step.reads):
            found |= step.writes
    return {name: [step for step in b.steps if name in step.writes] for name in found.difference(tensors)}


def failed(program: Program) -> bool:
    """Whether one of the two ops has stayed a call, which nothing could run."""
    return any(isinstance(step, Call) and step.op in (PREVIOUS, RECUR) for step in program.steps)


def sums_states(node: Node) -> bool:
    """Whether it multiplies a recurrence's states by vectors. A library would need them all in memory."""
    if node.target is not torch.ops.aten.bmm.default or 1 not in node.meta["val"].shape[1:]:
        return False
    sources = node.all_input_nodes
    for source in sources:
        if getattr(source.target, "__name__", "") not in ("bmm.default", "mm.default", "linear.default"):
            sources += [each for each in source.all_input_nodes[:1] if each not in sources]
    return any(str(source.target) == RECUR for source in sources)

"""What every move has: a place, a check, and a text form."""

from __future__ import annotations

import ast
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

from pydantic import TypeAdapter, ValidationError

from hotloop.tools.ir.expr import ZERO, Expr, Index, Load, Var, variables
from hotloop.tools.ir.nest import Buffer, Illegal, Loop, Nest, Stmt
from hotloop.tools.ir.program import Program


@dataclass(frozen=True)
class Move:
    at: str  # a tensor; the move acts on the statement that writes it, or on that statement's nest

    algebraic: ClassVar[bool] = False  # whether it does less arithmetic than the original, by an identity
    for_training: ClassVar[bool] = False  # a model is told of it only for a task with a backward pass
    for_frozen: ClassVar[bool] = False  # or only with frozen weights
    kinds: ClassVar[dict[str, type[Move]]] = {}

    def __init_subclass__(cls) -> None:
        Move.kinds[cls.__name__] = cls

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, astuple(self)))})"

    def apply(self, program: Program) -> Program:
        raise NotImplementedError

    @classmethod
    def proposals(cls, program: Program, nest: Nest) -> Iterator[Move]:
        """Moves of this kind that are worth trying on a nest. They need not be legal."""
        return (cls(program.label(nest, stmt)) for stmt in nest.stmts)

    @classmethod
    def sites(cls, program: Program) -> Iterator[Move]:
        """Where this kind of move applies."""
        for nest in program.nests:
            for move in cls.proposals(program, nest):
                with suppress(Illegal):
                    move.apply(program)
                    yield move


def parse_move(text: str) -> Move:
    """The inverse of `str(move)`. Arguments are literals, and may be given by keyword."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in Move.kinds):
            raise ValueError(f"expected one of {', '.join(sorted(Move.kinds))}, with its arguments")
        kind = Move.kinds[call.func.id]
        keywords: dict[Any, Any] = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        given, types = vars(kind(*map(ast.literal_eval, call.args), **keywords)), typing.get_type_hints(kind)
        return kind(**{name: TypeAdapter(types[name]).validate_python(value) for name, value in given.items()})
    except ValidationError as error:
        raise Illegal(f"cannot read the move {text!r}: {error.errors()[0]['msg']}") from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise Illegal(f"cannot read the move {text!r}: {error}") from None


def is_assignment(nest: Nest) -> bool:
    """Whether a nest is one plain assignment, to elements that its loops alone decide."""
    stmt = nest.stmts[0]
    return len(nest.stmts) == 1 and not (stmt.reducer or stmt.scatter or stmt.when)


def is_whole(program: Program, nest: Nest) -> bool:
    """Whether a nest is one plain assignment to every element of a tensor."""
    return is_assignment(nest) and covers(program, nest, nest.stmts[0].store)


def elementwise(name: str, buffer: Buffer, element: Callable[[Index], Expr]) -> Nest:
    """A nest that assigns every element of a tensor."""
    loops = tuple(Loop(f"i{place}", size) for place, size in enumerate(buffer.shape) if size > 1)
    index = tuple(Var(f"i{place}") if size > 1 else ZERO for place, size in enumerate(buffer.shape))
    return Nest(loops, (Stmt((name,), index, (element(index),), variables(index)),)).simplified()


def covers(program: Program, nest: Nest, access: Load) -> bool:
    """Whether each position of an index is a loop over all of its dimension."""
    sizes = tuple(nest.extents[at.name] if isinstance(at, Var) else int(at == ZERO) for at in access.index)
    return sizes == program.buffers[access.name].shape


def require_fixed_sizes(program: Program, action: str) -> None:
    if program.sizes:
        raise Illegal(f"a program with run-time sizes cannot {action}")


def require_untiled(nest: Nest, action: str) -> None:
    if nest.derived or any(loop.kind != "serial" for loop in nest.loops):
        raise Illegal(f"the nest of {nest.stmts[0].name} is already split, merged or mapped; {action} before that")

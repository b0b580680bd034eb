"""Tells when two nests are the same but for the names of their tensors and loops."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hotloop.tools.ir.expr import Expr, Load, Var, rewrite
from hotloop.tools.ir.nest import Buffer, Nest, Stmt
from hotloop.tools.ir.program import Program


@dataclass(frozen=True)
class Canonical:
    """A nest with its tensors called t0, t1, ... and its axes a0, a1, ... Those of equal nests compare and hash equal.

    `tensors` and `axes` hold the former names in that order, so zipping those of two equal nests pairs their names.
    """

    nest: Nest
    buffers: tuple[Buffer, ...]
    stored: tuple[bool, ...]
    tensors: tuple[str, ...] = field(compare=False)
    axes: tuple[str, ...] = field(compare=False)


def canonical(program: Program, nest: Nest) -> Canonical:
    """Which persistent kernel the nest belongs to is left out."""
    tensors, axes = tensors_of(nest), tuple(nest.extents)
    numbered = renamed(replace(nest, persist=None), _numbered("t", tensors), _numbered("a", axes))
    buffers = tuple(program.buffers[name] for name in tensors)
    return Canonical(numbered, buffers, tuple(name in program.stored for name in tensors), tensors, axes)


def _numbered(letter: str, names: tuple[str, ...]) -> dict[str, str]:
    return {name: f"{letter}{place}" for place, name in enumerate(names)}


def tensors_of(nest: Nest) -> tuple[str, ...]:
    """In the order of their first use."""
    used = (name for stmt in nest.stmts for name in (*(load.name for load in stmt.loads), *stmt.targets))
    return tuple(dict.fromkeys([*used, *sorted(nest.reads)]))


def renamed(nest: Nest, tensors: Mapping[str, str], axes: Mapping[str, str] | None = None) -> Nest:
    def axis(name: str) -> str:
        return axes.get(name, name) if axes else name

    def leaf(node: Expr) -> Expr | None:
        if isinstance(node, Load):
            return Load(tensors.get(node.name, node.name), tuple(map(expr, node.index)))
        return Var(axis(node.name)) if isinstance(node, Var) else None

    def expr(root: Expr) -> Expr:
        return rewrite(root, leaf)

    def stmt(old: Stmt) -> Stmt:
        targets, loops = tuple(tensors.get(name, name) for name in old.targets), frozenset(map(axis, old.loops))
        return replace(old.map(expr), targets=targets, loops=loops, along=old.along and axis(old.along))

    return replace(
        nest,
        loops=tuple(replace(loop, name=axis(loop.name)) for loop in nest.loops),
        stmts=tuple(map(stmt, nest.stmts)),
        derived=tuple(replace(each, name=axis(each.name), value=expr(each.value)) for each in nest.derived),
        tma=tuple(tensors.get(name, name) for name in nest.tma),
    )

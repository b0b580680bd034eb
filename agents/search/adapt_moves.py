"""Replays the moves of one program on another of the same structure and other sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hotloop.tools.ir.program import Illegal, Program
from hotloop.tools.moves import Interchange, Map, Merge, Move, Split, SplitReduction, parse_move
from hotloop.tools.schedules.script import Script

MOST_UNROLLED = 4096  # copies of a statement. A file could otherwise keep the code generator busy for hours


def adapted(program: Program, moves: Sequence[str]) -> list[str]:
    """The moves that still apply, or none if most do not.

    A loop that is now no longer than its tile is not split: it stands for its own inner part, and has no outer one.
    """
    script = Script(program)
    renamed: dict[int, dict[str, str]] = {}  # by a nest's place among the steps
    skipped = 0
    for text in moves:
        try:
            move = parse_move(text)
            nest = script.nest(move.at)
            names = renamed.setdefault(script.program.position(nest), {})
            fitted = _with_names(move, names)
            if isinstance(fitted, Split) and isinstance(move, Split) and fitted.factor >= nest.loop(fitted.loop).extent:
                names |= {f"{move.loop}.i": fitted.loop, f"{move.loop}.o": ""}
            elif fitted:
                script = script.then(fitted)
        except Illegal:
            skipped += 1
    return [] if 2 * skipped > len(moves) or over_unrolled(script.program) else [str(move) for move in script.moves]


def over_unrolled(program: Program) -> bool:
    return any(
        nest.volume(loop.name for loop in nest.loops if loop.kind == "unroll" and loop.name in stmt.loops)
        > MOST_UNROLLED
        for nest in program.nests
        for stmt in nest.stmts
    )


def _with_names(move: Move, names: Mapping[str, str]) -> Move | None:
    """None if the move was about loops that are gone."""

    def now(*loops: str) -> tuple[str, ...]:
        found = []
        for loop in loops:
            old = max((old for old in names if f"{loop}.".startswith(f"{old}.")), key=len, default=None)
            if old is None or names[old]:
                found.append(loop if old is None else names[old] + loop.removeprefix(old))
        return tuple(found)

    match move:
        case Split() | Map():
            return replace(move, loop=left[0]) if (left := now(move.loop)) else None
        case Interchange():
            return replace(move, order=left) if len(left := now(*move.order)) > 1 else None
        case Merge():
            return replace(move, loops=left) if len(left := now(*move.loops)) > 1 else None
        case SplitReduction():
            return replace(move, keep=left) if (left := now(*move.keep)) else None
    return move

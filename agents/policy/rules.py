"""Positions, and the moves that may be played in them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from hotloop.agents.policy.features import Words, describe
from hotloop.tools.ir.nest import Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.ir.text import show
from hotloop.tools.moves import Map, Move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Device

MOST_MOVES = 16  # in one game
MOST_UNROLLED = 16  # copies of a statement: beyond this, compiling takes longer than all else in a step
THREADED_POINTS = 1 << 15  # waking threads costs more than a smaller nest takes

_LOOPS = ("Split", "Merge", "Interchange", "Map")
_STATEMENTS = ("Fuse", "Fission", "Inline", "Recompute", "Online", "SplitReduction", "Distribute", "Factor")
KINDS = {"cpu": _LOOPS + _STATEMENTS, "cuda": (*_LOOPS, *_STATEMENTS, "Launch")}


class Position:
    """A program, and the moves that led to it. Positions form a tree that grows as it is visited."""

    def __init__(self, program: Program, device: Device, played: tuple[Move, ...] = ()) -> None:
        self.program = program
        self.device = device
        self.played = played
        self._children: dict[Move, Position] = {}

    @cached_property
    def text(self) -> str:
        return show(self.program)

    @cached_property
    def moves(self) -> list[Move]:
        if len(self.played) >= MOST_MOVES:
            return []
        legal = (move for kind in KINDS[self.device] for move in Move.kinds[kind].sites(self.program))
        return [move for move in legal if self._in_the_game(move)]

    @cached_property
    def words(self) -> list[Words]:
        """What each of `moves` would do, in terms that mean the same in every program."""
        return describe(self.program, self.moves)

    def after(self, move: Move) -> Position:
        if move not in self._children:
            self._children[move] = Position(move.apply(self.program), self.device, (*self.played, move))
        return self._children[move]

    def reach(self, moves: Iterable[Move]) -> Position:
        position = self
        for move in moves:
            position = position.after(move)
        return position

    def _in_the_game(self, move: Move) -> bool:
        if not isinstance(move, Map):
            return True
        nest, _ = self.program.find(move.at)
        if move.kind == "unroll":
            unrolled = [loop.name for loop in nest.loops if loop.kind == "unroll"]
            return nest.volume([*unrolled, move.loop]) <= MOST_UNROLLED
        return move.kind != "grid" or self.device == "cuda"


def steps_in_turn(program: Program, cores: int) -> int:
    """How many tiles one multiprocessor of a GPU works through, one after the other."""

    def steps(nest: Nest) -> int:
        serial = {loop.name for loop in nest.loops if loop.kind in ("serial", "pipeline", "unroll")}
        return -(-nest.tiles // cores) * max(nest.volume(serial & stmt.loops) for stmt in nest.stmts)

    return sum(map(steps, program.nests))


def threading_moves(program: Program, threads: int) -> tuple[Move, ...]:
    """On a CPU the game is about one core. These share each large nest's outer loops among all of them."""
    script = Script(program)
    for at in script.labels:
        nest, shared = script.nest(at), 1
        if threads == 1 or max(nest.volume(stmt.loops) for stmt in nest.stmts) < THREADED_POINTS:
            continue
        for loop in nest.loops[:-1]:
            if (
                shared >= 8 * threads
                or loop.kind != "serial"
                or not (mapped := script.attempt(Map(at, loop.name, "grid")))
            ):
                break
            script, shared = mapped, shared * loop.extent
    return script.moves

"""A program together with the moves that led to it, and the terms in which a search asks for one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hotloop.tools.ir.nest import Illegal, Nest
from hotloop.tools.ir.program import Program
from hotloop.tools.moves import Move

Knobs = Mapping[str, int | str]
Space = Mapping[str, tuple[int | str, ...]]


@dataclass(frozen=True)
class Strategy:
    """Schedules that differ only in their knobs, which the tuner searches."""

    name: str
    why: str
    space: Space
    seeds: tuple[Knobs, ...]  # settings to try first, the likeliest in front


@dataclass(frozen=True)
class Script:
    program: Program
    _history: tuple[Any, ...] = field(default=(), repr=False, compare=False)  # the history before, then the last moves

    @property
    def moves(self) -> tuple[Move, ...]:
        runs, history = [], self._history
        while history:
            history, *last = history
            runs.append(last)
        return tuple(move for run in reversed(runs) for move in run)

    def then(self, *moves: Move) -> "Script":
        program = self.program
        for move in moves:
            program = move.apply(program)
        return Script(program, (self._history, *moves))

    def after(self, first: "Script") -> "Script":
        """Of a script that starts where the first ends."""
        return Script(self.program, (first._history, *self.moves))

    def attempt(self, *moves: Move) -> "Script | None":
        try:
            return self.then(*moves)
        except Illegal:
            return None

    def nest(self, at: str) -> Nest:
        return self.program.find(at)[0]

    @property
    def labels(self) -> list[str]:
        """A name for each nest, in order."""
        return [self.program.label(nest) for nest in self.program.nests]

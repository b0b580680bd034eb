"""The game behind Gymnasium's `reset` and `step`. An action is an index into the observation's own list of moves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hotloop.agents.policy.features import Words
from hotloop.agents.policy.rules import Position
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.program import Program

Info = dict[str, Any]


@dataclass(frozen=True)
class Observation:
    text: str  # the printed program
    moves: Sequence[Words]  # one description for each action
    speedup: float  # over the start of the game


class Environment(Protocol):
    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Observation, Info]: ...

    def step(self, action: int) -> tuple[Observation, float, bool, bool, Info]: ...


class KernelGame:
    """The reward of a move is the speedup of the program that it gives, over the program that the game began with.

    A kernel that fails earns 0 and ends the episode. The game has no chance in it, so `seed` changes nothing.
    """

    def __init__(self, start: Position, time_us: Callable[[Program], float | None], episode_moves: int = 8) -> None:
        self.start = self.position = start
        self._time_us = time_us
        self._episode_moves = self._moves_left = episode_moves
        start_us = time_us(start.program)
        if start_us is None:
            raise Illegal("the unscheduled program does not run")
        self.start_us = start_us

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Observation, Info]:
        """`options={"moves": ...}` starts after those moves."""
        self.position = self.start.reach((options or {}).get("moves", ()))
        self._moves_left = self._episode_moves
        return self._observe()

    def step(self, action: int) -> tuple[Observation, float, bool, bool, Info]:
        if not 0 <= action < len(self.position.moves):
            raise IndexError(f"there is no action {action}: this position has {len(self.position.moves)} moves")
        self.position = self.position.after(self.position.moves[action])
        self._moves_left -= 1
        observation, info = self._observe()
        return observation, observation.speedup, not observation.moves, self._moves_left <= 0, info

    def _observe(self) -> tuple[Observation, Info]:
        position = self.position
        time_us = self._time_us(position.program)
        info = {"moves": position.played, "time_us": time_us}
        if time_us is None:
            return Observation(position.text, (), 0.0), info
        return Observation(position.text, position.words, self.start_us / time_us), info

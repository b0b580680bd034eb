"""Ways to spend measurements. A player reads all that was measured, and offers positions, the most wanted first."""

import math
import random
from collections.abc import Callable, Iterator, Mapping

from hotloop.agents.policy.network import Embed, QNetwork, encode
from hotloop.agents.policy.rules import Position
from hotloop.tools.moves import Move

Results = Mapping[Position, float | None]  # the start comes first; None for what failed or gave no new code
Player = Callable[[Results, random.Random], Iterator[Position]]

LONGEST_WALK = 8
MOST_WALKS = 64  # a tiny program runs out of new positions


class QPlayer:
    """Plays the untried move of the highest Q, from whichever measured position has it."""

    def __init__(self, network: QNetwork, embed: Embed) -> None:
        self._network = network
        self._embed = embed
        self._gains: dict[Position, list[float]] = {}

    def __call__(self, results: Results, chance: random.Random) -> Iterator[Position]:
        frontier = [
            (gain - math.log(time_us), position, move)
            for position, time_us in results.items()
            if time_us
            for move, gain in zip(position.moves, self._gains_in(position), strict=True)
        ]
        return (position.after(move) for _, position, move in sorted(frontier, key=lambda each: -each[0]))

    def _gains_in(self, position: Position) -> list[float]:
        if position not in self._gains:
            self._gains[position] = self._network.values(self._embed(position.text), encode(position.words)).tolist()
        return self._gains[position]


def greedy(results: Results, chance: random.Random) -> Iterator[Position]:
    """Hill climbing that takes the first improvement: any untried move from the fastest position."""
    for position in sorted((each for each in results if results[each]), key=lambda each: results[each] or 0.0):
        left = list(position.moves)
        while left:
            left.remove(move := _any(left, chance))
            yield position.after(move)


def wander(results: Results, chance: random.Random) -> Iterator[Position]:
    """Random walks from the start. Only their ends are measured."""
    for _ in range(MOST_WALKS):
        position = next(iter(results))
        for _ in range(chance.randint(1, LONGEST_WALK)):
            if position.moves:
                position = position.after(_any(position.moves, chance))
        yield position


def _any(moves: list[Move], chance: random.Random) -> Move:
    """A kind first, or splits and interchanges would crowd out the rest."""
    kind = chance.choice(sorted({type(move).__name__ for move in moves}))
    return chance.choice([move for move in moves if type(move).__name__ == kind])

"""Many different kernels for one task: what the planner opens with, what the tuner could propose, and near misses."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

from hotloop.tools import compiler
from hotloop.tools.compiler import Built, Illegal, Knobs, Recipe, Strategy, Trace
from hotloop.tools.moves import Map, Move, Split, parse_move
from hotloop.tools.schedules.script import Script
from hotloop.tools.target import Target

PATIENCE = 12  # draws in a row that give no new code, before a source of settings counts as used up
EDIT_PATIENCE = 60  # most edits are illegal
MOST_GROWTH = 4000  # characters of code that an edit may add: a long unrolled loop takes gcc a minute


@dataclass(frozen=True)
class Variant:
    drawn: str  # seed, knobs or edit
    strategy: str
    knobs: Knobs
    built: Built


def variants(trace: Trace, target: Target, strategies: Sequence[Strategy], count: int, seed: int) -> list[Variant]:
    """Seeds first, then random knobs. Where those run out on a CPU, one move of an earlier variant is edited.

    On a GPU an edit could turn the grid into a serial loop, which would hold the device for minutes.
    """
    draw = random.Random(seed)
    found: dict[str, Variant] = {}

    def add(variant: Variant | None) -> bool:
        return bool(variant and found.setdefault(variant.built.source, variant) is variant)

    def scheduled(drawn: str, strategy: Strategy, knobs: Knobs) -> Variant | None:
        with suppress(Illegal):
            return Variant(drawn, strategy.name, knobs, compiler.build(trace, target, knobs))
        return None

    def tuned() -> Variant | None:
        strategy = draw.choice(strategies)
        knobs = {knob: draw.choice(values) for knob, values in strategy.space.items()}
        return scheduled("knobs", strategy, {**strategy.seeds[0], **knobs})

    def edited() -> Variant | None:
        parent = draw.choice(list(found.values()))
        with suppress(Illegal):
            built = compiler.rebuild(trace, target, _edit(parent.built.recipe, trace, draw))
            if len(built.source) <= len(parent.built.source) + MOST_GROWTH:
                return Variant("edit", parent.strategy, {}, built)
        return None

    for strategy, knobs in _seeds(strategies):
        add(scheduled("seed", strategy, knobs))
    for source, patience in ((tuned, PATIENCE), (edited, EDIT_PATIENCE * (target.device == "cpu"))):
        misses = 0
        while 0 < len(found) < count and misses < patience:
            misses = 0 if add(source()) else misses + 1
    return list(found.values())[:count]


def _seeds(strategies: Sequence[Strategy]) -> Iterator[tuple[Strategy, Knobs]]:
    ranks = zip_longest(*([(strategy, knobs) for knobs in strategy.seeds] for strategy in strategies))
    return (seed for rank in ranks for seed in rank if seed)


def _edit(recipe: Recipe, trace: Trace, draw: random.Random) -> Recipe:
    """Inserts, deletes or alters one move."""
    moves = [parse_move(text) for text in recipe.moves]
    place = draw.randrange(len(moves) + 1)
    if place == len(moves) or draw.random() < 0.4:
        program = Script(trace.start(recipe.library).program).then(*moves[:place]).program
        kind = draw.choice([Move.kinds[name] for name in ("Split", "Interchange", "Map", "Fission", "Inline")])
        if proposals := [move for nest in program.nests for move in kind.proposals(program, nest)]:
            moves.insert(place, draw.choice(proposals))
    elif isinstance(move := moves[place], Split):
        moves[place] = replace(move, factor=int(move.factor * draw.choice((1 / 16, 1 / 8, 1 / 4, 1 / 2, 2, 4, 8))))
    elif isinstance(move, Map) and draw.random() < 0.3:
        moves[place] = Map(move.at, move.loop, draw.choice(("lane", "unroll")))
    else:
        del moves[place]
    return Recipe(tuple(map(str, moves)), recipe.library)

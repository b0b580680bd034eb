"""A run of nests as tasks, and the counters that order them.

Tasks are numbered nest by nest, which is a topological order, and each program takes its own in rising order. So the
first unfinished task can always run, and no plan deadlocks while all of its programs are resident.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hotloop.tools.ir.nest import APART, Illegal, Nest, Persistence
from hotloop.tools.ir.program import Program
from hotloop.tools.megakernel.regions import Clashes, clashes, overlaps, shared_tensors

MOST_TASKS = 1 << 17
FAILED, TICKETS, FIRST_COUNTER = 0, 1, 2  # places among the counters


@dataclass(frozen=True)
class Groups:
    """Sorts a nest's tiles into equal groups, by one digit of their number."""

    count: int = 1
    step: int = 1

    def of(self, tile: Any) -> Any:
        return tile // self.step % self.count


@dataclass(frozen=True)
class Signal:
    """When it ends, a task adds 1 to the counter of its group."""

    counter: int  # of the first group
    groups: Groups
    once: bool  # only a program's last tile of the nest does so, which saves the others a fence


@dataclass(frozen=True)
class Wait:
    """A task starts when the counter of its group has reached the target."""

    counter: int
    groups: Groups
    target: int
    once: bool  # only a program's first tile of the nest looks


@dataclass(frozen=True)
class TaskStage:
    """A nest in a plan. Each of its tiles is a task."""

    place: int  # among the program's steps
    nest: Nest
    tiles: int
    waits: tuple[Wait, ...]
    signals: tuple[Signal, ...]
    early: Mapping[str, int]  # tensors that need only so many of the waits: a weight needs none

    def waits_before(self, tensor: str) -> int:
        return self.early.get(tensor, len(self.waits))


@dataclass(frozen=True)
class TaskPlan:
    program: Program
    settings: Persistence
    stages: tuple[TaskStage, ...]
    counters: int

    @property
    def tasks(self) -> int:
        return sum(stage.tiles for stage in self.stages)

    @property
    def places(self) -> range:
        return range(self.stages[0].place, self.stages[-1].place + 1)


def plans(program: Program) -> Iterator[TaskPlan]:
    """One for each persistent kernel."""
    for settings, places in marked(program):
        if settings.schedule != APART:
            nests = [step for step in program.steps[places.start : places.stop] if isinstance(step, Nest)]
            yield _plan(program, settings, places.start, nests)


def marked(program: Program) -> Iterator[tuple[Persistence, range]]:
    """The places of each run of nests that is one kernel."""
    placed = enumerate(program.steps)
    for settings, run in itertools.groupby(placed, lambda each: isinstance(each[1], Nest) and each[1].persist):
        if settings:
            places = [place for place, _ in run]
            yield settings, range(places[0], places[-1] + 1)


@dataclass(frozen=True)
class _Edge:
    """Each group of the later nest's tiles needs only the matching group of the earlier nest's."""

    source: int
    theirs: Groups = Groups()
    ours: Groups = Groups()


def _plan(program: Program, settings: Persistence, start: int, nests: Sequence[Nest]) -> TaskPlan:
    tiles = [nest.tiles for nest in nests]
    if sum(tiles) > MOST_TASKS:
        raise Illegal(f"a persistent kernel holds {MOST_TASKS} tasks, not {sum(tiles)}; use larger tiles, or cut it")
    if settings.sync == "barriers":
        edges = [[_Edge(place - 1)] if place else [] for place in range(len(nests))]
    else:
        edges = _edges(program, nests)

    def once(place: int, groups: Groups) -> bool:
        return settings.schedule == "static" and groups.count == 1 and tiles[place] > settings.programs

    signals: list[dict[Groups, Signal]] = [{} for _ in nests]
    counters = FIRST_COUNTER
    for edge in sorted(itertools.chain(*edges), key=lambda edge: (edge.source, edge.theirs.count, edge.theirs.step)):
        if edge.theirs not in signals[edge.source]:
            signals[edge.source][edge.theirs] = Signal(counters, edge.theirs, once(edge.source, edge.theirs))
            counters += edge.theirs.count

    def wait(place: int, edge: _Edge) -> Wait:
        signal = signals[edge.source][edge.theirs]
        target = settings.programs if signal.once else tiles[edge.source] // edge.theirs.count
        return Wait(signal.counter, edge.ours, target, once(place, edge.ours))

    stages = []
    for place, nest in enumerate(nests):
        early = _early(nests[:place], nest, edges[place]) if settings.weights == "early" else {}
        waits = tuple(wait(place, edge) for edge in edges[place])
        stages.append(TaskStage(start + place, nest, tiles[place], waits, tuple(signals[place].values()), early))
    return TaskPlan(program, settings, tuple(stages), counters)


def _early(earlier: Sequence[Nest], nest: Nest, edges: Sequence[_Edge]) -> dict[str, int]:
    """A tensor can be loaded once each nest that writes it has been waited for."""
    passed = {edge.source: count for count, edge in enumerate(edges, 1)}
    early = dict.fromkeys(nest.reads - nest.writes, 0)
    for source, other in enumerate(earlier):
        for tensor in other.writes & early.keys():
            early[tensor] = max(early[tensor], passed.get(source, len(edges)))
    return early


def _edges(program: Program, nests: Sequence[Nest]) -> list[list[_Edge]]:
    """What each nest must wait for, earliest first, less what its other waits imply."""
    edges: list[list[_Edge]] = []
    at_start: list[set[int]] = []  # the nests that have wholly ended when any tile of this one starts
    at_end: list[set[int]] = []  # and when all of its tiles have ended
    for place, nest in enumerate(nests):
        own: list[_Edge] = []
        ended: set[int] = set()
        for source in reversed(range(place)):
            if source in ended or not (tensors := shared_tensors(nests[source], nest)):
                continue
            if groups := _match(clashes(program, nests[source], nest, tensors)):
                own.insert(0, _Edge(source, *groups))
                ended |= at_end[source] if groups[0].count == 1 else at_start[source]
        edges.append(own)
        at_start.append(ended)
        at_end.append({place}.union(*(at_end[edge.source] for edge in own)))
    return edges


@lru_cache(maxsize=256)
def _match(pairs: Clashes) -> tuple[Groups, Groups] | None:
    """The finest groups of the earlier and the later tiles between which no clash crosses. None if no tiles clash."""
    found = overlaps(pairs)
    if found is None:
        return Groups(), Groups()
    later, earlier = np.nonzero(found)
    if not len(later):
        return None
    sample = slice(None, None, len(later) // 64 + 1)
    for count in reversed(_divisors(math.gcd(*found.shape))[1:]):
        choices = ([Groups(count, step) for step in _divisors(tiles // count)] for tiles in found.shape)
        for ours, theirs in itertools.product(*choices):
            if all(np.array_equal(ours.of(later[part]), theirs.of(earlier[part])) for part in (sample, slice(None))):
                return theirs, ours
    return Groups(), Groups()


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]

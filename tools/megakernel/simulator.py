"""Runs a plan's waits and signals in random interleavings, to find deadlocks and races without a GPU.

It tracks what each program is sure to have seen: its own tasks, and what was released to a counter before it acquired
that counter. A task races if a tile that it clashes with is not among those, even if that tile happened to end in time.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hotloop.tools.megakernel.plan import TaskPlan, TaskStage
from hotloop.tools.megakernel.regions import Clashes, clashes, overlaps, shared_tensors

_STALLS = 0.05  # the share of steps at which a program falls far behind, which an even choice would never show

Blocked = tuple[int, int] | None  # the counter and the target that a program is waiting for


class Unsafe(Exception):
    """A plan can deadlock or race."""


def simulate(plan: TaskPlan, seed: int, resident: int | None = None) -> None:
    """Raises Unsafe. With `resident`, only that many programs run at once, and another starts when one ends."""
    _Simulation(plan).run(random.Random(seed), resident or plan.settings.programs)


@dataclass(frozen=True)
class _Need:
    source: TaskStage
    first: int  # the source's first task
    tiles: list[int] | None  # for each of our tiles, the source's that it clashes with, as bits; None for all
    waits: int  # how many of ours come before we touch them


@lru_cache(maxsize=32)
def _bits(pairs: Clashes) -> list[int] | None:
    found = overlaps(pairs)
    rows = None if found is None else np.packbits(found, axis=1, bitorder="little")
    return None if rows is None else [int.from_bytes(row.tobytes(), "little") for row in rows]


def _name(stage: TaskStage) -> str:
    return stage.nest.stmts[-1].name


class _Simulation:
    def __init__(self, plan: TaskPlan) -> None:
        self.plan = plan
        self.firsts = list(itertools.accumulate((stage.tiles for stage in plan.stages), initial=0))
        self.needs = [list(self._needs(stage)) for stage in plan.stages]
        self.counts = [0] * plan.counters
        self.released = [0] * plan.counters  # sets of tasks, as bits
        self.tickets = itertools.count()
        self.parked: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by counter: programs and their targets
        self.ready: list[int] = []
        self.doing: dict[int, tuple[TaskStage, int]] = {}

    def _needs(self, stage: TaskStage) -> Iterator[_Need]:
        """From the program's own order and all of its clashes, whatever the plan made of them."""
        for source, first in zip(self.plan.stages, self.firsts, strict=False):
            shared = shared_tensors(source.nest, stage.nest) if source.place < stage.place else frozenset()
            for tensor in sorted(shared):
                pairs = clashes(self.plan.program, source.nest, stage.nest, frozenset([tensor]))
                yield _Need(source, first, _bits(pairs), min(stage.waits_before(tensor), len(stage.waits)))

    def run(self, chance: random.Random, resident: int) -> None:
        programs = [self._program(number) for number in range(self.plan.settings.programs)]
        unstarted = chance.sample(range(len(programs)), len(programs))
        self.ready, unstarted = unstarted[:resident], unstarted[resident:]
        stalled: list[int] = []
        while self.ready or stalled:
            if not self.ready:
                self.ready.append(stalled.pop(chance.randrange(len(stalled))))
            place = chance.randrange(len(self.ready))
            number = self.ready[place]
            if chance.random() < _STALLS:  # until the others have gone as far as they can
                stalled.append(self.ready.pop(place))
                continue
            try:
                if blocked := next(programs[number]):
                    self.parked[blocked[0]].append((self.ready.pop(place), blocked[1]))
            except StopIteration:
                self.ready[place : place + 1] = [unstarted.pop()] if unstarted else []
        for counter, waiting in self.parked.items():
            for number, target in waiting:
                stage, tile = self.doing[number]
                raise Unsafe(
                    f"deadlock: tile {tile} of {_name(stage)} waits for counter {counter} to reach {target}, "
                    f"and no program can move it from {self.counts[counter]}"
                )

    def _program(self, number: int) -> Iterator[Blocked]:
        """What the generated kernel does. It yields wherever another program may get ahead."""
        programs, seen = self.plan.settings.programs, 0
        tasks = itertools.count(number, programs) if self.plan.settings.schedule == "static" else self.tickets
        task = next(tasks)
        for stage, first, needs in zip(self.plan.stages, self.firsts, self.needs, strict=False):
            while (tile := task - first) < stage.tiles:
                self.doing[number] = stage, tile
                self._check(stage, tile, needs, seen, 0)
                for passed, wait in enumerate(stage.waits, 1):
                    if not wait.once or tile < programs:
                        counter = wait.counter + wait.groups.of(tile)
                        if self.counts[counter] < wait.target:
                            yield counter, wait.target
                        seen |= self.released[counter]
                    self._check(stage, tile, needs, seen, passed)
                yield None
                seen |= 1 << task
                for signal in stage.signals:
                    if not signal.once or tile + programs >= stage.tiles:
                        self._release(signal.counter + signal.groups.of(tile), seen)
                        yield None
                task = next(tasks)

    def _release(self, counter: int, seen: int) -> None:
        self.counts[counter] += 1
        self.released[counter] |= seen
        waiting = self.parked[counter]
        self.ready += [number for number, target in waiting if target <= self.counts[counter]]
        waiting[:] = [(number, target) for number, target in waiting if target > self.counts[counter]]

    @staticmethod
    def _check(stage: TaskStage, tile: int, needs: list[_Need], seen: int, passed: int) -> None:
        for need in needs:
            if need.waits == passed:
                wanted = (1 << need.source.tiles) - 1 if need.tiles is None else need.tiles[tile]
                if missed := wanted ^ (wanted & seen >> need.first):
                    raise Unsafe(
                        f"race: tile {tile} of {_name(stage)} may start before tile {missed.bit_length() - 1} of "
                        f"{_name(need.source)} has ended"
                    )

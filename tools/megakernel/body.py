"""Writes one nest as a Triton function of its tile's number: load the weights, wait, then compute."""

import math
import re
from dataclasses import replace

from hotloop.tools.codegen.module import Kernel
from hotloop.tools.codegen.triton.kernel import TritonWriter
from hotloop.tools.codegen.triton.tiles import Frame, Tiles, TileValue
from hotloop.tools.ir.canonical import renamed, tensors_of
from hotloop.tools.ir.expr import Load
from hotloop.tools.ir.nest import fresh
from hotloop.tools.ir.program import Program
from hotloop.tools.megakernel.device import HELPERS
from hotloop.tools.megakernel.plan import TaskStage
from hotloop.tools.target import NVIDIA

_LARGE = 32  # elements for each thread


def stem(name: str) -> str:
    """A name without the numbers that tell its layer."""
    return re.sub(r"_?\d+", "", name).strip("_") or "t"


def title(program: Program, stage: TaskStage) -> str:
    """What a stage is called: after the weight that it reads most of, or else after its result."""
    nest = stage.nest
    loads = [load for stmt in nest.stmts for load in stmt.loads if load.name in program.stored]
    largest = max(loads, key=lambda load: nest.volume(nest.loops_of(load)), default=None)
    weight = largest and largest.name.endswith("_weight") and largest.name.removesuffix("_weight")
    return stem(weight or next(name for name in reversed(nest.writers) if name in program.stored))


class _EarlyTiles(Tiles):
    """Remembers loads in their stored dtype. Widening them before the wait would double their registers."""

    early: dict[Load, TileValue]

    def load(self, load: Load, frame: Frame) -> TileValue:
        if load in self.early and set(self.early[load].dims) <= set(frame):
            return self.arranged(self.early[load], frame)
        return super().load(load, frame)

    def _read(self, load: Load, frame: Frame) -> TileValue:
        threads = NVIDIA.warp_size * self.nest.warps
        large = self.nest.volume(self.widths.keys() & self.nest.loops_of(load)) >= _LARGE * threads
        if load in self.early and large and self.program.buffers[load.name].dtype == "bf16":
            raw = self.load(load, frame)
            return self.assign(load.name, replace(raw, code=f"{self.helper('widen')}({raw.code})"))
        return super()._read(load, frame)


class Body(TritonWriter):
    def __init__(self, program: Program, stage: TaskStage, timed: bool) -> None:
        names: dict[str, str] = {}
        for name in tensors_of(stage.nest):
            names[name] = fresh(stem(name), names.values())
        nest = renamed(stage.nest, names)
        stored = tuple(new for old, new in names.items() if old in program.stored)
        buffers = {new: program.buffers[old] for old, new in names.items()}
        super().__init__(Program(buffers, stored, (), (nest,)), nest)
        widths = {lane: self.tiles.widths[lane] for (lane,) in self.tiles.frame}
        self.tiles: _EarlyTiles = _EarlyTiles(self.program, nest, widths, [*self.pointers, *HELPERS])
        self.tiles.early = {}
        self.early = {new: stage.waits_before(old) for old, new in names.items() if old not in stage.nest.writes}
        self.tile = self.tiles.name("tile")
        self.waits = [(self.tiles.name("counter"), self.tiles.name("target")) for _ in stage.waits]
        self.failed = [self.tiles.name("failed")] if stage.waits else []
        self.marks = [self.tiles.name("marks")] if timed else []

    def function(self, name: str) -> Kernel:
        """Takes the tile, the tensors, a counter and its target for each wait, then the error flag and the marks."""
        waits = [name for pair in self.waits for name in pair]
        return self._function(name, [self.tile, *self.pointers, *waits, *self.failed, *self.marks])

    def _enter(self) -> None:
        """A tile never leaves early as a kernel's may: later tasks rely on it to have waited."""
        tiles = self.tiles
        self._locate(self.tile)
        for passed, (counter, target) in enumerate(self.waits):
            self._load(passed)
            tiles.line(f"{tiles.helper('wait_for')}({counter}, {target}, {self.failed[0]})")
        for marks in self.marks:
            tiles.line(f"{tiles.helper('mark_time')}({marks} + 2)")
        self._load(len(self.waits))

    def _load(self, passed: int) -> None:
        """Starts every load that these waits allow and no loop moves. Left where it is used, it would be a trip to
        memory of its own, since the compiler moves none across a reduction's barrier. The largest go first.
        """
        nest, serial = self.nest, {loop.name for loop in self.serial}
        stmts = [stmt for stmt in nest.stmts if stmt not in self.dots]

        def waits(load: Load) -> float:
            """Its mask may read a count that an earlier task writes."""
            parts = (part for expr in (load, *self.tiles.guards_of(load)) for part in expr.loads)
            return max(self.early.get(part.name, math.inf) for part in parts)

        loads = [
            load
            for load in dict.fromkeys(load for stmt in stmts for load in stmt.loads)
            if waits(load) == passed and serial.isdisjoint(nest.loops_of(load))
        ]
        for load in sorted(loads, key=lambda load: (len(load.loads), -nest.volume(nest.loops_of(load)))):
            self.tiles.early[load] = self.tiles.assign(f"{load.name}_raw", self.tiles.load(load, self.tiles.frame))

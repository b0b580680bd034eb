"""Kernels for the pieces of a graph that torch.compile hands over: from memory, or from a search."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotloop.agents.search.folders import RUNS
from hotloop.agents.search.options import Options
from hotloop.agents.search.run import hardware_of, problem_of
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.records import Candidate, Measurement, kernel_id
from hotloop.memory.store import Memory, memory_path
from hotloop.tasks import Task, TaskError
from hotloop.tools import compiler
from hotloop.tools.compiler import Illegal, Recipe, Untraceable
from hotloop.tools.export import kernel_source
from hotloop.tools.judge.buffers.shared import writable
from hotloop.tools.judge.timing.race import PROCESS_BIAS
from hotloop.tools.partition.graphs import Piece
from hotloop.tools.partition.pieces import region_task, task_name
from hotloop.tools.target import Device, detect

MOST_MEASUREMENTS = 20_000  # the newest: about a thousand searches. An indexed look-up would need each piece traced

Row = dict[str, Any]


class PieceKernels(ExitStack):
    """Only moves come out of memory. Its text is never run here, since nothing says who wrote it."""

    def __init__(self, options: Options, device: Device) -> None:
        super().__init__()
        self._options, self._target = options.model_copy(update={"device": device}), detect(device)
        self._hardware = hardware_of(self._target)
        path = memory_path(options.memory)
        self._memory = Memory(path) if path and path.exists() else None

    @property
    def has_winners(self) -> bool:
        return bool(self._winners)

    def has_judged(self, piece: Piece) -> bool:
        return any(row["task"] == task_name(piece.key) for row in self._latest)

    def recall(self, piece: Piece) -> str | None:
        """The very kernel that was certified for this piece, and beat its baselines."""
        rows = [row for row in self._winners if row["task"] == task_name(piece.key)]
        if rows and (traced := self._trace(piece)):
            task, trace = traced
            for row in rows:
                try:
                    built = compiler.rebuild(trace, self._target, Recipe(tuple(row["moves"]), row["library"]))
                except Illegal:
                    continue
                if kernel_id(source := kernel_source(task, built)) == row["candidate"]:
                    return source
        return None

    def relative(self, piece: Piece) -> Row | None:
        """A winner for the same loops and sizes that needs judging again: `optimize`'s, or an older compiler's."""
        own = task_name(piece.key)
        rows = [row for row in self._winners if row["task"] == own or not row["task"].startswith(task_name(""))]
        rows = [row for row in rows if row["task"] == own or not self.has_judged(piece)]
        if rows and (traced := self._trace(piece)):
            for row in (row for row in rows if row["structure"] == traced[1].structure):
                try:
                    features = compiler.build(traced[1], self._target, row["knobs"]).features
                except (Illegal, KeyError):
                    continue
                if all(features.get(name) == row["features"].get(name) for name in ("flops", "bytes")):
                    return row
        return None

    def adopt(self, piece: Piece, row: Row, inputs: Sequence[Tensor]) -> str | None:
        """Certifies a relative's settings for this piece, and remembers the verdict."""
        assert self._memory
        options, folder = self._options, self._folder(piece)
        task = region_task(piece.key, piece.source, inputs, folder)
        with self._bench.judge.open(task, options.precision, compiled=options.compile_baseline) as trial:
            trace = compiler.trace_task(task).with_strides(trial.strides)
            built = compiler.build(trace, self._target, row["knobs"])
            (path := folder / "kernel.py").write_text(source := kernel_source(task, built), encoding="utf-8")
            verdict = trial.certify(path, trusted=True).verdict
        known = {name: row[name] for name in ("strategy", "knobs", "features")}
        recipe = {"moves": list(built.recipe.moves), "library": built.recipe.library}
        candidate = Candidate.model_validate({"id": kernel_id(source), "origin": "memory", **known, **recipe})
        measurement = Measurement.of(verdict, candidate.id, "certified")
        problem = problem_of(task, trace, self._target, options)
        self._memory.remember(problem, "backend", [(candidate, source)], [measurement])
        return source if self._gains(measurement.speedup) else None

    def search(self, piece: Piece, inputs: Sequence[Tensor]) -> str | None:
        from hotloop.agents.search.optimize import search  # takes seconds, and most calls only read memory

        folder = RUNS / task_name(piece.key)
        result = search(region_task(piece.key, piece.source, inputs, folder), self._options, self._bench, folder)
        return Path(result.kernel).read_text(encoding="utf-8") if result.kernel else None

    @cached_property
    def _bench(self) -> Workbench:
        return self.enter_context(Workbench(self._options))

    @cached_property
    def _latest(self) -> list[Row]:
        """Each candidate's last verdict above a first timing, on this hardware and at this precision."""
        rows = self._memory.measurements(self._hardware, MOST_MEASUREMENTS, exact=True) if self._memory else ()
        fitting = (row for row in rows if row["precision"] == self._options.precision and not row["frozen_weights"])
        proofs = (row for row in fitting if row["stage"] == "certified" or row["outcome"] == "wrong")
        return list({(row["task_hash"], row["candidate"]): row for row in proofs}.values())

    @cached_property
    def _winners(self) -> list[Row]:
        timed = [row for row in self._latest if row["outcome"] == "accepted" and row["moves"] is not None]
        winners = [row for row in timed if row["time_us"] and self._gains((row["baseline_us"] or 0) / row["time_us"])]
        return sorted(winners, key=lambda row: row["time_us"])

    def _gains(self, speedup: float | None) -> bool:
        return (speedup or 0.0) > PROCESS_BIAS[self._target.device]

    def _folder(self, piece: Piece) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix=f"hotloop-{piece.key}-")))

    def _trace(self, piece: Piece) -> tuple[Task, compiler.Trace] | None:
        blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in piece.examples]
        for blank in blanks:
            writable(blank).zero_()  # a region that cannot be rehearsed on shapes alone may use them as indices
        try:
            task = region_task(piece.key, piece.source, blanks, self._folder(piece))
            return task, compiler.trace(*task.sketch())
        except (Untraceable, TaskError):
            return None

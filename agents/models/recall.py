"""What memory knows of a region: how its search ended, and the moves that rebuild its kernel."""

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
from hotloop.agents.search.result import Result
from hotloop.agents.search.run import hardware_of, problem_of
from hotloop.agents.search.workbench import Workbench
from hotloop.memory.records import Candidate, Measurement, RegionVerdict, kernel_id
from hotloop.memory.store import Memory, memory_path
from hotloop.tasks import Task, TaskError
from hotloop.tools import compiler
from hotloop.tools.compiler import Illegal, Recipe, Untraceable
from hotloop.tools.export import kernel_source
from hotloop.tools.judge.buffers.shared import writable
from hotloop.tools.judge.certificate import versions
from hotloop.tools.judge.timing.race import PROCESS_BIAS
from hotloop.tools.partition import digest_of
from hotloop.tools.partition.graphs import Piece
from hotloop.tools.partition.pieces import region_task, task_name
from hotloop.tools.replay.recording import Winner
from hotloop.tools.target import Device, detect

MOST_MEASUREMENTS = 20_000  # the newest: about a thousand searches. An indexed look-up would need each piece traced
GROWN = 2.0  # a region whose share of its model is so many times what it was gets a new search

Row = dict[str, Any]


def earlier_verdict(key: str, options: Options, share: float) -> RegionVerdict | None:
    """Of a finished search of this very region, on the same terms. `options` name the device."""
    path = memory_path(options.memory)
    found = Memory(path).region(*_place(key, options)) if path and path.exists() else None
    return found if found and share <= GROWN * found.share else None


def certified_kernel(task: Task, verdict: RegionVerdict) -> str | None:
    """None if this compiler makes other code of the winner's moves."""
    assert verdict.winner and verdict.winner.moves is not None
    try:
        trace = compiler.trace_task(task).with_strides(verdict.strides)
    except Untraceable:
        return None
    return _rebuilt(task, trace, Recipe(tuple(verdict.winner.moves), verdict.winner.library), verdict.winner.id)


def remember_verdict(
    bench: Workbench, key: str, options: Options, result: Result, winner: Winner | None, **facts: Any
) -> None:
    """Unless the search was cut short, or its winner is someone's code."""
    ours = winner if winner and winner.origin != "inductor" else None
    if not bench.memory or result.stop_reason != "finished" or result.out_of_memory or (ours and result.moves is None):
        return
    if ours:
        recipe = result.model_dump(include={"strategy", "moves", "library"})
        facts["winner"] = Candidate(id=kernel_id(ours.kernel), origin="memory", **recipe)
    facts |= dict(zip(("task", "hardware", "terms"), _place(key, options), strict=True))
    facts |= {"eager_us": result.baselines_us["eager"], "inductor_won": bool(winner and not ours)}
    with bench.memory.warning_only(lambda text: None):  # the search has warned of a store that cannot be written
        bench.memory.remember_region(RegionVerdict(strides=result.strides, **facts))


def _place(key: str, options: Options) -> tuple[str, str, str]:
    assert options.device
    hardware = hardware_of(detect(options.device), backward=options.backward)
    return task_name(key), hardware, digest_of(options.identity(), versions(options.device))


def _rebuilt(task: Task, trace: compiler.Trace, recipe: Recipe, candidate: str) -> str | None:
    try:
        source = kernel_source(task, compiler.rebuild(trace, detect(task.device), recipe))
    except Illegal:
        return None
    return source if kernel_id(source) == candidate else None


class PieceKernels(ExitStack):
    """Only moves come out of memory. Its text is never run here, since nothing says who wrote it."""

    def __init__(self, options: Options, device: Device) -> None:
        super().__init__()
        self._options, self._target = options.model_copy(update={"device": device}), detect(device)
        path = memory_path(options.memory)
        self._memory = Memory(path) if path and path.exists() else None
        self._traces: dict[str, tuple[Task, compiler.Trace] | None] = {}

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
                if source := _rebuilt(task, trace, Recipe(tuple(row["moves"]), row["library"]), row["candidate"]):
                    return source
        return None

    def relative(self, piece: Piece) -> Row | None:
        """A winner for the same loops and sizes that needs judging again: a task's, an older compiler's, or that of a
        region from a tape, which spells its calls in another way."""
        own, judged = task_name(piece.key), self.has_judged(piece)
        hardware = hardware_of(self._target, backward=bool(piece.gradients))
        rows = [row for row in self._winners if row["hardware"] == hardware and (row["task"] == own or not judged)]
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
        options, folder = self._options_for(piece), self._folder(piece)
        task = _task_of(piece, inputs, folder)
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
        result = search(_task_of(piece, inputs, folder), self._options_for(piece), self._bench, folder)
        return Path(result.kernel).read_text(encoding="utf-8") if result.kernel else None

    @cached_property
    def _bench(self) -> Workbench:
        return self.enter_context(Workbench(self._options))

    @cached_property
    def _latest(self) -> list[Row]:
        """Each candidate's last verdict above a first timing, on this hardware and at this precision."""
        if not (memory := self._memory):
            return []
        names = (hardware_of(self._target, backward=backward) for backward in (False, True))
        rows = (row for name in names for row in memory.measurements(name, MOST_MEASUREMENTS, exact=True))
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

    def _options_for(self, piece: Piece) -> Options:
        return self._options.model_copy(update={"backward": bool(piece.gradients), "autocast": piece.autocast})

    def _folder(self, piece: Piece) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix=f"hotloop-{piece.key}-")))

    def _trace(self, piece: Piece) -> tuple[Task, compiler.Trace] | None:
        if piece.key not in self._traces:
            self._traces[piece.key] = self._new_trace(piece)
        return self._traces[piece.key]

    def _new_trace(self, piece: Piece) -> tuple[Task, compiler.Trace] | None:
        blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in piece.examples]
        for blank in blanks:
            writable(blank).zero_()  # a region that cannot be rehearsed on shapes alone may use them as indices
        try:
            task = _task_of(piece, blanks, self._folder(piece))
            return task, compiler.trace_task(task)
        except (Untraceable, TaskError):
            return None


def _task_of(piece: Piece, inputs: Sequence[Tensor], folder: Path) -> Task:
    return region_task(piece.key, piece.source, inputs, folder, piece.gradients, piece.autocast)

"""The compiler as the agents see it: trace a module once, list strategies, build candidates."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from hotloop.sandbox import cache_environment
from hotloop.sandbox.caches import drop_damaged
from hotloop.tasks import Task, axes
from hotloop.tasks.dims import Dim
from hotloop.tools import megakernel
from hotloop.tools.codegen import c
from hotloop.tools.codegen.module import CompileUnit, Module
from hotloop.tools.codegen.triton import build as triton_build
from hotloop.tools.ir import measures
from hotloop.tools.ir.call import (
    ATTENTION,
    ATTENTION_BACKWARD,
    CONVOLUTION,
    EINSUM,
    GROUPED_MM,
    INT_MM,
    SCALED_MM,
    Call,
)
from hotloop.tools.ir.nest import Illegal
from hotloop.tools.ir.text import show
from hotloop.tools.lower import recurrences
from hotloop.tools.lower.export import SEED, Argument, Backward, Exported, NeedsTensors, Untraceable, export
from hotloop.tools.lower.graph import LOWERED_OPS, Lowered, lower
from hotloop.tools.moves import parse_move
from hotloop.tools.moves.attention import SDPA
from hotloop.tools.schedules import cpu, gpu_strategies, preparing, saving
from hotloop.tools.schedules.script import Knobs, Script, Strategy
from hotloop.tools.target import Target

__all__ = [
    "SEED",
    "Argument",
    "Backward",
    "Built",
    "CompileUnit",
    "Compiled",
    "Illegal",
    "Knobs",
    "Recipe",
    "Strategy",
    "Trace",
    "Untraceable",
    "build",
    "precompile",
    "rebuild",
    "strategies",
    "trace",
    "trace_task",
]


_LIBRARY_OPS = (EINSUM, CONVOLUTION, SDPA, ATTENTION, ATTENTION_BACKWARD, INT_MM, SCALED_MM, GROUPED_MM)
_MODULES: WeakValueDictionary[str, Module] = WeakValueDictionary()


@dataclass(frozen=True)
class Trace:
    exported: Exported
    frozen_weights: bool = False

    def __post_init__(self) -> None:
        _ = self.lowered  # so that Untraceable is raised now

    @cached_property
    def lowered(self) -> Lowered:
        return self._lowered(library=False)

    @cached_property
    def with_library(self) -> Lowered:
        return self._lowered(library=True)

    def copying(self, library: bool = False) -> Lowered:
        """With no write in place: each changed argument is made anew, and then copied. Memory knows a task by this
        form, and older recipes start from it."""
        start = self.start(library)
        return self._lowered(library, in_place=False, older=True) if start.in_place or start.revised else start

    def older_starts(self, library: bool) -> Iterator[Lowered]:
        """The other programs that a stored recipe may have been made for, the newest first."""
        start = self.start(library)
        if start.revised:
            yield self._lowered(library, older=True)
        if start.in_place:
            yield self.copying(library)

    def _lowered(self, library: bool, in_place: bool = True, older: bool = False) -> Lowered:
        lowered = lower(self.exported, library, in_place, older)
        if not self.frozen_weights:
            return lowered
        program, changing = lowered.program, set(lowered.written)
        pairs = zip(lowered.arguments, program.inputs, strict=True)
        frozen = tuple(name for argument, name in pairs if argument.kind == "state" and argument not in changing)
        return replace(lowered, program=replace(program, frozen=frozen))

    def with_strides(self, eager: Sequence[tuple[int, ...]]) -> "Trace":
        """Given those that each leaf of the result has in eager."""
        exported = self.exported.with_strides(eager)
        return self if exported is self.exported else replace(self, exported=exported)

    def start(self, library: bool) -> Lowered:
        return self.with_library if library else self.lowered

    @cached_property
    def ir(self) -> str:
        """The printed program before any move."""
        return show(self.lowered.program)

    @cached_property
    def structure(self) -> str:
        return measures.structure(self.copying().program)


@dataclass(frozen=True)
class Recipe:
    """All it takes to rebuild a kernel from a trace."""

    moves: tuple[str, ...]
    library: bool = False  # it starts with every contraction a call, attention too; the move Library makes one a call


@dataclass(frozen=True)
class Built:
    recipe: Recipe
    ir: str  # the printed program after the moves
    source: str  # a module whose `run(*tensors)` returns the tuple of flattened outputs
    arguments: tuple[Argument, ...]
    returns: str  # a Python expression over the tuple `out` that gives what forward returns, such as "out[0]"
    fallback_ops: tuple[str, ...]  # PyTorch calls that we could not lower
    library_ops: tuple[str, ...]  # PyTorch calls kept by choice
    algebraic: bool
    features: Mapping[str, float]  # flops, bytes, kernels and the like, for the critic
    written: tuple[Argument, ...] = ()  # the arguments that `run` changes in place
    module: Module | None = None  # what `source` was printed from, unless someone else wrote that
    backward: Backward | None = None  # with one, `source` also has `run_forward` and `run_backward`

    def unit(self, file: str = "") -> CompileUnit:
        """What `precompile` takes. `file` is the exported text, if that is what will run."""
        assert self.module
        return self.module.unit(file)


@dataclass(frozen=True)
class Compiled:
    stats: dict[str, float]
    error: str | None = None


@contextmanager
def _few_collections() -> Iterator[None]:
    """Tracing and moves make many small objects. Each full collection that those set off also walks all of torch's."""
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], 50_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_few_collections()
def trace(
    module: nn.Module,
    inputs: Sequence[Any],
    dims: Sequence[Dim] = (),
    gradients: Sequence[int | str] = (),
    autocast: tuple[str, torch.dtype] | None = None,
    wide_scores: bool = False,
    frozen_weights: bool = False,
    samples: bool = False,
) -> Trace:
    """Meta tensors will do, unless the code depends on values or on its device. Raises Untraceable.

    Each of `dims` becomes a run-time size, and the inputs must be drawn at its upper end. With `gradients`, which
    are named as a task's, the program has a backward pass. `autocast` is the arguments of torch.autocast.
    `wide_scores` keeps those of attention with dropout in float32. A CPU needs that, since it stores them. With
    `samples` or `gradients`, random numbers follow from the argument SEED.
    """
    exported = partial(export, module, inputs, LOWERED_OPS, dims, gradients, autocast, wide_scores, samples)
    found = Trace(exported(), frozen_weights)
    # A step that does not lower to an expression leaves its loop unrolled.
    return Trace(exported(roll=False), frozen_weights) if recurrences.failed(found.lowered.program) else found


def trace_task(
    task: Task, sketch: tuple[nn.Module, Sequence[Any]] | None = None, frozen_weights: bool = False
) -> Trace:
    """From shapes alone if it can be, and otherwise from the task's real tensors on its device."""
    autocast = (task.device, getattr(torch, task.autocast)) if task.autocast else None
    largest = task.sized(tuple(dim.at(dim.high) for dim in task.dims))  # which loops and strides are laid out for
    terms = task.dims, task.gradients, autocast, task.device == "cpu", frozen_weights, task.seeded
    try:
        module, inputs = sketch or task.sketch()
        return trace(module, inputs if largest == task else axes.resized(inputs, largest.dims), *terms)
    except NeedsTensors:
        return trace(task.build(task.device), largest.draw(task.device), *terms)


@_few_collections()
def strategies(trace: Trace, target: Target, tolerance: float) -> list[Strategy]:
    """The likeliest first. `tolerance` is the baselines' relative RMS error against float64."""
    if target.device == "cpu":
        found = cpu.strategies(trace.with_library.program, target)
        found = [*cpu.with_fused_attention(trace.lowered.program), *found] if trace.exported.backward else found
    else:
        found = gpu_strategies.strategies(trace.lowered.program, target, tolerance)
    return saving.with_knob(found) if trace.exported.backward else found


@_few_collections()
def build(trace: Trace, target: Target, knobs: Knobs) -> Built:
    """Raises Illegal for knobs that do not fit."""
    library = bool(knobs.get("library", target.device == "cpu"))
    schedule = cpu.schedule if target.device == "cpu" else gpu_strategies.schedule
    start = preparing.choose_prepared(Script(trace.start(library).program))
    try:
        return _generate(trace, target, library, schedule(start.program, target, knobs).after(start))
    except Illegal:
        if target.device == "cpu" or knobs.get("try_fusions"):
            raise
        return build(trace, target, {**knobs, "try_fusions": 1})  # seldom, a fused nest has no form in Triton


@_few_collections()
def rebuild(trace: Trace, target: Target, recipe: Recipe) -> Built:
    """Replays moves that were stored, or that a model gave. Raises Illegal."""
    moves = [*map(parse_move, recipe.moves)]

    def built(start: Lowered) -> Built:
        return _generate(trace, target, recipe.library, Script(start.program).then(*moves), start)

    try:
        return built(trace.start(recipe.library))
    except Illegal:
        for start in trace.older_starts(recipe.library):
            with suppress(Illegal):
                return built(start)
        raise


def _generate(trace: Trace, target: Target, library: bool, script: Script, start: Lowered | None = None) -> Built:
    start, program, moves = start or trace.start(library), script.program, script.moves
    module = c.generate(program, target) if target.device == "cpu" else megakernel.generate(program)
    module = _MODULES.setdefault(module.source, module)
    chosen = {step.op for step in program.steps if isinstance(step, Call)}.intersection(_LIBRARY_OPS)
    return Built(
        recipe=Recipe(tuple(map(str, moves)), library),
        ir=show(program),
        source=module.source,
        arguments=start.arguments,
        returns=trace.exported.returns,
        fallback_ops=start.fallback_ops,
        library_ops=(*start.library_ops, *sorted(chosen.difference(start.library_ops, start.fallback_ops))),
        algebraic=any(move.algebraic for move in moves),
        features=measures.features(program, target.device),
        written=start.written,
        module=module,
        backward=trace.exported.backward,
    )


def precompile(source: CompileUnit | str, target: Target) -> Compiled:
    """Compiles our own kernels on the CPU, into the cache that trusted workers share.

    Text must be the `source` of a `Built` that is still alive.
    """
    unit = _MODULES[source].unit() if isinstance(source, str) else source
    os.environ.update(cache_environment())
    try:
        return Compiled((c.precompile if target.device == "cpu" else triton_build.precompile)(unit, target))
    except Illegal as error:
        if target.device == "cuda" and error.__cause__ and drop_damaged(str(error)):
            return precompile(unit, target)
        return Compiled({}, str(error))

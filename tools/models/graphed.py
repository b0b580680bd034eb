"""Replays a model's call as a CUDA graph, once a call has shown that its Python does nothing but launch kernels."""

import copy
import logging
import random
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.reads.check import is_plain
from hotloop.tools.models.branches import Branch, BranchWatch, as_watched, still_taken
from hotloop.tools.models.matcher import Matcher, is_watched
from hotloop.tools.models.sizes import SizedMatcher
from hotloop.tools.models.snapshot import Snapshot, has_hooks
from hotloop.tools.partition import Function, dtype_name
from hotloop.tools.partition.calls import context_of
from hotloop.tools.replay.recording import Layout

log = logging.getLogger("hotloop")

Call = Callable[[], Any]

DEVICES = ("cuda",)  # that have graphs
WATCHED_CALLS = 3  # the first ones may fill a cache of the model's own
MOST_CAPTURES = 16  # a model that changes before each call is better off without


@dataclass
class Captured:
    """Each replay writes the same tensors, and returns them."""

    replay: Callable[[], None]
    result: Any

    def __call__(self) -> Any:
        self.replay()
        return self.result


def capture(call: Call, pool: Any = None) -> Captured:
    """Runs nothing."""
    graph, cached = torch.cuda.CUDAGraph(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # its copies of the weights would be freed under the graph
    try:
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails would leave its own
            torch.cuda.graph(graph, pool, _capturing_stream(torch.cuda.current_device()), "thread_local"),
        ):
            return Captured(graph.replay, call())
    finally:
        torch.set_autocast_cache_enabled(cached)


@cache
def _capturing_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs, since a backward runs on its forward's, and only there can it use the memory of that."""
    return torch.cuda.Stream(device)


class Graph:
    """A call that is made again and again on the same tensors. The first is watched, the second loads the kernels,
    and the third is captured. Each is made once, so none needs to be undone."""

    def __init__(self, model: nn.Module, device: str, trains: bool = False) -> None:
        self._model, self.device, self._trains, self._captures = model, device, trains, 0
        self._forget()

    def _forget(self) -> None:
        self.refusal = "" if self.device in DEVICES else f"the {self.device} has no graphs"
        self.replay: Any = None
        self.branches: list[Branch] = []
        self._pool: Any = None
        self._snapshot: Snapshot | None = None
        self._watched, self._warm = 0, False

    @property
    def is_ready(self) -> bool:
        """Whether the next call is captured or replayed, and so must be on the same tensors as all later ones."""
        return self._warm and not self.refusal

    def check(self) -> None:
        """Starts again if the model has changed."""
        if self._snapshot and not self._snapshot.holds():
            self._forget()
            if self._captures >= MOST_CAPTURES:
                self.refusal = "the model keeps changing"

    def run(self, call: Call, inputs: Sequence[Tensor] = ()) -> Any:
        """The call must not write to `inputs`, nor to the model's tensors."""
        if self.replay:
            return self.replay()
        if self.refusal:
            return call()
        if not self._snapshot:
            return self._watching(call, inputs)
        if not self._warm:
            self._warm = True
            return call()
        self.captured(partial(self.capture, call))
        return self.run(call)

    def captured(self, make: Call) -> Any:
        """What `make` gave when it was first called. None if that failed."""
        try:
            if not self.replay:
                self._captures += 1
                self._pool = torch.cuda.graph_pool_handle() if self.device == "cuda" else None
                self.replay = make()
        except RuntimeError as error:
            self.refuse(f"its capture failed: {str(error).partition(chr(10))[0]}")
        return self.replay

    def capture(self, call: Call) -> Captured:
        def watched() -> Any:
            with as_watched(self.branches):
                return call()

        return capture(watched, self._pool)

    def held_bytes(self) -> int:
        """torch counts a graph's memory only while it is captured."""
        segments = torch.cuda.memory_snapshot() if self._pool else []
        return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(self._pool))

    def _watching(self, call: Call, inputs: Sequence[Tensor]) -> Any:
        snapshot, numbers = Snapshot(self._model), _random_states()
        if has_hooks(self._model, self._trains):
            self._snapshot = snapshot
            self.refuse("it has hooks")
            return call()
        with snapshot.following(), _Watch(self.device, inputs) as watch, watch.asking():
            result = call()
        self._watched += 1
        if not snapshot.holds() or _random_states() != numbers:
            if self._watched == WATCHED_CALLS:
                self.refuse("it changes Python's state")
            return result
        self._snapshot, self.branches = snapshot, watch.branches
        given = {id(each.untyped_storage()) for each in (*inputs, *snapshot.tensors)}
        writable = {id(each.untyped_storage()) for each in self._model.buffers() if self._trains}
        returned = {id(each.untyped_storage()) for each in tensors_in(result) if each.layout is torch.strided}
        flaws = {
            "it takes a tensor's values to Python": watch.needs_values,
            "it uses tensors that are not on the current GPU": watch.elsewhere,
            "it draws random numbers": watch.random and not self._trains,
            "it writes to its inputs or buffers": not (given - writable).isdisjoint(watch.written),
            "it has a checkpoint": watch.saves_otherwise,
            "it returns one of its inputs or weights": not given.isdisjoint(returned),
        }
        if any(flaws.values()):
            self.refuse(next(filter(flaws.get, flaws)))
        return result

    def refuse(self, reason: str) -> None:
        self.refusal, self.replay = reason, None
        log.info("%s runs without a CUDA graph: %s", type(self._model).__name__, reason)


def _random_states() -> tuple[object, ...]:
    _, words, *place = np.random.get_state()
    return random.getstate(), bytes(words), place  # type: ignore[arg-type]


class _Watch(BranchWatch):
    def __init__(self, device: str, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self._device = torch.device(device, torch.cuda.current_device()) if device == "cuda" else torch.device(device)
        self.elsewhere = self.saves_otherwise = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # Attention also gives the seed of its dropout, on the host.
        tensors = tensors_in((args, kwargs, result[0] if isinstance(result, tuple) else result))
        self.elsewhere |= any(each.device != self._device and each.numel() for each in tensors)
        self.saves_otherwise |= context_of(self._device.type).saving is not None
        return result


def may_replay(device: str) -> bool:
    return not torch.is_grad_enabled() and is_unwatched(device)


def is_unwatched(device: str) -> bool:
    if torch.compiler.is_compiling() or is_watched(device):
        return False
    return not (device == "cuda" and torch._C._cuda_isCurrentStreamCapturing())


def layouts_of(tensors: Sequence[Tensor]) -> list[Layout]:
    return [Layout(dtype=dtype_name(x.dtype), shape=x.shape, stride=x.stride()) for x in tensors]


def blank_like(tensor: Tensor) -> Tensor:
    """That any mode may write to."""
    with torch.inference_mode(False):
        return torch.empty_like(tensor, requires_grad=False)


class GraphedForward:
    """For `Forward`. The graph is of the first call whose tensors have these layouts, and serves the calls like it."""

    trains = False

    def __init__(self, matcher: Matcher | SizedMatcher, layouts: Sequence[Layout]) -> None:
        self._matcher, self._layouts, self._lock = matcher, layouts, threading.Lock()
        self._wanted = [(getattr(torch, x.dtype), x.shape, x.stride) for x in layouts if x.shape]
        self._terms: object = None
        self._inputs: list[Tensor] = []
        self._stream: Any = None
        self.graph: Graph | None = None

    def __copy__(self) -> "GraphedForward":
        return type(self)(self._matcher, self._layouts)

    def __call__(self, own: Function, /, *args: Any, **kwargs: Any) -> Any:
        model = getattr(own, "__self__", None)
        if isinstance(model, nn.Module) and self._may_replay() and self._lock.acquire(blocking=False):
            try:
                if served := self._graphed(model, own, *tree_flatten((args, kwargs))):
                    return served[0]
                self._missed()
            finally:
                self._lock.release()
        return self._matcher.call(own, *args, **kwargs)

    def _may_replay(self) -> bool:
        return may_replay(self._matcher.device)

    def _missed(self) -> None:
        """The call is not one that the graph serves."""

    def _graphed(self, model: nn.Module, own: Function, leaves: list[Any], nesting: Any) -> tuple[Any] | None:
        given = [each for each in leaves if type(each) is Tensor and each.layout is torch.strided]
        fits = Counter((x.dtype, x.shape, x.stride()) for x in given if x.dim()) == Counter(self._wanted)
        if not fits or sum(map(is_plain, leaves)) + len(given) != len(leaves):
            return None
        tensors = [*{id(each): each for each in given}.values()]  # labels are often the very input
        places = {id(each): place for place, each in enumerate(tensors)}
        constants = [(Tensor, places[id(x)]) if type(x) is Tensor else (type(x), x) for x in leaves]
        needs = [each.requires_grad for each in (*tensors, *model.parameters())] if self.trains else None
        terms = (nesting, constants, [(x.dtype, x.shape, x.stride(), x.device) for x in tensors], needs)
        if not self.graph:
            self.graph, self._terms, self._inputs = Graph(model, self._matcher.device, self.trains), terms, []
        if terms != self._terms:
            return None
        if self._matcher.device == "cuda" and (stream := torch.cuda.current_stream()) != self._stream:
            stream.wait_stream(self._stream or stream)
            self._stream = stream
        self.graph.check()
        return self._serve(self.graph, model, partial(_called, self._matcher, own, nesting, constants), tensors)

    def _serve(self, graph: Graph, model: nn.Module, call: Function, tensors: list[Tensor]) -> tuple[Any] | None:
        if not graph.is_ready:
            return (graph.run(partial(call, tensors), tensors),)
        if not still_taken(graph.branches, tensors):
            return None
        self._inputs = self._inputs or [*map(blank_like, tensors)]
        inputs = [kept.copy_(given) for kept, given in zip(self._inputs, tensors, strict=True)]
        return (copy.deepcopy(graph.run(partial(call, inputs))),)  # to outlive the next replay


def _called(matcher: Matcher | SizedMatcher, own: Function, nesting: Any, leaves: list[Any], tensors: Any) -> Any:
    args, kwargs = tree_unflatten([tensors[value] if kind is Tensor else value for kind, value in leaves], nesting)
    return matcher.call(own, *args, **kwargs)

"""Replays a model's call as a CUDA graph, once a call has shown that its Python does nothing but launch kernels."""

import copy
import logging
import random
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.reads.check import is_plain
from hotloop.tools.models.matcher import Matcher, is_watched
from hotloop.tools.models.sizes import SizedMatcher
from hotloop.tools.models.snapshot import Snapshot, has_hooks
from hotloop.tools.partition import Function, dtype_name
from hotloop.tools.partition.effects import Watch
from hotloop.tools.replay.recording import Layout

log = logging.getLogger("hotloop")

Call = Callable[[], Any]

DEVICES = ("cuda",)  # that have graphs
WATCHED_CALLS = 3  # the first ones may fill a cache of the model's own
MOST_CAPTURES = 16  # a model that changes before each call is better off without


def capture(call: Call) -> Call:
    """Runs nothing. Each replay writes the same tensors, and returns them."""
    graph, cached = torch.cuda.CUDAGraph(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # its copies of the weights would be freed under the graph
    try:
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a capture that fails would leave its own
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            result = call()
    finally:
        torch.set_autocast_cache_enabled(cached)

    def replay() -> Any:
        graph.replay()
        return result

    return replay


class Graph:
    """A call that is made again and again on the same tensors. The first is watched, the second loads the kernels,
    and the third is captured. Each is made once, so none needs to be undone."""

    def __init__(self, model: nn.Module, device: str) -> None:
        self._model, self._device, self._captures = model, device, 0
        self._forget()

    def _forget(self) -> None:
        self.refusal = "" if self._device in DEVICES else f"the {self._device} has no graphs"
        self.replay: Call | None = None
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
        try:
            self._captures += 1
            self.replay = capture(call)
        except RuntimeError as error:
            self._refuse(f"its capture failed: {str(error).partition(chr(10))[0]}")
        return self.run(call)

    def _watching(self, call: Call, inputs: Sequence[Tensor]) -> Any:
        snapshot, numbers = Snapshot(self._model), random.getstate()
        if has_hooks(self._model):
            self._snapshot = snapshot
            self._refuse("it has hooks")
            return call()
        with snapshot.following(), _Watch(self._device) as watch:
            result = call()
        self._watched += 1
        if not snapshot.holds() or random.getstate() != numbers:
            if self._watched == WATCHED_CALLS:
                self._refuse("it changes Python's state")
            return result
        self._snapshot = snapshot
        given = {id(each.untyped_storage()) for each in (*inputs, *snapshot.tensors)}
        returned = {id(each.untyped_storage()) for each in tensors_in(result) if each.layout is torch.strided}
        flaws = {
            "it takes a tensor's values to Python": watch.needs_values,
            "it uses tensors that are not on the current GPU": watch.elsewhere,
            "it draws random numbers": watch.random,
            "it writes to its inputs or buffers": not given.isdisjoint(watch.written),
            "it returns one of its inputs or weights": not given.isdisjoint(returned),
        }
        if any(flaws.values()):
            self._refuse(next(filter(flaws.get, flaws)))
        return result

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        log.info("%s runs without a CUDA graph: %s", type(self._model).__name__, reason)


class _Watch(Watch):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device, torch.cuda.current_device()) if device == "cuda" else torch.device(device)
        self.elsewhere = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # Attention also gives the seed of its dropout, on the host.
        tensors = tensors_in((args, kwargs, result[0] if isinstance(result, tuple) else result))
        self.elsewhere |= any(each.device != self._device and each.numel() for each in tensors)
        return result


def may_replay(device: str) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_watched(device):
        return False
    return not (device == "cuda" and torch.cuda.is_current_stream_capturing())


def layouts_of(tensors: Sequence[Tensor]) -> list[Layout]:
    return [Layout(dtype=dtype_name(x.dtype), shape=x.shape, stride=x.stride()) for x in tensors]


def blank_like(tensor: Tensor) -> Tensor:
    """That any mode may write to."""
    with torch.inference_mode(False):
        return torch.empty_like(tensor, requires_grad=False)


class GraphedForward:
    """For `Forward`. The graph is of the first call whose tensors have these layouts, and serves the calls like it."""

    def __init__(self, matcher: Matcher | SizedMatcher, layouts: Sequence[Layout]) -> None:
        self._matcher, self._layouts, self._lock = matcher, layouts, threading.Lock()
        self._wanted = [(getattr(torch, x.dtype), x.shape, x.stride, matcher.device) for x in layouts]
        self._terms: object = None
        self._inputs: list[Tensor] = []
        self._stream: Any = None
        self.graph: Graph | None = None

    def __copy__(self) -> "GraphedForward":
        return GraphedForward(self._matcher, self._layouts)

    def __call__(self, own: Function, /, *args: Any, **kwargs: Any) -> Any:
        model = getattr(own, "__self__", None)
        if isinstance(model, nn.Module) and may_replay(self._matcher.device):
            leaves, nesting = tree_flatten((args, kwargs))
            tensors = [each for each in leaves if type(each) is Tensor and each.layout is torch.strided]
            constants = [Tensor if type(each) is Tensor else (type(each), each) for each in leaves]
            fits = [(x.dtype, x.shape, x.stride(), x.device.type) for x in tensors] == self._wanted
            if fits and sum(map(is_plain, leaves)) + len(tensors) == len(leaves) and self._lock.acquire(blocking=False):
                try:
                    terms = (nesting, constants, [each.device for each in tensors])
                    if not self.graph:
                        self.graph, self._terms = Graph(model, self._matcher.device), terms
                        self._inputs = [*map(blank_like, tensors)]
                    if terms == self._terms:
                        self.graph.check()
                        if self.graph.is_ready:
                            return self._replayed(self.graph, own, leaves, nesting)
                        return self.graph.run(partial(self._matcher.call, own, *args, **kwargs), tensors)
                finally:
                    self._lock.release()
        return self._matcher.call(own, *args, **kwargs)

    def _replayed(self, graph: Graph, own: Function, leaves: Sequence[Any], nesting: Any) -> Any:
        if self._matcher.device == "cuda" and (stream := torch.cuda.current_stream()) != self._stream:
            stream.wait_stream(self._stream or stream)
            self._stream = stream
        places = iter(self._inputs)
        args, kwargs = tree_unflatten([next(places).copy_(x) if type(x) is Tensor else x for x in leaves], nesting)
        return copy.deepcopy(graph.run(partial(self._matcher.call, own, *args, **kwargs)))  # to outlive the next replay

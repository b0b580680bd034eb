"""torch.compile(model, backend="hotloop"): kernels from memory or from a search, and Inductor for the rest."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from hotloop.agents.models.recall import PieceKernels
from hotloop.agents.search.options import AS_IT_RUNS, Options
from hotloop.settings import load_settings
from hotloop.tasks import TaskError
from hotloop.tools.models.applied import scratch
from hotloop.tools.partition import dynamo
from hotloop.tools.partition.cuts import MOST_NODES
from hotloop.tools.partition.graphs import Piece, forward_of
from hotloop.tools.replay.hooks import import_text

log = logging.getLogger("hotloop")


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are hotloop's settings, and "search": True to look for the kernels that memory lacks."""
    flags = dict(options or {})
    asked = flags.get("search", False)
    flags["search"] = asked if isinstance(asked, str) else None
    settings = load_settings(lambda name: f"options[{name!r}]", **flags)
    settings = settings.model_copy(update={"dtype": None, "mode": None, "frozen_weights": False, **AS_IT_RUNS})
    device: Any = "cuda" if any(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs) else "cpu"
    dynamo.annotate(graph, inputs, device)
    with torch._guards.tracing(None):  # our own exports must not join the trace that Dynamo is in the middle of
        found, sources = _kernels(graph, inputs, settings, device, bool(asked))
        replaced, total = sum(len(piece.nodes) for piece, _ in found), len(dynamo.operations(graph))
        log.info("%d kernels stand in for %d of the graph's %d nodes", len(found), replaced, total)
        drop_ins, pieces = {}, {piece.key: piece for piece, _ in found}
        for piece, effects in found:
            model = import_text(sources[piece.key], scratch()).ModelNew
            drop_ins[piece.key] = model.from_module(effects.computing(forward_of(piece.source)))
        if len(found) == 1 and replaced == total:
            piece, effects = found[0]
            return dynamo.in_place_of(graph, piece, effects.around(drop_ins[piece.key]))
        with torch._C._DisableAutocast():
            ops = {key: dynamo.as_ops(piece, drop_ins[key]) for key, piece in pieces.items()}
    dynamo.splice(graph, found, ops)
    return torch._TorchCompileInductorWrapper(mode, None, None)(graph, inputs)


def _kernels(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: Options, device: Any, may_search: bool
) -> tuple[list[dynamo.Found], dict[str, str]]:
    """A call of a module keeps the kernel that memory has for it. The rest is cut into regions, as a whole model is."""
    sources: dict[str, str | None] = {}
    jobs: dict[str, Callable[..., str | None]] = {}  # these need a piece's values

    def wanted(piece: Piece, searches: bool = False) -> bool:
        if piece.device != device:
            return False
        if piece.key not in sources:
            with torch._C._DisableAutocast():
                sources[piece.key] = kernels.recall(piece)
                if not sources[piece.key] and len(piece.nodes) <= MOST_NODES and (row := kernels.relative(piece)):
                    jobs[piece.key] = functools.partial(kernels.adopt, piece, row)
                    tried.add(piece.key)
        if searches and not (sources[piece.key] or piece.key in tried or kernels.has_judged(piece)):
            jobs[piece.key] = functools.partial(kernels.search, piece)
            tried.add(piece.key)
        return bool(sources[piece.key]) or piece.key in jobs

    def settled(find: Callable[[], Iterable[dynamo.Found]]) -> list[dynamo.Found]:
        while True:  # a piece that gets no kernel makes way for its parts
            found = list(find())
            if not (waiting := {piece.key: piece for piece, _ in found if piece.key in jobs}):
                return found
            for key, values in dynamo.values_of(graph, inputs, list(waiting.values())).items():
                try:
                    with torch._C._DisableAutocast():
                        sources[key] = jobs.pop(key)(values)
                except TaskError as error:
                    message = f"hotloop leaves part of this graph to Inductor: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)

    tried: set[str] = set()
    with PieceKernels(settings, device) as kernels:
        if not (may_search or kernels.has_winners):
            return [], {}
        found = settled(lambda: dynamo.module_calls(graph, wanted))
        taken = [piece for piece, _ in found]
        found += settled(lambda: dynamo.regions(graph, taken, functools.partial(wanted, searches=may_search)))
    return found, {key: source for key, source in sources.items() if source}

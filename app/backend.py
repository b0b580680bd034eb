"""torch.compile(model, backend="hotloop"): kernels from memory or from a search, and Inductor for the rest."""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from hotloop.agents.models.recall import PieceKernels
from hotloop.agents.search.options import AS_IT_RUNS, Options
from hotloop.settings import load_settings
from hotloop.tasks import TaskError
from hotloop.tools.models.applied import scratch
from hotloop.tools.partition import graphs, pieces
from hotloop.tools.partition.graphs import Piece
from hotloop.tools.replay.hooks import import_text

MOST_NODES = 64  # of a piece to search for. A larger one is taken apart by its submodules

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
    with torch._guards.tracing(None):  # our own exports must not join the trace that Dynamo is in the middle of
        found, sources = _kernels(graph, inputs, settings, device, bool(asked))
    kernels = {}
    for piece, effects in found:
        model = import_text(sources[piece.key], scratch()).ModelNew
        kernels[piece.key] = model.from_module(effects.computing(graphs.forward_of(piece.source)))
    replaced, total = sum(len(piece.nodes) for piece, _ in found), len(graphs.operations(graph))
    log.info("%d kernels stand in for %d of the graph's %d nodes", len(found), replaced, total)
    if len(found) == 1 and graphs.is_whole(graph, found[0][0]):
        piece, effects = found[0]
        return graphs.in_place_of(graph, piece, effects.around(kernels[piece.key]))
    pieces.splice(graph, found, kernels)
    return torch._TorchCompileInductorWrapper(mode, None, None)(graph, inputs)


def _kernels(
    graph: fx.GraphModule, inputs: Sequence[Any], settings: Options, device: Any, may_search: bool
) -> tuple[list[Any], dict[str, str]]:
    sources: dict[str, str | None] = {}
    jobs: dict[str, Callable[..., str | None]] = {}  # these need a piece's values

    def wanted(piece: Piece) -> bool:
        if piece.key not in sources and piece.device == device:
            sources[piece.key] = kernels.recall(piece)
            if not sources[piece.key] and len(piece.nodes) <= MOST_NODES:
                if row := kernels.relative(piece):
                    jobs[piece.key] = functools.partial(kernels.adopt, piece, row)
                elif may_search and not kernels.has_judged(piece):
                    jobs[piece.key] = functools.partial(kernels.search, piece)
        return bool(sources.get(piece.key)) or piece.key in jobs

    with PieceKernels(settings, device) as kernels:
        if not (may_search or kernels.has_winners):
            return [], {}
        while True:  # a piece that gets no kernel makes way for its parts
            found = list(pieces.outermost(graph, wanted))
            if not (waiting := {piece.key: piece for piece, _ in found if piece.key in jobs}):
                break
            for key, values in pieces.values_of(graph, inputs, list(waiting.values())).items():
                try:
                    sources[key] = jobs[key](values)
                except TaskError as error:
                    warnings.warn(
                        f"hotloop leaves part of this graph to Inductor: {error}", RuntimeWarning, stacklevel=1
                    )
                del jobs[key]
    return found, {key: source for key, source in sources.items() if source}

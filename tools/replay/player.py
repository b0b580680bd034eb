"""Inside the program's process: runs a winner wherever a graph or a launch is the very one that it was judged for."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from hotloop.sandbox.environment import cache_environment
from hotloop.tools.partition import Function, Unfit
from hotloop.tools.replay import launches
from hotloop.tools.replay.bundle import bundle
from hotloop.tools.replay.hooks import import_text
from hotloop.tools.replay.launches import TritonCall
from hotloop.tools.replay.recording import Spot, Winner


class Player:
    """Kernels are imported from files in `scratch`. A winner that runs leaves a file there, named by its key."""

    def __init__(self, spots: Sequence[Spot], winners: Mapping[str, Winner], scratch: Path) -> None:
        self._winners, self._scratch = winners, scratch
        self._entries = {spot.launch.entry for spot in spots if spot.launch}
        self._regions: dict[str, Function] = {}
        self._launches: dict[Any, tuple[Any, Winner] | None] = {}
        self._replacements: set[Any] = set()

    def region(self, graph: fx.GraphModule) -> Function:
        from hotloop.tools.partition.graphs import in_place_of, piece_of

        with suppress(Unfit):
            piece = piece_of(graph)
            if piece.key in self._winners:
                if piece.key not in self._regions:
                    self._regions[piece.key] = self._load_region(piece.key, piece.source, piece.examples)
                return in_place_of(graph, piece, self._regions[piece.key])
        return graph.forward

    def watch_launches(self) -> None:
        launches.intercept(self._launch)

    def _load_region(self, key: str, source: str, examples: Sequence[Tensor]) -> Function:
        from hotloop.tools.partition.effects import Effects
        from hotloop.tools.partition.graphs import forward_of

        forward, winner = forward_of(source), self._winners[key]
        effects = Effects.of(forward, examples)
        if winner.origin == "inductor":  # remix has compiled it already
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_environment()["TORCHINDUCTOR_CACHE_DIR"]
        model = import_text(winner.kernel, self._scratch).ModelNew.from_module(effects.computing(forward))
        (self._scratch / key).touch()
        return effects.around(model)

    def _launch(self, launch: Function, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Any:
        if kernel.fn.__name__ not in self._entries or kernel.fn in self._replacements:
            return launch()
        call = TritonCall.bind(kernel, args, kwargs, grid)
        if (seen := (kernel.fn, call.facts)) not in self._launches:
            self._launches[seen] = self._load_launch(call)
        if (found := self._launches[seen]) is None:
            return launch()
        replacement, winner = found
        return replacement.run(grid=winner.grid, warmup=False, **(call.arguments | call.options | winner.overrides))

    def _load_launch(self, call: TritonCall) -> tuple[Any, Winner] | None:
        try:
            key = call.key(bundle(call.kernel)[0])
        except Unfit:
            return None
        if key not in self._winners:
            return None
        winner = self._winners[key]
        replacement = getattr(import_text(winner.kernel, self._scratch), call.kernel.fn.__name__)
        self._replacements.add(replacement.fn)
        (self._scratch / key).touch()
        return replacement, winner

"""Inside the program's process: runs a winner wherever a region or a launch is the very one that it was judged for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from hotloop.tools.models.applied import kernel_of
from hotloop.tools.models.patterns import storage_of
from hotloop.tools.partition import Function, Unfit
from hotloop.tools.replay import launches
from hotloop.tools.replay.bundle import bundle
from hotloop.tools.replay.hooks import import_text
from hotloop.tools.replay.launches import TritonCall
from hotloop.tools.replay.recording import Layout, Region, Spot, View, Winner
from hotloop.tools.replay.shortcuts import NotedMatcher, Shortcut


class Player:
    """Kernels are imported from files in `scratch`. A winner that runs leaves a file there, named by its key."""

    def __init__(self, spots: Sequence[Spot], winners: Mapping[str, Winner], scratch: Path) -> None:
        self._winners, self._scratch = winners, scratch
        self._entries = {spot.launch.entry for spot in spots if spot.launch}
        self._matchers: dict[str, NotedMatcher] = {}
        for device in {spot.device for spot in spots}:
            regions = [_region(spot, winners[spot.key]) for spot in spots if spot.device == device and not spot.launch]
            self._matchers[device] = NotedMatcher(regions, device, self._load_region)
        self._launches: dict[Any, tuple[Any, Winner] | None] = {}
        self._replacements: set[Any] = set()

    def shortcut(self, function: Function, device: str) -> Function:
        return Shortcut(function, self._matchers[device])

    def watch_launches(self) -> None:
        launches.intercept(self._launch)

    def _load_region(self, region: Region) -> Function:
        kernel = kernel_of(region)
        (self._scratch / region.key).touch()

        def new_tensors(*inputs: Tensor) -> list[Tensor]:  # an older recording's region also returns views of inputs
            given = set(map(storage_of, inputs))
            return [each for each in kernel(*inputs) if storage_of(each) not in given]

        return new_tensors if region.winner and region.winner.origin == "inductor" else kernel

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


def _region(spot: Spot, winner: Winner) -> Region:
    views = (view for view in spot.instances[0].arguments.values() if isinstance(view, View))
    layouts = [Layout(dtype=view.dtype, shape=view.shape, stride=view.stride) for view in views]
    terms = spot.model_dump(include={"key", "source", "gradients", "autocast", "written", "random"})
    return Region(name=spot.name, inputs=layouts, winner=winner, **terms)

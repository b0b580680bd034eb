"""Finds the regions of a program's functions as a whole model's are found: a tape of one call is cut, and a Matcher
then sees where later calls repeat the pieces. So `replay` will find whatever is counted here."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hotloop.tools.models.matcher import Declined, Matcher, is_watched
from hotloop.tools.models.patterns import Step
from hotloop.tools.models.survey import region_and_spot
from hotloop.tools.partition import Function, Unfit, cuts, tape
from hotloop.tools.partition.calls import SAVED_AS_IT_IS, Context, context_of
from hotloop.tools.partition.graphs import Piece, forward_of
from hotloop.tools.replay.recording import FunctionSite, Region, Spot
from hotloop.tools.replay.region_finder import RegionFinder

MOST_TAPES, MOST_REGIONS = 32, 256  # of one function


class _Counting(Matcher):
    def __init__(self, regions: Sequence[Region], device: str, load: Callable[[Region], Function], finder: Any) -> None:
        super().__init__(regions, device, load)
        self._finder = finder

    def tree(self, context: Context) -> Step:
        with self._finder.aside():  # its runs on zeros are not the program's
            return super().tree(context)


@dataclass
class _Function:
    site: FunctionSite
    device: str
    regions: dict[str, Region] = field(default_factory=dict)
    matcher: Matcher | None = None
    expected: dict[Hashable, int] = field(default_factory=dict)  # how many regions a kind of call runs
    fewest: dict[Hashable, int] = field(default_factory=dict)  # that one ran, if that was fewer
    tapes: int = 0
    inner: set[FunctionSite] = field(default_factory=set)  # watched functions that it calls
    taken_in: bool = False
    stands_alone: bool = False  # it was called from elsewhere too


class RegionCounter:
    """`run(spot, site, forward, inputs)` makes a region's call. `leave(site)` is told when a function has been taken
    in by a caller, whose regions then stand for its own."""

    def __init__(self, finder: RegionFinder, run: Function, leave: Callable[[FunctionSite], None]) -> None:
        self._finder, self._run, self._leave = finder, run, leave
        self._functions: dict[FunctionSite, _Function] = {}
        self._spots: dict[str, Spot] = {}
        self._running: _Function | None = None

    def watched(self, site: FunctionSite, device: str, function: Function) -> Function:
        own = self._functions.setdefault(site, _Function(site, device))

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._finder.is_in_program():
                return function(*args, **kwargs)
            if self._running:
                self._running.inner.add(site)
                return function(*args, **kwargs)
            if self._finder.paused or is_watched(device, dispatch_modes=1):
                return function(*args, **kwargs)
            self._finder.note(0)
            self._running, own.stands_alone = own, own.stands_alone or own.taken_in
            try:
                return self._call(own, partial(function, *args, **kwargs), _kind_of_call(device, args, kwargs))
            finally:
                self._running = None

        return call

    def _call(self, own: _Function, call: Callable[[], Any], kind: Hashable) -> Any:
        if kind not in own.expected and own.tapes < MOST_TAPES:
            with self._finder.aside():
                return self._taped(own, call, kind)
        if not own.matcher:
            return call()
        before = own.matcher.calls.total()
        result = own.matcher.follow(call)
        ran = own.matcher.calls.total() - before
        if ran < own.expected.get(kind, 0):  # it took another path, which the next call may show
            del own.expected[kind]
            own.fewest[kind] = ran
        for inner in (self._functions[site] for site in own.inner if ran):
            if not (inner is own or inner.taken_in or inner.stands_alone):
                inner.taken_in = True
                self._leave(inner.site)
        return result

    def _taped(self, own: _Function, call: Callable[[], Any], kind: Hashable) -> Any:
        own.tapes += 1
        results: list[Any] = []
        pieces: list[Piece] = []
        try:
            saving = context_of(own.device).saving or SAVED_AS_IT_IS
            pieces = cuts.partition(tape.record(lambda: results.append(call()), own.device, saving)).pieces
        except Exception:  # once the call has returned, no failure of ours may end the program
            if not results:
                raise
        known = len(own.regions)
        for piece in {piece.key: piece for piece in reversed(pieces) if piece.key not in own.regions}.values():
            with suppress(Unfit):
                if len(own.regions) < MOST_REGIONS:
                    own.regions[piece.key], spot = region_and_spot(piece, own.site)
                    spot.label, spot.sites = _label(piece) * (len(pieces) > 1), []
                    self._spots.setdefault(piece.key, spot)
        own.expected[kind] = own.fewest.get(kind, sum(piece.key in own.regions for piece in pieces))
        if len(own.regions) > known:
            own.matcher = _Counting([*own.regions.values()], own.device, partial(self._load, own.site), self._finder)
        return results.pop()

    def _load(self, site: FunctionSite, region: Region) -> Function:
        spot, forward = self._spots[region.key], forward_of(region.source)

        def run(*inputs: Tensor) -> Any:
            if torch._C._are_functorch_transforms_active():
                raise Declined("it is inside a transform")
            return self._run(spot, site, forward, inputs)

        return run


def _label(piece: Piece) -> str:
    name, path, line = next(filter(cuts.is_heavy, piece.nodes), piece.nodes[0]).meta["site"]
    return f"{name} ({os.path.basename(path)}:{line})"


def _kind_of_call(device: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """Calls of one kind probably run the same ops. Numbers are left out, as a step's count would make each a kind."""

    def kind(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return type(value), value.training, *map(kind, value.parameters())
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
            return value.shape, value.stride(), value.dtype, value.requires_grad
        return value if value is None or type(value) is bool else type(value)

    return context_of(device)[:2], *map(kind, tree_leaves((args, kwargs)))

"""Makes a recording of one call of a model: its distinct regions, with the inputs and the time of each."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotloop.tasks.errors import blame
from hotloop.tools.judge.timing import clock
from hotloop.tools.models import formulas
from hotloop.tools.models.example import Example
from hotloop.tools.models.matcher import Matcher
from hotloop.tools.models.naming import call_name, region_name
from hotloop.tools.models.ranges import sizes_name
from hotloop.tools.models.sizes import Sizes, regions_at
from hotloop.tools.partition import Function, Unfit, cuts, digest_of, dtype_name, tape
from hotloop.tools.partition.calls import NOTHING_SAVED, SAVED_AS_IT_IS
from hotloop.tools.partition.effects import effects_of
from hotloop.tools.partition.graphs import Piece, example, forward_of
from hotloop.tools.partition.work import Work, work_of
from hotloop.tools.replay import recording as files
from hotloop.tools.replay.recording import FunctionSite, Instance, Layout, Recording, Region, Rest, Spot
from hotloop.tools.replay.storages import Storages, in_words

TIMINGS, HEAD_STARTS = 3, 4  # eager takes the host some milliseconds for a region and its backward


@dataclass
class Survey:
    recording: Recording
    regions: dict[str, Region]  # by key
    works: dict[str, Work]
    variants: list[Example]  # of the call, which have regions of their own


def survey(call: Example, folder: Path, cut: cuts.Cut | None = None) -> Survey:
    folder.mkdir(exist_ok=True)
    found = _survey(call, folder, cut, {})
    for variant in call.variants():
        with suppress(TypeError):  # the model takes no such keyword
            other = _survey(variant, folder, cut, found.regions)
            if new := [spot for spot in other.recording.spots if spot.key not in found.regions and spot.calls]:
                found.recording.spots += new
                found.regions |= {spot.key: other.regions[spot.key] for spot in new}
                found.works |= other.works
                found.variants.append(variant)
    files.save(folder, found.recording)
    return found


def _survey(call: Example, folder: Path, cut: cuts.Cut | None, known: Container[str]) -> Survey:
    partition, regions, spots = _partition(call, cut), {}, {}
    paths = {id(module): path for path, module in call.model.named_modules()}
    unfit = [(_site(node, call_name(node, paths)), why) for node, why in partition.unfit]
    if call.bucket:
        for region, spot in _varying_regions(call, partition, paths, unfit):
            regions[region.key], spots[region.key] = region, spot
    is_example = not call.bucket or call.bucket.has_example  # what cannot vary still serves that
    for piece in {piece.key: piece for piece in reversed(partition.pieces) if is_example}.values():
        site = _site_of(piece, partition.pieces, paths)
        try:
            regions[piece.key], spots[piece.key] = region_and_spot(piece, site)
        except Unfit as why:
            unfit += [(site, str(why))] * any(map(cuts.is_heavy, piece.nodes))

    # The same mechanism that will run the kernels finds the regions now, so what it cannot find is not searched.
    works: dict[str, Work] = {}

    def load(region: Region) -> Function:
        return forward_of(region.source) if region.key in known else _noting(region, spots[region.key], folder, works)

    matcher = Matcher([*regions.values()], call.device, load)
    with call.fresh() as (args, kwargs), torch.autograd.graph.saved_tensors_hooks(*NOTHING_SAVED):
        call.forward(call.under(matcher), args, kwargs)
    if call.bucket:  # a region that varies comes first, and takes the calls of its twin that does not
        spots = {key: spot for key, spot in spots.items() if matcher.calls[key]}
    for key, spot in spots.items():
        spot.calls, spot.seconds = matcher.calls[key], spot.seconds * matcher.calls[key]
        spot.unfit = "" if spot.calls else "a longer region takes its calls, or a second call of the model made others"
    rest = [Rest(site=site, why=why) for site, why in dict.fromkeys(unfit)]
    return Survey(Recording(command=[], spots=[*reversed(spots.values())], rest=rest), regions, works, [])


def _partition(call: Example, cut: cuts.Cut | None = None) -> cuts.Partition:
    with call.fresh() as (args, kwargs):
        graph = tape.record(partial(call.forward, call.under(), args, kwargs), call.device)
    if call.bucket:
        cuts.leave_out_caches(graph)
    return cuts.partition(graph, cut)


def _varying_regions(
    call: Example, own: cuts.Partition, paths: dict[int, str], unfit: list[tuple[FunctionSite, str]]
) -> list[tuple[Region, Spot]]:
    """Each is as it is at the call's own sizes, and its spot is a task for the whole bucket. The last comes first."""
    assert call.bucket
    bucket, found = call.bucket, []

    def pieces_at(sizes: Sizes) -> list[Piece]:
        with blame(f"{call.name}: the example call at {sizes_name(sizes)}"):
            return (own if sizes == bucket.sizes else _partition(call.at(sizes))).pieces

    points = formulas.nearby_sizes(bucket)
    pieces = [*map(pieces_at, points)]
    for piece, varying in formulas.generalised(bucket, points, pieces):
        try:
            region, spot = region_and_spot(piece, _site_of(piece, pieces[0], paths))
        except Unfit:
            continue
        if isinstance(varying, Unfit):
            unfit.append((spot.sites[0], f"at other sizes than the example's it runs its own ops, since {varying}"))
            continue
        dims, key = formulas.task_dims(varying, bucket), digest_of(piece.key, varying, bucket.ranges)
        terms = {"source": formulas.task_source(varying, dims), "probes": formulas.task_probes(varying, bucket)}
        for each in regions_at([region.model_copy(update={"key": key, "varying": varying})], bucket.sizes):
            found.append(
                (each, spot.model_copy(update={"key": key, "dims": dims, "inputs": formulas.in_words(each), **terms}))
            )
    return found[::-1]


def region_and_spot(piece: Piece, site: FunctionSite) -> tuple[Region, Spot]:
    region = _region(piece, site.name)
    terms = region.model_dump(include={"key", "source", "gradients", "autocast", "written", "random"})
    return region, Spot(sites=[site], inputs=in_words(piece.examples), device=piece.device, **terms)


def _site_of(piece: Piece, pieces: Sequence[Piece], paths: dict[int, str]) -> FunctionSite:
    name = region_name([each.nodes for each in pieces if each.key == piece.key], paths)
    return _site(next(filter(cuts.is_heavy, piece.nodes), piece.nodes[0]), name)


def _site(node: torch.fx.Node, name: str) -> FunctionSite:
    _, path, line = node.meta["site"]
    return FunctionSite(name=name, path=path, line=line)


def _region(piece: Piece, name: str) -> Region:
    effects = effects_of(piece)
    layouts = [
        Layout(dtype=dtype_name(x.dtype), shape=x.shape, stride=x.stride(), weight=node.meta.get("weight", False))
        for node, x in zip(piece.inputs, map(example, piece.inputs), strict=True)
    ]
    terms = {"gradients": piece.gradients, "autocast": piece.autocast, "written": effects.written}
    return Region.model_validate(
        {"key": piece.key, "name": name, "source": piece.source, "inputs": layouts, "random": effects.random, **terms}
    )


def _noting(region: Region, spot: Spot, folder: Path, works: dict[str, Work]) -> Function:
    forward = forward_of(region.source)

    def run(*inputs: Tensor) -> Any:
        if not spot.instances:
            storages = Storages()
            given = formulas.task_inputs(region.varying, spot.dims, inputs) if region.varying else inputs
            views: dict[str, Any] = {f"x{place}": storages.view(each) for place, each in enumerate(given)}
            digests = storages.save(folder)
            spot.instances.append(Instance(call=1, arguments=views, results=None, before=digests, after=digests))
            spot.seconds, works[spot.key] = _timed(region, forward, inputs)
        return forward(*inputs)

    return run


def _timed(region: Region, forward: Function, inputs: Sequence[Tensor]) -> tuple[float, Work]:
    """The seconds of one call with its backward, alone, and what it could take."""
    copies = [x.detach().clone() if place in region.written else x.detach() for place, x in enumerate(inputs)]
    trained, device = [copies[place].requires_grad_() for place in region.gradients], inputs[0].device

    def step() -> None:
        if outputs := [each for each in forward(*copies) if each.requires_grad]:
            torch.autograd.grad(outputs, trained, [each.detach() for each in outputs], allow_unused=True)

    forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with forked, torch.autograd.graph.saved_tensors_hooks(*SAVED_AS_IT_IS):
        work = work_of(forward, copies, region.gradients, region.autocast)  # which also warms up
        return min(clock.time_call(step, device.type, False, HEAD_STARTS).us for _ in range(TIMINGS)) / 1e6, work

"""Judges a model with its kernels in place. Each is certified alone, and this asks whether their errors add up.

The truth is the model with those regions in float64, and the noise is how far the model with their own ops is from
that. All three draw the same masks. So the model needs no copy in float64, for which a device would have no room.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hotloop.tasks import masks
from hotloop.tools.judge.accuracy.float64 import Float64, widen
from hotloop.tools.judge.accuracy.rule import FLOORS, MIN_SLICE, NOISE_FACTOR, errors
from hotloop.tools.judge.results import Precision
from hotloop.tools.models.applied import kernel_of
from hotloop.tools.models.example import Example
from hotloop.tools.models.matcher import Matcher
from hotloop.tools.models.ranges import sizes_name
from hotloop.tools.models.sizes import regions_at
from hotloop.tools.partition import Function
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.replay.recording import Region

Load = Callable[[Region], Function]
Results = Mapping[str, Tensor]


def sound_regions(
    call: Example, regions: Sequence[Region], precision: Precision, load: Load = kernel_of
) -> tuple[list[Region], dict[str, str]]:
    """Those that may stay, and by key why each of the others is given back. With a range, at a second size too."""
    kept, given_back = _sound_at_one_size(call, regions, precision, load)
    if call.bucket:
        sizes = call.bucket.second()
        _, more = _sound_at_one_size(call.at(sizes), regions_at(kept, sizes), precision, load)
        given_back |= {key: f"at {sizes_name(sizes)}, {reason}" for key, reason in more.items()}
    return [region for region in kept if region.key not in given_back], given_back


def _sound_at_one_size(
    call: Example, regions: Sequence[Region], precision: Precision, load: Load
) -> tuple[list[Region], dict[str, str]]:
    """The worst alone goes first."""
    if not regions:
        return [], {}
    kernels: dict[str, Function] = {}
    truth = call.results(Matcher(regions, call.device, partial(reference, exact=True)))
    noise = _errors(call.results(Matcher(regions, call.device, reference)), truth)
    narrow = call.autocast or any(each.dtype in ("bfloat16", "float16") for one in regions for each in one.inputs)
    floor = FLOORS["half" if narrow else precision]
    allowed = {name: max(NOISE_FACTOR * noise[name], floor * size) for name, size in _sizes(truth).items()}

    @cache
    def excess(keys: frozenset[str]) -> tuple[float, str]:
        def chosen(region: Region) -> Function:
            if region.key not in keys:
                return reference(region)
            return kernels.get(region.key) or kernels.setdefault(region.key, load(region))

        try:
            found = _errors(call.results(Matcher(regions, call.device, chosen)), truth)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever the model or a kernel raises, the model's own ops did not
            return math.inf, f"the model fails with it: {str(error).partition(chr(10))[0]}"
        ratio, name = max((error and error / (allowed[name] or math.ulp(0)), name) for name, error in found.items())
        return ratio, f"in the whole model, {name} errs by {found[name]:.2g}, where {allowed[name]:.2g} is allowed"

    kept, given_back = {region.key: region for region in regions}, {}
    while kept and (verdict := excess(frozenset(kept)))[0] > 1:
        worst = max(kept, key=lambda key: excess(frozenset([key])))
        given_back[kept.pop(worst).key] = verdict[1]
    return [*kept.values()], given_back


def _pooled(rms: Mapping[str, float], like: Results) -> dict[str, float]:
    """The error of a few elements is one draw, which no other draw bounds. So small gradients count as one."""
    small = [name for name, each in like.items() if each.numel() < MIN_SLICE and name.startswith("the gradient")]
    found = {name: value for name, value in rms.items() if name not in small}
    return found | ({"a small gradient": math.hypot(*(rms[name] for name in small))} if small else {})


def _sizes(truth: Results) -> dict[str, float]:
    return _pooled({name: _rms(each, None) for name, each in truth.items()}, truth)


def _errors(found: Results, truth: Results) -> dict[str, float]:
    return _pooled({name: _rms(found.get(name), each) for name, each in truth.items()}, truth)


def _rms(actual: Tensor | None, truth: Tensor | None) -> float:
    """Integers, such as a choice of tokens, may differ at a near tie. The floats that they come from are checked."""
    if actual is None or (truth is not None and (actual.shape, actual.dtype) != (truth.shape, truth.dtype)):
        return math.inf
    if not (actual.is_floating_point() and actual.numel()):
        return 0.0
    found = errors(actual.to_dense(), None if truth is None else truth.to_dense())
    return math.inf if found.mismatches and truth is not None else found.total_rms


def reference(region: Region, exact: bool = False) -> Function:
    forward = forward_of(region.source)

    def run(*inputs: Tensor) -> Any:
        seed = int(masks.draw_seed(inputs[0].device)) if region.random else None
        masked = masks.with_masks(forward, seed, fused=inputs[0].is_cuda)
        if not exact or (region.written and region.gradients):
            return masked(*inputs)
        before = [x.clone() if place in region.written else x for place, x in enumerate(inputs)]
        with torch.no_grad():
            like = masked(*inputs)
        return _InFloat64.apply(masks.with_masks(forward, seed), like, *before)

    return run


class _InFloat64(torch.autograd.Function):
    """Saves only the inputs, and runs the region again in the backward."""

    @staticmethod
    def forward(ctx: Any, function: Function, like: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        exact = _widely(function, [*map(widen, inputs)])
        outputs = tuple(each.new_empty_strided(each.shape, each.stride()) for each in like)
        for output, value in zip(outputs, exact, strict=True):
            once = tuple(slice(0, 1) if step == 0 else slice(None) for step in output.stride())
            output[once] = value[once]
        ctx.mark_non_differentiable(*(each for each in outputs if not each.is_floating_point()))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[2:]
        inputs = [widen(x.detach()).requires_grad_(need) for x, need in zip(ctx.saved_tensors, needed, strict=True)]
        with torch.enable_grad():
            pairs = [
                pair for pair in zip(_widely(ctx.function, inputs), cotangents, strict=True) if pair[0].requires_grad
            ]
            outputs, given = [pair[0] for pair in pairs], [widen(pair[1]) for pair in pairs]
            trained = [each for each in inputs if each.requires_grad]
            found = iter(torch.autograd.grad(outputs, trained, given, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needed)


def _widely(function: Function, inputs: Sequence[Tensor]) -> Any:
    with torch._C._DisableAutocast(), Float64():
        return function(*inputs)

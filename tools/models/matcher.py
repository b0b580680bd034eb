"""Runs a model's own Python, and a kernel wherever its calls of torch spell out a region."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import CellType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack

from hotloop.tasks.arguments import tensors_in
from hotloop.tools.models.holding import NOT_NEXT, Held, Run, answer, protect, settle
from hotloop.tools.models.patterns import Pattern, Step, learn
from hotloop.tools.partition import Function
from hotloop.tools.partition.calls import QUERIES, AutogradFunction, CallMode, Context, context_of, settings_of
from hotloop.tools.partition.effects import laid_out
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.replay.recording import Region

log = logging.getLogger("hotloop")


class Declined(Exception):
    """A kernel was not verified for this call, and has done nothing."""


class Matcher:
    """`load` gives what runs in a region's place, when that is first needed."""

    def __init__(self, regions: Sequence[Region], device: str, load: Callable[[Region], Function]) -> None:
        self.regions, self.device, self._load = regions, device, load
        self.calls: Counter[str] = Counter()  # how often each region's kernel has run
        self._kernels: dict[str, Function] = {}
        self._trees: dict[Any, Step] = {}

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.regions or is_watched(self.device):
            return function(*args, **kwargs)
        return self.follow(function, *args, **kwargs)

    def follow(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        mode = _Matching(self)
        try:
            with mode:
                return function(*args, **kwargs)
        finally:
            mode.finish()
            settle([each() for each in mode.left])

    def tree(self, context: Context) -> Step:
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if self.device == "cuda" else "cpu")
        terms = (context.gradients, context.autocast, device, torch.get_default_dtype())
        if terms not in self._trees:
            root = Step()
            with context._replace(inference=False).restored(self.device):
                for region in self.regions:
                    if (region.autocast and getattr(torch, region.autocast)) == context.autocast:
                        self._learn(root, region, device)
            self._trees[terms] = root
        return self._trees[terms]

    def _learn(self, root: Step, region: Region, device: torch.device) -> None:
        cached = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            learn(root, region, forward_of(region.source), device)
        except RuntimeError as error:  # as for an integer divisor of zero, or a device with no memory to spare
            log.warning("the region in %s keeps its own code: %s", region.name, error)
        finally:
            torch.set_autocast_cache_enabled(cached)

    def run_kernel(self, pattern: Pattern, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        key = pattern.region.key
        if key not in self._kernels:
            self._kernels[key] = self._load(pattern.region)
        try:
            outputs = self._kernels[key](*inputs)
        except Declined as declined:
            log.debug("the region in %s runs its own code: %s", pattern.region.name, declined)
            return None
        self.calls[key] += 1
        # A region that only writes gives a tensor more, for the judge's sake.
        return [laid_out(y, made.shape, made.stride) for y, made in zip(outputs, pattern.outputs, strict=False)]


def is_watched(device: str, dispatch_modes: int = 0) -> bool:
    """By a tracer, a transform or a counter, which should see the model's own ops. Or by the Matcher of a parent."""
    modes = _get_current_function_mode_stack()
    return bool(
        any(type(mode).__name__ != "DeviceContext" or mode.device.type != device for mode in modes)
        or torch._C._len_torch_dispatch_stack() > dispatch_modes
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (device == "cuda" and not torch.cuda.is_initialized())
    )


class _Matching(CallMode):
    def __init__(self, matcher: Matcher) -> None:
        super().__init__()
        self.left: list[Any] = []
        self._matcher, self._device = matcher, matcher.device
        self._run: Run | None = None
        self._context: Any = None
        self._root, self._dispatch_modes = Step(), torch._C._len_torch_dispatch_stack()
        self._saving = {context_of(self._device).saving}  # hooks under which a backward sees what this call saved

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        if func in QUERIES:
            return answer(func, args, kwargs) if args and type(args[0]) is Held else func(*args, **kwargs)
        if settings_of(self._device) != self._context:
            context = context_of(self._device)
            self.finish()
            self._context, self._root = context, self._tree(context)
        if run := self._run:
            if not run.finished and (result := run.take(func, args, kwargs)) is not NOT_NEXT:
                if run.finished:
                    self._run = None
                return result
            self.finish()
        if func in self._root.following:
            run = Run(self._root, self._context, self._device, self._matcher.run_kernel, self.left)
            if (result := run.take(func, args, kwargs)) is not NOT_NEXT:
                self._run = None if run.finished else run
                return result
        if type(func) is AutogradFunction:
            settle(tensors_in(args))
        elif Held in types:  # which spares a second round through torch's dispatch
            settle(args)
        if self.left and (written := _written(func, args, kwargs)):
            protect(self.left, written)
        return func(*args, **kwargs)

    def finish(self) -> None:
        run, self._run = self._run, None
        if run:
            run.finish()

    def _tree(self, context: Context) -> Step:
        """A checkpoint runs its function again in the backward, which must then save the same tensors."""
        if context.saving not in self._saving:
            pack = context.saving and context.saving[0]
            is_torchs = inspect.isfunction(pack) and pack.__module__ == "torch.utils.checkpoint"
            frame: Any = is_torchs and inspect.getclosurevars(pack).nonlocals.get("frame")
            cell = _cell_of(getattr(frame, "recompute_fn", None), "fn")
            if cell is None or torch._C._len_torch_dispatch_stack() > self._dispatch_modes:
                return Step()
            # Not around `recompute_fn`: the last held calls must run before that puts the generators back.
            cell.cell_contents = partial(self._matcher.call, cell.cell_contents)
            self._saving.add(context.saving)
        return self._matcher.tree(context)


def _cell_of(function: Any, name: str) -> CellType | None:
    names = function.__code__.co_freevars if inspect.isfunction(function) else ()
    return function.__closure__[names.index(name)] if name in names else None


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call may change in place."""
    if type(func) is AutogradFunction or hasattr(func, "_qualified_op_name") or hasattr(func, "_schema"):
        return tensors_in((args, kwargs))
    if kwargs.get("inplace") or _works_in_place(getattr(func, "__name__", "")):
        settle(target := tensors_in(args[:1] or kwargs))
        return target
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


@cache
def _works_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith(("__i", "__set")) and name not in ("__invert__", "__int__", "__index__", "__iter__")
    return name.endswith("_") or name in ("data_ptr", "untyped_storage", "numpy")

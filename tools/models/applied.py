"""Gives a live model a `forward` with kernels in it. Its class, its layers and its state stay as they are."""

import atexit
import copy
import functools
import inspect
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from types import CodeType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hotloop.sandbox.environment import cache_environment
from hotloop.tools.models.graphed import GraphedForward
from hotloop.tools.models.graphed_step import GraphedStep
from hotloop.tools.models.matcher import Declined, Matcher
from hotloop.tools.models.sizes import SizedMatcher, with_products_split
from hotloop.tools.partition import Function, dtype_name
from hotloop.tools.partition.graphs import forward_of
from hotloop.tools.replay.hooks import import_text
from hotloop.tools.replay.recording import Plan, Region

Model = TypeVar("Model", bound=nn.Module)

TRITON_CACHE = cache_environment()["TRITON_CACHE_DIR"]  # now, since Inductor sets that variable when it compiles


class Forward:
    """`around(own, *args, **kwargs)` makes the call. A pickled model comes back with its own method."""

    def __init__(self, model: nn.Module, around: Function, name: str = "forward") -> None:
        self.own, self.around, self.__self__ = own_forward(model, name), around, model
        self.__signature__ = inspect.signature(self.own)  # which generate and the Trainer read
        self.__name__, self.__doc__ = name, self.own.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.own, *args, **kwargs)

    @property
    def __func__(self) -> Function:
        """For those who wrap a method and bind it again, as accelerate does."""
        own = (
            self.own.__func__
            if inspect.ismethod(self.own)
            else lambda model, *args, **kwargs: self.own(*args, **kwargs)
        )
        return functools.wraps(own)(lambda model, *args, **kwargs: self.around(MethodType(own, model), *args, **kwargs))

    @property
    def __code__(self) -> CodeType:
        """torch.export asks for it."""
        return self.own.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        new = object.__new__(Forward)
        vars(new).update(vars(self), own=copy.deepcopy(self.own, memo), __self__=copy.deepcopy(self.__self__, memo))
        new.around = copy.copy(self.around)  # without a CUDA graph of the old weights
        return new

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.own.__reduce_ex__(protocol)


def own_forward(model: nn.Module, name: str = "forward") -> Function:
    method = getattr(model, name)
    return method.own if isinstance(method, Forward) else method


def install(model: nn.Module, around: Function, name: str = "forward") -> None:
    setattr(model, name, Forward(model, around, name))
    vars(model)["_replicate_for_data_parallel"] = _Replicate(model)


class _Replicate:
    """nn.DataParallel copies a module's attributes, and the forward among them would run on the first device."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self) -> nn.Module:
        replica = type(self._model)._replicate_for_data_parallel(self._model)
        uninstall(replica)
        return replica

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Replicate":
        return _Replicate(copy.deepcopy(self._model, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (self._model, "_replicate_for_data_parallel")


def install_plan(model: Model, plan: Plan) -> Model:
    uninstall(model)
    if plan.decode:
        from hotloop.tools.models.decoding.generating import install_step

        install_step(model, Matcher(plan.regions, plan.device, kernel_of), plan.decode)
    elif plan.graph is not None:
        install(model, (GraphedStep if plan.trains else GraphedForward)(matcher_of(plan), plan.graph))
    elif plan.regions:
        install(model, matcher_of(plan).call)
    return model


def twin_of(model: Model) -> Model:
    """Another object with the same layers and tensors, and none of our methods."""
    uninstall(twin := copy.copy(model))
    return twin


def uninstall(model: nn.Module) -> None:
    vars(model).pop("_replicate_for_data_parallel", None)
    for name, method in [each for each in vars(model).items() if isinstance(each[1], Forward)]:
        vars(model)[name] = method.own
        if getattr(method.own, "__func__", None) is getattr(type(model), name):
            del vars(model)[name]


def matcher_of(plan: Plan) -> Matcher | SizedMatcher:
    return SizedMatcher(plan, kernel_of) if plan.dims else Matcher(plan.regions, plan.device, kernel_of)


def kernel_of(region: Region) -> Function:
    assert region.winner
    module = import_text(region.winner.kernel, scratch())
    model = module.ModelNew
    if region.winner.origin == "inductor":
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache_environment()["TORCHINDUCTOR_CACHE_DIR"])
        return model.from_module(forward_of(region.source))
    for kernel in (each for each in vars(module).values() if type(each).__name__ == "JITFunction"):
        kernel.run = functools.partial(_first_launch, kernel, kernel.run)
    return with_products_split(region, declining(model()).forward)


def _first_launch(kernel: Any, run: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The search has compiled it, into hotloop's cache. A model may have a hundred kernels, of a second each."""
    from triton import knobs

    kernel.run = run
    with knobs.cache.scope():
        knobs.cache.dir = TRITON_CACHE
        return run(*args, **kwargs)


def declining(drop_in: Any) -> Any:
    """It raises where it would have run its original."""

    def decline(reason: str, *call: Any) -> None:
        raise Declined(reason)

    vars(drop_in)["_run_original"] = decline
    return drop_in


def regions_with_weights(plan: Plan, model: nn.Module) -> list[Region]:
    """Those that can match the model, as far as its parameters tell."""

    def kind(tensor: Tensor) -> tuple[Any, ...]:
        return dtype_name(tensor.dtype), tuple(tensor.shape)

    present = Counter(kind(each) for each in model.parameters() if each.device.type == plan.device)
    wanted = ([(each.dtype, each.shape) for each in region.inputs if each.weight] for region in plan.regions)
    return [region for region, kinds in zip(plan.regions, wanted, strict=True) if Counter(kinds) <= present]


@functools.cache
def scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="hotloop-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def release_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.empty_cache()

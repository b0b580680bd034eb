"""What a function mode needs to follow a model: which calls only ask, and the state that gives a call its meaning."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch._C import _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils.checkpoint import _CheckpointFrame

from hotloop.tools.partition import Function

_ATTRIBUTES = ("shape", "ndim", "dtype", "layout", "itemsize", "is_nested", "is_sparse", "is_quantized")
_METHODS = ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "element_size")

# The calls that ask where a tensor is, each with its answer for a device.
PLACES: dict[Any, Function] = {
    Tensor.device.__get__: lambda device: device,
    **{
        getattr(Tensor, f"is_{kind}").__get__: lambda device, kind=kind: device.type == kind
        for kind in ("cpu", "cuda", "meta")
    },
}
QUERIES = frozenset(
    [
        *PLACES,
        *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
        *(getattr(Tensor, name) for name in (*_METHODS, "__len__")),
        *(torch.device, torch.numel, torch.is_floating_point, torch.is_complex),
    ]
)


class Context(NamedTuple):
    gradients: bool
    autocast: Any  # a dtype, or None
    inference: bool
    saving: Any  # the innermost hooks for saved tensors, or None
    stream: Any

    @contextmanager
    def restored(self, device: str) -> Iterator[None]:
        with ExitStack() as stack:
            if (now := context_of(device)).stream != self.stream:
                stream = torch.cuda.Stream(**dict(zip(_STREAM, self.stream, strict=True)))
                stack.callback(torch.cuda.current_stream().wait_stream, stream)
                stack.enter_context(torch.cuda.stream(stream))
            if now.inference != self.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            if now.autocast != self.autocast:
                stack.enter_context(torch.autocast(device, self.autocast, enabled=self.autocast is not None))
            if now.saving != self.saving:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.saving or SAVED_AS_IT_IS))
            stack.enter_context(torch.set_grad_enabled(self.gradients))
            yield


_STREAM = ("stream_id", "device_index", "device_type")
SAVED_AS_IT_IS: Any = (Tensor.detach, lambda tensor: tensor)
NOTHING_SAVED: Any = (lambda tensor: None, lambda nothing: nothing)


def context_of(device: str) -> Context:
    return tuple.__new__(Context, settings_of(device))


def settings_of(device: str) -> tuple[Any, ...]:
    """Equal to the Context, and quicker to make, which counts at every call of a model."""
    return (
        is_grad_enabled(),
        torch.get_autocast_dtype(device) if _is_any_autocast_enabled() and torch.is_autocast_enabled(device) else None,
        is_inference_mode_enabled(),
        _top_saved_tensors_default_hooks(True),
        torch._C._cuda_getCurrentStream(-1) if device == "cuda" else None,  # of the current GPU
    )


class AutogradFunction(NamedTuple):
    apply: Function
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(*args, **kwargs)


class CallMode(TorchFunctionMode):
    """Also sees the `apply` of an autograd.Function, as one call whose inside it does not see."""

    def __init__(self) -> None:
        super().__init__()
        _show_autograd_functions()
        _show_generator_calls()

    def finish(self) -> None:
        """Makes the calls that it has held back."""


@cache
def _show_autograd_functions() -> None:
    """torch has no hook for them. Function.apply ends in `super().apply`, so this also reaches one bound earlier."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        own = super(_SingleLevelFunction, cls).apply
        if torch._C._len_torch_function_stack():
            if isinstance(mode := _get_current_function_mode(), CallMode):
                with _pop_mode_temporarily():
                    return mode.__torch_function__(AutogradFunction(own, cls.__name__), (), args, kwargs)
            _ask_for_values(args)
        return own(*args, **kwargs)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    if save_inputs := getattr(_CheckpointFrame, "save_inputs", None):  # before torch 2.13, that was a Function
        _CheckpointFrame.save_inputs = lambda self, *args: save_inputs(self, *_ask_for_values(args))  # type: ignore[method-assign]


@cache
def _show_generator_calls() -> None:
    """A dropout that is held back must draw before the generator is set, or is read as a checkpoint does."""

    def after_held_calls(own: Function) -> Function:
        @wraps(own)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch._C._len_torch_function_stack() and isinstance(mode := _get_current_function_mode(), CallMode):
                with _pop_mode_temporarily():
                    mode.finish()
            return own(*args, **kwargs)

        return call

    for name in ("get_rng_state", "set_rng_state"):
        setattr(torch, name, after_held_calls(getattr(torch, name)))


def _ask_for_values(args: tuple[Any, ...]) -> tuple[Any, ...]:
    for each in args:
        if isinstance(each, Tensor):
            _ = each.requires_grad  # which a held tensor does not know
    return args

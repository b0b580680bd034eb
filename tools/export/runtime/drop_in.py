"""A module that is its original in all but forward."""

import copy
import copyreg
import typing
import warnings

import torch

from hotloop.tools.export.runtime.saving import (
    blank_recipe,
    own_definition,
    pack_original,
    text_of_file,
    unpack_original,
)

SHARED_WITH_ORIGINAL = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


class DropIn(torch.nn.Module):
    """Attributes, state and mode are the original's own. Only the hooks around a call, and these, are the drop-in's."""

    strict = False  # raise, instead of running the original code
    being_judged = False
    _has_warned = False
    _has_set_up = False
    _made_here = False  # the original is an object of this file's classes
    _text = text_of_file()
    _live_module: typing.Any
    _owner: torch.nn.Module

    @classmethod
    def from_module(cls, module: typing.Any) -> typing.Self:
        """A drop-in for a live module or function. The two share their layers, tensors and attributes."""
        new = object.__new__(cls)
        new._stand_in_for(module)
        new._made_here = own_definition(type(module).__qualname__) is type(module)
        return new

    def _stand_in_for(self, original: typing.Any) -> None:
        owner = original if isinstance(original, torch.nn.Module) else torch.nn.Module()
        own = {name: value for name, value in vars(torch.nn.Module()).items() if name != "training"}
        own |= {name: vars(owner)[name] for name in own if name in SHARED_WITH_ORIGINAL or "state_dict" in name}
        vars(self).update(own, _live_module=original, _owner=owner)

    def __getattr__(self, name: str) -> typing.Any:
        if name.startswith("__") or name == "_owner":
            raise AttributeError(name)
        return getattr(self._owner, name)

    def _is_own(self, name: str) -> bool:
        return name in vars(self) or name in vars(DropIn) or name in ("forward", "_compiled_call_impl", "__class__")

    def __setattr__(self, name: str, value: typing.Any) -> None:
        if name in SHARED_WITH_ORIGINAL or not self._is_own(name):
            setattr(self._owner, name, value)
        if self._is_own(name):
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name) if self._is_own(name) else delattr(self._owner, name)

    def train(self, mode: bool = True) -> typing.Self:
        self._owner.train(mode)
        return self

    def _apply(self, *args: typing.Any, **kwargs: typing.Any) -> typing.Self:
        self._owner._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: typing.Any, **kwargs: typing.Any) -> typing.Any:
        return self._owner.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: typing.Any, **kwargs: typing.Any) -> None:
        self._owner._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        return self._owner._replicate_for_data_parallel() if self._owner is self._live_module else copy.copy(self)

    def _call_impl(self, *inputs: typing.Any, **named: typing.Any) -> typing.Any:
        """Hooks for all modules are left to the original's call, or they would run twice."""
        if not (self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks):
            return self.forward(*inputs, **named)
        if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
            raise RuntimeError("Hooks for all modules would run twice. Move the drop-in's own hooks to its original.")
        return torch.nn.Module._call_impl(self, *inputs, **named)

    def _run_original(self, reason: str, inputs: tuple[typing.Any, ...], named: dict[str, typing.Any]) -> typing.Any:
        message = f"This call is outside what the kernel was verified for: {reason}."
        if self.strict:
            raise RuntimeError(message)
        if not torch.compiler.is_compiling() and not self._has_warned:  # a warning would break the graph
            self._has_warned = True
            warnings.warn(f"{message} Running the original code.", RuntimeWarning, stacklevel=2)
        return self._live_module(*inputs, **named)

    def _own_state(self) -> dict[str, typing.Any]:
        left_out = (*SHARED_WITH_ORIGINAL, "_live_module", "_owner", "_guard", "_compiled_call_impl")
        return {name: value for name, value in vars(self).items() if name not in left_out and "state_dict" not in name}

    def __copy__(self) -> typing.Self:
        new = self.from_module(self._live_module)
        vars(new).update(self._own_state())
        return new

    def __deepcopy__(self, memo: dict[int, typing.Any]) -> typing.Self:
        new = memo[id(self)] = object.__new__(type(self))
        new._stand_in_for(copy.deepcopy(self._live_module, memo))
        vars(new).update(copy.deepcopy(self._own_state(), memo))
        return new

    def __reduce_ex__(self, protocol: typing.SupportsIndex) -> tuple[typing.Any, ...]:
        original = pack_original(self._live_module) if self._made_here else self._live_module
        by_name = vars(copyreg)["__newobj__"], (type(self),)  # a subclass of the user's
        recipe = blank_recipe(type(self), self._text) if DropIn in type(self).__bases__ else by_name
        return *recipe, (original, self._own_state())

    def __setstate__(self, state: typing.Any) -> None:
        original, own = state
        self._stand_in_for(unpack_original(*original) if own.get("_made_here") else original)
        vars(self).update(own)

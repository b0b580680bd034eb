"""Calls that are held back, since a kernel may take their place, and the tensors that stand for their results."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hotloop.tasks import masks
from hotloop.tasks.arguments import tensors_in
from hotloop.tools.models.patterns import PLAIN, TENSORS, Made, Pattern, Slots, Step, Values, storage_of
from hotloop.tools.partition import Function
from hotloop.tools.partition.calls import PLACES, QUERIES, SAVED_AS_IT_IS, Context, settings_of

Kernels = Function  # (pattern, inputs) -> the outputs, or None if this call is not one that its kernel was verified for
NOT_NEXT = object()

_make_subclass = Tensor._make_subclass


class Held(Tensor):
    """Knows only its layout. When its value is there, the same Python object becomes a plain tensor."""

    run: "Run"
    made: Made

    shape = property(lambda self: self.made.shape)
    dtype = property(lambda self: self.made.dtype)
    device = property(lambda self: self.made.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUERIES and args and type(args[0]) is Held:
            return answer(func, args, kwargs or {})
        settle(tensors_in((args, kwargs)))
        return func(*args, **(kwargs or {}))


def answer(query: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    made = args[0].made
    return PLACES[query](made.device) if query in PLACES else query(made.blank, *args[1:], **kwargs)


def settle(tensors: Iterable[Any]) -> None:
    for each in tensors:
        if type(each) is Held:
            each.run.finish()
        if type(each) is Held:
            each.run.recover(each.made.slot)


def _become(held: Any, value: Any) -> Tensor:
    if held._use_count() > 1:
        raise RuntimeError("Code in C++ has kept a tensor from inside a hotloop region, before it had a value.")
    if value._use_count() > 1:  # whatever else refers to it must keep the object that it knows
        value = value.view_as(value)
    del held.run, held.made
    held.__class__ = Tensor
    torch._C._swap_tensor_impl(held, value)
    return held


class Run(Slots):
    """One walk down the tree of patterns."""

    def __init__(self, root: Step, context: Context, device: str, kernels: Kernels, left: list[Any]) -> None:
        super().__init__(context.gradients)
        self.step, self.context, self.finished = root, context, False
        self._device, self._kernels = device, kernels
        self._left = left  # weak references to what kernels did not give, and the model still holds
        self._held: dict[int, weakref.ref[Any]] = {}
        self._whole: Step | None = None  # the last one that ended a pattern
        self._generator: Tensor | None = None

    def tensor(self, x: Any) -> Any:
        if type(x) is Held:
            if x.run is self:
                return x.made.slot
            settle([x])
        return Slots.tensor(self, x)

    def take(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result, if it is the next one of some pattern, or NOT_NEXT. It is made in the run's context."""
        if (steps := self.step.following.get(func)) is None:
            return NOT_NEXT
        try:
            parts = []  # as `key` has them. This runs at every call of a model, and a call in Python costs more
            for each in (*args, *kwargs.values()) if kwargs else args:
                if (kind := type(each)) is Held and each.run is self:
                    parts.append(each.made.slot)
                elif kind in PLAIN:
                    parts.append((kind, each))
                else:
                    parts.append(Slots.tensor(self, each) if kind in TENSORS else self.spelt(each))
            spelt = tuple(parts)
            step = steps.get((spelt[: len(args)], (*kwargs,), spelt[len(args) :]) if kwargs else (spelt, (), ()))
        except TypeError:  # an argument has no hash
            return NOT_NEXT
        if step is None:
            return NOT_NEXT
        self.step = step
        if step.pattern:
            self._whole = step
        result = step.kind([*map(self._result, step.results)]) if step.kind else self._result(step.results[0])
        if not step.following and not (step.pattern and self._holds_lost(step.pattern)):  # as its own argument may be
            self._finish()
        return result

    def _result(self, made: Any) -> Any:
        if made is None or type(made) is int:
            return None if made is None else self._held[made]() if made in self._held else self.values[made]
        held = _make_subclass(Held, made.blank)
        held.run, held.made = self, made
        self._held[made.slot] = weakref.ref(held)
        self.values.append(None)
        return held

    def finish(self) -> None:
        """Runs the kernel of the longest pattern that was spelt out, and the other calls as they are."""
        if not self.finished:
            with self._in_its_context():
                self._finish()

    def _finish(self) -> None:
        self.finished, steps, whole = True, self.step.path, self._whole
        if self.step.written and self._left:
            protect(self._left, [self.values[slot] for slot in self.step.written])
        if whole and whole.pattern and self._run_kernel(whole.pattern, later := steps[len(whole.path) :]):
            steps = later
        else:
            self._whole = None
        for step in steps:
            self._run(step, self.values)

    def _in_its_context(self) -> AbstractContextManager[None]:
        return nullcontext() if settings_of(self._device) == self.context else self.context.restored(self._device)

    def _holds_lost(self, pattern: Pattern) -> bool:
        return bool(pattern.lost) and any(self._held[slot]() is not None for slot in pattern.lost)

    def _run_kernel(self, pattern: Pattern, later: Sequence[Step]) -> bool:
        if self._holds_lost(pattern):
            return False
        if later:
            made = {each.slot for step in later for each in step.made}
            known = {*pattern.inputs, *pattern.views, *(each.slot for each in pattern.outputs), *made}
            if any(slot in self._held and slot not in known for step in later for slot in step.reads):
                return False
        if pattern.region.random and not (self._device == "cuda" and torch._C._cuda_isCurrentStreamCapturing()):
            self._generator = generator_of(self._device).get_state()
        if (outputs := self._kernels(pattern, [self.values[slot] for slot in pattern.inputs])) is None:
            return False
        for each, output in zip(pattern.outputs, outputs, strict=True):
            self._set(each.slot, output, self.values)
        for step in later:
            for slot in step.reads & pattern.views.keys():
                self._view(pattern, slot)
        self._left += [each for each in self._held.values() if type(each()) is Held]
        return True

    def _run(self, step: Step, values: Values) -> None:
        for slot, tensor in step.run(values):
            self._set(slot, tensor, values)

    def _set(self, slot: int, tensor: Tensor, values: Values) -> None:
        held = self._held[slot]()
        values[slot] = _become(held, tensor) if type(held) is Held else tensor

    def _view(self, pattern: Pattern, slot: int) -> None:
        if self.values[slot] is None:
            for source in pattern.views[slot].reads:
                self._view(pattern, source)
            self._run(pattern.views[slot], self.values)

    def recover(self, slot: int) -> None:
        """Gives a value to a tensor that the kernel did not store. No checkpoint counts what this saves."""
        pattern = self._whole and self._whole.pattern
        assert self._whole and pattern
        if slot in pattern.views:
            with self._in_its_context():
                return self._view(pattern, slot)
        with self.context._replace(saving=SAVED_AS_IT_IS).restored(self._device):
            values = self.values.copy()
            with self._same_masks() if pattern.region.random else nullcontext():
                for step in self._whole.path:
                    for place, tensor in step.run(values):
                        values[place] = tensor
            for place, held in self._held.items():
                if place not in pattern.views and type(held()) is Held:
                    _become(held(), values[place])

    def _same_masks(self) -> masks.Masked:
        if self._generator is None:
            raise RuntimeError("A CUDA graph cannot capture a tensor from inside a hotloop kernel with dropout.")
        return masks.Masked(
            int(masks.draw_seed(self._device, torch.Generator(self._device).set_state(self._generator)))
        )

    def depends_on(self, slot: int, storages: set[int]) -> bool:
        pattern = self._whole and self._whole.pattern
        assert self._whole and pattern
        return slot not in pattern.views and any(storage_of(self.values[at]) in storages for at in pattern.inputs)


def protect(left: list[Any], written: Sequence[Tensor]) -> None:
    """Before these are changed in place: recovers what was made from them."""
    alive = [held for each in left if type(held := each()) is Held]
    left[:] = map(weakref.ref, alive)
    storages = {storage_of(each) for each in written if type(each) is not Held and each.layout is torch.strided}
    settle(held for held in alive if type(held) is Held and held.run.depends_on(held.made.slot, storages))


def generator_of(device: str) -> torch.Generator:
    return torch.cuda.default_generators[torch._C._cuda_getDevice()] if device == "cuda" else torch.default_generator

"""Gives autograd a kernel's backward: eagerly as a Function, and as two ops for whatever traces or records a call."""

import itertools
import math
import operator
import typing

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from hotloop.tools.export.runtime.guard import guard_like

Tensors = typing.Sequence[torch.Tensor]
Gradients = typing.Sequence[torch.Tensor | None]
ShapesAndStrides = tuple[list[tuple[torch.Size, torch.dtype]], list[tuple[int, ...]]]


def in_selective_checkpoint() -> bool:
    """Whether its dispatch mode, and no other, is active. It chooses among ops, so it must see the kernel as one."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    return all(type(mode).__module__ == "torch.utils.checkpoint" for mode in _get_current_dispatch_mode_stack())


def hooks_every_backward() -> bool:
    hooks = torch.nn.modules.module
    return bool(hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def call_unseen(original: typing.Any, inputs: tuple[typing.Any, ...], named: dict[str, typing.Any]) -> None:
    """By autograd, by a selective checkpoint, which counts ops, and by the generator that dropout's seed is from."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.no_grad(), _disable_current_modes(), torch.random.fork_rng(gpus):
        original(*inputs, **named)


def copy_with_strides(tensor: torch.Tensor, strides: typing.Sequence[int]) -> torch.Tensor:
    new = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(None if step else 1) for step in strides)  # copy_ refuses to write an element twice
    new[once].copy_(tensor[once])
    return new


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """As a kernel can read it. Some of autograd's zeros have no address, and a negative view has other values there."""
    address = tensor.data_ptr()
    if address and not (address % 16 or tensor.is_neg() or tensor.is_conj()):
        own = tensor.stride()
        if own == strides or all(a == b or size == 1 for a, b, size in zip(own, strides, tensor.shape, strict=True)):
            return tensor
    return copy_with_strides(tensor, strides) if tensor.numel() else tensor


def with_kinds(
    tensors: Gradients, kinds: typing.Sequence[tuple[torch.Size, torch.dtype]], like: torch.Tensor
) -> list[torch.Tensor]:
    """Dense and of their dtypes, with zeros for each None."""
    found = []
    for tensor, (shape, dtype) in zip(tensors, kinds, strict=True):
        if tensor is None:
            tensor = like.new_zeros(shape, dtype=dtype, layout=torch.strided)
        elif tensor.shape != shape:
            raise RuntimeError(f"A tensor was saved with shape {tuple(shape)}, and now has {tuple(tensor.shape)}.")
        elif tensor.dtype is not dtype or tensor.layout is not torch.strided:
            tensor = tensor.to_dense().to(dtype)
        found.append(tensor)
    return found


def unshared(results: Tensors, given: Tensors) -> list[torch.Tensor]:
    """An op's results share memory with nothing."""
    seen, apart = {tensor.untyped_storage().data_ptr() for tensor in given}, []
    for result in results:
        address = result.untyped_storage().data_ptr()
        apart.append(copy_with_strides(result, result.stride()) if address and address in seen else result)
        seen.add(address)
    return apart


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: typing.Any, training: "Training", tensors: Tensors, *_: torch.Tensor) -> typing.Any:
        """Only the tensors that get a gradient are autograd's inputs, so the others count as unused."""
        with torch._C._DisableAutocast():
            outputs, saved = training.run_forward(*tensors)
        if training.written:  # the next call may come before this one's backward
            changing = {id(tensors[place]) for place in training.written}
            saved = [copy_with_strides(each, each.stride()) if id(each) in changing else each for each in saved]
        # Autograd would forbid writing in place to an output that is a view.
        outputs = tuple([each.detach() if each._is_view() else each for each in outputs])
        ctx.training = training
        training.remember(ctx, tensors, outputs, saved, training.layouts)
        if training.fixed:
            training.layouts = ctx.layouts
        return outputs

    @staticmethod
    def backward(ctx: typing.Any, *cotangents: torch.Tensor | None) -> typing.Any:
        return None, None, *ctx.training.backward(ctx, cotangents)


# Function.apply spends microseconds on torch.func, under which no kernel runs.
apply_kernel_function = super(torch.autograd.Function, KernelFunction).apply


class Training:
    """A place is one among the tensors that `run_forward` takes."""

    def __init__(
        self,
        run_forward: typing.Callable[..., typing.Any],
        run_backward: typing.Callable[[Tensors, Tensors], Tensors],
        outputs: dict[int, tuple[int, ...]],  # those that take a cotangent, each with the places that it depends on
        gradients: dict[int, int],  # by place, the gradient's position among the cotangents and then the results
        unverified: tuple[int, ...],  # places that may not need a gradient
        written: tuple[int, ...],  # places that are changed in place
        tma: bool,
        fixed: bool,  # every call saves tensors of the same layouts
    ) -> None:
        self.run_forward, self.run_backward, self.tma, self.fixed = run_forward, run_backward, tma, fixed
        self.outputs, self.gradients, self.unverified, self.written = outputs, gradients, unverified, written
        self.layouts: ShapesAndStrides | None = None  # of what the backward reads, if they are fixed
        self.guards: list[typing.Any] = []  # for tensors like those that it last took as they were

    def call(self, *tensors: torch.Tensor) -> Tensors:
        return apply_kernel_function(self, tensors, *[tensors[place] for place in self.gradients])

    def remember(
        self, ctx: typing.Any, tensors: Tensors, results: Tensors, saved: Tensors, known: ShapesAndStrides | None = None
    ) -> None:
        """The results begin with the outputs."""
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if len(results) > 1:
            needing = {place for place in self.gradients if tensors[place].requires_grad}
            live = [at for at, places in self.outputs.items() if not needing.isdisjoint(places)]
            if len(live) < len(results):
                ctx.mark_non_differentiable(*[each for at, each in enumerate(results) if at not in live])
        if not known:
            read = (*saved, *[results[place] for place in self.outputs])
            known = [(each.shape, each.dtype) for each in read], [each.stride() for each in read]
        ctx.layouts = known

    def backward(
        self, ctx: typing.Any, cotangents: Gradients, op: typing.Callable[..., Tensors] | None = None
    ) -> Gradients:
        """One for each of `gradients`. A saved tensor may have been through a hook, and a cotangent may be anything."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A hotloop kernel has no second derivative. Use the original module where create_graph=True is needed."
            )
        given = [cotangents[place] for place in self.outputs]
        if not (defined := [each for each in given if each is not None]):
            return [None] * len(self.gradients)
        tensors: list[typing.Any] = [*ctx.saved_tensors, *given]
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, so that each is freed after its last use
        kinds, strides = ctx.layouts
        if op:
            tensors = with_kinds(tensors, kinds, defined[0])
        elif not self.are_usual(tensors):
            fitted = [*map(with_strides, with_kinds(tensors, kinds, defined[0]), strides)]
            if self.fixed and all(map(operator.is_, fitted, tensors)):
                self.guards = [*map(guard_like, tensors)]
            tensors[:] = fitted
            del fitted
        found = (*given, *(op(tensors, strides) if op else self.run_backward_on(tensors)))
        if len(defined) == len(given):
            return [found[position] for position in self.gradients.values()]
        used = {place for at, places in self.outputs.items() if cotangents[at] is not None for place in places}
        return [found[position] if place in used else None for place, position in self.gradients.items()]

    def are_usual(self, tensors: Tensors) -> bool:
        alike = self.guards and all(map(operator.call, self.guards, tensors))
        return bool(alike) and math.gcd(16, *map(torch.Tensor.data_ptr, tensors)) == 16

    def run_backward_on(self, tensors: list[torch.Tensor]) -> Tensors:
        """Given what was saved and then the cotangents. It empties that list, and keeps no saved tensor alive."""
        count = len(self.outputs)
        saved, cotangents = [tuple(tensors[:-count])], tuple(tensors[-count:])
        tensors.clear()
        if self.tma and cotangents[0].is_cuda:  # a descriptor needs a context, which autograd's thread may not have yet
            torch._C._cuda_setDevice(cotangents[0].get_device())
        with torch._C._DisableAutocast():
            return self.run_backward(saved.pop(), cotangents)


class TrainingOps:
    """An op that writes cannot have a backward, and none may return a tensor twice or return an argument. So the
    forward op returns the outputs, the saved tensors that are new, and changed copies of the written ones."""

    def __init__(
        self,
        training: Training,
        name: str,
        forward_like: typing.Callable[..., tuple[Tensors, Tensors]],
        backward_like: typing.Callable[[Tensors, Tensors], Tensors],
    ) -> None:
        self.training, self.forward_like, self.backward_like = training, forward_like, backward_like
        if not hasattr(torch.ops.hotloop, f"{name}_forward"):
            self.register(f"hotloop::{name}_forward", f"hotloop::{name}_backward")
        self.forward_op = getattr(torch.ops.hotloop, f"{name}_forward").default
        self.backward_op = getattr(torch.ops.hotloop, f"{name}_backward").default

    def register(self, forward: str, backward: str) -> None:
        torch.library.define(forward, "(Tensor[] tensors) -> Tensor[]")
        torch.library.impl(forward, "default", self.real_forward)
        torch.library.register_fake(forward, self.fake_forward)
        torch.library.register_autograd(forward, self.backward, setup_context=self.remember)
        torch.library.define(backward, "(Tensor[] tensors, SymInt[] strides) -> Tensor[]")
        torch.library.impl(backward, "default", self.real_backward)
        torch.library.register_fake(backward, self.fake_backward)

    def call(self, *tensors: torch.Tensor) -> Tensors:
        """What it returns begins with the outputs."""
        results, written = self.forward_op(list(tensors)), self.training.written
        for position, place in enumerate(written, -len(written)):
            tensors[place].copy_(results[position])
        return results

    def results(self, tensors: Tensors, outputs: Tensors, saved: Tensors) -> list[torch.Tensor]:
        known = set(map(id, (*tensors, *outputs)))
        new = {id(each): each for each in saved if id(each) not in known}
        return [*outputs, *new.values(), *[tensors[place] for place in self.training.written]]

    def own_tensors(self, tensors: Tensors) -> list[torch.Tensor]:
        """A tensor that is given twice becomes two objects, since a saved one is known by its identity."""
        written = self.training.written
        return [copy_with_strides(x, x.stride()) if at in written else x.detach() for at, x in enumerate(tensors)]

    def real_forward(self, given: Tensors) -> list[torch.Tensor]:
        with torch._C._DisableAutocast(), torch.cuda.device_of(given[0]):
            tensors = [with_strides(each, each.stride()) for each in self.own_tensors(given)]
            return unshared(self.results(tensors, *self.training.run_forward(*tensors)), given)

    def fake_forward(self, given: Tensors) -> list[torch.Tensor]:
        tensors = self.own_tensors(given)
        return self.results(tensors, *self.forward_like(*tensors))

    def remember(self, ctx: typing.Any, inputs: tuple[Tensors], output: Tensors) -> None:
        (given,) = inputs
        if any(given[place].requires_grad for place in self.training.unverified):
            raise RuntimeError("This graph's hotloop kernel was not verified for one of the gradients that are needed.")
        blanks = [torch.empty_like(each, device="meta") for each in given]  # they show where each saved tensor is
        outputs, saved = self.forward_like(*blanks)
        real = dict(zip(map(id, [*blanks, *self.results(blanks, outputs, saved)]), [*given, *output], strict=True))
        ctx.count = len(given)
        self.training.remember(ctx, given, output, [real[id(each)] for each in saved])

    def backward(self, ctx: typing.Any, cotangents: Gradients) -> Gradients:
        def run(tensors: Tensors, strides: typing.Sequence[tuple[int, ...]]) -> Tensors:
            return self.backward_op(tensors, [step for each in strides for step in each])

        found = dict(zip(self.training.gradients, self.training.backward(ctx, cotangents, run), strict=True))
        return [found.get(place) for place in range(ctx.count)]

    def real_backward(self, tensors: Tensors, steps: typing.Sequence[int]) -> list[torch.Tensor]:
        remaining = iter(steps)
        strides = [tuple(itertools.islice(remaining, each.dim())) for each in tensors]
        with torch.cuda.device_of(tensors[-1]):
            return unshared(self.training.run_backward_on([*map(with_strides, tensors, strides)]), tensors)

    def fake_backward(self, tensors: Tensors, _: typing.Sequence[int]) -> list[torch.Tensor]:
        count = len(self.training.outputs)
        return list(self.backward_like(tuple(tensors[:-count]), tuple(tensors[-count:])))

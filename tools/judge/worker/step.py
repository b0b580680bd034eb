"""One call as a task defines it. With a backward pass it takes inputs and cotangents, and gives outputs and gradients.

The reference, its truth, the baselines and every candidate are called through here, and so through real autograd.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hotloop.tasks import Task, gradients, results
from hotloop.tasks.errors import TaskError, blame
from hotloop.tasks.flex import unfused
from hotloop.tools.judge.accuracy import cases
from hotloop.tools.judge.buffers.shared import Slot, writable
from hotloop.tools.judge.results import Rejected
from hotloop.tools.judge.worker.calling import Signature

Use = Literal["no_grad", "two forwards", "retain_graph"]

GRADIENT = "the gradient of "


class Stepped(NamedTuple):
    result: Any
    gradients: dict[str, Tensor]  # by the name of the result, without those that autograd gave as None


def is_gradient(slot: Slot) -> bool:
    return slot.name.startswith(GRADIENT)


def output_names(count: int) -> list[str]:
    return ["the output"] if count == 1 else [f"output {place}" for place in range(count)]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def signature_of(task: Task, module: nn.Module, inputs: Sequence[Any], device: str) -> Signature:
    """Only a real forward shows the outputs' strides, which the cotangents have too."""
    signature = Signature.of(module, inputs).model_copy(update={"autocast": task.autocast})
    if not task.gradients:
        return signature
    spare = tree_map_only(Tensor, torch.clone, list(inputs)) if task.mutates else inputs
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with blame(f"{task.name}: the reference"), gradients.forward_mode(True, task.autocast, device), unfused():
        result = torch.func.functional_call(module, buffers, tuple(gradients.tracked(spare, task.gradients)))
    outputs = results.leaves(result)
    names, cotangents = output_names(len(outputs)), {}
    for place, output in enumerate(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            like = torch.empty_like(output, device="meta") if torch._debug_has_internal_overlap(output) == 1 else output
            cotangents[place] = Slot.like(f"the cotangent of {names[place]}", like).model_copy(
                update={"misalignment": 0}
            )
    if not cotangents:
        raise TaskError(f"{task.name}: no output depends on a tensor that needs a gradient; leave out --backward")
    wanted = tuple(map(gradients.describe, task.gradients))
    fields = {"cotangents": tuple(cotangents.values()), "differentiable": tuple(cotangents), "gradients": wanted}
    return signature.model_copy(update=fields)


class Step:
    """`inputs` are those of the signature, as objects that no one else holds. `weights` go by the reference's names."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        inputs: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        device: str,
    ) -> None:
        self._function, self._signature, self._device = function, signature, device
        count = len(inputs) - len(signature.cotangents)
        self._inputs, self._cotangents = inputs[:count], inputs[count:]
        named = {slot.name: x for slot, x in zip(signature.inputs, self._inputs, strict=False)}
        for name in named.keys() & set(signature.gradients):
            named[name].requires_grad_()
        named |= weights
        wanted = [name for name in signature.gradients if name in named and named[name].requires_grad]
        self._names, self._wanted = [GRADIENT + name for name in wanted], [named[name] for name in wanted]
        self._arguments = signature.bind(self._inputs)

    def __call__(self) -> Any:
        """Forward's result, or with a backward pass a `Stepped`."""
        if not self._cotangents:
            return self.forward()
        result = self.forward()
        return Stepped(result, self._backward(result, self._cotangents))

    def forward(self, arguments: Sequence[Any] | None = None, tracked: bool = True) -> Any:
        arguments = self._arguments if arguments is None else arguments
        if not (self._cotangents or self._signature.autocast):
            return self._function(*arguments)
        with gradients.forward_mode(tracked and bool(self._cotangents), self._signature.autocast, self._device):
            return self._function(*arguments)

    def used(self, use: Use, written: Sequence[Tensor]) -> Any:
        """Gives what a plain step gives, though under no_grad no gradients. `written` is the state that it changes."""
        if use == "no_grad":
            return self.forward(tracked=False)
        result = self.forward()
        if use == "retain_graph":
            other = self._backward(result, [_other(x, -1.0) for x in self._cotangents], retain_graph=True)
        else:
            with _restored(written):
                other = self.forward(self._signature.bind([_other(x, 1.0) for x in self._inputs]))
        stepped = Stepped(result, self._backward(result, self._cotangents))
        del other  # alive until here, as in a model
        return stepped

    def _backward(self, result: Any, cotangents: Sequence[Tensor], retain_graph: bool = False) -> dict[str, Tensor]:
        is_flat = type(result) is tuple and all(type(each) is Tensor for each in result)
        leaves = (result,) if type(result) is Tensor else result if is_flat else results.leaves(result)
        places = tuple([place for place, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)])
        if places != self._signature.differentiable:
            raise Rejected("wrong", _untracked(places, self._signature.differentiable, len(leaves)))
        outputs = [leaves[place] for place in places]
        for place, output, cotangent in zip(places, outputs, cotangents, strict=True):
            if output.shape != cotangent.shape:
                shapes = f"{list(output.shape)}, but the reference gives {list(cotangent.shape)}"
                raise Rejected("wrong", f"{output_names(len(leaves))[place]} is {shapes}")
        if not self._wanted:
            return {}
        # On autograd's own thread, a GPU's backward would have other choices of cuDNN's, and escape the profiler.
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(outputs, self._wanted, cotangents, retain_graph, allow_unused=True)
        return {name: gradient for name, gradient in zip(self._names, found, strict=True) if gradient is not None}


def in_order(given: Mapping[str, Tensor], slots: Sequence[Slot]) -> list[Tensor]:
    """The gradients that the reference gives. Zeros may stand where it gives None."""
    names = [slot.name for slot in slots if is_gradient(slot)]
    if missing := [name for name in names if name not in given]:
        advice = "backward must return it, for a tensor that requires a gradient and is an argument of apply"
        raise Rejected("wrong", f"{missing[0]} is missing: {advice}")
    if extra := [name for name in given if name not in names and given[name].any()]:
        raise Rejected("wrong", f"{extra[0]} is not zero, but no output of the reference depends on that tensor")
    return [given[name] for name in names]


def _untracked(got: Sequence[int], wanted: Sequence[int], count: int) -> str:
    place = min({*got} ^ {*wanted})
    if place >= count:
        return f"forward returned {count} tensors, and the reference returns more"
    name = output_names(count)[place]
    if place in got:
        return f"{name} requires a gradient, but the reference's does not: use ctx.mark_non_differentiable"
    return f"{name} has no backward pass, and the reference's has one: compute it in a torch.autograd.Function"


def _other(x: Tensor, sign: float) -> Tensor:
    """Of the same layout. Floats keep their range, so that forward still takes them."""
    other = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    values = writable(other).copy_(writable(x.detach()))
    if cases.drawable(x):
        with cases.as_floats(values) as floats:
            cases.shake(floats.mul_(sign), torch.Generator(x.device).manual_seed(0))
    return other.requires_grad_(x.requires_grad)


@contextmanager
def _restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    before = [tensor.detach().clone() for tensor in tensors]
    yield
    for tensor, old in zip(tensors, before, strict=True):
        tensor.data.copy_(old)  # autograd must not hear of it

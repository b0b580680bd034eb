"""A training step as two CUDA graphs that share their memory, which autograd sees as one node.

Large results and gradients are lent, not copied. Those still held at the next replay get memory of their own.
"""

import copy
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from hotloop.tools.models import graphed
from hotloop.tools.models.branches import still_taken
from hotloop.tools.models.graphed import Graph, GraphedForward
from hotloop.tools.models.holding import generator_of
from hotloop.tools.models.patterns import storage_of
from hotloop.tools.partition import Function
from hotloop.tools.partition.calls import context_of

LEAST_LENT_BYTES = 1 << 16  # of a result. A loss is copied, since a loop may keep it for long

Gradients = Sequence[Tensor | None]


class GraphedStep(GraphedForward):
    """A step that the graph cannot serve needs its memory, so the graph is dropped. It is captured again after some
    calls in a row, and each time after twice as many."""

    trains = True
    _rest, _patience = 0, 1

    def _may_replay(self) -> bool:
        device = self._matcher.device
        plain = torch.is_grad_enabled() and not torch.is_anomaly_enabled() and graphed.is_unwatched(device)
        return plain and context_of(device).saving is None

    def _serve(self, graph: Graph, model: nn.Module, call: Function, tensors: list[Tensor]) -> tuple[Any] | None:
        if self._rest:
            self._rest -= 1
            return (call(tensors),)
        if not graph.is_ready:
            return (graph.run(partial(call, tensors), tensors),)
        if not still_taken(graph.branches, tensors):
            return None
        step = graph.captured(partial(_Step, graph, model, call, tensors))
        if step is None:
            return (call(tensors),)
        return (step.run(call, tensors),) if step.reclaim() else None

    def _missed(self) -> None:
        if self.graph:
            self._rest, self._patience = self._patience, self._patience * 2
            self.graph = None


class _Step:
    def __init__(self, graph: Graph, model: nn.Module, call: Function, tensors: Sequence[Tensor]) -> None:
        self.graph, self._model, self._device = graph, model, graph.device
        self._inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
        # Leaves of its own, or the capture would run the hooks of the parameters and tie them to its stream.
        named = {name: each for name, each in model.named_parameters() if each.requires_grad}
        twins: dict[str, Any] = {name: nn.Parameter(each.detach()) for name, each in named.items()}
        self._weights = [*named.values()]
        with _reparametrize_module(model, twins, tie_weights=True):
            self._forward = graph.capture(partial(call, self._inputs))
        outputs, self._result = _taken_apart(self._forward.result)
        self._differentiable = [place for place, each in enumerate(outputs) if each.requires_grad]
        self.roots = [at for at in self._differentiable if outputs[at].numel() == 1][:1] or self._differentiable
        self._cotangents = [torch.ones_like(outputs[place]) for place in self.roots]
        leaves = [*(each for each in self._inputs if each.requires_grad), *twins.values()]
        roots = [outputs[place] for place in self.roots]
        if not _leaves_of(roots) <= set(map(id, leaves)):
            raise RuntimeError("a tensor needs a gradient, and is neither an argument nor reached as a parameter")
        self._backward = graph.capture(partial(torch.autograd.grad, roots, leaves, self._cotangents, allow_unused=True))
        self._outputs, self._gradients = _taken_apart(self._result)[0], self._backward.result
        self._forward.result = None
        del outputs, roots
        gc.collect()
        kept = [each for each in (*self._outputs, *self._gradients) if each is not None]
        shared = Counter(map(storage_of, (*kept, *self._inputs, *self._cotangents, *model.parameters())))
        large = [*(x for x in self._outputs if x.nbytes >= LEAST_LENT_BYTES), *kept[len(self._outputs) :]]
        storages = (storage for storage in map(storage_of, large) if shared[storage] == 1)
        self._users = {storage: torch._C._storage_Use_Count(storage) for storage in storages}  # of what can be lent
        self._lent: list[weakref.ref[Tensor]] = []
        self.waiting: Callable[[], object] = lambda: None  # gives the node whose backward has yet to run, if it lives

    def reclaim(self) -> bool:
        """Whether the graph's memory is free for the next step."""
        if self.waiting() is not None:
            return False
        if not self._is_free():
            for each in (*(lent() for lent in self._lent), *(weight.grad for weight in self._weights)):
                if each is not None and each.layout is torch.strided and storage_of(each) in self._users:
                    each.data = each.detach().clone()
        self._lent.clear()
        return self._is_free()

    def _is_free(self) -> bool:
        return all(torch._C._storage_Use_Count(storage) <= users for storage, users in self._users.items())

    def run(self, call: Function, tensors: Sequence[Tensor]) -> Any:
        again = _Again(call, self._model, self._device, tensors)
        with torch.no_grad():
            for kept, given in zip(self._inputs, tensors, strict=True):
                kept.copy_(given)
        self._forward()
        outputs = _StepFunction.apply(self, again, *(each for each in tensors if each.requires_grad), *self._weights)
        return copy.deepcopy(self._result, dict(zip(map(id, self._outputs), outputs, strict=True)))

    def outputs(self, ctx: Any) -> list[Tensor]:
        outputs = [*map(self._handed, self._outputs)]
        ctx.mark_non_differentiable(*(each for at, each in enumerate(outputs) if at not in self._differentiable))
        return outputs

    def gradients(self, cotangents: Gradients) -> Gradients:
        for kept, place in zip(self._cotangents, self.roots, strict=True):
            kept.zero_() if (given := cotangents[place]) is None else kept.copy_(given)
        self._backward()
        return [None if each is None else self._handed(each) for each in self._gradients]

    def _handed(self, tensor: Tensor) -> Tensor:
        if storage_of(tensor) not in self._users:
            return tensor.clone()
        self._lent.append(weakref.ref(lent := tensor.data))
        return lent


class _StepFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, again: "_Again", *leaves: Tensor) -> tuple[Tensor, ...]:
        outputs = step.outputs(ctx)
        ctx.step, ctx.again, step.waiting = step, again, weakref.ref(ctx)
        ctx.versions = [(each.detach(), each._version) for each in outputs if each.nbytes >= LEAST_LENT_BYTES]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*leaves)  # so that autograd raises if one is changed
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        step, leaves, versions = ctx.step, ctx.saved_tensors, vars(ctx).pop("versions", None)
        given = {place for place, each in enumerate(cotangents) if each is not None}
        if step:
            ctx.step, step.waiting = None, lambda: None
            intact = all(each._version == version for each, version in versions)
            if intact and given and given <= set(step.roots) and not torch.is_grad_enabled():
                return None, None, *step.gradients(cotangents)
            step.graph.refuse("its backward is not of the loss alone")
        return None, None, *ctx.again.gradients(leaves, cotangents)


class _Again:
    """For a backward that was not captured, or a second one: the forward runs again, with the same random numbers."""

    def __init__(self, call: Function, model: nn.Module, device: str, tensors: Sequence[Tensor]) -> None:
        self._call, self._model, self._device, self._tensors = call, model, device, tensors
        self._context, self._generator = context_of(device), generator_of(device).get_state()
        self._training = model.training

    def gradients(self, leaves: Sequence[Tensor], cotangents: Gradients) -> Gradients:
        if self._model.training != self._training:
            raise RuntimeError("The model's mode has changed since this forward, which hotloop has to run again.")
        higher = torch.is_grad_enabled()
        twins = {id(each): each.view_as(each) if higher else each.detach().requires_grad_() for each in leaves}
        state = {name: twins[id(each)] for name, each in self._model.named_parameters() if id(each) in twins}
        state |= {name: each.clone() for name, each in self._model.named_buffers()}
        with self._same_numbers(), self._context.restored(self._device):
            with _reparametrize_module(self._model, state, tie_weights=True):
                outputs, _ = _taken_apart(self._call([twins.get(id(each), each) for each in self._tensors]))
            pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[1] is not None]
        roots, given = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        trained = [twins[id(each)] for each in leaves]
        return torch.autograd.grad(roots, trained, given, create_graph=higher, allow_unused=True)

    @contextmanager
    def _same_numbers(self) -> Iterator[None]:
        generator = generator_of(self._device)
        now = generator.get_state()
        generator.set_state(self._generator)
        try:
            yield
        finally:
            generator.set_state(now)


def _leaves_of(roots: Sequence[Tensor]) -> set[int]:
    """The ids of the tensors that a backward from these gives a gradient."""
    seen: set[Any] = set()
    waiting = [each.grad_fn for each in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if isinstance(node, torch._C._functions.AccumulateGrad)}  # type: ignore[attr-defined]


def _taken_apart(result: Any) -> tuple[list[Tensor], Any]:
    """Its tensors, also those in objects such as a cache, and a copy of it in which they are detached."""
    found: list[Tensor] = []

    class Finding(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is Tensor.__deepcopy__:
                found.append(args[0])
                return args[0].detach()
            return func(*args, **kwargs or {})

    with Finding():
        return found, copy.deepcopy(result)

"""A region as the calls that spell it out. The patterns of a model's regions share their beginnings, in one tree.

Within a pattern a tensor is a slot: its number in the order of first appearance, whether as an input or as a result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotloop.tools.partition import Function
from hotloop.tools.partition.calls import NOTHING_SAVED, QUERIES, CallMode
from hotloop.tools.replay.recording import Layout, Region

Key = tuple[Any, ...]  # of a call's arguments. It can be read back, by `arguments`
Values = list[Any]  # by slot

PLAIN = frozenset([int, bool, str, type(None), type(...), torch.dtype])  # such a value is spelt (its type, itself)
TENSORS = frozenset([Tensor, nn.Parameter])


class Slots:
    """Numbers the tensors of a run of calls, and writes arguments as keys."""

    def __init__(self, gradients: bool) -> None:
        self.values: Values = []
        self.numbers: dict[int, int] = {}  # by id
        self.gradients = gradients

    def key(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Key:
        return (*map(self.spelt, args),), (*kwargs,), (*map(self.spelt, kwargs.values()),) if kwargs else ()

    def spelt(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple or kind is list or kind is torch.Size:
            parts: list[Any] = [list if kind is list else tuple]
        elif kind is slice:
            parts, value = [slice], (value.start, value.stop, value.step)
        elif kind is float:
            return float, value, math.copysign(1, value)
        else:
            return self.tensor(value) if isinstance(value, Tensor) else (kind, value)
        for each in value:
            parts.append((type(each), each) if type(each) in PLAIN else self.spelt(each))
        return tuple(parts)

    def tensor(self, x: Tensor) -> Any:
        if (address := id(x)) in self.numbers:
            return self.numbers[address]
        if type(x) not in TENSORS or x.layout is not torch.strided or x.is_nested:
            return None
        shape, strides = x.shape, x.stride()
        if 1 in shape:  # the stride of such an axis means nothing
            strides = tuple([step for size, step in zip(shape, strides, strict=True) if size != 1])
        return Tensor, self.add(x), shape, strides, x.dtype, x.device, self.gradients and x.requires_grad

    def add(self, tensor: Tensor) -> int:
        slot = self.numbers[id(tensor)] = len(self.values)
        self.values.append(tensor)
        return slot


def read_back(part: Any, values: Values) -> Any:
    if type(part) is int:
        return values[part]
    kind = part[0]
    if kind is tuple or kind is list or kind is slice:
        items = [read_back(each, values) for each in part[1:]]
        return slice(*items) if kind is slice else kind(items)
    return values[part[1]] if kind is Tensor else part[1]


class Made(NamedTuple):
    """A new tensor among a call's results."""

    slot: int
    blank: Tensor  # of its layout, on the meta device
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(eq=False)
class Step:
    """A call, and all that can follow it."""

    path: tuple["Step", ...] = ()  # from the first call to this one
    func: Any = None
    key: Key = ()
    kind: type | None = None  # of a result that is a sequence
    results: tuple[Made | int | None, ...] = ()
    reads: frozenset[int] = frozenset()
    is_view: bool = False
    written: tuple[int, ...] = ()  # the inputs that the path changes
    following: dict[Any, dict[Key, "Step"]] = field(default_factory=dict)
    pattern: "Pattern | None" = None  # that ends here

    @property
    def made(self) -> list[Made]:
        return [each for each in self.results if isinstance(each, Made)]

    def run(self, values: Values) -> list[tuple[int, Tensor]]:
        """Gives the new tensors, by slot."""
        args, names, named = self.key
        kwargs = {name: read_back(part, values) for name, part in zip(names, named, strict=True)} if names else {}
        result = self.func(*[read_back(part, values) for part in args], **kwargs)
        pairs = zip(self.results, result if self.kind else [result], strict=True)
        return [(made.slot, tensor) for made, tensor in pairs if isinstance(made, Made)]


@dataclass(eq=False)
class Pattern:
    region: Region
    inputs: tuple[int, ...]
    outputs: tuple[Made, ...]
    views: dict[int, Step]  # slots that are views of an input or an output, with the call that makes each
    lost: tuple[int, ...]  # the other slots that cannot be computed again after the kernel


def learn(root: Step, region: Region, forward: Function, device: torch.device) -> None:
    """Adds a region to the tree, from a run on zeros: nothing else gives the very strides of this torch and device."""
    generators = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(generators), torch.autograd.graph.saved_tensors_hooks(*NOTHING_SAVED):
        inputs = [_zeros(layout, place in region.gradients, device) for place, layout in enumerate(region.inputs)]
        with _Learning(root, inputs) as learning:
            outputs = forward(*inputs)
    slots, last = learning.slots, learning.step
    given_storages = set(map(storage_of, inputs))
    outputs = [each for each in outputs if storage_of(each) not in given_storages]  # a kernel makes only new tensors
    if region.varying and len(set(map(storage_of, outputs))) != region.varying.results:
        return  # at a size of 1, a copy has become a view
    made = {each.slot: each for step in last.path for each in step.made}
    given, taken = ([slots.numbers[id(each)] for each in tensors] for tensors in (inputs, outputs))
    views: dict[int, Step] = {}
    for step in last.path:
        if step.is_view and step.reads <= {*given, *taken, *views}:
            views |= {each.slot: step for each in step.made if each.slot not in taken}
    kept = set(map(storage_of, (*inputs, *outputs)))
    others = (slot for slot in made if slot not in taken and slot not in views)
    lost = [slot for slot in others if region.written or last.written or storage_of(slots.values[slot]) in kept]
    last.pattern = last.pattern or Pattern(region, tuple(given), tuple(made[at] for at in taken), views, tuple(lost))


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _zeros(layout: Layout, gradient: bool, device: torch.device) -> Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(layout.shape, layout.stride, strict=True))
    memory = torch.zeros(max(span, 0), dtype=getattr(torch, layout.dtype), device=device)
    return memory.as_strided(layout.shape, layout.stride).detach().requires_grad_(gradient and torch.is_grad_enabled())


class _Learning(CallMode):
    def __init__(self, root: Step, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.step, self.slots = root, Slots(torch.is_grad_enabled())
        self._versions = [(each, each._version) for each in inputs]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, slots = kwargs or {}, self.slots
        if func in QUERIES:
            return func(*args, **kwargs)
        key, result = slots.key(args, kwargs), func(*args, **kwargs)
        read = [each for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        kind = type(result) if isinstance(result, tuple | list) else None
        step = Step(func=func, key=key, kind=kind, results=tuple(map(self._noted, result if kind else [result])))
        step.path, step.reads = (*self.step.path, step), frozenset(slots.numbers[id(each)] for each in read)
        step.is_view = all(storage_of(slots.values[each.slot]) in map(storage_of, read) for each in step.made)
        step.written = tuple(slots.numbers[id(x)] for x, version in self._versions if x._version != version)
        self.step = self.step.following.setdefault(func, {}).setdefault(key, step)
        return result

    def _noted(self, x: Tensor | None) -> Made | int | None:
        if x is None or id(x) in self.slots.numbers:
            return self.slots.numbers.get(id(x))
        blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        return Made(self.slots.add(x), blank, x.shape, x.stride(), x.dtype, x.device)

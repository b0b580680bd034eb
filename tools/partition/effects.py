"""What a region does besides giving new tensors: the inputs that it writes, and the views of them that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.tasks.arguments import STATISTICS, named_arguments, written_arguments
from hotloop.tasks.gradients import forward_mode
from hotloop.tools.partition import Function, Unfit
from hotloop.tools.partition.graphs import Piece, forward_of


@dataclass(frozen=True)
class Output:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    view_of: int | None = None  # the input that it shares memory with
    offset: int = 0  # from that input's start
    is_input: bool = False


@dataclass(frozen=True)
class Effects:
    results: tuple[Output, ...]
    written: tuple[int, ...]
    ops: int  # not counting views
    random: bool = False

    @classmethod
    def of(
        cls, forward: Function, examples: Sequence[Tensor], trains: bool = False, autocast: str | None = None
    ) -> Self:
        """Runs on fake tensors, which have no values. Only a region that trains may draw numbers, as dropout does."""
        mode = forward_mode(False, autocast, examples[0].device.type)
        with torch.inference_mode(False), mode, FakeTensorMode(), Watch() as watch:
            inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in examples]
            outputs = forward(*inputs)
        if watch.random and not trains:
            raise Unfit("it draws random numbers")
        if any((x.shape, x.stride()) != (old.shape, old.stride()) for x, old in zip(inputs, examples, strict=True)):
            raise Unfit("it changes the shape of an input")
        owners = {id(x.untyped_storage()): place for place, x in enumerate(inputs)}
        new = [id(y.untyped_storage()) for y in outputs if id(y.untyped_storage()) not in owners]
        if len(set(new)) < len(new):
            raise Unfit("two of its results share memory")
        results = []
        for y in outputs:
            owner = owners.get(id(y.untyped_storage()))
            if owner is not None and y.dtype != inputs[owner].dtype:
                raise Unfit("it returns an input's memory as another dtype")
            is_input = owner is not None and y is inputs[owner]
            results.append(Output(tuple(y.shape), y.stride(), y.dtype, owner, int(y.storage_offset()), is_input))
        written = tuple(place for storage, place in owners.items() if storage in watch.written)
        if not watch.ops or not (new or written):
            raise Unfit("it computes nothing")
        return cls(tuple(results), written, watch.ops, watch.random)

    def computing(self, forward: Function) -> Function:
        """The part that a kernel replaces, which gives only the new tensors."""

        def region(*inputs: Tensor) -> tuple[Tensor, ...]:
            pairs = zip(forward(*inputs), self.results, strict=True)
            new = tuple(output for output, result in pairs if result.view_of is None)
            target = inputs[self.written[0]] if self.written else inputs[0]
            return new or (target[(0,) * target.dim()].clone(),)  # a task must return a tensor

        return region

    def around(self, kernel: Function) -> Function:
        """The whole region again, from a kernel for that part."""

        def region(*inputs: Tensor) -> list[Tensor]:
            new = iter(kernel(*inputs))
            if self.written:  # or autograd would not know that a tensor which it has saved is overwritten
                torch.autograd.graph.increment_version([inputs[place] for place in self.written])
            return [
                laid_out(next(new), each.shape, each.stride) if each.view_of is None else _view(inputs, each)
                for each in self.results
            ]

        return region


def effects_of(piece: Piece) -> Effects:
    try:
        effects = Effects.of(forward_of(piece.source), piece.examples, bool(piece.gradients), piece.autocast)
    except (RuntimeError, NotImplementedError) as error:
        raise Unfit(f"it cannot be traced: {str(error).partition(chr(10))[0]}") from None
    if not set(effects.written).isdisjoint(piece.gradients):
        raise Unfit("it changes in place a tensor that needs a gradient")
    return effects


def is_random(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Attention carries the tag whether or not it drops anything."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    return bool(named_arguments(op, args, kwargs).get("dropout_p", True))


class Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.random = self.needs_values = False
        self.ops = 0
        self.written: dict[int, object] = {}  # holds each storage, so that its id stays its own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.random |= is_random(func, args, kwargs)
        self.needs_values |= _needs_values(func, args)
        self.ops += func.namespace == "aten" and not func.is_view and "empty" not in func.__name__
        trains_norm = "batch_norm" in func.__name__ and named_arguments(func, args, kwargs).get("training")
        for tensor in written_arguments(func, args, kwargs, STATISTICS if trains_norm else ()):
            if torch._C._has_storage(tensor):
                self.written[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return func(*args, **kwargs)


def _needs_values(op: Any, args: Sequence[Any]) -> bool:
    if op is torch.ops.aten.index.Tensor:  # it has the tag for the sake of masks
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(getattr(op, "tags", ()))


def laid_out(tensor: Tensor, shape: Sequence[int], stride: tuple[int, ...]) -> Tensor:
    """Code after the region may count on the strides, as `view` does."""
    if (own := tensor.stride()) == stride:
        return tensor
    if all(size == 1 or step == wanted for size, step, wanted in zip(shape, own, stride, strict=True)):
        return tensor
    new = tensor.new_empty_strided(shape, stride)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in stride)
    new[once] = tensor[once]
    return new


def _view(inputs: Sequence[Tensor], result: Output) -> Tensor:
    base = inputs[result.view_of or 0]
    return (
        base if result.is_input else base.as_strided(result.shape, result.stride, base.storage_offset() + result.offset)
    )

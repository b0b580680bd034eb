"""Traces code that branches on its tensors' values, along the path that real examples take.

A real run notes each value that Python reads. The trace is given the same answers, and asserts each one that it acts
on. torch can follow real values by itself, but drops some of its assertions, so a kernel would take a wrong path.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

OTHER_PATH = "the values take another path through the code than the examples did"
MAX_READS = 256  # each costs a kernel a wait for the device

_READS = ("__bool__", "is_nonzero", "__int__", "__index__", "item", "tolist")


class TooManyReads(Exception):
    """The code is more a loop over values than a computation on tensors."""


class Path(TorchFunctionMode):
    """Enter it for the real run, and then `replay()` for the trace."""

    def __init__(self) -> None:
        super().__init__()
        self._values: list[Any] = []
        self._real = True

    def replay(self) -> "Path":
        self._real = False
        self._values.reverse()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("equal", "allclose"):
            same = sameness(name, *args, **(kwargs or {}))
            return same is not False and self._read(same)
        if name not in _READS or (name in ("__bool__", "item") and args[0].numel() != 1):
            return func(*args, **(kwargs or {}))
        if name == "tolist":
            return self._list(args[0])
        number = self._read(args[0] != 0 if name in _READS[:2] else args[0] if name == "item" else args[0].long())
        return number if name == "item" or isinstance(number, bool) else int(number)

    def _list(self, tensor: Tensor) -> Any:
        return [self._list(row) for row in tensor.unbind()] if tensor.dim() else self._read(tensor)

    def _read(self, tensor: Tensor) -> Any:
        if self._real:
            self._values.append(tensor.item())
            if len(self._values) > MAX_READS:
                raise TooManyReads
            return self._values[-1]
        if not self._values:  # it reads more when it is traced
            return tensor.item()
        value = self._values.pop()
        if tensor.dtype == torch.bool:
            return _assumed(tensor, bool(value))
        number = tensor.item()
        if not isinstance(number, torch.SymInt | torch.SymFloat):
            return number
        known = (_TracedFloat if tensor.is_floating_point() else _TracedInt)(number.node)
        known.value, known.tensor = (
            value,
            tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64, copy=True),
        )
        return known


def sameness(name: str, one: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`equal` or `allclose` as a tensor, since neither can be traced. False if the shapes decide."""
    if name == "allclose":
        return torch.isclose(one, other, *args, **kwargs).all()
    return one.shape == other.shape and (one == other).all()


def _assumed(condition: Tensor, holds: bool) -> bool:
    torch._assert_async(condition if holds else ~condition, OTHER_PATH)
    return holds


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if type(other) in (int, float, bool) or isinstance(other, _Traced):
            tensor, value = (other.tensor, other.value) if isinstance(other, _Traced) else (other, other)
            wide = self.tensor.double() if isinstance(value, float) else self.tensor
            return _assumed(compare(wide, tensor), compare(self.value, value))
        return getattr(super(_Traced, self), f"__{compare.__name__}__")(other)

    return method


class _Traced:
    """A symbolic number, which ops take as it is. Python may also compare it, or count with it."""

    value: Any
    tensor: Tensor

    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))

    def __bool__(self) -> bool:
        return self != 0


class _TracedFloat(_Traced, torch.SymFloat):
    pass


class _TracedInt(_Traced, torch.SymInt):
    def __int__(self) -> int:
        _assumed(self.tensor == self.value, True)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    __index__ = __int__

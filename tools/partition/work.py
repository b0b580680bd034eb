"""How fast a region could be, from one eager call: its library calls are timed, and other ops' bytes are counted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from hotloop.tasks import gradients
from hotloop.tasks.arguments import named_arguments, written_arguments
from hotloop.tools.judge.timing import clock, roofline
from hotloop.tools.judge.worker.probe import flops_of
from hotloop.tools.partition import Function

# A library call that reaches this share of its roofline is taken to be at its floor. cuBLAS reaches about 0.85 in 16
# bits on an H100. Attention also has its exponentials, and there ours did not beat cuDNN's.
AT_FLOOR, CUDNN_ATTENTION_AT_FLOOR = 0.8, 1 / 3
INDUCTOR_AT_BEST = 0.8  # of the bandwidth
IN_ITS_OWN_LAYOUT = 0.75  # of an eager convolution's time, which may include changes of layout that Inductor avoids
LAUNCH_US = 2.0
TIMINGS = 2
SLOWEST_ON_A_CPU, CPU_CALL_US = 10, 100.0  # times the roofline, and more for each call. Beyond that the CPU was busy

_NO_TRAFFIC = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh")
_GATHERS = ("index", "index_select", "gather", "take", "embedding", "nll_loss_forward")
_SCATTERS = ("index_", "_index_put", "scatter")


@dataclass(frozen=True)
class Work:
    """Times of one call."""

    floor_us: float  # of any kernel that does not change the algebra
    eager_us: float  # by the same count: the library calls, and each other op as a pass over its tensors
    inductor_us: float  # at its best: the library calls, and all that lies between them fused
    bare: bool  # it is nothing but library calls at their floors

    def possible_gain_us(self, measured_us: float) -> float:
        """A CPU's caches can put the measured time under the floor. The counted one still shows what fusing saves."""
        return 0.0 if self.bare else measured_us * (1 - self.floor_us / max(measured_us, self.eager_us))


def work_of(
    forward: Function, inputs: Sequence[Tensor], trained: Sequence[int] = (), autocast: str | None = None
) -> Work:
    """With a backward pass for the inputs at the places `trained`. The call may write its inputs."""
    device = "cuda" if any(x.is_cuda for x in inputs) else "cpu"
    inputs = [x.detach().requires_grad_(place in trained) for place, x in enumerate(inputs)]
    wanted, count = [inputs[place] for place in trained], _Count(device)
    with count, gradients.forward_mode(bool(wanted), autocast, device):
        results = tree_leaves(forward(*inputs))
    if outputs := gradients.differentiable(results):
        cotangents = [output.detach().clone() for output in outputs]
        with count:
            results += torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True)
    return count.work(_tensors(results))


@dataclass
class _Buffer:
    made_by: str  # "", "library" or "loop": any other op
    read: int = 0  # the most bytes that one op took
    read_in_loops: int = 0
    written: int = 0
    result: bool = False
    for_library: bool = False


class _Count(TorchDispatchMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device, self._roof = device, roofline.measure(device)
        self._by_storage = WeakIdKeyDictionary()
        self._buffers: list[_Buffer] = []
        self._calls_us = self._inductors_calls_us = self._call_floors_us = self._loops_us = 0.0
        self._bare = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(_NO_TRAFFIC):
            return result
        reads = [] if name.endswith("_like") or name.startswith("new_") else _tensors((args, kwargs))
        changed = list(written_arguments(func, args, kwargs))
        writes, most = changed or _tensors(result), math.inf
        if name in _GATHERS:
            most = sum(map(_nbytes, writes))
        elif changed and name.startswith(_SCATTERS):
            most = sum(map(_nbytes, reads[1:]))
        flops, moved = flops_of(func, args, kwargs, result), 0
        for tensor in reads:
            buffer, size = self._buffer(tensor.untyped_storage(), ""), int(min(_nbytes(tensor), most))
            buffer.read, moved = max(buffer.read, size), moved + size
            buffer.for_library |= bool(flops)
            buffer.read_in_loops = max(buffer.read_in_loops, 0 if flops else size)
        for tensor in writes:
            buffer = self._buffer(tensor.untyped_storage(), "library" if flops else "loop")
            size = int(min(_nbytes(tensor), most))
            buffer.written, moved = max(buffer.written, size), moved + size
        if flops:
            causal = named_arguments(func, args, kwargs).get("is_causal")
            self._time(partial(func, *args, **kwargs), name, flops / 2 if causal else flops, moved)
        elif any(x.device.type == self._device for x in writes):
            self._loops_us += LAUNCH_US + self._roof.floor_us(moved, 0)
            self._bare = False
        return result

    def work(self, results: Sequence[Tensor]) -> Work:
        for tensor in results:
            self._buffer(tensor.untyped_storage(), "").result = True
        given = [each for each in self._buffers if not each.made_by]
        least = sum(each.read + each.written for each in given)
        least += sum(each.written for each in self._buffers if each.made_by and each.result)
        fused = sum(each.written for each in given) + sum(
            each.written * (each.result or each.for_library) if each.made_by == "loop" else each.read_in_loops
            for each in self._buffers
        )
        fused_us = bool(fused) * LAUNCH_US + self._roof.floor_us(fused, 0) / INDUCTOR_AT_BEST
        return Work(
            floor_us=max(self._call_floors_us, self._roof.floor_us(least, 0)),
            eager_us=self._calls_us + self._loops_us,
            inductor_us=self._inductors_calls_us + fused_us,
            bare=self._bare,
        )

    def _time(self, call: Function, name: str, flops: float, moved: int) -> None:
        us = min(clock.time_call(call, self._device, drain=False).us for _ in range(TIMINGS))
        if self._device == "cpu":
            us = min(us, SLOWEST_ON_A_CPU * self._roof.floor_us(moved, flops) + CPU_CALL_US)
        enough = CUDNN_ATTENTION_AT_FLOOR if "cudnn_attention" in name else AT_FLOOR
        no_rival = self._device == "cpu" and "conv" not in name  # our kernels for a CPU call the same library
        arithmetic_us = self._roof.floor_us(0, flops)
        self._calls_us += us
        self._inductors_calls_us += us * (IN_ITS_OWN_LAYOUT if "conv" in name else 1)
        self._call_floors_us += us if no_rival or arithmetic_us >= enough * us else arithmetic_us
        self._bare &= no_rival or self._roof.floor_us(moved, flops) >= enough * us

    def _buffer(self, storage: UntypedStorage, made_by: str) -> _Buffer:
        if storage not in self._by_storage:
            self._by_storage[storage] = _Buffer(made_by)
            self._buffers.append(self._by_storage[storage])
        found: _Buffer = self._by_storage[storage]
        return found


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]


def _nbytes(tensor: Tensor) -> int:
    """An axis that is broadcast counts once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)

"""One process plays every rank, and a stand-in takes the place of each collective.

The values are made up, but depend on every element that the real collective reads, so a schedule that is wrong with
real ranks is wrong here: a gather repeats this rank's shard, an all-reduce multiplies by the number of ranks, and a
reduce-scatter adds up the shards of its input.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, _create_work_from_future  # type: ignore[attr-defined]

from hotloop.tasks import TaskError
from hotloop.tools.overlap.runtime.operations import GROUP_METHODS, Collective, as_collective

LATENCY_US = 10.0  # of every collective, so that chunks are not free
# As numbers, which compare several times faster.
_SUM, _PREMUL_SUM = dist.ReduceOp.SUM.value, dist.ReduceOp.PREMUL_SUM.value

# Each operator's plain form, and the position of its async_op. Functional collectives use the coalesced forms.
_OPERATORS = {
    "allreduce_": ("allreduce_", 4),
    "_allgather_base_": ("_allgather_base_", 3),
    "_reduce_scatter_base_": ("_reduce_scatter_base_", 4),
    "allgather_into_tensor_coalesced_": ("_allgather_base_", 3),
    "reduce_scatter_tensor_coalesced_": ("_reduce_scatter_base_", 4),
}


class StandIn:
    """Replaces torch's c10d operators in this process, until it is closed."""

    def __init__(self, device: str, world_size: int) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
        self.us_per_byte = 0.0
        self.dtypes: set[torch.dtype] = set()  # that are timed. The rest, as for float64's truth, compile no kernel
        self._launch: Callable[..., None] | None = None
        if device == "cuda":
            from hotloop.tools.overlap.stand_in_kernel import launch_stand_in

            self._launch = launch_stand_in
        self._stream = torch.cuda.Stream() if device == "cuda" else None  # for calls with async_op, as NCCL's own
        self._thread = ThreadPoolExecutor(1)
        self._library = torch.library.Library("c10d", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the override
            for name, (plain, flag_at) in _OPERATORS.items():
                operator = self._operator(plain, flag_at, coalesced=name != plain)
                self._library.impl(name, operator, device.upper(), allow_override=True)
        self._methods = {name: vars(dist.ProcessGroup)[name] for name in GROUP_METHODS.values()}
        for kind, name in GROUP_METHODS.items():
            setattr(dist.ProcessGroup, name, self._method(kind, getattr(dist.ProcessGroup, name)))

    def pace(self, communication_us: float, collectives: Sequence[tuple[str, int]]) -> None:
        """So that these collectives, each with its bytes, take so long together."""
        moving_us = max(0.0, communication_us - LATENCY_US * len(collectives))
        self.us_per_byte = moving_us / sum(size for _, size in collectives)

    def close(self) -> None:
        self._thread.shutdown()
        self._library._destroy()
        for name, method in self._methods.items():
            setattr(dist.ProcessGroup, name, method)
        dist.destroy_process_group()

    def _method(self, kind: Any, dispatched: Callable[..., Any]) -> Callable[..., Any]:
        """An operator written in Python costs the host several times what NCCL's does. A plain call goes round it."""

        def method(group: dist.ProcessGroup, *args: Any, **named: Any) -> Any:
            watched = torch._C._len_torch_dispatch_stack()
            if named or watched or not args or getattr(args[-1], "asyncOp", True):
                return dispatched(group, *args, **named)
            tensors = [*args[0], *args[0]] if kind == "all_reduce" else args[:-1]
            reduction = dist.ReduceOp.SUM if kind == "all_gather" else args[-1].reduceOp.op
            if len(tensors) != 2 or reduction.value == _PREMUL_SUM or not all(map(self._is_plain, tensors)):
                return dispatched(group, *args)
            self._run(Collective(kind, tensors[1], tensors[0], group, reduction))
            return None  # as NCCL does when it launches on the current stream

        return method

    def _is_plain(self, tensor: Tensor) -> bool:
        here = tensor.is_cuda if self._launch else tensor.is_cpu
        return (
            type(tensor) is Tensor and here and not tensor.is_sparse and tensor.is_contiguous() and tensor.numel() > 0
        )

    def _operator(self, name: str, flag_at: int, coalesced: bool) -> Callable[..., Any]:
        def operator(*args: Any) -> Any:
            plain = (*args[0], *args[1], *args[2:]) if coalesced else args
            collective = as_collective(f"c10d::{name}", plain) if len(plain) == len(args) else None
            if collective is None:
                raise TaskError(f"the stand-in for {name.strip('_')} takes one contiguous tensor that is not empty")
            async_op = args[flag_at] if len(args) > flag_at else True  # torch drops trailing defaults
            work = self._start(collective, async_op).boxed()
            return work if coalesced else (args[0], work)

        return operator

    def _start(self, collective: Collective, async_op: bool) -> Any:
        if not async_op:
            self._run(collective)
            return FakeWork()
        done: torch.futures.Future[Any]
        if self._stream is None:
            done = torch.futures.Future()
            self._thread.submit(self._run, collective).add_done_callback(lambda _: done.set_result(None))
        else:
            # A future with a device orders the waiter's stream after this one, and keeps the tensors from reuse.
            done = torch.futures.Future(devices=[self._stream.device])
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._run(collective)
                collective.source.record_stream(self._stream)
                collective.target.record_stream(self._stream)
                done.set_result(collective.tensors)
        return _create_work_from_future(done)

    def _run(self, collective: Collective) -> None:
        source, target, ranks = collective.source, collective.target, collective.group.size()
        adds = collective.reduction.value == _SUM
        reads = ranks if adds and collective.kind == "reduce_scatter" else 1
        scale = ranks if adds and collective.kind == "all_reduce" else 1
        duration_us = LATENCY_US + self.us_per_byte * max(source.nbytes, target.nbytes)
        if self._launch and source.dtype in self.dtypes:
            return self._launch(source, target, reads, scale, round(duration_us * 1e3))
        if not self._launch:
            time.sleep(duration_us / 1e6)
        _move(source, target, reads, scale)


@torch.inference_mode()
def _move(source: Tensor, target: Tensor, reads: int, scale: int) -> None:
    count = min(source.numel(), target.numel())
    first, *rest = source.view(-1, count)[:reads]
    target.view(-1, count).copy_(sum(rest, first) * scale)

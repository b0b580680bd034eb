"""Times one call inside a worker. Baselines and candidates both go through here."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop.tools.judge.nvidia import driver

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_CPU_FLUSH_BYTES_PER_THREAD = 4 << 20
_HEAD_START_CYCLES = 3_000_000  # about 1.5 ms
_WARM_CALLS, _WARM_S = 3, 0.03
_NEARLY_HOST_BOUND = 0.8  # of the device's time


class Timed(NamedTuple):
    result: Any
    us: float
    late_us: float  # how long the device stayed busy after the caller's stream had finished
    launch_us: float = 0.0  # the host's time in the call, on a GPU


def method(device: str, drain: bool, graphs: bool = False) -> str:
    if device == "cpu":
        return "wall clock, one call after an L2 flush"
    start = "from an idle device" if drain else "queued behind a wait on the device"
    return f"CUDA events, one call after an L2 flush, {start}, {'as CUDA graphs' if graphs else 'no graphs'}"


def capture(call: Callable[[], Any]) -> Callable[[], Any]:
    """As a CUDA graph, of a call that has run before. Each replay writes the same tensors, and returns them."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def instruments() -> tuple[object, ...]:
    """What a candidate must leave as it found it."""
    event = torch.cuda.Event
    tools = (event, event.record, event.synchronize, event.elapsed_time, torch.cuda.synchronize, time.perf_counter)
    modes = (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack())
    return (*tools, *modes, Tensor.copy_, torch.cuda.CUDAGraph.replay, time_call, capture, driver.synchronize)


@functools.cache
def _ballast(device: str) -> Tensor:
    if device == "cpu":
        return torch.ones(_CPU_FLUSH_BYTES_PER_THREAD * torch.get_num_threads() // 4, dtype=torch.float32)
    size = 5 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.ones(size // 4, dtype=torch.float32, device=device)


def flush(device: str) -> None:
    """By reading: a write would leave dirty lines for the timed kernel to pay for."""
    _ballast(device).sum()


def time_call(call: Callable[[], Any], device: str, drain: bool, head_starts: int = 1) -> Timed:
    """Without `drain` the call is queued while the device is busy, as it would be in a model. A worker that has just
    woken launches slowly and unevenly, and that would count against whichever side has more Python to run. A
    stranger's kernel gets no such head start, since it could put it to use on another stream.
    """
    if device == "cpu":
        flush(device)
        began = time.perf_counter()
        result = call()
        return Timed(result, (time.perf_counter() - began) * 1e6, 0.0)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream()
    torch.cuda.synchronize()
    if drain:
        driver.reset_persisting_l2()
    else:
        torch.cuda._sleep(head_starts * _HEAD_START_CYCLES)
    flush(device)
    if drain:
        torch.cuda.synchronize()
    start.record(stream)
    began = time.perf_counter()
    result = call()
    launch_us = (time.perf_counter() - began) * 1e6
    end.record(stream)
    end.synchronize()
    finished = time.perf_counter()
    driver.synchronize()
    late_us = (time.perf_counter() - finished) * 1e6
    return Timed(result, start.elapsed_time(end) * 1e3, late_us, launch_us)


def may_wait_for_host(us: Sequence[float], launches_us: Sequence[float]) -> bool:
    """The device's times leave out as much of the host's as the head start hid, however long the call is."""
    return min(launches_us) > _NEARLY_HOST_BOUND * min(us)


def warm_launch_us(call: Callable[[], Any]) -> float:
    """The least of calls that follow each other, as in a model. A host that has just waited is up to thrice slower."""
    times, until = list[float](), time.perf_counter() + _WARM_S
    while len(times) < _WARM_CALLS or time.perf_counter() < until:
        began = time.perf_counter()
        call()
        times.append((time.perf_counter() - began) * 1e6)
    return min(times)


def sustained(us: Sequence[float], launch_us: float) -> tuple[float, ...]:
    """Calls cannot follow each other faster than a warm host launches them."""
    return tuple(max(each, launch_us) for each in us)


def time_triton_kernels(call: Callable[[], Any]) -> dict[str, float]:
    from triton import knobs

    marks: list[tuple[str, torch.cuda.Event]] = []

    def mark(metadata: Any) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        marks.append((metadata.get()["name"], event))

    hooks = (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook)
    for hook in hooks:
        hook.add(mark)
    try:
        for _ in range(4):  # lets the host run ahead, or the gaps between launches would count
            flush("cuda")
        call()
    finally:
        for hook in hooks:
            hook.remove(mark)
    torch.cuda.synchronize()
    times: dict[str, float] = {}
    for (name, start), (_, end) in zip(marks[::2], marks[1::2], strict=True):
        times[name] = times.get(name, 0.0) + start.elapsed_time(end) * 1e3
    return times


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system by a threshold that depends on a process's history. Page faults would
    then slow one side of a race and not the other.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@functools.cache
def _openmp_pause() -> Any:
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


def settle(device: str) -> None:
    """Leaves the device idle for another process. OpenMP's threads spin for milliseconds after their last job."""
    if device == "cuda":
        torch.cuda.synchronize()
    elif pause := _openmp_pause():
        pause(1)

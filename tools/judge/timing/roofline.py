"""What the hardware can do: an estimate to aim at, and a limit that no kernel can beat."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from hotloop.tools.judge.nvidia import driver
from hotloop.tools.judge.timing import clock
from hotloop.tools.target import detect

_SUSTAINED = 0.75  # of the tensor cores' peak at the highest clock: an H100 reaches about 800 of 1070 TFLOP/s
_COPY_SHARE = 0.9  # of the rated bandwidth: a copy on an H100 reaches 0.91
_CPU_CACHE_BYTES_PER_S = 400e9  # for each thread: more than any core loads from its first-level cache


@dataclass(frozen=True)
class Roofline:
    cache_bytes: int
    copy_bytes_per_s: float  # measured, reads and writes together
    peak_bytes_per_s: float
    flops_per_s: float  # half precision on a GPU, float32 on a CPU

    def floor_us(self, moved_bytes: int, flops: float) -> float:
        return 1e6 * max(moved_bytes / self.copy_bytes_per_s, flops / self.flops_per_s)

    def limit_us(self, read_bytes: int, written_bytes: int) -> float:
        """Half of the reads may be saved by symmetry, and the last writes may still be in the cache."""
        return 1e6 * (read_bytes / 2 + max(0, written_bytes - self.cache_bytes)) / self.peak_bytes_per_s


def memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@functools.cache
def measure(device: str) -> Roofline:
    size = 1 << 30 if device == "cuda" else 1 << 26
    source, target = torch.ones(size // 4, device=device), torch.ones(size // 4, device=device)
    copy = 2 * size / _best_s(lambda: target.copy_(source), device)
    if device == "cpu":
        square = torch.ones(512, 512)
        flops = 2 * 512**3 / _best_s(lambda: square @ square, device)
        return Roofline(0, copy, _CPU_CACHE_BYTES_PER_S * (os.cpu_count() or 1), flops)
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    per_cycle = detect("cuda").gpu.tensor_flops_per_cycle * card.multi_processor_count
    peak = max(driver.peak_bytes_per_s(), copy)
    copy = max(copy, _COPY_SHARE * peak)  # it is timed once, and a process that starts on the GPU can spoil that
    return Roofline(card.L2_cache_size, copy, peak, per_cycle * driver.clock_hz() * _SUSTAINED)


def _best_s(call: Callable[[], object], device: str) -> float:
    if device == "cuda":
        return min(clock.time_call(call, device, drain=False).us for _ in range(3)) / 1e6
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)

"""Races ways to run a whole model, by the wall time of a call that starts and ends with an idle device."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from hotloop.tools.judge.timing.lock import lock_for
from hotloop.tools.judge.timing.race import Side, race
from hotloop.tools.judge.worker.watch import HostMemory
from hotloop.tools.models.example import Example
from hotloop.tools.partition import Function

WARM_UPS, ROUNDS = 2, 14


@dataclass(frozen=True)
class Timed:
    us: list[float]  # one for each round
    peak_bytes: int | None  # with the weights and their gradients


def race_models(call: Example, entrants: Mapping[str, Function], held: Mapping[str, int]) -> dict[str, Timed]:
    """`held` are the bytes that an entrant keeps from call to call."""
    peaks: dict[str, int] = {}
    on_gpu = call.device == "cuda"

    def timed(name: str) -> float:
        with call.fresh() as (args, kwargs):
            if on_gpu:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
            began = time.perf_counter()
            call.step(entrants[name], args, kwargs)
            if on_gpu:
                torch.cuda.synchronize()
            us = (time.perf_counter() - began) * 1e6
        if on_gpu:
            peaks[name] = torch.cuda.max_memory_allocated() - before
        return us

    sides = {name: Side(partial(timed, name)) for name in entrants}
    lock = lock_for(call.device)
    try:
        with lock.hold():
            for side in [*sides.values()] * WARM_UPS:
                side.time()
            race([*sides.values()], call.device, ROUNDS)
    finally:
        lock.close()
    if not on_gpu:  # in calls of their own, as counting slows them
        peaks = {name: peak_bytes(side.time, "cpu") for name, side in sides.items()}
    weights = sum(each.nbytes for each in (*call.model.parameters(), *call.model.buffers()))
    return {name: Timed(side.us, weights + held.get(name, 0) + peaks[name]) for name, side in sides.items()}


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most that torch holds at once, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with (memory := HostMemory()):
        work()
    return memory.peak_bytes

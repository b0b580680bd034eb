"""Lets Triton's interpreter run a persistent kernel, whose programs wait for each other.

The interpreter runs programs one after another. Here each has a thread, one runs at a time, and at every atomic
operation a seeded draw says which goes on. So a missing wait shows as a wrong value, the same way on every run.
"""

import random
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


class _Turns:
    def __init__(self, programs: int, enter: Callable[[int], None]) -> None:
        self.gates = {number: threading.Semaphore(0) for number in range(programs)}
        self.chance, self.enter, self.running = random.Random(0), enter, 0
        self.errors: list[BaseException] = []

    def run(self, kernel: Callable[[], None]) -> None:
        threads = [threading.Thread(target=self._program, args=(number, kernel), daemon=True) for number in self.gates]
        for thread in threads:
            thread.start()
        self._hand_over()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]

    def pause(self) -> None:
        gate = self.gates[self.running]
        self._hand_over()
        gate.acquire()
        if self.errors:
            raise RuntimeError("another program failed")

    def _hand_over(self) -> None:
        if self.gates:
            self.running = self.chance.choice(list(self.gates))
            self.enter(self.running)
            self.gates[self.running].release()

    def _program(self, number: int, kernel: Callable[[], None]) -> None:
        self.gates[number].acquire()
        try:
            with np.errstate(all="ignore"):
                kernel()
        except BaseException as error:
            self.errors.append(error)
        del self.gates[number]
        self._hand_over()


def switch_on() -> None:
    """A launch is taken to be persistent if it says whether it is cooperative."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, plain_launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    plain_atomic = builder.create_atomic_rmw

    def launch(self: Any, *tensors: Any, **options: Any) -> Any:
        # The interpreter ignores these options, and so would drop assertions.
        builder.options = interpreter.InterpreterOptions(debug=options.get("debug", False), sanitize_overflow=False)
        if "launch_cooperative_grid" not in options:
            return plain_launch(self, *tensors, **options)
        turns = _Turns(self.grid[0], lambda number: builder.set_grid_idx(number, 0, 0))

        def atomic(*arguments: Any) -> Any:
            turns.pause()
            return plain_atomic(*arguments)

        builder.create_atomic_rmw = atomic
        builder.set_grid_dim(self.grid[0], 1, 1)
        patches = interpreter._patch_lang(self.fn)
        try:
            turns.run(partial(self.fn, *map(interpreter._implicit_cvt, tensors)))
        finally:
            patches.restore()
            builder.create_atomic_rmw = plain_atomic

    def scalar(number: int, dtype: Any) -> Any:
        return tl.tensor(interpreter.TensorHandle(np.array([number], dtype.name), dtype), dtype)

    def assembly(text: str, _constraints: str, tiles: Any, dtype: Any, **_: Any) -> Any:
        if not (text.startswith("shl.b32") and tiles[0].dtype == tl.bfloat16):
            raise NotImplementedError("the only assembly that can be interpreted is ours, which widens bfloat16")
        return tiles[0].to(dtype)

    interpreter.GridExecutor.__call__ = launch
    tl.inline_asm_elementwise = assembly
    tl.extra.cuda.globaltimer = lambda: scalar(time.perf_counter_ns(), tl.int64)
    tl.extra.cuda.smid = lambda: scalar(builder.grid_idx[0], tl.int32)

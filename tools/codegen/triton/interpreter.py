"""Runs generated Triton on CPU tensors, to check values where there is no GPU."""

import multiprocessing
import os
import random
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.tools import interpreted_numbers
from hotloop.tools.codegen.host import load, run_all


class Interpreter(ProcessPoolExecutor):
    """Triton chooses between compiling and interpreting when it is imported, so this has a process of its own."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), switch_on)

    def run(self, source: str, inputs: Sequence[Tensor], cotangents: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """Inputs that the program writes are changed in place, since the process shares their memory."""
        return self.submit(run_on_cpu, source, list(inputs), list(cotangents)).result()


def switch_on() -> None:
    """Makes this process interpret. It must not have imported Triton yet."""
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # fills what torch.empty gives with NaN
    np.seterr(all="ignore")
    interpreted_numbers.mend()
    _mend_interpreter()
    _patch_language_once()
    _interleave_programs()


def _mend_interpreter() -> None:
    """Works around the places where the interpreter is far slower than a GPU's result needs, or differs from it."""
    from triton.runtime.interpreter import ReduceOps

    plain_reduce = ReduceOps.apply_impl
    whole: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "multiply": np.prod}

    def reduce(self: Any, tiles: Any) -> Any:
        """It would call our combining functions once for each element."""
        if fast := whole.get(self.combine_fn.fn.__name__):
            return self.to_tensor(fast(tiles[0].handle.data, axis=self.axis, keepdims=self.keep_dims), tiles[0].dtype)
        return plain_reduce(self, tiles)

    ReduceOps.apply_impl = reduce


def _patch_language_once() -> None:
    """It would replace all of `tl` for every launch and every call of a function, in a third of the whole time."""
    import triton.language as tl
    from triton.runtime import interpreter

    plain_patch, patched = interpreter._patch_lang, set[Any]()

    def patch(function: Any) -> Any:
        if languages := {each for each in function.__globals__.values() if each is tl or each is tl.core} - patched:
            plain_patch(function)
            patched.update(languages)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch


def run_on_cpu(source: str, inputs: Sequence[Tensor], cotangents: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    with tempfile.TemporaryDirectory() as folder:
        return run_all(load(source.replace('torch.device("cuda")', '"cpu"'), Path(folder)), inputs, cotangents)


class _Turns:
    """The programs of a persistent kernel wait for each other, and the interpreter would run them one after another.

    Here each has a thread, one runs at a time, and at every atomic operation a seeded draw says which goes on. So a
    missing wait shows as a wrong value, the same way on every run.
    """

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


def _interleave_programs() -> None:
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
        interpreter._patch_lang(self.fn)
        try:
            turns.run(partial(self.fn, *map(interpreter._implicit_cvt, tensors)))
        finally:
            builder.create_atomic_rmw = plain_atomic

    def scalar(number: int, dtype: Any) -> Any:
        return tl.tensor(interpreter.TensorHandle(np.array([number], dtype.name), dtype), dtype)

    def assembly(text: str, _constraints: str, tiles: Any, dtype: Any, **_: Any) -> Any:
        if function := {"tanh.approx.f32": np.tanh, "rcp.approx.ftz.f32": np.reciprocal}.get(text.split()[0]):
            return tl.tensor(interpreter.TensorHandle(function(tiles[0].handle.data), dtype), tiles[0].type)
        if not (text.startswith("shl.b32") and tiles[0].dtype == tl.bfloat16):
            raise NotImplementedError("the only assembly that can be interpreted is that of our own kernels")
        return tiles[0].to(dtype)

    interpreter.GridExecutor.__call__ = launch
    tl.inline_asm_elementwise = assembly
    tl.extra.cuda.globaltimer = lambda: scalar(time.perf_counter_ns(), tl.int64)
    tl.extra.cuda.smid = lambda: scalar(builder.grid_idx[0], tl.int32)

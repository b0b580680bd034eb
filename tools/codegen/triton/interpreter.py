"""Runs generated Triton on CPU tensors, to check values where there is no GPU."""

import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.tools.codegen.host import load
from hotloop.tools.codegen.triton import interleave


class Interpreter(ProcessPoolExecutor):
    """Triton chooses between compiling and interpreting when it is imported, so this has a process of its own."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), switch_on)

    def run(self, source: str, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Inputs that the program writes are changed in place, since the process shares their memory."""
        return self.submit(run_on_cpu, source, list(inputs)).result()


def switch_on() -> None:
    """Makes this process interpret. It must not have imported Triton yet."""
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # fills what torch.empty gives with NaN
    np.seterr(all="ignore")
    _mend_interpreter()
    interleave.switch_on()


def _mend_interpreter() -> None:
    """Works around the places where the interpreter is far slower than a GPU's result needs, or differs from it."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

    plain_reduce, plain_dot, plain_splat = (
        ReduceOps.apply_impl,
        InterpreterBuilder.create_dot,
        InterpreterBuilder.create_splat,
    )
    whole: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "multiply": np.prod}

    def reduce(self: Any, tiles: Any) -> Any:
        """It would call our combining functions once for each element."""
        if fast := whole.get(self.combine_fn.fn.__name__):
            return self.to_tensor(fast(tiles[0].handle.data, axis=self.axis, keepdims=self.keep_dims), tiles[0].dtype)
        return plain_reduce(self, tiles)

    def dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        """It would multiply the raw bits of bfloat16."""
        a, b = (self.cast_impl(tile, tl.float32) if tile.dtype == tl.bfloat16 else tile for tile in (a, b))
        return plain_dot(self, a, b, *rest)

    def splat(self: Any, kind: Any, scalar: Any) -> Any:
        """It would give a scalar comparison the type of what was compared."""
        return plain_splat(self, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def cast(self: Any, tile: Any, kind: Any) -> Any:
        """It would truncate to bfloat16, and take an integer for its bits."""
        if kind.scalar != tl.bfloat16:
            return plain_cast(self, tile, kind)
        rounded = torch.from_numpy(np.array(plain_cast(self, tile, tl.float32).data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    ReduceOps.apply_impl, InterpreterBuilder.create_dot, InterpreterBuilder.create_splat = reduce, dot, splat
    plain_cast, InterpreterBuilder.cast_impl = InterpreterBuilder.cast_impl, cast


def run_on_cpu(source: str, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    with tempfile.TemporaryDirectory() as folder:
        return load(source.replace('torch.device("cuda")', '"cpu"'), Path(folder)).run(*inputs)

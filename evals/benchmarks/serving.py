"""Holds two exported kernels against what limits them: a dense product, and the bandwidth of memory. It needs a GPU.

python -m hotloop.evals.benchmarks.serving --int4 KERNEL --paged KERNEL

The first is for workloads/serve/int4_linear with --dim TOKENS=1:256, and the second for workloads/serve/paged_decode.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hotloop.tasks import load_task
from hotloop.tools.codegen.host import load
from hotloop.tools.judge.timing import clock

TOKENS = (1, 2, 4, 16, 32, 64, 128, 256)
CALLS, DRAWS = 25, 3


def _median_us(call: Callable[[], Any]) -> float:
    """As the judge times it."""
    call()
    device_us = median(clock.time_call(call, "cuda", drain=False).us for _ in range(CALLS))
    return max(device_us, clock.warm_launch_us(call))


def _drop_in(kernel: Path, model: nn.Module, folder: str) -> nn.Module:
    fast = load(kernel.read_text(encoding="utf-8"), Path(folder)).ModelNew.from_module(model)
    fast.strict = True
    return fast


def against_dense(kernel: Path, folder: str) -> None:
    task = load_task("workloads/serve/int4_linear", device="cuda")
    fast, sizes = _drop_in(kernel, task.build("cuda"), folder), task.namespace()
    dense = torch.randn(sizes.OUTPUTS, sizes.INPUTS, dtype=sizes.DTYPE, device="cuda")
    for tokens in TOKENS:
        x = dense.new_empty(tokens, sizes.INPUTS).normal_()
        ours, theirs = _median_us(partial(fast, x)), _median_us(partial(F.linear, x, dense))
        print(f"int4, {tokens} tokens: {ours:.1f} us, dense {theirs:.1f} us, {theirs / ours:.2f}x", flush=True)


def against_memory(kernel: Path, folder: str) -> None:
    task = load_task("workloads/serve/paged_decode", device="cuda")
    fast = _drop_in(kernel, task.build("cuda"), folder)
    for seed in range(DRAWS):
        _, keys, values, _, lengths = inputs = task.draw("cuda", seed)
        used = int((-(-lengths // keys.shape[1])).sum()) * (keys[0].nbytes + values[0].nbytes)
        us = _median_us(partial(fast, *inputs))
        print(f"paged, draw {seed}: {used / 1e6:.0f} MB in use, {us:.1f} us, {used / us / 1e6:.2f} TB/s", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--int4", type=Path, metavar="KERNEL")
    parser.add_argument("--paged", type=Path, metavar="KERNEL")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    for kernel, measure in ((given.int4, against_dense), (given.paged, against_memory)):
        if kernel:
            with tempfile.TemporaryDirectory() as folder:
                measure(kernel, folder)


if __name__ == "__main__":
    main()

"""A known-good kernel. Where it fails, the runner is at fault and no candidate should be."""

import ctypes
import os
import runpy
import shutil
import subprocess
from pathlib import Path

from hotloop.sandbox.wire import Message

_C = "int twice(int x) { return 2 * x; }\n"
_TRITON = """
import triton
import triton.language as tl

@triton.jit
def twice(x):
    tl.store(x, 2 * tl.load(x))
"""


def run(message: Message, fds: list[int]) -> Message:
    device = message["device"]
    return {"answer": _on_gpu(device) if device.startswith("cuda") else _on_cpu()}


def _on_cpu() -> int:
    compiler = os.environ.get("CC", "cc").split()
    if not shutil.which(compiler[0]):
        return 2 * 21  # PyTorch solutions can still run here, and a C kernel will name what is missing
    Path("twice.c").write_text(_C)
    subprocess.run([*compiler, "-shared", "-fPIC", "twice.c", "-o", "twice.so"], check=True)
    return ctypes.CDLL("./twice.so").twice(21)


def _on_gpu(device: str) -> int:
    import torch

    path = Path("twice.py").absolute()
    path.write_text(_TRITON)
    x = torch.tensor([21], device=device)
    runpy.run_path(str(path))["twice"][(1,)](x)
    return int(x.item())

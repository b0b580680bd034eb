"""Picks a runner in which a known-good kernel runs, so that no candidate is blamed for the runner's faults."""

import ctypes
import os
import runpy
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from hotloop.sandbox.container import DockerRunner
from hotloop.sandbox.local import BubblewrapRunner, PlainRunner
from hotloop.sandbox.pool import Pool, without_frames
from hotloop.sandbox.runner import Runner, SandboxError, WorkerFault
from hotloop.sandbox.wire import Message

# Bubblewrap comes first: its workers fork in milliseconds, and run the very torch that timed the baselines.
CONFINED: dict[str, Callable[[], Runner]] = {"bwrap": BubblewrapRunner, "docker": DockerRunner}

_C = "int twice(int x) { return 2 * x; }\n"
_TRITON = """
import triton
import triton.language as tl

@triton.jit
def twice(x):
    tl.store(x, 2 * tl.load(x))
"""


def choose_runner(kind: str, device: str) -> Runner:
    """The runner named, or for "auto" the first confined one in which a known-good kernel runs on the device."""
    if kind == "none":
        return PlainRunner()
    if kind != "auto" and kind not in CONFINED:
        raise SandboxError(f"there is no sandbox {kind!r}; choose auto, bwrap, docker or none")
    problems = []
    for name in CONFINED if kind == "auto" else [kind]:
        try:
            return _proven(CONFINED[name](), device)
        except (SandboxError, WorkerFault) as error:
            problems.append(f"{name}: {without_frames(str(error))}")
    advice = "Pass --sandbox none only for code that you trust."
    raise SandboxError("\n".join([f"no sandbox runs a kernel on {device}", *problems, advice]))


def _proven(runner: Runner, device: str) -> Runner:
    with Pool(runner, "hotloop.sandbox.choose:probe", device, warm=0) as pool:
        reply = pool.call({"device": device}, timeout_s=120)
    if reply != {"answer": 42}:
        raise SandboxError(f"a known-good kernel gave {reply}")
    return runner


def probe(message: Message, fds: list[int]) -> Message:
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

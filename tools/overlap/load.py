"""From what a user types to a task with collectives. The process group must exist, since loading runs the module."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.tasks import Task, TaskError, load_task
from hotloop.tasks.arguments import tensors_in
from hotloop.tasks.load import checked_options
from hotloop.tools.overlap.messages import Setup

PATTERNS = ("matmul_all_reduce", "all_gather_matmul", "matmul_reduce_scatter")
DEFAULT_SIZES = {"cuda": (8192, 8192, 8192), "cpu": (1024, 1024, 1024)}
DEFAULT_DTYPES = {"cuda": "bf16", "cpu": "fp32"}


def check_setup(setup: Setup, world_size: int) -> None:
    """What can be refused before any rank starts."""
    if setup.task not in PATTERNS:
        if "." not in setup.task and not Path(setup.task).exists():
            raise TaskError(f"{setup.task}: no such file, and no pattern of ours. There are {', '.join(PATTERNS)}")
        if setup.size:
            raise TaskError(f"--size goes with one of our patterns; {setup.task} has its own sizes")
    elif setup.inputs:
        raise TaskError(f"{setup.task} has its own inputs; give --size M,K,N")
    elif setup.size and setup.task != "matmul_all_reduce" and setup.size[0] % world_size:
        raise TaskError(f"{setup.task} spreads its {setup.size[0]} rows evenly, so {world_size} ranks must divide them")


def load(setup: Setup, device: str, world_size: int) -> Task:
    if setup.task not in PATTERNS:
        with _InStep():
            task = load_task(setup.task, device=device, inputs=setup.inputs, dtype=setup.dtype, mode=setup.mode)
        return task.model_copy(update={"world_size": world_size})
    m, k, n = setup.size or DEFAULT_SIZES[device]
    if not setup.size:
        m += -m % world_size
    source = (Path(__file__).parent / "patterns" / f"{setup.task}.py").read_text(encoding="utf-8")
    source = re.sub(r"(?m)^m, k, n = .*$", f"m, k, n = {m}, {k}, {n}", source)
    options = checked_options(device, setup.dtype or DEFAULT_DTYPES[device], setup.mode)
    return Task(name=setup.task, source=source, world_size=world_size).model_copy(update=options)


class _InStep(TorchDispatchMode):
    """Loading tries meta tensors, then real ones. A rank that alone needed real ones would communicate alone."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace and any(tensor.is_meta for tensor in tensors_in(args)):
            raise RuntimeError("a collective needs real tensors")
        result = func(*args, **(kwargs or {}))
        if func.namespace == "_c10d_functional" and type(result) is Tensor:
            torch.ops._c10d_functional.wait_tensor(result)  # loading drops the outputs, so nothing else would
        return result

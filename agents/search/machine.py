"""What this machine offers."""

import os
import shutil

from hotloop.tasks import TaskError
from hotloop.tools.target import Device


def choose_device(wanted: Device | None) -> Device:
    import torch

    if wanted != "cpu" and torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        cause = "no GPU is visible" if torch.version.cuda or torch.version.hip else "this torch has no GPU support"
        raise TaskError(f"--device cuda needs a GPU, and {cause}. Use --device cpu, or see `hotloop doctor`")
    return "cpu"


def require_c_compiler() -> str:
    """The C back end needs one, and so does Triton for its launchers."""
    chosen = os.environ.get("CC", "").split()[:1]
    found = next(filter(None, map(shutil.which, chosen or ["cc", "gcc", "clang"])), None)
    if found is None:
        cause = f"CC is {chosen[0]!r}, which is not a program" if chosen else "none is on PATH"
        raise TaskError(f"hotloop needs a C compiler, and {cause}. Install gcc, or set CC")
    return found


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""The environment variables that a worker gets. Anything not listed stays outside."""

import os
import sys
from pathlib import Path

ALLOWED = frozenset(
    {
        *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "LANG", "LC_ALL"),
        "PYTHONPYCACHEPREFIX",
        *("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OMP_PROC_BIND", "OMP_PLACES", "MKL_NUM_THREADS", "GOMP_SPINCOUNT"),
        *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MODULE_LOADING"),
        *("ROCM_PATH", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
        *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "TORCH_CUDA_ARCH_LIST", "MAX_JOBS"),
        *("TRITON_INTERPRET", "TRITON_LIBCUDA_PATH", "TRITON_PTXAS_PATH", "TORCHINDUCTOR_COMPILE_THREADS"),
    }
)


def home() -> Path:
    """HOTLOOP_HOME: where memory and caches live."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hotloop"
    return Path(os.environ.get("HOTLOOP_HOME") or default).expanduser().absolute()


def cache_environment() -> dict[str, str]:
    """The compile caches that trusted processes share."""
    return {
        "HOTLOOP_HOME": str(home()),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or str(home() / "cache" / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(home() / "cache" / "inductor"),
    }


def inherited() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name in ALLOWED}
    if "OMP_WAIT_POLICY" not in environment:
        # By default OpenMP spins for milliseconds for a descheduled thread, which drowns a timing.
        environment.setdefault("GOMP_SPINCOUNT", "3000")
    # Extension builds look for ninja on PATH, and the virtual environment need not be active.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return environment


def private(folder: str) -> dict[str, str]:
    """Sends every build and cache to one worker's folder, so no lock, name clash or poisoned entry outlives it."""
    return {
        "HOME": folder,
        "USER": "worker",
        "TMPDIR": folder,
        "HOTLOOP_HOME": f"{folder}/.hotloop",
        "TRITON_CACHE_DIR": f"{folder}/.triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/.inductor",
        "TORCH_EXTENSIONS_DIR": f"{folder}/.extensions",
    }

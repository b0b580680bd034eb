"""Builds C and calls it. All that follows this docstring is copied into each generated module."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

# No fast math, and no multiply-adds but the written ones: x * s - max(x * s) must be exactly 0 at the maximum.
_FLAGS = "-std=c11 -O3 -fopenmp -fPIC -shared -fno-math-errno -fno-trapping-math -ffp-contract=off"


def _compile_command() -> list[str]:
    machine = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else ["-mcpu=native"]
    default = next(filter(shutil.which, ("gcc", "cc", "clang")), "gcc")
    return [*shlex.split(os.environ.get("CC", "").strip() or default), *_FLAGS.split(), *machine]


def _compile(source: str, command: list[str], folder: str) -> Path:
    if not shutil.which(command[0]):
        raise RuntimeError(f"this kernel needs a C compiler, and {command[0]} was not found; install gcc, or set CC")
    code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
    code.write_text(source, encoding="utf-8")
    done = subprocess.run([*command, str(code), "-o", str(library)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} could not build the kernel:\n{done.stderr}")
    return library


def _cache_entry(source: str, command: list[str]) -> Path:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = sorted({line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))})
    key = hashlib.sha256(repr((source, command, platform.machine(), processor)).encode()).hexdigest()[:32]
    home = os.environ.get("HOTLOOP_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hotloop")
    return Path(os.path.abspath(os.path.expanduser(home)), "cache", "c", f"{key}.so")


def _sealed(entry: Path, library: bytes) -> bytes:
    """With a checksum at its end, which the loader ignores. Loading a damaged library could kill the process."""
    return library + hashlib.sha256(entry.name.encode() + library).digest()


def _build(source: str) -> Path | None:
    """The library in the cache, or None if that cannot be written. It appears whole or not at all, with no lock."""
    command = _compile_command()
    entry = _cache_entry(source, command)
    with contextlib.suppress(OSError):
        if (found := entry.read_bytes()) == _sealed(entry, found[:-32]):
            return entry
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            library = _compile(source, command, folder).read_bytes()
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            Path(folder, entry.name).write_bytes(_sealed(entry, library))
            return Path(folder, entry.name).replace(entry)
    return None


@functools.cache
def _load(source: str) -> ctypes.CDLL:
    """torch has loaded its libgomp by now, so the kernels run on torch's own threads."""
    if entry := _build(source):
        return ctypes.CDLL(str(entry))
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(_compile(source, _compile_command(), folder)))


def _launch(
    source: str, kernel: str, *tensors: torch.Tensor, scratch_bytes: int = 0, sizes: tuple[int, ...] = ()
) -> int:
    threads = torch.get_num_threads()
    if scratch_bytes:
        tensors += (torch.empty(threads * scratch_bytes, dtype=torch.uint8, device="cpu"),)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    return getattr(_load(source), kernel)(*pointers, threads, *map(ctypes.c_int64, sizes))

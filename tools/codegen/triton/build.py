"""Compiles generated kernels for a GPU without needing one, into the cache that a later launch reads."""

import gc
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hotloop.tools.codegen.host import load
from hotloop.tools.codegen.module import CompileUnit
from hotloop.tools.ir.nest import TORCH_DTYPES, Illegal
from hotloop.tools.target import Target

_COMPILER_THREADS = 4


@dataclass(frozen=True)
class _NoDevice:
    """As much of a Triton driver as compiling asks for."""

    target: Target

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        gpu, arch = self.target.gpu, self.target.arch
        return GPUTarget(gpu.backend, int(arch.removeprefix("sm_")) if gpu.backend == "cuda" else arch, gpu.warp_size)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _device: int) -> int:
        return 0


@contextmanager
def _offline(target: Target) -> Iterator[None]:
    from triton.runtime import driver

    previous = driver._active
    driver.set_active(_NoDevice(target))
    try:
        yield
    finally:
        driver._active = previous


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11.5 to 3.11.7 raise SystemError if one `ast.parse` starts inside another, and Triton parses every
    kernel. Only a garbage collection can let a second thread in there."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def stand_in(entry: str | int) -> Any:
    """For an entry of a signature: 4096 is a size, bf16 a tensor, and `bf16 64 128` a descriptor."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    if isinstance(entry, int):
        return entry
    name, *sizes = entry.split()
    dtype, block = getattr(torch, TORCH_DTYPES[name]), [*map(int, sizes)]
    return TensorDescriptor.from_tensor(torch.empty(block, dtype=dtype, device="cpu"), block) if block else dtype


@_no_collection()
def compile_kernels(unit: CompileUnit, target: Target) -> dict[str, Any]:
    """Triton's compiled form of each kernel."""
    from triton.runtime.cache import triton_key

    triton_key()  # it hashes Triton's library, which each thread would else do for itself
    with tempfile.TemporaryDirectory() as folder, _offline(target), ThreadPoolExecutor(_COMPILER_THREADS) as pool:
        module = load(unit.code, Path(folder))

        def build(name: str, signature: Sequence[str | int], options: Mapping[str, int]) -> Any:
            try:
                return getattr(module, name).warmup(*map(stand_in, signature), grid=(1,), **options)
            except Exception as error:  # Triton's passes and assemblers share no class of error
                raise Illegal(f"{name} does not compile: {error}") from error

        return dict(pool.map(lambda kernel: (kernel[0], build(*kernel)), unit.kernels))


def precompile(unit: CompileUnit, target: Target) -> dict[str, float]:
    """The most registers, spilled bytes and shared memory that any of the kernels takes."""
    stats = {"registers": 0.0, "spills": 0.0, "shared_bytes": 0.0}
    for name, kernel in compile_kernels(unit, target).items():
        if kernel.metadata.shared > target.shared_bytes:
            raise Illegal(
                f"{name} needs {kernel.metadata.shared} bytes of shared memory and {target.name} has "
                f"{target.shared_bytes}; use smaller tiles or fewer stages"
            )
        found = {"shared_bytes": kernel.metadata.shared, **resources(kernel)}
        stats = {key: max(most, found.get(key, 0)) for key, most in stats.items()}
    return stats


def resources(kernel: Any) -> dict[str, float]:
    from triton import knobs

    if "cubin" not in kernel.asm:
        return {}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(kernel.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.run(command, capture_output=True, text=True).stdout)
    return {"registers": float(usage[1]), "spills": float(usage[2])} if usage else {}

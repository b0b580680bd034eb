"""Compiles generated kernels for a GPU without needing one, into the cache that a later launch reads."""

import ast
import gc
import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hotloop.tools.codegen.host import load
from hotloop.tools.ir.program import TORCH_DTYPES, Illegal
from hotloop.tools.target import Target

_COMPILER_THREADS = 4


@dataclass(frozen=True)
class _NoDevice:
    """As much of a Triton driver as compiling asks for."""

    arch: str

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self.arch.startswith("sm_"):
            return GPUTarget("cuda", int(self.arch[3:]), 32)
        return GPUTarget("hip", self.arch, 64)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _device: int) -> int:
        return 0


@contextmanager
def _offline(target: Target) -> Iterator[None]:
    from triton.runtime import driver

    previous = driver._active
    driver.set_active(_NoDevice(target.arch))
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


@_no_collection()
def compile_kernels(source: str, target: Target) -> dict[str, Any]:
    """Triton's compiled form of each kernel that `run` launches. The source may be a whole exported kernel.py."""
    parsed = ast.parse(source)
    functions = {node.name: node for node in parsed.body if _is_jit(node) and isinstance(node, ast.FunctionDef)}
    launches = {
        node.func.value.id: {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        for node in ast.walk(parsed)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and isinstance(node.func.value, ast.Name)
        and node.func.value.id in functions
    }
    # Only the kernels are loaded. They keep their line numbers, which are part of Triton's cache key.
    spans = [range(node.decorator_list[0].lineno, (node.end_lineno or 0) + 1) for node in functions.values()]
    lines = [line if any(n in span for span in spans) else "" for n, line in enumerate(source.split("\n"), 1)]
    lines[0] = "import triton; import triton.language as tl"

    with tempfile.TemporaryDirectory() as folder, _offline(target), ThreadPoolExecutor(_COMPILER_THREADS) as pool:
        module = load("\n".join(lines), Path(folder))

        def build(name: str) -> Any:
            listing = ast.get_docstring(functions[name]) or ""
            dtypes = [getattr(torch, TORCH_DTYPES[dtype]) for dtype in re.findall(r": (\w+)\[", listing)]
            sizes = map(int, re.findall(r": at most (\d+)", listing))
            try:
                return getattr(module, name).warmup(*dtypes, *sizes, grid=(1,), **launches[name])
            except Exception as error:  # Triton's passes and assemblers share no class of error
                raise Illegal(f"{name} does not compile: {error}") from error

        return dict(zip(launches, pool.map(build, launches), strict=True))


def _is_jit(node: ast.stmt) -> bool:
    return [ast.unparse(each) for each in getattr(node, "decorator_list", [])] == ["triton.jit"]


def precompile(source: str, target: Target) -> dict[str, float]:
    """The most registers, spilled bytes and shared memory that any of the kernels takes."""
    stats = {"registers": 0.0, "spills": 0.0, "shared_bytes": 0.0}
    for name, kernel in compile_kernels(source, target).items():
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

"""hotloop doctor"""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata

import typer

from hotloop import flags
from hotloop.display import terminal


@dataclass(frozen=True)
class _Check:
    name: str
    ok: bool
    required: bool
    detail: str  # what was found, or what is missing and how to get it


class _Missing(Exception):
    """Says what to do about it."""


def doctor(json: flags.Json = False) -> None:
    """Say what this machine lacks, and how to get it. Exits 1 if hotloop cannot run at all."""
    with terminal.working():
        findings = [_examine(name, required, check) for name, required, check in CHECKS]
    ready = all(finding.ok for finding in findings if finding.required)
    if json:
        terminal.print_json({"ok": ready, "checks": [asdict(finding) for finding in findings]})
    else:
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for finding in findings:
            absent = Text("missing", "red") if finding.required else Text("optional", "yellow")
            table.add_row(Text("ok", "green") if finding.ok else absent, finding.name, terminal.plain(finding.detail))
        terminal.console().print(table)
    raise typer.Exit(0 if ready else 1)


def _examine(name: str, required: bool, check: Callable[[], str]) -> _Check:
    from hotloop.sandbox import SandboxError
    from hotloop.tasks import TaskError

    try:
        return _Check(name, True, required, check())
    except (_Missing, TaskError, SandboxError) as error:
        return _Check(name, False, required, str(error))


def _package(name: str, purpose: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        raise _Missing(f"{purpose}: pip install {name}") from None


def _settings() -> str:
    chosen = flags.options().model_dump(exclude_defaults=True, exclude={"api_base"})
    return ", ".join(f"{name}={value}" for name, value in chosen.items()) or "the defaults"


def _c_compiler() -> str:
    from hotloop.agents.search.machine import require_c_compiler

    program = require_c_compiler()
    source = "#include <omp.h>\nint main(void) { return omp_get_max_threads(); }"
    command = [program, "-fopenmp", "-x", "c", "-", "-o", os.devnull]
    if subprocess.run(command, input=source, text=True, capture_output=True, timeout=60).returncode:
        raise _Missing(f"{program} cannot build with OpenMP: install gcc, or libomp for clang")
    return f"{program}, with OpenMP"


def _cxx_compiler() -> str:
    program = shutil.which(os.environ.get("CXX") or "g++")
    if program is None:
        raise _Missing("torch.compile needs one on a CPU, or the only baseline is eager: install g++")
    return program


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        fix = "check the driver with nvidia-smi" if built else "install a CUDA build of torch"
        raise _Missing(f"kernels will be for the CPU. For a GPU, {fix}")
    return ", ".join(torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count()))


def _nsight_compute() -> str:
    from hotloop.tools.judge.nvidia import counters

    program = counters.find()
    if program is None:
        raise _Missing("it gives a model the counters of a GPU kernel: install ncu, which comes with the CUDA toolkit")
    return program


def _sandbox() -> str:
    from hotloop.agents.search.machine import choose_device
    from hotloop.sandbox import choose_runner

    settings = flags.options()
    return choose_runner(settings.sandbox, choose_device(settings.device)).describe()


def _memory() -> str:
    from hotloop.memory.store import Memory, memory_path

    path = memory_path(flags.options().memory)
    return str(Memory(path).path) if path else "off"


CHECKS: tuple[tuple[str, bool, Callable[[], str]], ...] = (
    ("settings", True, _settings),
    ("torch", True, lambda: _package("torch", "everything needs it")),
    ("C compiler", True, _c_compiler),
    ("memory", True, _memory),
    ("C++ compiler", False, _cxx_compiler),
    ("GPU", False, _gpu),
    ("Triton", False, lambda: _package("triton", "GPU kernels need it")),
    ("Nsight Compute", False, _nsight_compute),
    ("sandbox", False, _sandbox),
    ("litellm", False, lambda: _package("litellm", "--model needs it")),
    ("Ray", False, lambda: _package("ray", "--ray needs it")),
    ("transformers", False, lambda: _package("transformers", "hf:NAME needs it")),
    ("peft", False, lambda: _package("peft", "training a language model needs it")),
)

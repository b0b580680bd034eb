"""Runs a kernel once under compute-sanitizer, from inside its worker. As a program, it is what the sanitizer runs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from hotloop.tasks.arguments import tensors_in
from hotloop.tools.judge.results import Rejected
from hotloop.tools.judge.timing import clock
from hotloop.tools.judge.worker.calling import ModuleState
from hotloop.tools.judge.worker.messages import WorkerSetup
from hotloop.tools.judge.worker.step import Step

TOOLS = ("memcheck", "racecheck")
_FOUND_ERRORS = 86
_REPORT_LINES = 12


def find(program: str = "compute-sanitizer") -> str | None:
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which(program, path=os.pathsep.join(folders))


def python_command(module: str, setup: WorkerSetup) -> list[str]:
    """What one of NVIDIA's tools is to run: the module as a program, given a file that holds the setup."""
    Path("setup.json").write_text(setup.model_dump_json())
    return [sys.executable, "-m", module, "setup.json"]


def bound_call(setup: WorkerSetup, constructor: Callable[..., torch.nn.Module]) -> Callable[[], None]:
    """Builds the kernel's module and draws its inputs. The call returns once the device is done."""
    module = setup.task.build(setup.device, setup.seed, constructor)
    inputs, signature = tensors_in(setup.task.draw(setup.device, setup.seed)), setup.signature
    for slot in signature.cotangents:
        inputs.append(slot.over(torch.UntypedStorage(slot.nbytes, device=setup.device)).normal_())
    step = Step(module, signature, inputs, ModuleState(module, signature).weights, setup.device)

    def call() -> None:
        with torch.no_grad():
            step()
        clock.settle(setup.device)

    return call


def check(setup: WorkerSetup, tool: str, timeout_s: float) -> str | None:
    """Raises Rejected for what the tool finds. Returns the reason if it could not look."""
    program = find()
    if program is None:
        return "it is not installed"
    # torch's own kernels would take minutes to check, and are not on trial.
    options = ["--tool", tool, "--error-exitcode", str(_FOUND_ERRORS), "--print-limit", "3", "--show-backtrace", "no"]
    options += ["--kernel-name-exclude", "kns=2at6native"]
    if tool == "memcheck":
        options += ["--report-api-errors", "no"]
    command = [program, *options, *python_command(__name__, setup)]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun lands in torch's own pool
    try:
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return f"it did not finish in {timeout_s:g} s"
    report = [line.strip("= ") for line in done.stdout.splitlines() if line.startswith("=====") and line.strip("= ")]
    found = any(word in line for line in report for word in ("Invalid __", "Race reported", "Misaligned"))
    if found and done.returncode:
        raise Rejected("wrong", "\n".join([f"compute-sanitizer's {tool} found a fault:", *report[:_REPORT_LINES]]))
    if done.returncode:
        return f"it could not run the kernel: {(done.stdout + done.stderr).strip()[-300:]}"
    return None


def _main(path: str) -> None:
    from hotloop.tools.judge.worker.entry import load_kernel

    setup = WorkerSetup.model_validate_json(Path(path).read_text())
    bound_call(setup, load_kernel(str(setup.path)))()


if __name__ == "__main__":
    _main(sys.argv[1])

"""Reads Nsight Compute's counters for one call of a kernel, from inside its worker. As a program, it is what ncu runs.

The program waits between its imports and the call, so that the judge holds the device only for the call. The worker's
own time limit bounds both steps, and ends all that they started.
"""

import csv
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field

from hotloop.tools.judge.nvidia import sanitizer
from hotloop.tools.judge.results import Rejected, Report
from hotloop.tools.judge.worker.messages import WorkerSetup

MOST_LAUNCHES = 12
TIMEOUT_S = 60.0  # of each step
METRICS = {
    "ns": "gpu__time_duration.sum",
    "dram_percent": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm_percent": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor_percent": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "occupancy_percent": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
}

_NAME_CHARACTERS = 80
_NAME_ALPHABET = "A-Za-z0-9_:<>, "
_READY, _GO, _OUTPUT = Path("ncu.ready"), Path("ncu.go"), Path("ncu.out")  # in the worker's folder
_POLL_S = 0.01

Reading = Annotated[float, Field(ge=0, lt=1e15)] | None  # None where the GPU has no such counter


class LaunchCounters(Report):
    name: Annotated[str, Field(pattern=f"^[{_NAME_ALPHABET}]*$", max_length=_NAME_CHARACTERS)]
    ns: Reading
    dram_percent: Reading
    sm_percent: Reading
    tensor_percent: Reading
    l2_hit_percent: Reading
    occupancy_percent: Reading
    bank_conflicts: Reading


class Counters(Report):
    launches: Annotated[tuple[LaunchCounters, ...], Field(max_length=MOST_LAUNCHES)] = ()
    failure: str | None = None  # why they could not be read


def find() -> str | None:
    return sanitizer.find("ncu")


def start(setup: WorkerSetup) -> subprocess.Popen[bytes]:
    """Returns once the kernel is imported under ncu."""
    program = find()
    if program is None:
        raise Rejected("error", "ncu is not installed")
    options = ["--csv", "--page", "raw", "--print-units", "base", "--metrics", ",".join(METRICS.values())]
    options += ["--clock-control", "none", "--profile-from-start", "off", "--launch-count", str(MOST_LAUNCHES)]
    command = [program, *options, *sanitizer.python_command(__name__, setup)]
    environment = {**os.environ, "LC_ALL": "C"}  # ncu writes numbers as the locale does
    with _OUTPUT.open("wb") as output:
        ncu = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    while not _READY.exists():
        if ncu.poll() is not None:
            raise _failure(ncu)
        time.sleep(_POLL_S)
    return ncu


def finish(ncu: subprocess.Popen[bytes]) -> Counters:
    """Lets the kernel run."""
    _GO.touch()
    ncu.wait()
    launches = parse(_OUTPUT.read_text("utf-8", "replace"))
    if ncu.returncode or not launches:
        raise _failure(ncu)
    return Counters(launches=launches)


def parse(output: str) -> tuple[LaunchCounters, ...]:
    """The table comes after whatever the kernel printed: a header, a row of units, and a row for each launch."""
    _, first_cell, rest = output.rpartition('"ID","Process ID"')
    rows = csv.DictReader((first_cell + rest).splitlines())
    return tuple(_launch(row) for row in rows if row.get("Kernel Name"))[:MOST_LAUNCHES]


def _launch(row: dict[str, str]) -> LaunchCounters:
    name = re.sub(f"[^{_NAME_ALPHABET}]+", " ", row["Kernel Name"].removeprefix("void "))
    readings = {field: _number(row.get(metric) or "") for field, metric in METRICS.items()}
    return LaunchCounters(name=name[:_NAME_CHARACTERS].strip(), **readings)


def _number(cell: str) -> float | None:
    digits = cell.replace(",", "")
    return float(digits) if re.fullmatch(r"\d+(\.\d+)?", digits) else None


def _failure(ncu: subprocess.Popen[bytes]) -> Rejected:
    """ncu's first error names the cause, unless it only says that the program failed."""
    lines = _OUTPUT.read_text("utf-8", "replace").splitlines()
    telling = [line for line in lines if line.strip() and not re.match('"|==PROF==|.*returned an error code', line)]
    errors = [line.removeprefix("==ERROR== ") for line in telling if line.startswith("==ERROR==")]
    causes = errors[:1] or telling[-1:] or [f"ncu reported no launch, and exited with {ncu.returncode}"]
    return Rejected("error", causes[0])


def _main(path: str) -> None:
    from hotloop.tools.judge.worker.entry import load_kernel, set_precision

    setup = WorkerSetup.model_validate_json(Path(path).read_text())
    set_precision(setup)
    constructor = load_kernel(str(setup.path))
    torch.empty(1, device=setup.device)  # makes the context, which is slow under ncu
    _READY.touch()
    while not _GO.exists():
        time.sleep(_POLL_S)
    call = sanitizer.bound_call(setup, constructor)
    call()  # the first one compiles and autotunes
    with torch.cuda.profiler.profile():
        call()


if __name__ == "__main__":
    _main(sys.argv[1])

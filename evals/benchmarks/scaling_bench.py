"""How a batch's time and memory grow with its tasks: python -m hotloop.evals.benchmarks.scaling_bench [TASKS]

Runs TASKS small CPU tasks, then ten times as many, each from cold caches. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SAMPLE_S = 0.5
TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.sigmoid(x * 0.5 + 1) * torch.relu(x - 0.25) + x

def get_inputs():
    return [torch.randn({rows}, 512)]
"""


def measure(tasks: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        suite, out = Path(scratch, "suite"), Path(scratch, "out")
        suite.mkdir()
        for number in range(tasks):
            (suite / f"{number}_gate.py").write_text(TASK.format(rows=256 + number))
        flags = ["--out", str(out), "--device", "cpu", "--effort", "quick"]
        command = [sys.executable, "-c", "from hotloop.cli import main; main()", "batch", str(suite), *flags]
        started, peak_kib = time.monotonic(), 0
        with subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"HOTLOOP_HOME": scratch}) as batch:
            while batch.poll() is None:
                peak_kib = max(peak_kib, _tree_kib(batch.pid))
                time.sleep(SAMPLE_S)
        counts = json.loads((out / "results.json").read_text())["counts"]
        return {"tasks": tasks, "seconds": round(time.monotonic() - started), "peak_mib": peak_kib // 1024, **counts}


def _tree_kib(pid: int) -> int:
    """The proportional set size of a process and its descendants: pages that forks share count once."""
    total = 0
    with suppress(OSError):  # a process may end while it is being read
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(_tree_kib(int(child)) for child in children.read_text().split())
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=int, nargs="?", default=5)
    count = parser.parse_args().tasks
    json.dump([measure(count), measure(10 * count)], sys.stdout, indent=2)

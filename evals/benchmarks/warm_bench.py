"""How many measurements a known op needs at a new shape on a CPU, with warm memory and with none.

python -m hotloop.evals.benchmarks.warm_bench [--search auto|policy] [--seeds 3] [--ops softmax ...]

Each op is optimised once at one shape. For each seed it is then optimised at another, from a copy of that memory and
from none. A run has arrived when a kernel is within 3% of the best that either run timed, which takes a quiet
machine to tell.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from hotloop.agents.search.optimize import search
from hotloop.agents.search.options import Options
from hotloop.agents.search.workbench import Workbench
from hotloop.evals.benchmarks.policy_bench import interval
from hotloop.evals.benchmarks.resize import at_sizes
from hotloop.evals.leaderboard.ablation import arrival, first_timings
from hotloop.memory.events import Event
from hotloop.memory.store import Memory
from hotloop.tasks import Task

SHAPES = {
    "softmax": ((256, 1024), (160, 1536)),
    "layernorm": ((320, 768), (200, 1280)),
    "cosine_similarity": ((256, 768), (160, 1024)),
    "mean_pool": ((8, 96, 384), (6, 64, 640)),
    "groupnorm_silu": ((2, 8, 64, 40, 40), (3, 8, 32, 48, 48)),
}


def timings(task: Task, options: Options, bench: Workbench, memory: Memory | None, folder: Path) -> list[float]:
    events: list[Event] = []
    bench.memory = memory
    search(task, options, bench, Path(tempfile.mkdtemp(dir=folder)), events.append)
    return first_timings(events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--search", choices=("auto", "policy"), default="auto")
    parser.add_argument("--effort", choices=("quick", "normal"), default="normal")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ops", nargs="+")
    given = parser.parse_args()
    fixed = {name: getattr(given, name) for name in ("search", "effort")}
    options = Options(**fixed, device="cpu", memory="off", critic="off", compile_baseline=False)
    torch.set_num_threads(1)

    print("| Op | Cold arrives | Warm arrives | Cold measures in all | Warm's first over the best |")
    print("|---|---|---|---|---|")
    counts = []
    with tempfile.TemporaryDirectory() as scratch, Workbench(options) as bench:
        folder = Path(scratch)
        for name in given.ops or SHAPES:
            known, new = (at_sizes(name, sizes) for sizes in SHAPES[name])
            primed = Memory(folder / f"{name}.sqlite")
            timings(known, options, bench, primed, folder)
            rows = []
            for seed in range(1, given.seeds + 1):
                primed.copy_to(copy := folder / f"{name}-{seed}.sqlite")
                seeded = options.model_copy(update={"seed": seed})
                cold, warm = (timings(new, seeded, bench, memory, folder) for memory in (None, Memory(copy)))
                best_us = min(cold + warm)
                rows.append((arrival(cold, best_us), arrival(warm, best_us), len(cold), warm[0] / best_us))
            counts.append(rows)
            print(f"| {name} |", *(f"{mean:.2f} |" for mean in np.mean(rows, axis=0)), flush=True)
    cold, warm, total, _ = np.moveaxis(np.log(counts), 2, 0)
    print(f"\nWarm over cold, to arrive: {interval(warm - cold)}")
    print(f"Warm, to arrive, over all that a cold run measures: {interval(warm - total)}")


if __name__ == "__main__":
    main()

"""What one task costs a batch's driver on Ray.

python -m hotloop.evals.benchmarks.cluster_bench RUN_DIR MEMORY [TASKS...]

RUN_DIR is a finished run of one task, and MEMORY the store that it wrote to. Lanes on a two-node loopback cluster do no
search: they send back that run's folder and rows at once, as a new task each time. All that the driver does is real.
"""

import argparse
import json
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hotloop.agents.search.options import Options
from hotloop.agents.search.result import Result
from hotloop.evals.batch.driver import Progress, run_batch
from hotloop.evals.batch.jobs import list_jobs
from hotloop.evals.cluster import ray_lanes
from hotloop.evals.cluster.loopback import isolated, loopback_cluster
from hotloop.evals.cluster.remote_lane import Delivery, Order, RemoteLane, pack
from hotloop.memory.store import Memory
from hotloop.tasks.suites import suite_source


def echo_lane(delivery: Delivery) -> type[RemoteLane]:
    class EchoLane(RemoteLane):
        def start(self, version: str) -> None:
            return None

        def run(self, order: Order) -> Delivery:
            rows = self._scratch / "rows.sqlite"
            rows.write_bytes(delivery.memory)
            with closing(sqlite3.connect(rows)) as db, db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute("UPDATE problems SET task_hash = ?", (order.job.key,))
            return replace(delivery, memory=rows.read_bytes())

    return EchoLane


def real_delivery(run: Path, memory: Path) -> Delivery:
    result = Result.model_validate_json((run / "result.json").read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        rows = Memory(Path(scratch, "rows"))
        if not rows.merge(memory, result.task_hash):
            raise SystemExit(f"{memory} holds no measurement of {result.task}")
        rows.copy_to(Path(scratch, "copy"))
        return Delivery(result, pack(run), Path(scratch, "copy").read_bytes())


def measure(address: str, tasks: int) -> dict[str, float]:
    """From the first result to the last, so that starting the lanes is left out."""
    marks: list[tuple[float, float]] = []

    def mark(progress: Progress) -> None:
        if progress.result:
            marks.append((time.perf_counter(), time.process_time()))

    with tempfile.TemporaryDirectory() as scratch:
        suite = Path(scratch, "suite")
        suite.mkdir()
        for number in range(tasks):
            (suite / f"{number}.py").write_text(suite_source("layernorm", "cuda"))
        jobs, options = list_jobs([str(suite)], (), (), None), Options(memory=str(Path(scratch, "memory.sqlite")))
        run_batch(jobs, options, Path(scratch, "out"), ray=address, lanes_per_gpu=1, report=mark)
    wall_ms, cpu_ms = (1000 * (last - first) / (tasks - 1) for first, last in zip(marks[0], marks[-1], strict=True))
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {"tasks": tasks, "wall_ms": round(wall_ms, 1), "cpu_ms": round(cpu_ms, 1), "peak_mib": peak_mib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("memory", type=Path)
    parser.add_argument("tasks", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        command = [sys.executable, "-m", "hotloop.evals.benchmarks.cluster_bench", *sys.argv[1:], "--inside"]
        raise SystemExit(subprocess.run(isolated(command)).returncode)
    delivery = real_delivery(arguments.run, arguments.memory)
    ray_lanes.ClusterDispatcher.lane_class = echo_lane(delivery)
    node = {"num_cpus": 2, "num_gpus": 2}  # Ray takes a node's word for its GPUs, and these lanes use none
    with loopback_cluster(node, node) as nodes:
        for tasks in arguments.tasks:
            figures = measure(nodes.address, max(tasks, 2))
            print(json.dumps(figures | {"kib": (len(delivery.folder) + len(delivery.memory)) // 1024}), flush=True)


if __name__ == "__main__":
    main()

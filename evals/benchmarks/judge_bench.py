"""The figures in docs/contracts.md. Each task's own reference stands in as the kernel.

python -m hotloop.evals.benchmarks.judge_bench self-race TASK --device cuda --runs 40
python -m hotloop.evals.benchmarks.judge_bench verdicts TASK... --device cuda
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from hotloop.tasks import Task, TaskError, expand, load_task
from hotloop.tools.judge import Judge

Row = dict[str, Any]


def itself(task: Task) -> str:
    return f"{task.source}\n\nModelNew = {task.constructor}\n"


def self_race(judge: Judge, task: Task, runs: int, trusted: bool) -> Row:
    """Eager against eager, with the kernel in a new process each time."""
    with judge.open(task, compiled=False) as trial, tempfile.TemporaryDirectory() as folder:
        kernel = Path(folder, "kernel.py")
        kernel.write_text(itself(task), encoding="utf-8")
        verdicts = [trial.certify(kernel, trusted).verdict for _ in range(runs)]
    speedups = sorted(verdict.speedup for verdict in verdicts if verdict.speedup)
    return {
        "task": task.name,
        "runs": runs,
        "accepted": sum(verdict.accepted for verdict in verdicts),
        "improved": sum(verdict.improved for verdict in verdicts),
        "speedups": [round(x, 3) for x in (speedups[0], median(speedups), speedups[-1])] if speedups else None,
        "rejections": [verdict.reason for verdict in verdicts if not verdict.accepted],
    }


def verdicts(judge: Judge, specs: Sequence[str], trusted: bool, compiled: bool) -> Iterator[Row]:
    """Seconds for the baselines, for a second `measure`, and for a full verdict from a warm worker."""
    for spec in specs:
        try:
            task, start = load_task(spec, device=judge.device), time.perf_counter()
            with judge.open(task, compiled=compiled) as trial:
                row: Row = {"task": task.name, "open_s": time.perf_counter() - start}
                for _ in range(2):
                    start = time.perf_counter()
                    trial.measure(itself(task), trusted=True)
                    row["measure_s"] = time.perf_counter() - start
                start = time.perf_counter()
                verdict = trial.verify(itself(task), trusted)
                row |= {"verdict_s": time.perf_counter() - start, "device_s": trial.gpu_seconds}
            yield row | {
                "outcome": verdict.outcome,
                "reason": None if verdict.accepted else verdict.reason,
                "skipped": [case.name for case in verdict.cases if case.status == "skipped"],
                "degenerate": trial.baselines.degenerate,
                "baselines_us": {entry.name: entry.median_us or entry.dropped for entry in trial.baselines.entries},
                "median_us": verdict.median_us,
                "open_phases_s": trial.baselines.seconds,
                "verdict_phases_s": verdict.seconds,
            }
        except TaskError as error:
            yield {"task": spec, "outcome": "not judged", "reason": str(error)}


def _show(row: Row) -> None:
    rounded = json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 3))
    print(json.dumps(rounded), flush=True)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["self-race", "verdicts"])
    parser.add_argument("tasks", nargs="+", help="tasks, or folders of them")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--size", choices=["tiny", "cpu", "cuda"], help="of our own ops, in a self-race")
    parser.add_argument("--sample", type=int, help="take this many of the tasks, at random with seed 0")
    parser.add_argument("--trusted", action="store_true", help="judge as our compiler's output, with no sandbox")
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out of the baselines")
    options = parser.parse_args(arguments)
    specs = [spec for given in options.tasks for spec in expand(given)]
    specs = random.Random(0).sample(specs, options.sample) if options.sample else specs
    with Judge(options.device) as judge:
        if options.figure == "self-race":
            for spec in specs:
                task = load_task(spec, device=options.device, size=options.size)
                _show(self_race(judge, task, options.runs, options.trusted))
            return
        seconds = []
        for row in verdicts(judge, specs, options.trusted, not options.eager_only):
            _show(row)
            seconds += [row["verdict_s"]] if row["outcome"] == "accepted" else []
        _show({"tasks": len(specs), "accepted": len(seconds), "median_verdict_s": median(seconds) if seconds else None})


if __name__ == "__main__":
    main(sys.argv[1:])

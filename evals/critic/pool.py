"""Measures a dense pool: many candidates for each task, all through the judge.

python -m hotloop.evals.critic.pool suite --device cuda --out h100-pool.jsonl

Rows are those of `hotloop memory measurements`, with `drawn` and `repeats_us`. A task is written whole, and the same
command goes on with the tasks that the file lacks.
"""

import argparse
import hashlib
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

from hotloop.agents.options import Options
from hotloop.agents.workbench import Workbench
from hotloop.evals.critic.variants import variants
from hotloop.memory.files import write_whole
from hotloop.tasks import Task, TaskError, expand, load_task
from hotloop.tools import compiler
from hotloop.tools.compiler import Untraceable
from hotloop.tools.export import kernel_source

FEWEST_CANDIDATES = 8
CONTENDER = 1.25  # a candidate within this of the fastest is timed again, to tell which really is the fastest


def measure_task(task: Task, bench: Workbench, count: int, repeats: int, seed: int) -> list[dict[str, Any]]:
    target, trace = bench.target, compiler.trace(*task.sketch())
    with bench.judge.open(task, seed=seed, compiled=False) as trial:
        strategies = compiler.strategies(trace, target, trial.baselines.tolerance)
        drafts = {kernel_source(task, each.built): each for each in variants(trace, target, strategies, count, seed)}
        jobs = {source: bench.compilers.submit(source) for source in drafts}
        sources = [source for source, job in jobs.items() if job.result().error is None]
        if len(sources) < FEWEST_CANDIDATES or trial.baselines.degenerate:
            return []
        shuffle = random.Random(seed).sample  # so that a drift in the machine's speed favours no kind of candidate
        verdicts = {source: trial.measure(source, trusted=True) for source in shuffle(sources, len(sources))}
        times_us = {source: [us] for source, each in verdicts.items() if each.accepted and (us := each.median_us)}
        for _ in range(repeats if times_us else 0):
            fastest_us = min(map(min, times_us.values()))
            contenders = [source for source, times in times_us.items() if min(times) <= CONTENDER * fastest_us]
            for source in shuffle(contenders, len(contenders)):
                times_us[source] += filter(None, [trial.measure(source, trusted=True).median_us])
        baseline_us = trial.baselines.fastest_us
    return [
        {
            "version": 1,
            "task": task.name,
            "task_hash": task.hash,
            "hardware": target.name if target.device == "cuda" else f"{target.name}, {target.cores} threads",
            "stage": "measured",
            "outcome": verdicts[source].outcome,
            "time_us": round(times_us[source][0], 2) if source in times_us else None,
            "repeats_us": [round(us, 2) for us in times_us.get(source, [])[1:]],
            "baseline_us": round(baseline_us, 2),
            "candidate": hashlib.sha256(source.encode()).hexdigest()[:12],
            "drawn": drafts[source].drawn,
            "strategy": drafts[source].strategy,
            "knobs": dict(drafts[source].knobs),
            "moves": drafts[source].built.recipe.moves,
            "library": drafts[source].built.recipe.library,
            "features": dict(drafts[source].built.features),
            "stats": jobs[source].result().stats,
        }
        for source in sources
        if verdicts[source].outcome != "memory"
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", help="task files, folders, names of our ops, or suite")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--size", help="of our own ops: tiny, cpu or cuda")
    parser.add_argument("--candidates", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-seconds", type=float, default=float("inf"), help="start no task after this")
    given, started = parser.parse_args(), time.monotonic()
    text = given.out.read_text(encoding="utf-8") if given.out.exists() else ""
    done = {json.loads(line)["task_hash"] for line in text.splitlines()}
    try:
        specs = [spec for each in given.tasks for spec in expand(each)]
        with Workbench(Options(device=given.device, memory="off")) as bench:
            for spec in specs:
                if time.monotonic() - started > given.max_seconds:
                    break
                try:
                    task = load_task(spec, device=bench.target.device, size=given.size)
                    if task.hash in done:
                        continue
                    rows = measure_task(task, bench, given.candidates, given.repeats, given.seed)
                except (TaskError, Untraceable) as error:
                    print(f"{spec}: skipped: {error}", file=sys.stderr)
                    continue
                bench.compilers.forget()
                text += "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
                write_whole(given.out, text)
                print(f"{spec}: {len(rows)} candidates, {time.monotonic() - started:.0f} s", file=sys.stderr)
    except TaskError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

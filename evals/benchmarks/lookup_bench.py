"""How long memory takes to answer a run's questions, in stores of 100,000 made-up kernels.

python -m hotloop.evals.benchmarks.lookup_bench [KERNELS]
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from hotloop.memory import rows
from hotloop.memory.records import Candidate, Measurement, Outline, Problem
from hotloop.memory.store import Memory

LOOK_UPS = 30
SOURCE = "x" * 2000
MOVES = ["Map('softmax_max', 'k.i', 'lane', 0)"] * 20


def problem_at(number: int) -> Problem:
    """All have one structure and one device, so that each is a neighbour of every other."""
    chance = random.Random(number)
    sizes = (chance.randint(1, 65536), chance.randint(1, 65536))
    outline = Outline(skeleton="cuda f32 max sum", ops=("exp", "mul", "sub"), sizes=sizes)
    rules: dict[str, Any] = {"hardware": "H100", "precision": "match", "frozen_weights": False}
    return Problem(task=f"task {number}", task_hash=f"{number:064x}", structure="s", outline=outline, **rules)


def fill(memory: Memory, problems: int, kernels: int) -> Problem:
    """So many kernels for each problem, a tenth of them wrong. Returns the last problem."""
    chance = random.Random(0)
    with memory.connect() as db:
        for problem in map(problem_at, range(problems)):
            key = rows.put_problem(db, problem)
            for number in range(kernels):
                candidate = Candidate(id=f"{number:012x}", origin="compiler", strategy="rows", moves=MOVES)
                outcome, time_us = ("wrong", None) if number % 10 == 9 else ("accepted", chance.uniform(10, 99))
                verdict = Measurement(candidate=candidate.id, stage="measured", outcome=outcome, time_us=time_us)
                rows.put_candidate(db, key, candidate, SOURCE)
                rows.put_measurement(db, key, verdict, "run", 0.0)
    return problem


def look_up(memory: Memory, problem: Problem) -> bool:
    """All that the planner asks at the start of a run, and what the writer asks of one kernel."""
    memory.best(problem, claimed=True)
    memory.failure(problem, f"{9:012x}")
    return all([memory.best(problem), memory.similar(problem)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", type=int, nargs="?", default=100_000)
    total = parser.parse_args().kernels
    print("| Problems | Kernels each | Median ms | Worst ms | Worst CPU ms |\n|---|---|---|---|---|")
    for problems in (1, total // 50, total):
        with tempfile.TemporaryDirectory() as folder:
            memory = Memory(Path(folder, "memory.sqlite"))
            fill(memory, problems, total // problems)
            wall_ms, cpu_ms = [], []
            for number in random.Random(1).choices(range(problems), k=LOOK_UPS):
                started, cpu_started = time.perf_counter(), time.thread_time()
                assert look_up(Memory(memory.path), problem_at(number))
                wall_ms.append(1e3 * (time.perf_counter() - started))
                cpu_ms.append(1e3 * (time.thread_time() - cpu_started))
        figures = (f"{figure:.1f} |" for figure in (statistics.median(wall_ms), max(wall_ms), max(cpu_ms)))
        print(f"| {problems} | {total // problems} |", *figures, flush=True)


if __name__ == "__main__":
    main()

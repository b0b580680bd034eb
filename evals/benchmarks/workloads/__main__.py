"""Searches each task with no model at --effort quick, and races the result beside the best free choice.

python -m hotloop.evals.benchmarks.workloads workloads/attention workloads-odd/train my_task.py --out DIR

With --backward, times and peak memory are those of forward plus backward.

The free choices are eager, torch.compile and, for our workloads, the library calls of rivals.py. Each task adds a line
to DIR/rows.jsonl as it ends. The same command resumes, and with no tasks it only prints the rows that DIR holds.
"""

import argparse
from pathlib import Path

from pydantic import ValidationError

from hotloop.agents.search.options import Options
from hotloop.evals.batch.driver import BatchInfo, Progress, run_batch
from hotloop.evals.batch.jobs import list_jobs
from hotloop.evals.benchmarks.workloads.rows import keep, read_rows, row_of, summary
from hotloop.tasks import TaskError
from hotloop.tasks.errors import first_problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help="suites, groups or tasks of ours, task files, or folders")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--only", action="append", default=[], metavar="GLOB", help="names to take, such as sinks,adaln"
    )
    parser.add_argument("--skip", action="append", default=[], metavar="GLOB", help="names to leave out")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--backward", action="store_true", help="race forward plus backward")
    parser.add_argument("--autocast", metavar="bf16|fp16")
    parser.add_argument("--max-memory", metavar="2GiB|0.5x", help="a kernel with a higher peak cannot win")
    parser.add_argument("--jobs", type=int, metavar="N", help="tasks in flight on each GPU")
    parser.add_argument("--task-timeout", type=float, metavar="SECONDS", help="fail a task that takes longer")
    given = parser.parse_args()
    try:
        options = Options(
            effort="quick", **{name: vars(given)[name] for name in ("device", "backward", "autocast", "max_memory")}
        )
    except ValidationError as error:
        parser.error(first_problem(error))
    path = given.out / "rows.jsonl"
    for row in read_rows(path):
        print(row)

    def report(progress: Progress) -> None:
        if progress.result and progress.result.stop_reason != "interrupted":
            keep(path, row := row_of(progress.result))
            print(row, flush=True)

    if given.tasks:
        try:
            run_batch(
                list_jobs(given.tasks, given.only, given.skip, None),
                options,
                given.out,
                info=BatchInfo("raced"),
                lanes_per_gpu=given.jobs,
                task_timeout_s=given.task_timeout,
                report=report,
            )
        except TaskError as error:
            parser.error(str(error))
    print(*summary(read_rows(path)), sep="\n")


if __name__ == "__main__":
    main()

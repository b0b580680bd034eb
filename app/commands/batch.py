"""hotloop batch"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from hotloop import flags
from hotloop.display import terminal

Gpus = Annotated[str | None, Option(metavar="0,1", help="Default: all.")]
Ray = Annotated[str | None, Option(metavar="auto|ADDRESS", help="Use the nodes of a running Ray cluster.")]


@flags.settings()
def batch(
    suites: Annotated[list[str], typer.Argument(help="Folders of tasks, task files, suite, or workloads[/GROUP].")],
    out: Annotated[Path, Option(metavar="DIR", help="Where results go. The same command resumes.")],
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Names to take, such as '*conv*' or 1,12.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="GLOB", help="Names to leave out.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Take every Nth task, from the Ith.")] = None,
    gpus: Gpus = None,
    ray: Ray = None,
    jobs: Annotated[int | None, Option(metavar="N", min=1, help="Tasks in flight per GPU. Default: up to 4.")] = None,
    task_timeout: Annotated[str | None, Option(metavar="15m", help="Fail a task that takes longer.")] = None,
    plain: Annotated[bool, Option("--plain", help="Only generate and retry with --model: the control.")] = False,
    kernels: Annotated[Path | None, Option(metavar="DIR", help="Only judge another tool's kernels.")] = None,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Optimise a whole suite, and score it.

    Budgets are totals, shared evenly among the tasks.
    """
    if kernels and (plain or settings["model"]):
        terminal.fail("--kernels only judges what is there: leave out --plain and --model")
    with terminal.working():
        from hotloop.display.batch import following, show_summary
        from hotloop.evals.batch.driver import BatchInfo, run_batch
        from hotloop.evals.batch.jobs import list_jobs, with_kernels
        from hotloop.evals.batch.reports import command_line

        options = flags.options(**settings)
        numbers, timeout_s = gpu_numbers(gpus), _timeout_s(task_timeout)
        chosen = list_jobs(suites, only or (), skip or (), shard)
        own = {"only": only, "skip": skip, "shard": shard, "task_timeout": task_timeout, "plain": plain}
        given = own | {"kernels": kernels} | options.model_dump(exclude_defaults=True)
        command = command_line(["batch", *suites], given)
        info = BatchInfo("kernels" if kernels else "plain" if plain else "hotloop", command=command)
        with following() as report:
            summary = run_batch(
                with_kernels(chosen, kernels) if kernels else chosen,
                options,
                out,
                info=info,
                gpus=numbers,
                ray=ray,
                lanes_per_gpu=jobs,
                task_timeout_s=timeout_s,
                report=report,
            )
    if json:
        terminal.print_json(summary)
    else:
        show_summary(summary, out)
    raise typer.Exit(130 if summary["interrupted"] else 0)


def gpu_numbers(text: str | None) -> list[int]:
    try:
        return [] if text is None else [int(number) for number in text.split(",")]
    except ValueError:
        terminal.fail(f"--gpus is {text!r}: write numbers with commas between, such as 0,1")


def _timeout_s(text: str | None) -> float | None:
    from pydantic import TypeAdapter, ValidationError

    from hotloop.agents.search.options import Seconds

    try:
        return None if text is None else TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        terminal.fail(f"--task-timeout is {text!r}: write a duration such as 90s, 10m or 1h30m")

"""hotloop batch"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from hotloop import flags
from hotloop.display import terminal

if TYPE_CHECKING:
    from hotloop.agents.search.options import Options

Gpus = Annotated[str | None, Option(metavar="0,1", help="Default: all.")]
Ray = Annotated[str | None, Option(metavar="auto|ADDRESS", help="Use the nodes of a running Ray cluster.")]


def batch(
    suites: Annotated[list[str], typer.Argument(help="Folders of tasks, task files, or the name of our suite.")],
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
    device: flags.Device = None,
    effort: flags.Effort = None,
    precision: flags.Precision = None,
    dtype: flags.Dtype = None,
    mode: flags.Mode = None,
    frozen_weights: flags.FrozenWeights = None,
    cuda_graphs: flags.CudaGraphs = None,
    search: flags.Search = None,
    critic: flags.Critic = None,
    model: flags.Model = None,
    planner_model: flags.PlannerModel = None,
    critic_model: flags.CriticModel = None,
    api_base: flags.ApiBase = None,
    sandbox: flags.Sandbox = None,
    max_time: flags.MaxTime = None,
    max_gpu_time: flags.MaxGpuTime = None,
    max_usd: flags.MaxUsd = None,
    max_tokens: flags.MaxTokens = None,
    memory: flags.Memory = None,
    seed: flags.Seed = None,
    json: flags.Json = False,
) -> None:
    """Optimise a whole suite, and score it.

    Budgets are totals, shared evenly among the tasks.
    """
    given = dict(locals())
    if kernels and (plain or model):
        terminal.fail("--kernels only judges what is there: leave out --plain and --model")
    with terminal.working():
        from hotloop.display.batch import following, show_summary
        from hotloop.evals.batch.driver import Entry, run_batch
        from hotloop.evals.batch.jobs import list_jobs, with_kernels
        from hotloop.settings import settings_among

        options = settings_among(given)
        numbers, timeout_s = gpu_numbers(gpus), _timeout_s(task_timeout)
        chosen = list_jobs(suites, only or (), skip or (), shard)
        entry = Entry("kernels" if kernels else "plain" if plain else "hotloop", command=_command(given, options))
        with following() as report:
            summary = run_batch(
                with_kernels(chosen, kernels) if kernels else chosen,
                options,
                out,
                entry=entry,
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


def _command(given: dict[str, Any], options: "Options") -> str:
    from hotloop.evals.batch.reports import command_line

    flags = {name: given[name] for name in ("only", "skip", "shard", "task_timeout", "plain", "kernels")}
    return command_line(["batch", *given["suites"]], flags | options.model_dump(exclude_defaults=True))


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

"""hotloop optimize"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal

if TYPE_CHECKING:
    from hotloop.agents.search.options import Options
    from hotloop.agents.search.result import Result


@flags.settings()
def optimize(
    task: Annotated[
        str, typer.Argument(help="A KernelBench-style file, a task of our suite, file.py:name, or hf:NAME_OR_FOLDER.")
    ],
    inputs: flags.Inputs = None,
    dims: Annotated[
        list[str] | None, typer.Option("--dim", metavar="seq=1:8192", help="A size that varies, and its range.")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option("--from", metavar="KERNEL", help="Your own kernel file, to beat and to improve.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a folder under hotloop-runs/.")] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=32, help="Regions of a whole model to search at once.")
    ] = None,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Find a faster kernel for one task, or kernels for a whole transformers model.

    The same command resumes a run that was stopped. Ctrl-C ends the search, and keeps the best kernel so far.
    """
    started, is_model = time.monotonic(), task.startswith("hf:")
    with terminal.working():
        options = flags.options(**settings)
        if is_model and start_from:
            terminal.fail("--from is a kernel for one task, and a whole model has one for each region")
        if jobs and not is_model:
            terminal.fail("--jobs is for a whole model, named as hf:NAME_OR_FOLDER")
        if is_model:
            from hotloop.commands.optimize_model import optimize_pretrained

            result = optimize_pretrained(task, options, inputs or (), dims or (), out, jobs)
        else:
            result = _optimize_task(task, options, inputs or (), dims or (), start_from, out, started)

    from hotloop.display.model_report import show_report
    from hotloop.display.run import show_result

    if json:
        terminal.print_json(result.model_dump(mode="json"))
    else:
        (show_report if is_model else show_result)(result)
    raise typer.Exit(130 if result.stop_reason == "interrupted" else int(result.status == "failed"))


def _optimize_task(
    task: str,
    options: "Options",
    inputs: Sequence[str],
    dims: Sequence[str],
    start_from: Path | None,
    out: Path | None,
    started: float,
) -> "Result":
    from hotloop.agents.search.loading import in_time
    from hotloop.agents.search.machine import choose_device
    from hotloop.agents.search.result import Result
    from hotloop.display.run import watching
    from hotloop.tasks import load_task
    from hotloop.tools.judge.certificate import read_text

    own_kernel = read_text(start_from) if start_from else None
    with watching(options) as listener:
        load = partial(load_task, task, device=choose_device(options.device), **options.of_task())
        loaded = in_time(partial(load, inputs=inputs, dims=dims), task, options, started)
        if isinstance(loaded, Result):
            return loaded
        from hotloop.agents.search.workbench import Workbench

        with Workbench(options) as bench:
            # This import takes seconds, during which the judge's workers start.
            from hotloop.agents.search.size_range import search_any

            return search_any(loaded, options, bench, out, listener, started, own_kernel)

"""hotloop optimize"""

import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal


@flags.settings()
def optimize(
    task: Annotated[str, typer.Argument(help="A KernelBench-style file, a task of our suite, or file.py:name.")],
    inputs: flags.Inputs = None,
    dims: Annotated[
        list[str] | None, typer.Option("--dim", metavar="seq=1:8192", help="A size that varies, and its range.")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option("--from", metavar="KERNEL", help="Your own kernel file, to beat and to improve.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a folder under hotloop-runs/.")] = None,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Find a faster kernel for one task.

    The same command resumes a run that was stopped. Ctrl-C ends the search, and keeps the best kernel so far.
    """
    started = time.monotonic()
    with terminal.working():
        options = flags.options(**settings)

        from hotloop.agents.search.loading import in_time
        from hotloop.agents.search.machine import choose_device
        from hotloop.agents.search.result import Result
        from hotloop.display.run import show_result, watching
        from hotloop.tasks import load_task
        from hotloop.tools.judge.certificate import read_text

        own_kernel = read_text(start_from) if start_from else None
        with watching(options) as listener:
            device = choose_device(options.device)
            load = partial(load_task, task, device=device, **options.of_task())
            loaded = in_time(partial(load, inputs=inputs or (), dims=dims or ()), task, options, started)
            if isinstance(loaded, Result):
                result = loaded
            else:
                from hotloop.agents.search.workbench import Workbench

                with Workbench(options) as bench:
                    # This import takes seconds, during which the judge's workers start.
                    from hotloop.agents.search.size_range import search_any

                    result = search_any(loaded, options, bench, out, listener, started, own_kernel)
    if json:
        terminal.print_json(result.model_dump(mode="json"))
    else:
        show_result(result)
    raise typer.Exit(130 if result.stop_reason == "interrupted" else int(result.status == "failed"))

"""hotloop remix"""

from pathlib import Path
from typing import Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal


@flags.settings(
    "effort", "precision", "search", "critic", "model", "api_base", "sandbox", *flags.BUDGETS, "memory", "seed"
)
def remix(
    recording: Annotated[Path, typer.Argument(metavar="REC", help="What `hotloop record` wrote.")],
    jobs: Annotated[int, typer.Option(metavar="N", min=1, max=32, help="Spots to search at once.")] = 1,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Find faster kernels for a recording's hot spots.

    Budgets are totals, shared out by each spot's share of the time; --max-time is 10m unless given. Ctrl-C keeps what
    was found, and the same command goes on.
    """
    with terminal.working():
        from hotloop.settings import load_settings
        from hotloop.tools.replay.recording import load

        options = load_settings(**settings)
        load(recording)  # before the seconds that importing torch takes

        from hotloop.agents.models import program
        from hotloop.display.program import show_remix
        from hotloop.display.run import watching

        def watch(spot: Any, allowed: Any) -> Any:
            line = f"{spot.name} on {spot.inputs[:100]}: up to {allowed.max_time:.0f} s"
            terminal.console(stderr=True).print(terminal.plain(line), soft_wrap=True)
            return watching(allowed)

        result = program.remix(recording, options, watch, jobs)
    if json:
        terminal.print_json(result.model_dump(mode="json", exclude={"outcomes": {"__all__": {"winner": {"kernel"}}}}))
    else:
        show_remix(terminal.console(), result, str(recording))
    raise typer.Exit(130 if any(each.stop_reason == "interrupted" for each in result.outcomes) else 0)

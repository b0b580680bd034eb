"""hotloop leaderboard"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from hotloop import flags
from hotloop.commands.batch import Gpus, Ray, gpu_numbers
from hotloop.display import terminal


@flags.settings("sandbox")
def leaderboard(
    sources: Annotated[list[Path], typer.Argument(help="Folders of runs to rank, or one contest.toml to run.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where index.html goes, and a contest's runs.")],
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this entrant of the contest.")] = None,
    gpus: Gpus = None,
    ray: Ray = None,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Rank agents: models, configurations, or other tools' kernels.

    The same command resumes a contest. One run alone gets the same kind of report.
    """
    is_contest = any(source.suffix.lower() == ".toml" or source.is_file() for source in sources)
    if is_contest and len(sources) > 1:
        terminal.fail("give one contest's file, or the folders of runs")
    if not is_contest and (only or gpus or ray or settings["sandbox"]):
        terminal.fail("--only, --gpus, --ray and --sandbox are for a contest: finished runs are only read")
    with terminal.working():
        from hotloop.display.batch import following, show_waiting
        from hotloop.display.leaderboard import show_leaderboard
        from hotloop.evals.leaderboard.contest import ContestSetup, play, played, read_contest
        from hotloop.evals.leaderboard.publish import publish

        summaries = []
        if is_contest:
            contest = read_contest(sources[0])
            setup = ContestSetup(sources[0], out, following, flags.options(**settings).sandbox, gpu_numbers(gpus), ray)
            summaries = play(contest, setup, only or ())
            if not (folders := played(contest, out)):
                raise typer.Exit(130)  # stopped during the warm-up
            board = publish(folders, out, contest.title, contest.note)
        else:
            board = publish(sources, out)
    if json:
        terminal.print_json(board.model_dump(mode="json"))
    else:
        show_leaderboard(board, out)
        show_waiting(summaries)
    raise typer.Exit(130 if any(summary["interrupted"] for summary in summaries) else 0)

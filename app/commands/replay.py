"""hotloop replay"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from hotloop import flags
from hotloop.commands.record import Program
from hotloop.display import terminal

DEFAULT_RUNS = 3


def replay(
    recording: Annotated[Path, typer.Argument(metavar="REC", help="What `hotloop remix` has worked on.")],
    program: Program = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Time each side N times, afresh. 0: only run, with all winners."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Run a program with the winners of a remix in place.

    The first time, the program is also run several times unseen, with and without them, and those that do not help it
    are dropped. The last run's output and exit status pass through. With --json, its output goes to stderr.
    """
    from hotloop.display.program import show_replay
    from hotloop.tasks import TaskError
    from hotloop.tools.replay import recording as files
    from hotloop.tools.replay import whole
    from hotloop.tools.replay.command import Command
    from hotloop.tools.replay.recording import Remix, Replay

    def trial(keys: Sequence[str]) -> Any:
        run = whole.quiet_run(command, recording, keys)
        terminal.complain(f"a trial run with {_winners(len(keys))} took {run.ended.seconds:.2f} s")
        return run

    try:
        command = Command.parse(program or [])
        files.load(recording)
        remix = files.read(recording, Remix)
        if remix is None:
            raise TaskError(f"{recording} has not been remixed. Run `hotloop remix {recording}` first")
        winners = {each.key: each.winner for each in remix.outcomes if each.winner}
        terms = files.digest_of(command.words, os.getcwd(), winners)
        choice = files.read(recording, Replay) if runs is None else None
        if runs == 0 or not winners:
            choice = Replay(terms=terms, kept=list(winners))
        elif choice is None or choice.terms != terms:
            try:
                inductors = [key for key, winner in winners.items() if winner.origin == "inductor"]
                choice = whole.choose(trial, list(winners), runs or DEFAULT_RUNS, terms, inductors)
                files.save(recording, choice)
            except whole.Unmeasurable as failure:
                terminal.complain(
                    f"without any winner and without input, the program exits with status {failure}. It is not timed"
                )
                choice = Replay(terms=terms, dropped=dict.fromkeys(winners, "the program fails without it too"))
        ended, used = whole.play(command, recording, choice.kept, stdout=2 if json else None)
    except whole.Interrupted as stop:
        raise typer.Exit(stop.args[0] or 130) from None
    except (TaskError, OSError) as error:
        terminal.fail(str(error))
    if json:
        last = {"status": ended.status, "seconds": ended.seconds, "used": sorted(used)}
        terminal.print_json(choice.model_dump(mode="json", exclude={"terms"}) | last)
    else:
        if runs != 0:
            show_replay(choice, remix)
        terminal.complain(f"this run used {_winners(len(used))}, and took {ended.seconds:.2f} s")
    raise typer.Exit(ended.status)


def _winners(count: int) -> str:
    return f"{count} winner{'s' * (count != 1)}"

"""hotloop record, remix and replay: the three steps that speed up a whole program."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal

Program = Annotated[list[str] | None, typer.Argument(metavar="-- python app.py", show_default=False)]

DEFAULT_RUNS = 3


def record(
    out: Annotated[Path, typer.Option(metavar="REC", help="A new or empty folder.")],
    program: Program = None,
    instances: Annotated[int, typer.Option(metavar="N", min=1, max=16, help="Calls to keep of each kernel.")] = 3,
    max_size: Annotated[str, typer.Option(metavar="2G", help="The most that their tensors may take.")] = "2G",
    json: flags.Json = False,
) -> None:
    """Run a program once, and record its hot spots.

    The program's output and exit status pass through. With --json, its output goes to stderr.
    """
    from hotloop.display.program import show_recording
    from hotloop.tasks import TaskError
    from hotloop.tools.replay import whole
    from hotloop.tools.replay.command import Command

    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmgt]?)(?:i?b)?", max_size.strip().lower())
    if size is None:
        terminal.fail(f"--max-size is {max_size!r}: write a size such as 500M or 2G")
    max_bytes = int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
    try:
        status, recording = whole.record(Command.parse(program or []), out, instances, max_bytes, 2 if json else None)
    except TaskError as error:
        terminal.fail(str(error))
    if recording and json:
        spots = [
            {"name": spot.name, "kind": spot.kind, "share": recording.share(spot), "instances": len(spot.instances)}
            | spot.model_dump(mode="json", include={"key", "sites", "inputs", "calls", "seconds", "unfit"})
            for spot in recording.hottest()
        ]
        rest = [part.model_dump(mode="json") | {"share": recording.share(part)} for part in recording.rest]
        terminal.print_json(
            {"folder": str(out), "status": status, "seconds": recording.seconds, "spots": spots, "rest": rest}
        )
    elif recording:
        show_recording(terminal.console(stderr=True), recording, str(out))
    raise typer.Exit(status)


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
        from hotloop.tools.replay.recording import load

        options = flags.options(**settings)
        load(recording)  # before the seconds that importing torch takes

        from hotloop.agents.models import program
        from hotloop.display.program import show_remix
        from hotloop.display.run import watching

        def watch(spot: Any, allowed: Any) -> Any:
            terminal.say(f"{spot.name} on {spot.inputs[:100]}: up to {allowed.max_time:.0f} s", stderr=True)
            return watching(allowed)

        result = program.remix(recording, options, watch, jobs)
    if json:
        terminal.print_json(result.model_dump(mode="json", exclude={"outcomes": {"__all__": {"winner": {"kernel"}}}}))
    else:
        show_remix(terminal.console(), result, str(recording))
    raise typer.Exit(130 if any(each.stop_reason == "interrupted" for each in result.outcomes) else 0)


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

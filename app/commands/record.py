"""hotloop record"""

import re
from pathlib import Path
from typing import Annotated

import typer

from hotloop import flags
from hotloop.display import terminal

Program = Annotated[list[str] | None, typer.Argument(metavar="-- python app.py", show_default=False)]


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

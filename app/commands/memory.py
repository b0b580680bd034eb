"""hotloop memory"""

import json
from pathlib import Path
from typing import Annotated

import typer

from hotloop import flags, terminal

memory_commands = typer.Typer(help="Work with what hotloop remembers.", no_args_is_help=True, rich_markup_mode=None)


@memory_commands.command()
def measurements(
    out: Annotated[Path, typer.Argument(help="The JSON Lines file to write.")],
    hardware: Annotated[str, typer.Option(metavar="TEXT", help="Only hardware whose name holds this.")] = "",
    memory: flags.Memory = None,
) -> None:
    """Export every measurement with its features, moves and times, and no source code."""
    with terminal.working():
        from hotloop.memory.files import write_whole
        from hotloop.memory.store import Memory, memory_path
        from hotloop.settings import load_settings

        path = memory_path(load_settings(memory=memory).memory)
        if path is None or not path.exists():
            terminal.fail("memory is off" if path is None else f"there is no memory at {path}")
        lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in Memory(path).measurements(hardware)]
        if not lines:
            terminal.fail(f"{path} holds no measurements" + (f" on hardware like {hardware!r}" if hardware else ""))
        if out.exists() and out.samefile(path):
            terminal.fail(f"{out} is the memory itself: name another file")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            write_whole(out, "".join(lines))
        except OSError as error:
            terminal.fail(f"cannot write {out}: {error.strerror}")
    terminal.console().print(terminal.plain(f"Wrote {len(lines)} measurements to {out}"), soft_wrap=True)

"""The `hotloop` command."""

import os
import sys
import traceback

import typer

from hotloop.commands.batch import batch
from hotloop.commands.doctor import doctor
from hotloop.commands.leaderboard import leaderboard
from hotloop.commands.mcp import mcp
from hotloop.commands.memory import memory_commands
from hotloop.commands.optimize import optimize
from hotloop.commands.overlap import overlap
from hotloop.commands.program import record, remix, replay
from hotloop.commands.train import train_commands
from hotloop.commands.verify import verify
from hotloop.display import terminal

# These trace a task in their own process, so they work in a fork, which a crash may take with it.
RUN_TASKS = ("optimize", "verify", "remix")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (optimize, verify, batch, leaderboard, record, remix, replay, overlap, doctor, mcp):
    app.command()(command)
app.add_typer(memory_commands, name="memory")
app.add_typer(train_commands, name="train")


@app.callback(invoke_without_command=True)
def hotloop(context: typer.Context) -> None:
    """Turns a PyTorch op into a faster, verified kernel, or says that none was faster.

    With no command, opens the chat.
    """
    if context.invoked_subcommand:
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        print(context.get_help())
        return
    from hotloop.chat.screen import chat

    raise typer.Exit(chat())


def main() -> None:
    if sys.argv[1:2] and sys.argv[1] in RUN_TASKS:
        from hotloop.sandbox import crash

        if crash.can_fork():
            try:
                os._exit(int(crash.in_fork(lambda: str(_run()), leave=sys.exit)))
            except crash.Crashed as error:
                terminal.console(stderr=True).show_cursor()
                terminal.complain(f"the task's process {error}")
                sys.exit(2)
            except KeyboardInterrupt:
                sys.exit(130)
    sys.exit(_run())


def _run() -> int:
    """The exit status."""
    try:
        with terminal.output_errors():
            app()
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except Exception:
        traceback.print_exc()
        return 1
    return 0

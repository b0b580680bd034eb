"""The `hotloop` command."""

import typer

from hotloop.commands.batch import batch
from hotloop.commands.doctor import doctor
from hotloop.commands.memory import memory_commands
from hotloop.commands.optimize import optimize
from hotloop.commands.verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(optimize)
app.command()(verify)
app.command()(batch)
app.command()(doctor)
app.add_typer(memory_commands, name="memory")


@app.callback()
def hotloop() -> None:
    """Turns a PyTorch op into a faster, verified kernel, or says that none was faster."""


def main() -> None:
    app()

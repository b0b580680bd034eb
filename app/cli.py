"""The `hotloop` command."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def hotloop() -> None:
    """Turns a PyTorch op into a faster, verified kernel, or says that none was faster."""


def main() -> None:
    app()

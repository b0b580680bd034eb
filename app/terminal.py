"""What every command does with its terminal: results on stdout, the rest on stderr, exit 2 for bad input."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

import typer
from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> Console:
    """A console that shows text as it is: `x[mask]` is code, not markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str) -> str:
    """Other people's text, without the control characters that would drive the terminal."""
    return _CONTROL.sub("?", text)


def fail(message: str) -> NoReturn:
    print(f"hotloop: {plain(message)}", file=sys.stderr)
    raise typer.Exit(2)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


@contextmanager
def working() -> Iterator[None]:
    """Wraps a command's work; print the result after it.

    Whatever a task, a library or a child process prints goes to stderr, and bad input exits 2 with its message.
    """
    from hotloop.sandbox import SandboxError
    from hotloop.tasks import TaskError

    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (TaskError, SandboxError) as error:
        fail(str(error))
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)

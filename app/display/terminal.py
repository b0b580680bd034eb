"""What every command does with its terminal: results on stdout, the rest on stderr, exit 2 for bad input."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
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


def say(*lines: str, stderr: bool = False) -> None:
    """No line is folded, so that a path can be copied whole."""
    for line in lines:
        console(stderr=stderr).print(plain(line), soft_wrap=True)


def reply_request(prompts: Sequence[str]) -> list[str]:
    request = "Answer each NAME.prompt.md in a NAME.reply.md beside it, then run the same command again:"
    return [request, *(f"  {prompt}" for prompt in prompts)] if prompts else []


def complain(message: str) -> None:
    with suppress(OSError):  # stderr may be on the disk that is full
        print(f"hotloop: {plain(message)}", file=sys.stderr)


def fail(message: str) -> NoReturn:
    complain(message)
    raise typer.Exit(2)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


@contextmanager
def output_errors() -> Iterator[None]:
    """Wraps a whole command, whose result may not fit where stdout leads. Its files are written by then."""
    try:
        if sys.stdout is None:
            raise OSError("it is closed")
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        complain(f"cannot write {error.filename or 'standard output'}: {error.strerror or error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        sys.exit(2)


@contextmanager
def working() -> Iterator[None]:
    """Wraps a command's work; print the result after it.

    Whatever a task, a library or a child process prints goes to stderr, and bad input exits 2 with its message.
    """
    from hotloop.memory.files import storage_errors
    from hotloop.sandbox import SandboxError
    from hotloop.tasks import TaskError

    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), storage_errors("a file"):
            yield
    except (TaskError, SandboxError) as error:
        fail(str(error))
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
